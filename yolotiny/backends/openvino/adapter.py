"""OpenVINO, with uint8 input and the normalisation inside the graph."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import numpy as np

from yolotiny.backends.backend import Backend, BackendOptions, Heads, PendingCells
from yolotiny.backends.openvino import int8_rewrites, winograd
from yolotiny.bundle.variants import NumberFormat
from yolotiny.errors import UnavailableError
from yolotiny.model.heads.cells import Cells
from yolotiny.support.arrays import Shape
from yolotiny.support.extras import require

_HINTS = {NumberFormat.FP32: "f32", NumberFormat.BF16: "bf16", NumberFormat.FP16: "f16", NumberFormat.INT8: "f32"}
_COMMON_SHARE = 0.05
_MOST_FIXED_SHAPES = 6


@cache
def core() -> Any:
    """Return the process's one OpenVINO core."""
    return require("openvino", "The openvino backend").Core()


def _leave_heads_channels_last(model: Any) -> None:
    """Put the heads out as [N, H, W, C]. The convolutions write them so, which spares a reordering."""
    for result in model.get_results():
        turned = require("openvino.opset13").transpose(result.input_value(0), np.array([0, 2, 3, 1]))
        result.input(0).replace_source_output(turned.output(0))
    model.validate_nodes_and_infer_types()


class _Request:
    """An inference request, with views of its buffers."""

    def __init__(self, model: Any) -> None:
        self._request = model.create_infer_request()
        # With a free shape, the outputs move whenever any request of the same model has run on a larger input.
        self._outputs_move = model.input().get_partial_shape().is_dynamic
        self._input = np.empty(0)
        self._heads: Heads = []

    def _feed(self, data: np.ndarray) -> None:
        if data.shape != self._input.shape:
            self._input = np.empty(data.shape, data.dtype)
            self._request.set_input_tensor(require("openvino").Tensor(self._input, shared_memory=True))
        # For a small network, the copy costs less than binding a new tensor and asking for the outputs again.
        self._input[...] = data

    def _outputs(self) -> Heads:
        if self._outputs_move or not self._heads:
            self._heads = [tensor.data.transpose(0, 3, 1, 2) for tensor in self._request.output_tensors]
        return self._heads

    def run(self, data: np.ndarray) -> Heads:
        """Return the heads, which the next run overwrites."""
        self._feed(data)
        self._request.infer(share_outputs=True)
        return self._outputs()

    def start(self, data: np.ndarray) -> None:
        """Queue a run on OpenVINO's own threads, which never wait for Python's lock."""
        self._feed(data)
        self._request.start_async()

    def wait(self) -> Heads:
        """Return the heads of the run that was started."""
        self._request.wait()
        return self._outputs()


class _Compiled:
    """A model that is compiled on first use, while other threads go on with other shapes, and its idle requests."""

    def __init__(self, compile_model: Callable[[], Any], shape: Shape | None) -> None:
        self.shape = shape
        self._model = cache(compile_model)
        self._lock = threading.Lock()
        self._idle: list[_Request] = []

    def take(self) -> _Request:
        with self._lock:
            return self._idle.pop() if self._idle else _Request(self._model())

    def give_back(self, request: _Request) -> None:
        self._idle.append(request)

    @contextmanager
    def run(self, data: np.ndarray) -> Iterator[Heads]:
        request = self.take()
        yield request.run(data)
        self.give_back(request)


class OpenVinoBackend(Backend):
    """Compiles the model for each common shape, for one picture at a time or for a stream."""

    def __init__(self, options: BackendOptions) -> None:
        super().__init__(options)
        number_format = options.number_format
        is_half = number_format in (NumberFormat.BF16, NumberFormat.FP16)
        if is_half and number_format.upper() not in core().get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
            raise UnavailableError(f"This CPU has no {number_format} arithmetic. Use another precision.")
        # OpenVINO takes wide paths on Windows, so any name is safe.
        self._model = core().read_model(options.model())
        if number_format is not NumberFormat.INT8:
            # Folding the batch norms once, in place, spares each compilation that work and a copy of the weights.
            require("openvino._offline_transformations").apply_moc_transformations(self._model, False)
        self._lock = threading.Lock()
        self._compiled: dict[tuple[bool, Shape | None, bool], _Compiled] = {}
        self._calls: Counter[Shape] = Counter()

    def _with_pixel_input(self, model: Any) -> Any:
        """Return the model with uint8 [N, H, W, C] as its input, and the normalisation inside."""
        openvino = require("openvino")
        op = require("openvino.opset13")
        (image,) = model.get_parameters()
        shape = openvino.PartialShape([image.get_partial_shape()[axis] for axis in (0, 2, 3, 1)])
        pixels = op.parameter(shape, np.uint8)
        # One number for all channels vectorises better than three.
        mean, divisor = (v[:1] if len(set(v)) == 1 else v for v in self.options.preprocessing.mean_and_divisor)
        # This stays ahead of the first convolution, whose zero padding must mean zero after normalisation.
        # Transposing last costs nothing, since the convolutions work channels-last.
        x = op.divide(op.subtract(op.convert(pixels, "f32"), op.constant(mean)), op.constant(divisor))
        image.output(0).replace(op.transpose(x, np.array([0, 3, 1, 2])).output(0))
        return openvino.Model(model.get_results(), [pixels])

    def _compile(self, pixels: bool, shape: Shape | None, streaming: bool) -> Any:
        model = self._model.clone()
        threads = self.options.threads
        model.reshape(list(shape or (-1, self.options.preprocessing.planes, -1, -1)))
        # The rewrite takes longer to compile, which only many pictures earn back.
        if shape and (streaming or self.expects_many) and self.options.number_format is NumberFormat.FP32:
            winograd.rewrite(model)
        if shape and self.options.number_format is NumberFormat.INT8:
            int8_rewrites.rewrite(model)
        _leave_heads_channels_last(model)
        config = {
            # Left to itself, OpenVINO picks bf16 wherever the CPU has it.
            "INFERENCE_PRECISION_HINT": _HINTS[self.options.number_format],
            "INFERENCE_NUM_THREADS": threads,
            "NUM_STREAMS": threads if streaming else 1,
            "ENABLE_CPU_PINNING": False,
        }
        with self.options.loading():
            return core().compile_model(self._with_pixel_input(model) if pixels else model, "CPU", config)

    def _compiled_for(self, data: np.ndarray, streaming: bool) -> _Compiled:
        """Return the compiled model for this input.

        A fixed shape runs faster than a free one but takes time to compile, so only common shapes get their own.
        """
        pixels = data.dtype == np.uint8
        shape = None
        with self._lock:
            if pixels and len(data) == 1:
                own = (1, data.shape[3], *data.shape[1:3])
                self._calls[own] += 1
                fixed = [key[1] for key in self._compiled if key[1] and key[2] == streaming]
                common = self._calls[own] >= _COMMON_SHARE * self._calls.total() and len(fixed) < _MOST_FIXED_SHAPES
                shape = own if common or own in fixed else None
            key = pixels, shape, streaming
            if key not in self._compiled:
                self._compiled[key] = _Compiled(partial(self._compile, *key), shape)
            return self._compiled[key]

    def raw(self, image: np.ndarray, *, streaming: bool = False) -> Heads:
        with self._compiled_for(image, streaming).run(image) as heads:
            return [head.copy() for head in heads]

    @contextmanager
    def borrow_heads(self, canvases: np.ndarray, *, streaming: bool = False) -> Iterator[Heads]:
        pixels = self.options.preprocessing.in_channel_order(canvases)
        with self._compiled_for(pixels, streaming).run(pixels) as heads:
            yield heads

    def start(self, canvases: np.ndarray, score: float) -> PendingCells:
        pixels = self.options.preprocessing.in_channel_order(canvases)
        compiled = self._compiled_for(pixels, streaming=True)
        if compiled.shape is None:
            # Outputs that can move are not left lying while other requests run.
            with compiled.run(pixels) as heads:
                cells = self._cells_above(heads, score)
            return lambda: cells
        request = compiled.take()
        request.start(pixels)

        def finish() -> list[list[Cells]]:
            found = self._cells_above(request.wait(), score)
            compiled.give_back(request)
            return found

        return finish

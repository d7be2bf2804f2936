"""OpenVINO, with uint8 input and the normalisation inside the graph."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from yolotiny.arrays import Shape
from yolotiny.bundle.variants import NumberFormat
from yolotiny.errors import UnavailableError
from yolotiny.extras import require
from yolotiny.network.box_branches import box_branches
from yolotiny.runtimes.openvino import float_kernels, hard_sigmoids, int8_rewrites, sparse_boxes, thin_layers, winograd
from yolotiny.runtimes.openvino.core import core
from yolotiny.runtimes.openvino.requests import Compiled, Request
from yolotiny.runtimes.session import Backend, BackendOptions, Heads, PendingCells
from yolotiny.spec.heads.cells import Cells

_HINTS = {NumberFormat.FP32: "f32", NumberFormat.BF16: "bf16", NumberFormat.FP16: "f16", NumberFormat.INT8: "f32"}
_COMMON_SHARE = 0.05
_MOST_FIXED_SHAPES = 6


class _Route(NamedTuple):
    """What a model is compiled for."""

    # Whether it takes uint8 pixels, and not normalised floats.
    pixels: bool
    # None for any shape.
    shape: Shape | None
    streaming: bool


def _leave_heads_channels_last(model: Any) -> None:
    """Put the heads out as [N, H, W, C]. The convolutions write them so, which spares a reordering."""
    for result in model.get_results():
        turned = require("openvino.opset13").transpose(result.input_value(0), np.array([0, 2, 3, 1]))
        result.input(0).replace_source_output(turned.output(0))
    model.validate_nodes_and_infer_types()


class OpenVinoBackend(Backend):
    """Compiles the model for each common shape, for one image at a time or for a stream."""

    def __init__(self, options: BackendOptions) -> None:
        super().__init__(options)
        number_format = options.number_format
        is_half = number_format in (NumberFormat.BF16, NumberFormat.FP16)
        if is_half and number_format.upper() not in core().get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
            raise UnavailableError(f"This CPU does not support {number_format}. Use another number format.")
        # OpenVINO takes wide paths on Windows, so any name is safe.
        self._model = core().read_model(options.model())
        hard_sigmoids.rewrite(self._model)
        if number_format is NumberFormat.INT8:
            float_kernels.rewrite(self._model)
        else:
            # Folding the batch norms once, in place, spares each compilation that work and a copy of the weights.
            require("openvino._offline_transformations").apply_moc_transformations(self._model, False)
        network = options.spec.network
        heads = [head.layer for head in network.heads]
        branches = box_branches(network, options.spec.size)
        self._for_pixels, self._sparse_heads = sparse_boxes.put_off(self._model, heads, branches)
        self._lock = threading.Lock()
        self._compiled: dict[_Route, Compiled[Request]] = {}
        # By whether they are for a stream.
        self._fixed_shapes: dict[bool, set[Shape]] = {False: set(), True: set()}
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
        x = op.convert(pixels, "f32")
        by_rows = shape.is_static and max(len(mean), len(divisor)) > 1
        if by_rows:
            # A whole row at once vectorises better than a pixel's three values.
            _, height, width, _ = sides = list(shape.to_shape())
            mean, divisor = (np.tile(v, width) if len(v) > 1 else v for v in (mean, divisor))
            x = op.reshape(x, np.array([1, height, -1]), False)
        x = op.divide(op.subtract(x, op.constant(mean)), op.constant(divisor))
        if by_rows:
            x = op.reshape(x, np.array(sides), False)
        image.output(0).replace(op.transpose(x, np.array([0, 3, 1, 2])).output(0))
        return openvino.Model(model.get_results(), [pixels])

    def _compile(self, route: _Route) -> Any:
        pixels, shape, streaming = route
        model = (self._for_pixels if pixels else self._model).clone()
        is_lone = self.options.single_core and shape and not streaming
        threads = 1 if is_lone else self.options.threads
        model.reshape(list(shape or (-1, self.options.preprocessing.planes, -1, -1)))
        # The rewrite takes longer to compile, which only many images earn back.
        if shape and (streaming or self.expects_many) and self.options.number_format is NumberFormat.FP32:
            winograd.rewrite(model)
        if shape and self.options.number_format is NumberFormat.INT8:
            int8_rewrites.rewrite(model)
            thin_layers.prefer_vnni(model)
        elif self.options.number_format is NumberFormat.INT8:
            float_kernels.unquantize_attention(model)
        _leave_heads_channels_last(model)
        config = {
            # Left to itself, OpenVINO picks bf16 wherever the CPU has it.
            "INFERENCE_PRECISION_HINT": _HINTS[self.options.number_format],
            "INFERENCE_NUM_THREADS": threads,
            "NUM_STREAMS": threads if streaming else 1,
            "ENABLE_CPU_PINNING": False,
        }
        model = self._with_pixel_input(model) if pixels else model
        shares_int8_kernels = config["NUM_STREAMS"] != 1 and self.options.number_format is NumberFormat.INT8
        with self.options.loading():
            compiled = core().compile_model(model, "CPU", config)
            if shares_int8_kernels and float_kernels.dequantizes_while_loading(compiled):
                # One stream is slower, but right.
                return core().compile_model(model, "CPU", config | {"NUM_STREAMS": 1})
            return compiled

    def _route_for(self, pixels: np.ndarray, streaming: bool) -> _Route:
        """Choose how to run [N, H, W, C].

        A fixed shape runs faster than a free one but takes time to compile, so only common shapes get their own.
        """
        if len(pixels) > 1:
            return _Route(pixels=True, shape=None, streaming=streaming)
        shape = (1, pixels.shape[3], *pixels.shape[1:3])
        with self._lock:
            self._calls[shape] += 1
            fixed = self._fixed_shapes[streaming]
            if len(fixed) < _MOST_FIXED_SHAPES and self._calls[shape] >= _COMMON_SHARE * self._calls.total():
                fixed.add(shape)
            return _Route(pixels=True, shape=shape if shape in fixed else None, streaming=streaming)

    def _compiled_for(self, route: _Route) -> Compiled[Request]:
        with self._lock:
            if route not in self._compiled:
                self._compiled[route] = Compiled(lambda: partial(Request, self._compile(route)))
            return self._compiled[route]

    def raw(self, image: np.ndarray, *, streaming: bool = False) -> Heads:
        with self._compiled_for(_Route(pixels=False, shape=None, streaming=streaming)).borrowed() as request:
            return [head.copy() for head in request.run(image)]

    def _cells_above(self, outputs: Heads, score: float) -> list[list[Cells]]:
        if not self._sparse_heads:
            return super()._cells_above(outputs, score)
        by_head = list(zip(self._sparse_heads, outputs[::2], outputs[1::2], strict=True))
        images = range(len(outputs[0]))
        return [[head.cells(scores[i], features[i], score) for head, scores, features in by_head] for i in images]

    @contextmanager
    def _borrow_outputs(self, canvases: np.ndarray, streaming: bool) -> Iterator[list[np.ndarray]]:
        pixels = self.options.preprocessing.in_channel_order(canvases)
        with self._compiled_for(self._route_for(pixels, streaming)).borrowed() as request:
            yield request.run(pixels)

    def likely_cells(self, canvases: np.ndarray, score: float, *, streaming: bool = False) -> list[list[Cells]]:
        with self._borrow_outputs(canvases, streaming) as outputs:
            return self._cells_above(outputs, score)

    @contextmanager
    def borrow_heads(self, canvases: np.ndarray, *, streaming: bool = False) -> Iterator[Heads]:
        if self._sparse_heads:
            yield self._heads_from_cells(canvases, streaming)
            return
        with self._borrow_outputs(canvases, streaming) as heads:
            yield heads

    def start(self, canvases: np.ndarray, score: float) -> PendingCells:
        pixels = self.options.preprocessing.in_channel_order(canvases)
        route = self._route_for(pixels, streaming=True)
        compiled = self._compiled_for(route)
        if route.shape is None:
            # Outputs that can move are not left lying while other requests run.
            with compiled.borrowed() as request:
                cells = self._cells_above(request.run(pixels), score)
            return lambda: cells
        request = compiled.take()
        request.start(pixels)

        def finish() -> list[list[Cells]]:
            found = self._cells_above(request.wait(), score)
            compiled.give_back(request)
            return found

        return finish

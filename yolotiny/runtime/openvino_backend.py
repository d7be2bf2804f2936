"""OpenVINO, with uint8 input and the normalisation inside the graph."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np

from yolotiny.errors import YolotinyError
from yolotiny.extras import require
from yolotiny.runtime import winograd
from yolotiny.runtime.backend import Backend, BackendOptions, Heads

_HINTS = {"fp32": "f32", "bf16": "bf16", "fp16": "f16", "int8": "f32"}


@cache
def _core() -> Any:
    return require("openvino", "The openvino backend").Core()


class OpenVinoBackend(Backend):
    def __init__(self, options: BackendOptions) -> None:
        super().__init__(options)
        core, precision = _core(), options.precision
        if precision in ("bf16", "fp16") and precision.upper() not in core.get_property(
            "CPU", "OPTIMIZATION_CAPABILITIES"
        ):
            raise YolotinyError(f"This CPU has no {precision} arithmetic. Use another precision.")
        self._model = core.read_model(str(options.model()))
        self._lock = threading.Lock()
        # For each kind of call: the compiled model, and its requests that are not in use.
        self._compiled: dict[tuple[Any, ...], tuple[Any, list[Any]]] = {}

    def _with_pixel_input(self, model: Any) -> Any:
        openvino, op = require("openvino"), require("openvino.opset13")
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

    def _compile(self, pixels: bool, shape: tuple[int, ...] | None, streaming: bool) -> Any:
        model, threads = self._model.clone(), self.options.threads
        model.reshape(list(shape or (-1, self.options.preprocessing.planes, -1, -1)))
        # The rewrite takes longer to compile, which only a stream earns back.
        if shape and streaming and self.options.precision == "fp32":
            winograd.rewrite(model)
        config = {
            # Left to itself, OpenVINO picks bf16 wherever the CPU has it.
            "INFERENCE_PRECISION_HINT": _HINTS[self.options.precision],
            "INFERENCE_NUM_THREADS": threads,
            "NUM_STREAMS": threads if streaming else 1,
            "ENABLE_CPU_PINNING": False,
        }
        return _core().compile_model(self._with_pixel_input(model) if pixels else model, "CPU", config)

    @contextmanager
    def _run(self, data: np.ndarray, streaming: bool) -> Iterator[Heads]:
        pixels, steps = data.dtype == np.uint8, self.options.preprocessing
        usual = pixels and data.shape[:3] == (1, steps.height, steps.width)
        key = pixels, (1, steps.planes, steps.height, steps.width) if usual else None, streaming
        with self._lock:
            if key not in self._compiled:
                self._compiled[key] = self._compile(*key), []
            compiled, idle = self._compiled[key]
            request = idle.pop() if idle else compiled.create_infer_request()
        request.set_input_tensor(require("openvino").Tensor(data, shared_memory=True))
        request.infer(share_outputs=True)
        yield [tensor.data for tensor in request.output_tensors]
        idle.append(request)

    def raw(self, image: np.ndarray, *, streaming: bool = False) -> Heads:
        with self._run(np.require(image, requirements=("C", "W")), streaming) as heads:
            return [head.copy() for head in heads]

    @contextmanager
    def borrow_heads(self, canvases: np.ndarray, *, streaming: bool = False) -> Iterator[Heads]:
        with self._run(self.options.preprocessing.in_channel_order(canvases), streaming) as heads:
            yield heads

"""OpenVINO. A bundle's raw heads get uint8 input, the normalisation inside the graph, and rewrites for speed."""

import os
import threading
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from yolotiny.arrays import Shape
from yolotiny.errors import UnavailableError
from yolotiny.extras import require
from yolotiny.files.cache import recall, remember
from yolotiny.files.disk import sha256
from yolotiny.runtimes.artifact import Artifact, Port, StoredAs, narrowest
from yolotiny.runtimes.choices import NumberFormat
from yolotiny.runtimes.machine import cpu_flags, cpu_name
from yolotiny.runtimes.openvino import float_kernels, int8_rewrites, sparse_boxes, thin_layers, tuning, winograd
from yolotiny.runtimes.openvino.core import computes_in, core
from yolotiny.runtimes.openvino.graphs import nodes
from yolotiny.runtimes.openvino.requests import Compiled, Request
from yolotiny.runtimes.session import PendingRows, Session, only_input, split_batch
from yolotiny.spec.layout import Likely, Named
from yolotiny.spec.spec import INPUT_NAME, Spec
from yolotiny.version import __version__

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


def _output_name(port: Any, place: int) -> str:
    """Return the name that an OpenVINO output was declared under. Merged nodes leave it others too."""
    declared = port.node.friendly_name.partition("/sink_port")[0]
    return declared if declared in port.names else min(port.names, key=len, default=f"output{place}")


class _Graph(NamedTuple):
    """A model as it was read, with the rewrites that suit every route."""

    model: Any
    is_int8: bool
    names: list[str]
    # The model for uint8 pixels, and what runs the box branches that it leaves out.
    for_pixels: Any
    sparse_heads: list[sparse_boxes.SparseHead]


def _read(artifact: Artifact) -> _Graph:
    # OpenVINO takes wide paths on Windows, so any name is safe.
    model = core().read_model(artifact.source())
    is_int8 = tuning.is_int8(model)
    if is_int8:
        tuning.drop_result_quantizers(model)
    names = [_output_name(port, place) for place, port in enumerate(model.outputs)]
    if not (artifact.is_flexible and artifact.spec.heads):
        return _Graph(model, is_int8, names, model, [])
    tuning.rewrite_for_any_shape(model)
    if not is_int8:
        # Folding the batch norms once, in place, spares each compilation that work and a copy of the weights.
        require("openvino._offline_transformations").apply_moc_transformations(model, False)
    layers = [head.layer for head in artifact.spec.heads.heads]
    return _Graph(model, is_int8, names, *sparse_boxes.put_off(model, layers, artifact.box_branches))


def _read_held(artifact: Artifact, content: bytes) -> _Graph:
    """Read a model from the bytes that its file had. If they are not the frozen ones, the file's own check decides."""
    return _read(replace(artifact, graph=content) if sha256(content) == artifact.file_sha256 else artifact)


class OpenVinoSession(Session):
    """Compiles the model for each common shape, for one image at a time or for a stream."""

    def _load(self) -> None:
        number_format = self.artifact.number_format
        is_half = number_format in (NumberFormat.BF16, NumberFormat.FP16)
        if is_half and not computes_in(number_format):
            raise UnavailableError(f"This CPU does not support {number_format}. Use another number format.")
        self._heads = self.artifact.spec.heads if self.artifact.is_flexible else None
        self._compiled: dict[_Route, Compiled[Request]] = {}
        # By whether they are for a stream.
        self._fixed_shapes: dict[bool, set[Shape]] = {False: set(), True: set()}
        self._calls: Counter[Shape] = Counter()
        self._reading = threading.Lock()
        if self.cache_key and recall(self.cache_key) is not None:
            # It is parsed only when a route is not in the cache. By then the file itself may be gone.
            self._read_once = cache(partial(_read_held, self.artifact, self.artifact.path.read_bytes()))
        else:
            self._read_once = cache(partial(_read, self.artifact))
            self._read_once()

    @property
    def _graph(self) -> _Graph:
        with self._reading, self.loading():
            return self._read_once()

    @cached_property
    def cache_key(self) -> str | None:
        if not self.options.uses_cache:
            return None
        # The rewrites may change while the version stays, as between two installs from git.
        rewrites = sha256(b"".join(file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py"))))
        versions = require("openvino").__version__, __version__, rewrites
        limits = [os.environ.get(name) for name in ("ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA")]
        model = self.artifact.sha256, self.artifact.number_format.value
        return repr((model, versions, cpu_name(), sorted(cpu_flags()), limits, self.options.threads))

    @cached_property
    def input(self) -> Port:
        port = only_input(self._graph.model.inputs)
        shape = tuple(side.get_length() if side.is_static else -1 for side in port.partial_shape)
        return Port(INPUT_NAME, shape, port.element_type.to_dtype().name)

    @cached_property
    def stored_as(self) -> StoredAs:
        types = {node.get_output_element_type(0).get_type_name() for node in nodes(self._graph.model, "Constant")}
        covered = None
        for reader in (one.get_node() for one in self._graph.model.input().get_target_inputs()):
            limits = [one.get_node() for one in reader.input_values()[1:3]]
            if reader.get_type_name() == "FakeQuantize" and all(one.get_type_name() == "Constant" for one in limits):
                covered = float(limits[0].data.min()), float(limits[1].data.max())
        return StoredAs(narrowest(self._graph.is_int8, "f16" in types), covered)

    def _tuned(self, route: _Route) -> Any:
        """Return a bundle's model, rewritten for a route."""
        pixels, shape, streaming = route
        model = (self._graph.for_pixels if pixels else self._graph.model).clone()
        model.reshape(list(shape or (-1, self.artifact.spec.preprocessing.planes, -1, -1)))
        # The rewrite takes longer to compile, which only many images earn back.
        if shape and (streaming or self.expects_many) and self.artifact.number_format is NumberFormat.FP32:
            winograd.rewrite(model)
        if shape and self._graph.is_int8:
            int8_rewrites.rewrite(model)
            thin_layers.prefer_vnni(model)
        elif self._graph.is_int8:
            float_kernels.unquantize_attention(model)
        tuning.leave_heads_channels_last(model)
        return tuning.with_pixel_input(model, self.artifact.spec) if pixels else model

    def _as_it_is(self, shape: Shape | None) -> Any:
        """Return any other file's model. It is compiled for each shape that it gets, as `run.py` does."""
        model = self._graph.model.clone()
        if model.input().partial_shape.is_dynamic:
            model.reshape(list(shape or ()))
        return model

    def _config(self, route: _Route) -> dict[str, object]:
        _, shape, streaming = route
        is_lone = self.options.single_core and shape and not streaming
        threads = 1 if is_lone else self.options.threads
        return {
            # Left to itself, OpenVINO picks bf16 wherever the CPU has it.
            "INFERENCE_PRECISION_HINT": _HINTS[self.artifact.number_format],
            "INFERENCE_NUM_THREADS": threads,
            "NUM_STREAMS": threads if streaming else 1,
            "ENABLE_CPU_PINNING": False,
        }

    def _compile(self, route: _Route) -> Any:
        config = self._config(route)
        model = self._tuned(route) if self._heads else self._as_it_is(route.shape)
        shares_int8_kernels = config["NUM_STREAMS"] != 1 and self._graph.is_int8
        with self.loading():
            compiled = core().compile_model(model, "CPU", config)
            if shares_int8_kernels and float_kernels.dequantizes_while_loading(compiled):
                # One stream is slower, but right.
                return core().compile_model(model, "CPU", config | {"NUM_STREAMS": 1})
            return compiled

    def _compile_or_recall(self, route: _Route) -> Any:
        """An int8 model takes several times as long to compile as to import, and is small enough to keep."""
        if not (self.cache_key and self._heads and self.artifact.number_format is NumberFormat.INT8):
            return self._compile(route)
        key = f"{self.cache_key} {route} {self._config(route)}"
        # OpenVINO goes on using the buffer, so it must be one of its own.
        openvino = require("openvino")
        blob = cache(lambda size: openvino.Tensor(openvino.Type.u8, [size]))
        if (stored := recall(key, lambda size: blob(size).data)) is not None:
            with suppress(RuntimeError):
                return core().import_model(blob(len(stored)), "CPU", self._config(route))
        compiled = self._compile(route)
        # One that had to keep to one stream would be imported with several.
        if not (route.streaming and float_kernels.dequantizes_while_loading(compiled)):
            remember(key, compiled.export_model().getvalue())
            remember(self.cache_key, b"")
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
                self._compiled[route] = Compiled(
                    lambda: partial(Request, self._compile_or_recall(route), bool(self._heads))
                )
            return self._compiled[route]

    def run(self, tensor: np.ndarray, *, streaming: bool = False) -> Named:
        route = _Route(pixels=False, shape=None if self._heads else tensor.shape, streaming=streaming)
        with self._compiled_for(route).borrowed() as request:
            return self._named(self._graph.names, [output.copy() for output in request.run(tensor)])

    def _cells_above(self, outputs: list[np.ndarray], score: float) -> list[Likely]:
        assert self._heads is not None
        if len(outputs) == len(self._heads.heads):
            return [self._heads.likely(one, score) for one in split_batch(self._heads.named(outputs))]
        by_head = list(zip(self._graph.sparse_heads, outputs[::2], outputs[1::2], strict=True))
        images = range(len(outputs[0]))
        return [[head.cells(scores[i], features[i], score) for head, scores, features in by_head] for i in images]

    def likely(self, canvases: np.ndarray, spec: Spec, score: float, *, streaming: bool = False) -> list[Likely]:
        if not self._heads:
            return super().likely(canvases, spec, score, streaming=streaming)
        pixels = spec.preprocessing.in_channel_order(canvases)
        with self._compiled_for(self._route_for(pixels, streaming)).borrowed() as request:
            return self._cells_above(request.run(pixels), score)

    def from_pixels(self, canvas: np.ndarray, *, streaming: bool = False) -> Named:
        return self._heads_from_cells(canvas, streaming) if self._heads else super().from_pixels(canvas)

    def start(self, canvases: np.ndarray, spec: Spec, score: float) -> PendingRows:
        if not self._heads:
            return super().start(canvases, spec, score)
        pixels = spec.preprocessing.in_channel_order(canvases)
        route = self._route_for(pixels, streaming=True)
        compiled = self._compiled_for(route)
        if route.shape is None:
            # Outputs that can move are not left lying while other requests run.
            with compiled.borrowed() as request:
                cells = self._cells_above(request.run(pixels), score)
            return lambda: cells
        request = compiled.take()
        request.start(pixels)

        def finish() -> list[Likely]:
            found = self._cells_above(request.wait(), score)
            compiled.give_back(request)
            return found

        return finish

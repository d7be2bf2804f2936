"""ONNX Runtime on the CPU."""

import tempfile
from collections import Counter
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from yolotiny.extras import require
from yolotiny.runtimes.artifact import Port, StoredAs, narrowest, range_of
from yolotiny.runtimes.session import Session, only_input
from yolotiny.spec.layout import Named


def open_onnx(
    model: Path | bytes,
    threads: int,
    providers: list[Any] | None = None,
    *,
    as_written: bool = False,
    saved_as: Path | None = None,
) -> Any:
    """Load a model. If a provider fails later, the session raises and never falls back to another.

    With `as_written`, every operator runs as it stands, and none is merged with another.
    """
    runtime = require("onnxruntime", "The onnxruntime backend")
    options = runtime.SessionOptions()
    if as_written:
        options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if saved_as:
        options.optimized_model_filepath = str(saved_as)
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    # Idle threads would otherwise spin on cores that the next image's decoding needs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # ONNX Runtime takes wide paths on Windows, so any name is safe.
    source = model if isinstance(model, bytes) else str(model)
    return runtime.InferenceSession(source, options, providers or ["CPUExecutionProvider"], enable_fallback=False)


def operators_as_run(path: Path) -> Counter[str]:
    """Count each kind of operator that is left once ONNX Runtime has merged what it can."""
    import onnx

    with tempfile.TemporaryDirectory(prefix="yolotiny-") as scratch:
        merged = Path(scratch, "merged.onnx")
        open_onnx(path, 1, saved_as=merged)
        return Counter(node.op_type for node in onnx.load_from_string(merged.read_bytes()).graph.node)


def _first_onnx_quantizer(graph: Any, name: str) -> tuple[float, float] | None:
    from onnx import TensorProto, numpy_helper

    stored = {one.name: one for one in graph.initializer if one.data_location != TensorProto.EXTERNAL}
    for node in graph.node:
        if node.op_type == "QuantizeLinear" and node.input[0] == name and len(stored.keys() & node.input[1:]) == 2:
            scale, zero_point = (numpy_helper.to_array(stored[one]).ravel()[0] for one in node.input[1:])
            return range_of(zero_point.dtype, float(scale), int(zero_point)) if zero_point.dtype.kind in "iu" else None
    return None


class OnnxRuntimeSession(Session):
    """One copy of the model for every core at once, and one for a single core, each made on first use."""

    def _load(self) -> None:
        # Each copy holds its own weights, and most programs need only one of the two.
        self._copies: dict[int, Any] = {}
        require("onnxruntime", "The onnxruntime backend")
        # A damaged file is refused now, not at the first image.
        self.artifact.check()

    def _copy(self, threads: int) -> Any:
        with self._lock, self.loading():
            if threads not in self._copies:
                self._copies[threads] = open_onnx(self.artifact.source(), threads)
        return self._copies[threads]

    @cached_property
    def input(self) -> Port:
        port = only_input(self._copy(next(iter(self._copies), self.options.threads)).get_inputs())
        shape = tuple(side if isinstance(side, int) else -1 for side in port.shape)
        return Port(port.name, shape, {"float": "float32"}.get(port.type[7:-1], port.type[7:-1]))

    @cached_property
    def stored_as(self) -> StoredAs:
        import onnx

        from yolotiny.formats.onnx.dequantizing import is_quantized

        graph = onnx.load_from_string(self.artifact.read_bytes()).graph
        has_half = any(one.data_type == onnx.TensorProto.FLOAT16 for one in graph.initializer)
        return StoredAs(narrowest(is_quantized(graph), has_half), _first_onnx_quantizer(graph, self.input.name))

    def run(self, tensor: np.ndarray, *, streaming: bool = False) -> Named:
        is_lone = self.options.single_core and len(tensor) == 1
        copy = self._copy(1 if streaming or is_lone else self.options.threads)
        outputs = copy.run(None, {self.input.name: tensor})
        return self._named([output.name for output in copy.get_outputs()], outputs)

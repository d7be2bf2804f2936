"""Run a user's own graph in ONNX Runtime. That may abort on it, so it happens in a child process."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto, helper

from yolotiny.concurrency.children import ChildFailedError, in_child
from yolotiny.extras import require_installed
from yolotiny.formats.checkpoint import MismatchError
from yolotiny.formats.onnx.graphs import OnnxGraph
from yolotiny.formats.onnx.thresholds import revealing_graph
from yolotiny.importing.onnx.inputs import Inputs
from yolotiny.runtimes.machine import usable_cores
from yolotiny.runtimes.onnxruntime_session import open_onnx
from yolotiny.spec.layout import Named

# Later versions add only number types that we do not read, and older runtimes refuse them.
_IR_VERSION = 9


def run_onnx(model: bytes, runs: Sequence[Named]) -> list[list[np.ndarray]]:
    session = open_onnx(model, usable_cores(), as_written=True)
    names = [value.name for value in session.get_inputs()]
    return [session.run(None, {name: feeds[name] for name in names}) for feeds in runs]


def stacked(runs: Sequence[Named], names: Sequence[str]) -> Named:
    """Return values that hold something for each cell, as [runs, ...]."""
    return {name: np.stack([run[name] for run in runs]) for name in names}


@dataclass(frozen=True)
class SourceModel:
    """A graph with all that running it needs."""

    graph: OnnxGraph
    inputs: Inputs
    size: tuple[int, int]

    def _cut(self, wanted: Sequence[str], given: Sequence[str]) -> bytes:
        """Write the part of the model that leads to `wanted`, with the values in `given` as further inputs."""
        whole = self.graph.model.graph
        operators = self.graph.upstream(wanted, stop=given)
        read = {*wanted, *(name for operator in operators for name in operator.reads)}
        stored = [tensor for tensor in whole.initializer if tensor.name in read]
        inputs = [value for value in whole.input if value.name in read and value.name not in self.graph.constants]
        inputs += [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in given]
        outputs = list(map(helper.make_empty_tensor_value_info, wanted))
        part = helper.make_graph([operator.proto for operator in operators], "source", inputs, outputs, stored)
        opset = helper.make_opsetid("", self.graph.summary.opset)
        return helper.make_model(part, opset_imports=[opset], ir_version=_IR_VERSION).SerializeToString()

    def _run(
        self, wanted: Sequence[str], given: Sequence[str], runs: Sequence[Named], revealing: bool = False
    ) -> list[Named]:
        require_installed("onnxruntime", "Running the source's own graph")
        wanted = list(dict.fromkeys(wanted))
        part = self._cut(wanted, given)
        try:
            results = in_child(run_onnx, revealing_graph(part) if revealing else part, runs)
        except ChildFailedError as error:
            raise MismatchError(self._cannot_run(str(error))) from error
        # A graph with a fixed batch got that many copies of each image, and the first answer is kept.
        batch = self.inputs.batch
        firsts = [[one[:1] if batch > 1 and one.shape[:1] == (batch,) else one for one in result] for result in results]
        return [dict(zip(wanted, result, strict=True)) for result in firsts]

    def _cannot_run(self, cause: str) -> str:
        subject = f"ONNX Runtime cannot run {self.graph.path} at {self.size[0]}x{self.size[1]} ({cause})."
        if "opset" in cause.lower():
            return (
                f"{subject} It has opset {self.graph.summary.opset}: export it with one that this ONNX Runtime knows."
            )
        if self.inputs.fixed_size:
            return f"{subject} The graph itself is faulty: export it again."
        return f"{subject} Give the size that it was made for with --size."

    def run_on_images(self, images: np.ndarray, wanted: Sequence[str], *, revealing: bool = False) -> list[Named]:
        """Run the whole graph on each of [runs, C, H, W]. With `revealing`, its own threshold drops no box."""
        return self._run(wanted, (), list(map(self.inputs.feeds, images)), revealing)

    def run_on_probes(self, probes: Mapping[str, np.ndarray], wanted: Sequence[str]) -> list[Named]:
        """Run what follows some values, on others in their place that are each [runs, C, H, W]."""
        # Post-processing may still ask the network for the shapes of its grids.
        blank = self.inputs.feeds(np.zeros((self.inputs.planes, *self.size[::-1]), np.float32))
        runs = [
            blank | {name: np.stack([value] * self.inputs.batch) for name, value in zip(probes, values, strict=True)}
            for values in zip(*probes.values(), strict=True)
        ]
        return self._run(wanted, list(probes), runs)

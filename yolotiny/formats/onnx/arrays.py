"""The array operations of decoding, as ONNX nodes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto, helper

from yolotiny.formats.onnx.nodes import OnnxNodes
from yolotiny.spec.heads.arrays import GraphOps

# Rows are [N, cells, rows per cell, width].
_LAST = 3


@dataclass(frozen=True)
class OnnxArray:
    """A tensor in a graph. Arithmetic on it adds nodes."""

    graph: OnnxNodes
    name: str

    def apply(self, kind: str, *others: str, **attributes: object) -> "OnnxArray":
        """Add a node whose first input this is."""
        return OnnxArray(self.graph, self.graph.node(kind, self.name, *others, name=None, **attributes))

    def reshaped(self, *shape: int) -> "OnnxArray":
        """A side of 0 stays as it is."""
        return self.apply("Reshape", self.graph.integers(*shape))

    def _with(self, kind: str, other: "OnnxArray | float") -> "OnnxArray":
        return self.apply(kind, other.name if isinstance(other, OnnxArray) else self.graph.constant(other))

    def __add__(self, other: "OnnxArray | float") -> "OnnxArray":
        return self._with("Add", other)

    def __sub__(self, other: "OnnxArray | float") -> "OnnxArray":
        return self._with("Sub", other)

    def __mul__(self, other: "OnnxArray | float") -> "OnnxArray":
        return self._with("Mul", other)


class OnnxArrays(GraphOps):
    """Uses only operators that every opset from 11 on has."""

    def __init__(self, graph: OnnxNodes) -> None:
        self.graph = graph

    def array(self, name: str) -> OnnxArray:
        return OnnxArray(self.graph, name)

    def _concat(self, parts: Sequence[OnnxArray], axis: int) -> OnnxArray:
        return parts[0].apply("Concat", *(part.name for part in parts[1:]), axis=axis)

    def columns(self, x: OnnxArray, start: int, stop: int) -> OnnxArray:
        return self.array(self.graph.part(x.name, _LAST, start, stop))

    def join(self, parts: Sequence[OnnxArray]) -> OnnxArray:
        return self._concat(parts, _LAST)

    def sigmoid(self, x: OnnxArray) -> OnnxArray:
        return x.apply("Sigmoid")

    def exp(self, x: OnnxArray) -> OnnxArray:
        return x.apply("Exp")

    def sqrt(self, x: OnnxArray) -> OnnxArray:
        # ONNX Runtime's sigmoid can come out a hair below zero.
        return x.apply("Relu").apply("Sqrt")

    def largest(self, x: OnnxArray) -> OnnxArray:
        if self.graph.opset < 18:
            return x.apply("ReduceMax", axes=[-1])
        return x.apply("ReduceMax", self.graph.integers(-1))

    def expectation(self, logits: OnnxArray, values: Sequence[float]) -> OnnxArray:
        chances = logits.reshaped(0, 0, 0, -1, len(values)).apply("Softmax", axis=_LAST + 1)
        return chances.apply("MatMul", self.graph.constant(np.reshape(values, (-1, 1)))).reshaped(0, 0, 0, -1)

    def constant(self, values: np.ndarray) -> OnnxArray:
        return self.array(self.graph.constant(values))

    def rows(self, output: OnnxArray, per_cell: int, width: int) -> OnnxArray:
        return output.apply("Transpose", perm=[0, 2, 3, 1]).reshaped(0, -1, per_cell, width)

    def cells(self, output: OnnxArray) -> OnnxArray:
        one = helper.make_tensor("one", TensorProto.FLOAT, [1], [1])
        ones = self.array(self.graph.part(output.name, 1, 0, 1)).apply("Shape").apply("ConstantOfShape", value=one)
        return self._concat(
            [ones.apply("CumSum", self.graph.constant(axis, np.int64), exclusive=1) for axis in (3, 2)], 1
        )

    def table(self, parts: Sequence[OnnxArray], width: int) -> OnnxArray:
        return self._concat([part.reshaped(0, -1, width) for part in parts], 1)

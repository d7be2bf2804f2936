"""Build an ONNX graph, node by node."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from yolotiny.spec.preprocessing import Preprocessing

OPSET = 13


IR_VERSION = 7


class OnnxNodes:
    """Collects ONNX nodes and constants, and names their outputs."""

    def __init__(self, prefix: str = "", opset: int = OPSET) -> None:
        """A `prefix` keeps the names apart from those of a model that the nodes are added to."""
        self.prefix = prefix
        self.opset = opset
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []

    def constant(self, value: Any, dtype: type = np.float32, name: str | None = None) -> str:
        name = name or f"{self.prefix}constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def integers(self, *values: int) -> str:
        return self.constant(values, np.int64)

    def node(self, kind: str, *inputs: str, name: str | None = None, **attributes: Any) -> str:
        name = name or f"{self.prefix}{kind.lower()}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [name], name, **attributes))
        return name

    def part(self, x: str, axis: int, start: int, stop: int) -> str:
        """Slice along one axis."""
        return self.node("Slice", x, self.integers(start), self.integers(stop), self.integers(axis))

    def normalised(self, pixels: str, steps: Preprocessing, name: str | None = None) -> str:
        """Turn uint8 [N, H, W, C], already in the network's channel order, into its input."""
        x = self.node("Transpose", self.node("Cast", pixels, to=TensorProto.FLOAT), perm=[0, 3, 1, 2])
        return self.standardised(x, steps, name)

    def standardised(self, planes: str, steps: Preprocessing, name: str | None = None) -> str:
        """Subtract the mean from float [N, C, H, W], and divide by the std."""
        mean, divisor = (self.constant(values.reshape(-1, 1, 1)) for values in steps.mean_and_divisor)
        return self.node("Div", self.node("Sub", planes, mean), divisor, name=name)

    def model(self, inputs: Sequence[onnx.ValueInfoProto], outputs: Sequence[onnx.ValueInfoProto]) -> onnx.ModelProto:
        graph = helper.make_graph(self.nodes, "yolotiny", inputs, outputs, self.constants)
        opsets = [helper.make_opsetid("", self.opset)]
        ir_version = max(IR_VERSION, helper.find_min_ir_version_for(opsets))
        return helper.make_model(graph, opset_imports=opsets, ir_version=ir_version, producer_name="yolotiny")


def declare(name: str, shape: Sequence[int | str] | None, dtype: int = TensorProto.FLOAT) -> onnx.ValueInfoProto:
    """Declare an input or an output. A side that is a word is free."""
    return helper.make_tensor_value_info(name, dtype, shape)

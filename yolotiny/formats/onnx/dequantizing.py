"""Restore a quantized ONNX graph to float: multiply out its kernels, and take the quantizers off its activations."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from yolotiny.formats.onnx.editing import add_constant, arrays_of, attributes_of, drop_unused, set_nodes

_WEIGHTED = ("Conv", "Gemm", "MatMul")
# A quantizer whose range starts at zero after one of these has swallowed a ReLU.
_BEFORE_RELU = (*_WEIGHTED, "ConvTranspose", "Add", "BatchNormalization")
_RELU6 = 6


def _along(values: np.ndarray, axis: int, like: np.ndarray) -> np.ndarray:
    """Shape one number, or one for each place along an axis, to multiply `like`."""
    return values.reshape(()) if values.size == 1 else np.moveaxis(values.reshape(-1, *[1] * (like.ndim - 1)), 0, axis)


def _snapped(values: np.ndarray, step: np.ndarray) -> np.ndarray:
    """Make exact again the whole and the half numbers of a decoding: its bins, its cells' middles and its strides."""
    for exact in (np.round(values), np.floor(values) + 0.5):
        if step.max() < 1 <= np.abs(values).max() and (np.abs(values - exact) <= 0.51 * step).all():
            return exact.astype(np.float32)
    return values


class _Restoring:
    """Goes through the operators in order, and collects those of the float graph."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.graph = graph
        self.arrays = arrays_of(graph)
        self.writers = {name: node for node in graph.node for name in node.output}
        self.nodes: list[onnx.NodeProto] = []
        self.kernels = 0
        # The values that lead to further weights. A ReLU anywhere else would be taken for a part of the decoding.
        self.inner: set[str] = set()
        for node in reversed(graph.node):
            if self.inner.intersection(node.output) or any(kind in node.op_type for kind in _WEIGHTED):
                self.inner.update(node.input)

    def _add(self, kind: str, inputs: Sequence[str], output: str, **attributes: Any) -> str:
        self.nodes.append(helper.make_node(kind, inputs, [output], **attributes))
        self.writers[output] = self.nodes[-1]
        return output

    def _store(self, name: str, values: Any) -> str:
        self.arrays[name] = np.asarray(values)
        return add_constant(self.graph, name, self.arrays[name])

    def _scale_and_zero(self, names: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        scale, zero = (*names, "")[:2]
        return self.arrays[scale], self.arrays[zero] if zero else np.zeros((), np.uint8)

    def _multiplied_out(self, name: str, levels: np.ndarray, scale: np.ndarray, zero: np.ndarray, axis: int) -> str:
        self.kernels += levels.ndim > 1
        step = _along(scale, axis, levels)
        values = ((levels.astype(np.float64) - _along(zero, axis, levels)) * step).astype(np.float32)
        return self._store(name, _snapped(values, step))

    def dequantize(self, inputs: Sequence[str], output: str, axis: int = 1) -> str:
        x = inputs[0]
        scale, zero = self._scale_and_zero(inputs[1:])
        if x in self.arrays:
            return self._multiplied_out(output, self.arrays[x], scale, zero, axis)
        if x in self.writers:
            return self._add("Identity", [x], output)
        # The graph's own input is in whole numbers, and stays so.
        x = self._add("Cast", [x], f"{output}.float", to=TensorProto.FLOAT)
        x = self._add("Sub", [x, self._store(f"{output}.zero", zero.astype(np.float32))], f"{output}.shifted")
        return self._add("Mul", [x, inputs[1]], output)

    def quantize(self, inputs: Sequence[str], output: str, axis: int = 1) -> str:
        x = inputs[0]
        scale, zero = self._scale_and_zero(inputs[1:])
        limits = np.iinfo(zero.dtype)
        if x in self.arrays:
            # Training that is aware of quantization stores float weights, and means the rounded ones.
            values = self.arrays[x]
            levels = np.rint(values / _along(scale, axis, values)) + _along(zero, axis, values)
            return self._store(output, levels.clip(limits.min, limits.max).astype(zero.dtype))
        writer = self.writers.get(x)
        if not (writer and writer.op_type in _BEFORE_RELU and (zero == limits.min).all() and output in self.inner):
            return self._add("Identity", [x], output)
        if np.allclose(scale * (limits.max - limits.min), _RELU6, rtol=1e-3):
            return self._add(
                "Clip", [x, *(self._store(f"{output}.{end}", np.float32(end)) for end in (0, _RELU6))], output
            )
        return self._add("Relu", [x], output)

    def _in_levels(self, node: onnx.NodeProto) -> None:
        """Restore an operator that takes each input with its scale and zero point, and then those of its output."""
        kind = node.op_type.removeprefix("QLinear")
        output = node.output[0]
        given = list(node.input)
        bias = given.pop() if kind == "Conv" and len(given) == 9 else None
        own, sources = (given[:2], given[2:]) if kind == "Concat" else (given[-2:], given[:-2])
        inputs = [
            self.dequantize(sources[start : start + 3], f"{output}.input{start}", axis=0 if kind == "Conv" else 1)
            for start in range(0, len(sources), 3)
        ]
        if bias:
            scale = self.arrays[given[1]] * self.arrays[given[4]]
            inputs.append(self._multiplied_out(f"{output}.bias", self.arrays[bias], scale, np.zeros(()), 0))
        attributes = {
            name: value for name, value in attributes_of(node).items() if name not in ("opset", "channels_last")
        }
        self.quantize([self._add(kind, inputs, f"{output}.float", **attributes), *own], output)

    def _scaled_product(self, node: onnx.NodeProto) -> bool:
        """Restore the Mul that ends a dynamic quantizer's integer convolution or product, if it is one."""
        as_float, scales = (self.writers.get(name) for name in node.input)
        product = self.writers.get(as_float.input[0]) if as_float and as_float.op_type == "Cast" else None
        if not (product and scales and product.op_type in ("ConvInteger", "MatMulInteger")):
            return False
        kind = product.op_type.removesuffix("Integer")
        inputs = []
        for levels, zero in zip(product.input[:2], (*product.input[2:], "", ""), strict=False):
            if levels in self.arrays:
                scale = next(name for name in scales.input if name in self.arrays)
                inputs.append(
                    self.dequantize([levels, scale, zero], f"{node.output[0]}.kernel", 0 if kind == "Conv" else 1)
                )
            else:
                inputs.append(self.writers[levels].input[0])
        self._add(kind, inputs, node.output[0], **attributes_of(product))
        return True

    def restore(self, node: onnx.NodeProto) -> None:
        if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
            step = self.quantize if node.op_type == "QuantizeLinear" else self.dequantize
            step(node.input, node.output[0], attributes_of(node).get("axis", 1))
        elif node.op_type.startswith("QLinear"):
            self._in_levels(node)
        elif node.op_type != "Mul" or not self._scaled_product(node):
            self.nodes.append(node)


def is_quantized(graph: onnx.GraphProto) -> bool:
    return any(re.match("(Dynamic|De)?[Qq]uantizeLinear|QLinear", node.op_type) for node in graph.node)


def dequantize_graph(graph: onnx.GraphProto) -> int:
    """Restore a graph in place, and return how many kernels were multiplied out. Its operators must be in order."""
    restoring = _Restoring(graph)
    for node in graph.node:
        restoring.restore(node)
    set_nodes(graph, restoring.nodes)
    for output in graph.output:
        if output.type.tensor_type.elem_type in (TensorProto.INT8, TensorProto.UINT8):
            output.type.tensor_type.elem_type = TensorProto.FLOAT
    # Readers of a graph expect an activation right after its convolution.
    outputs = {output.name for output in graph.output}
    copies: dict[str, str] = {}
    for node in graph.node:
        node.input[:] = [copies.get(name, name) for name in node.input]
        if node.op_type == "Identity" and node.output[0] not in outputs:
            copies[node.output[0]] = node.input[0]
    drop_unused(graph)
    return restoring.kernels

"""Which tensors of a quantized ONNX graph lie on whole levels, and on which."""

import numpy as np
import onnx

from yolotiny.formats.onnx.editing import arrays_of

# What these make of quantized tensors is still quantized.
KEEP_LEVELS = {"MaxPool", "Concat", "Resize", "Slice", "Split", "Reshape", "Transpose", "Pad", "Identity"}


def dequantizers(graph: onnx.GraphProto) -> dict[str, onnx.NodeProto]:
    """Return for each such tensor the DequantizeLinear that its values come from: of several, the coarsest."""
    stored = arrays_of(graph)
    found: dict[str, onnx.NodeProto] = {}
    for node in graph.node:
        values = node.input if node.op_type == "Concat" else node.input[:1]
        if node.op_type == "DequantizeLinear":
            found[node.output[0]] = node
        elif node.op_type in KEEP_LEVELS and all(name in found for name in values):
            coarsest = max((found[name] for name in values), key=lambda one: np.max(stored[one.input[1]]))
            found |= dict.fromkeys(node.output, coarsest)
    return found


def integer_convolutions(graph: onnx.GraphProto) -> dict[str, tuple[onnx.NodeProto, onnx.NodeProto]]:
    """Name the convolutions whose input and kernel are both quantized, with the dequantizer of each of the two."""
    sources = dequantizers(graph)
    return {
        node.name: (sources[node.input[0]], sources[node.input[1]])
        for node in graph.node
        if node.op_type == "Conv" and all(name in sources for name in node.input[:2])
    }


def on_the_way_to_levels(graph: onnx.GraphProto) -> set[str]:
    """Name the tensors that are quantized before any convolution reads them. The heads are not among them."""
    names: set[str] = set()
    for node in reversed(graph.node):
        is_between = node.op_type not in ("Conv", "DequantizeLinear") and names.intersection(node.output)
        if node.op_type == "QuantizeLinear" or is_between:
            names.update(node.input)
    return names

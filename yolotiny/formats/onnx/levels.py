"""Which tensors of a quantized ONNX graph lie on whole levels, and on which."""

import numpy as np
import onnx

from yolotiny.formats.onnx.editing import add_constant, arrays_of, attributes_of, drop_unused, set_nodes

# What these make of quantized tensors is still quantized.
KEEP_LEVELS = {"MaxPool", "Concat", "Resize", "Slice", "Split", "Reshape", "Transpose", "Pad", "Identity"}
# The products are added to it in 32 bits.
_MOST_BIAS_LEVELS = 2**30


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


def _on_the_way_to_levels(graph: onnx.GraphProto) -> set[str]:
    """Name the tensors that are quantized before any convolution reads them. The heads are not among them."""
    names: set[str] = set()
    for node in reversed(graph.node):
        is_between = node.op_type not in ("Conv", "DequantizeLinear") and names.intersection(node.output)
        if node.op_type == "QuantizeLinear" or is_between:
            names.update(node.input)
    return names


def convolutions_between_quantizers(graph: onnx.GraphProto) -> dict[str, tuple[onnx.NodeProto, onnx.NodeProto]]:
    """Return those of the `integer_convolutions` whose results are quantized again, and so can stay in integers."""
    integers = integer_convolutions(graph)
    quantized_later = _on_the_way_to_levels(graph)
    return {
        node.name: integers[node.name]
        for node in graph.node
        if node.name in integers and node.output[0] in quantized_later
    }


def quantize_biases(graph: onnx.GraphProto) -> None:
    """Store the biases of convolutions between quantizers as int32, in place. ONNX Runtime before 1.21 needs that."""
    stored = arrays_of(graph)
    integers = convolutions_between_quantizers(graph)
    added = []
    for node in graph.node:
        if node.name not in integers or len(node.input) < 3:
            continue
        input_step, kernel_steps = (stored[source.input[1]] for source in integers[node.name])
        if input_step.size > 1 or node.input[2] not in stored:
            continue
        bias = stored[node.input[2]]
        steps = np.broadcast_to(input_step * kernel_steps.ravel(), bias.shape).astype(np.float32)
        if np.all(np.abs(bias) < _MOST_BIAS_LEVELS * steps):
            name = node.input[2] = f"{node.name}/whole_bias"
            parts = {"levels": np.rint(bias / steps).astype(np.int32), "steps": steps}
            sources = [add_constant(graph, f"{name}/{part}", values) for part, values in parts.items()]
            added.append(onnx.helper.make_node("DequantizeLinear", sources, [name], axis=0))
    set_nodes(graph, [*added, *graph.node])
    drop_unused(graph)


def store_kernels_as_floats(graph: onnx.GraphProto) -> None:
    """Replace each stored tensor of levels by its real values and a quantizer that gives those levels, in place."""
    stored = arrays_of(graph)
    added = []
    for node in graph.node:
        if node.op_type != "DequantizeLinear" or node.input[0] not in stored:
            continue
        levels, steps, zero_points = (stored[name] for name in node.input)
        axis = attributes_of(node).get("axis", 1)
        shape = [-1 if place == axis else 1 for place in range(levels.ndim)]
        values = (levels.astype(np.float32) - zero_points.reshape(shape)) * steps.reshape(shape)
        real = add_constant(graph, f"{node.output[0]}/real", values)
        node.input[0] = f"{node.output[0]}/levels"
        added.append(onnx.helper.make_node("QuantizeLinear", [real, *node.input[1:]], node.input[:1], axis=axis))
    set_nodes(graph, [*added, *graph.node])
    drop_unused(graph)

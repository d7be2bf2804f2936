"""Make an ONNX graph take uint8 pixels and give channels-last heads, which spares a runner two passes over them."""

import math

import numpy as np
import onnx
from onnx import TensorProto, helper

from yolotiny.formats.onnx.editing import (
    add_constant,
    arrays_of,
    attributes_of,
    drop_unused,
    rename_values,
    set_nodes,
)
from yolotiny.formats.onnx.levels import integer_convolutions
from yolotiny.formats.onnx.nodes import OnnxNodes, declare
from yolotiny.spec.spec import INPUT_NAME, Spec

_NORMALISED = "normalised_image"
# So many pixels are normalised at once. ONNX Runtime would start a new loop for each one's three values.
_RUN = 16
# So many pixels pass for one in the first convolution.
_GROUP = 4
_LAST = [0, 2, 3, 1]
_FIRST = [0, 3, 1, 2]


def _chain_from(graph: onnx.GraphProto, name: str, *kinds: str) -> list[onnx.NodeProto]:
    """Return the nodes that follow a tensor, each the only reader of the last. Empty unless they are of these kinds."""
    chain = []
    for kind in kinds:
        readers = [node for node in graph.node if name in node.input]
        if len(readers) != 1 or readers[0].op_type not in kind.split("|"):
            return []
        chain.append(readers[0])
        name = readers[0].output[0]
    return chain


def _on_groups(kernel: np.ndarray, stride: int, left: int) -> np.ndarray:
    """Return the kernel that reads three groups of pixels, and makes all the columns of the middle one."""
    filters, planes, height, width = kernel.shape
    starts = range(_GROUP - left, 2 * _GROUP - left, stride)
    shifted = np.concatenate([np.pad(kernel, [(0, 0)] * 3 + [(at, 3 * _GROUP - at - width)]) for at in starts])
    grouped = shifted.reshape(len(starts) * filters, planes, height, 3, _GROUP).transpose(0, 4, 1, 2, 3)
    return grouped.reshape(-1, _GROUP * planes, height, 3)


def _group_first_convolution(graph: onnx.GraphProto) -> bool:
    """Let an integer convolution read four pixels as one, with the same sums. Say whether the graph allowed that.

    ONNX Runtime's fast kernels need a multiple of four channels, and many filters.
    """
    start = ("QuantizeLinear", "DequantizeLinear", "Conv")
    ends = [("QuantizeLinear",), ("Relu|Clip", "QuantizeLinear")]
    chain = next(filter(None, (_chain_from(graph, _NORMALISED, *start, *end) for end in ends)), None)
    if chain is None or chain[2].name not in (integers := integer_convolutions(graph)):
        return False
    conv, quantize = chain[2], chain[-1]
    stored = arrays_of(graph)
    weights = integers[conv.name][1]
    kernel = stored[weights.input[0]]
    settings = attributes_of(conv)
    down, across = settings.get("strides", (1, 1))
    top, left, bottom, right = settings.get("pads", (0, 0, 0, 0))
    is_plain = settings.get("group", 1) == 1 and set(settings.get("dilations", [1])) == {1}
    # The output must have one column for each `across` of the input's, and no window may reach past the next group.
    covers = 0 < kernel.shape[3] - left - right <= across and kernel.shape[3] - left <= _GROUP
    has_one_range = all(stored[node.input[1]].size == 1 for node in (chain[0], quantize))
    if not (is_plain and covers and has_one_range and left <= _GROUP and not _GROUP % across):
        return False
    columns = _GROUP // across
    weights.input[0] = add_constant(graph, f"{conv.name}/grouped", _on_groups(kernel, across, left))
    for node, place in [(weights, 1), (weights, 2), (conv, 2)]:
        if len(node.input) > place and stored[name := node.input[place]].ndim:
            node.input[place] = add_constant(graph, f"{name}/grouped", np.tile(stored[name], columns))
    del conv.attribute[:]
    conv.attribute.extend(
        [helper.make_attribute("strides", [down, 1]), helper.make_attribute("pads", [top, 1, bottom, 1])]
    )
    nodes = OnnxNodes("ungrouped_")
    levels, quantize.output[0] = quantize.output[0], f"{conv.name}/grouped_levels"
    x = nodes.node("Transpose", quantize.output[0], perm=_LAST)
    nodes.node("Transpose", nodes.node("Reshape", x, nodes.integers(0, 0, -1, len(kernel))), name=levels, perm=_FIRST)
    after = list(graph.node).index(quantize) + 1
    set_nodes(graph, [*graph.node[:after], *nodes.nodes, *graph.node[after:]])
    graph.initializer.extend(nodes.constants)
    return True


def take_pixels(model: onnx.ModelProto, spec: Spec) -> None:
    """Change a graph in place. With `canvases` in the spec, its height and width are free."""
    graph = model.graph
    steps = spec.preprocessing
    heads = spec.heads.names if spec.heads else []
    rename_values(graph, {INPUT_NAME: _NORMALISED} | {name: f"{name}/channels_first" for name in heads})
    run = math.gcd(_RUN, steps.width, spec.size_step)
    group = _GROUP if not run % _GROUP and _group_first_convolution(graph) else 1
    before = OnnxNodes("pixels_")
    mean, divisor = (np.tile(values, run) if np.ptp(values) else values[0] for values in steps.mean_and_divisor)
    x = before.node("Reshape", INPUT_NAME, before.integers(0, 0, -1, run * steps.planes))
    x = before.node("Cast", x, to=TensorProto.FLOAT)
    x = before.node("Sub", x, before.constant(mean)) if np.any(mean) else x
    x = before.node("Mul", x, before.constant(1 / divisor))
    x = before.node("Reshape", x, before.integers(0, 0, -1, group * steps.planes))
    before.node("Transpose", x, name=_NORMALISED, perm=_FIRST)
    after = [helper.make_node("Transpose", [f"{name}/channels_first"], [name], perm=_LAST) for name in heads]
    set_nodes(graph, [*before.nodes, *graph.node, *after])
    graph.initializer.extend(before.constants)
    sides = ["height", "width"] if steps.canvases else [steps.height, steps.width]
    del graph.input[:]
    graph.input.append(declare(INPUT_NAME, [1, *sides, steps.planes], TensorProto.UINT8))
    for name, output in zip(heads, graph.output, strict=False):
        _, channels, *grid = (side.dim_value for side in output.type.tensor_type.shape.dim)
        output.CopyFrom(
            declare(name, [1, *([f"{name}_rows", f"{name}_columns"] if steps.canvases else grid), channels])
        )
    drop_unused(graph)

"""Find the few tensors whose quantization does most of the harm, and leave those in float."""

from collections.abc import Collection, Sequence

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from yolotiny.formats.onnx.nodes import declare
from yolotiny.optimizing.quantization.calibration_runs import calibration_session
from yolotiny.spec.spec import INPUT_NAME, Model

# What these make of quantized tensors is still quantized.
_KEEP_LEVELS = {"MaxPool", "Concat", "Resize", "Slice", "Split", "Reshape", "Transpose", "Pad"}


def _with_float_twins(quantized: onnx.ModelProto, model: Model) -> tuple[onnx.ModelProto, dict[str, str]]:
    """Return a copy that also holds the float kernels, and for each dequantized tensor the name of its float twin."""
    copy = onnx.ModelProto()
    copy.CopyFrom(quantized)
    makers = {node.output[0]: node for node in copy.graph.node}
    kernels = {block.name: block.kernel for block in model.network.live_blocks}
    twins = {}
    for node in copy.graph.node:
        if node.op_type == "DequantizeLinear" and node.input[0] in makers:
            twins[node.output[0]] = makers[node.input[0]].input[0]
        elif node.op_type == "Conv" and node.input[1] in makers:
            twins[node.input[1]] = name = f"{node.name}.float"
            copy.graph.initializer.append(numpy_helper.from_array(model.weights[kernels[node.name]], name))
    return copy, twins


def _with_switches(quantized: onnx.ModelProto, model: Model) -> tuple[onnx.ModelProto, list[str]]:
    """Return a copy with a further input for each quantized tensor, which says whether to take it or its twin."""
    copy, twins = _with_float_twins(quantized, model)
    nodes = []
    for node in copy.graph.node:
        nodes.append(node)
        if (name := node.output[0]) in twins:
            node.output[0] = f"{name}.rounded"
            nodes.append(helper.make_node("Where", [f"{name}.on", node.output[0], twins[name]], [name]))
            copy.graph.input.append(declare(f"{name}.on", [], TensorProto.BOOL))
    del copy.graph.node[:]
    copy.graph.node.extend(nodes)
    return copy, list(twins)


def most_sensitive(quantized: onnx.ModelProto, model: Model, inputs: Sequence[np.ndarray]) -> list[str]:
    """List the quantized tensors, first the one that alone moves the detections most. `model` has its norms folded."""
    switched, names = _with_switches(quantized, model)
    session = calibration_session(switched)
    errors = dict.fromkeys(names, 0.0)
    for image in inputs:
        all_float = {INPUT_NAME: image} | {f"{name}.on": np.array(False) for name in names}
        exact = session.run(None, all_float)
        costs = [head.layer.curvature(output) for head, output in zip(model.network.heads, exact, strict=True)]
        for name in names:
            moved = session.run(None, all_float | {f"{name}.on": np.array(True)})
            for cost, before, after in zip(costs, exact, moved, strict=True):
                errors[name] += float((cost * np.square(after - before)).sum())
    return sorted(names, key=errors.__getitem__, reverse=True)


def in_float(quantized: onnx.ModelProto, model: Model, tensors: Collection[str]) -> onnx.ModelProto:
    """Return a copy in which these tensors are not quantized. The layers that read them then compute in float."""
    copy, twins = _with_float_twins(quantized, model)
    graph = copy.graph
    needed = {output.name for output in graph.output}
    nodes = []
    for node in reversed(graph.node):
        if needed.intersection(node.output):
            node.input[:] = [_float_name(name, twins, tensors) for name in node.input]
            needed.update(node.input)
            nodes.append(node)
    constants = [tensor for tensor in graph.initializer if tensor.name in needed]
    del graph.node[:], graph.initializer[:]
    graph.node.extend(reversed(nodes))
    graph.initializer.extend(constants)
    return copy


def _float_name(name: str, twins: dict[str, str], tensors: Collection[str]) -> str:
    # A tensor may be quantized twice in a row.
    while name in tensors:
        name = twins[name]
    return name


def float_share(quantized: onnx.ModelProto, model: Model) -> float:
    """Return the share of the FLOPs that is done in float: in convolutions whose input or kernel is not quantized."""
    on_levels: set[str] = set()
    in_integers: set[str] = set()
    for node in quantized.graph.node:
        values = node.input if node.op_type == "Concat" else node.input[:1]
        if node.op_type == "DequantizeLinear" or (node.op_type in _KEEP_LEVELS and on_levels.issuperset(values)):
            on_levels.update(node.output)
        elif node.op_type == "Conv" and on_levels.issuperset(node.input[:2]):
            in_integers.add(node.name)
    network = model.network
    blocks = [block for block in network.live_blocks if block.name not in in_integers]
    return network.flops(*model.spec.size, blocks) / network.flops(*model.spec.size)

"""Find the few tensors whose quantization does most of the harm, and leave those in float."""

from collections.abc import Callable, Collection, Sequence

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from yolotiny.boxes import iou
from yolotiny.formats.onnx.editing import drop_unused
from yolotiny.formats.onnx.nodes import declare
from yolotiny.optimizing.quantization.convolutions import convolutions_of
from yolotiny.runtimes.machine import usable_cores
from yolotiny.runtimes.onnxruntime_session import open_onnx
from yolotiny.spec.layout import Layout, Named, ScoredBoxes, part_of
from yolotiny.spec.raw_heads import HeadLayout
from yolotiny.spec.spec import INPUT_NAME

_BEST_BOXES = 50
_LEAST_SCORE = 0.01


def _with_float_twins(quantized: onnx.ModelProto, model: onnx.ModelProto) -> tuple[onnx.ModelProto, dict[str, str]]:
    """Return a copy that also holds the float kernels, and for each dequantized tensor the name of its float twin."""
    copy = onnx.ModelProto()
    copy.CopyFrom(quantized)
    makers = {node.output[0]: node for node in copy.graph.node}
    kernels = {one.name: one.kernel for one in convolutions_of(model)}
    twins = {}
    for node in copy.graph.node:
        if node.op_type == "DequantizeLinear" and node.input[0] in makers:
            twins[node.output[0]] = makers[node.input[0]].input[0]
        elif node.op_type == "Conv" and node.input[1] in makers and node.name in kernels:
            twins[node.input[1]] = name = f"{node.name}.float"
            copy.graph.initializer.append(numpy_helper.from_array(kernels[node.name], name))
    return copy, twins


def _with_switches(quantized: onnx.ModelProto, model: onnx.ModelProto) -> tuple[onnx.ModelProto, list[str]]:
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


def _harm(layout: Layout, exact: Named) -> Callable[[Named], float]:
    """Return the measure of how far other outputs for the same image move its detections."""
    if isinstance(layout, HeadLayout):
        costs = {name: head.layer.curvature(exact[name]) for name, head in zip(layout.names, layout.heads, strict=True)}
        return lambda moved: sum(
            float((cost * np.square(moved[name] - exact[name])).sum()) for name, cost in costs.items()
        )

    def best(outputs: Named, count: int) -> ScoredBoxes:
        found = layout.read(outputs, _LEAST_SCORE)
        return part_of(found, np.argsort(-found[1])[:count])

    boxes, scores, class_ids = best(exact, _BEST_BOXES)

    def harm(moved: Named) -> float:
        # A graph may list its rows in another order each time, so each box is held to the one most like it.
        found = best(moved, 10 * _BEST_BOXES)
        likeness = iou(boxes[:, None], found[0]) * (class_ids[:, None] == found[2]) - np.abs(scores[:, None] - found[1])
        return float(scores @ np.square(1 - likeness.max(1, initial=0)))

    return harm


def most_sensitive(
    quantized: onnx.ModelProto, model: onnx.ModelProto, layout: Layout, inputs: Sequence[np.ndarray]
) -> list[str]:
    """List the quantized tensors, first the one that alone moves the detections most. `model` is the float graph."""
    switched, names = _with_switches(quantized, model)
    session = open_onnx(switched.SerializeToString(), usable_cores())
    outputs = [output.name for output in model.graph.output]

    def run(image: np.ndarray, switched_on: str | None) -> Named:
        switches = {f"{name}.on": np.array(name == switched_on) for name in names}
        return dict(zip(outputs, session.run(outputs, {INPUT_NAME: image} | switches), strict=True))

    errors = dict.fromkeys(names, 0.0)
    for image in inputs:
        harm = _harm(layout, run(image, None))
        for name in names:
            errors[name] += harm(run(image, name))
    return sorted(names, key=errors.__getitem__, reverse=True)


def in_float(quantized: onnx.ModelProto, model: onnx.ModelProto, tensors: Collection[str]) -> onnx.ModelProto:
    """Return a copy in which these tensors are not quantized. The layers that read them then compute in float."""
    copy, twins = _with_float_twins(quantized, model)
    for node in copy.graph.node:
        node.input[:] = [_float_name(name, twins, tensors) for name in node.input]
    drop_unused(copy.graph)
    return copy


def _float_name(name: str, twins: dict[str, str], tensors: Collection[str]) -> str:
    # A tensor may be quantized twice in a row.
    while name in tensors:
        name = twins[name]
    return name

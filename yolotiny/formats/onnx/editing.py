"""Small edits to an ONNX graph, in place."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from yolotiny.formats.onnx.graphs import Operator, nested_graphs, stored_tensors


def arrays_of(graph: onnx.GraphProto) -> dict[str, np.ndarray]:
    """Return the values of its initializers and Constants."""
    return {name: numpy_helper.to_array(tensor) for name, tensor in stored_tensors(graph)}


def attributes_of(node: onnx.NodeProto) -> dict[str, Any]:
    return Operator(0, node).attributes


def add_constant(graph: onnx.GraphProto, name: str, values: np.ndarray) -> str:
    graph.initializer.append(numpy_helper.from_array(values, name))
    return name


def set_nodes(graph: onnx.GraphProto, nodes: Iterable[onnx.NodeProto]) -> None:
    """Replace its operators. The new ones may be among the old."""
    kept = list(map(copy.deepcopy, nodes))
    del graph.node[:], graph.value_info[:]
    graph.node.extend(kept)


def rename_values(graph: onnx.GraphProto, names: Mapping[str, str]) -> None:
    """Rename values wherever they are written or read, in branches too."""
    for one in nested_graphs(graph):
        for node in one.node:
            node.input[:] = [names.get(name, name) for name in node.input]
            node.output[:] = [names.get(name, name) for name in node.output]
        listed: list[Any] = [*one.input, *one.output, *one.initializer]
        for value in listed:
            value.name = names.get(value.name, value.name)


def drop_unused(graph: onnx.GraphProto) -> None:
    """Remove the operators and the tensors that no output depends on. The operators must be in running order."""
    needed = {output.name for output in graph.output}
    nodes = []
    for node in reversed(graph.node):
        if needed.intersection(node.output):
            needed.update(Operator(0, node).reads)
            nodes.append(node)
    set_nodes(graph, reversed(nodes))
    # Older files list their weights among the inputs too.
    stored = {tensor.name for tensor in graph.initializer}
    for listed, is_kept in ((graph.initializer, needed.__contains__), (graph.input, lambda name: name not in stored)):
        for place in reversed(range(len(listed))):
            if not is_kept(listed[place].name):
                del listed[place]


def after_convolutions(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """Return the operators that lead to no convolution of the network: a decoding, or a DETR's decoder."""
    kernels = arrays_of(graph)
    needed: set[str] = set()
    after = []
    for node in reversed(graph.node):
        kernel = kernels.get(node.input[1]) if node.op_type == "Conv" else None
        # The single filter that sums a side's bins counts up, and is a part of the decoding.
        is_convolution = kernel is not None and not (
            len(kernel) == 1 and np.allclose(np.diff(kernel.ravel()), 1, atol=0.2)
        )
        if is_convolution or needed.intersection(node.output):
            needed.update(node.input)
        else:
            after.append(node)
    return after

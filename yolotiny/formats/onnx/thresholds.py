"""The score thresholds inside a graph that selects its own boxes."""

from collections.abc import Iterator

import numpy as np
import onnx

from yolotiny.arrays import tidy
from yolotiny.formats.onnx.editing import add_constant, arrays_of

_NMS = "NonMaxSuppression"
_DROPPING = (_NMS, "NonZero", "Compress")
_COMPARING = ("Greater", "GreaterOrEqual", "Less", "LessOrEqual")
# A smaller number that something is compared with guards a logarithm or a division.
_LEAST_THRESHOLD = 0.001
_NEXT_TO_NOTHING = 1e-7
_BOXES_OF_A_CLASS = 30


def _thresholds(graph: onnx.GraphProto) -> Iterator[tuple[onnx.NodeProto, int, float]]:
    """Yield each operator after the last weights that holds scores to a fixed number, with its place and its value."""
    arrays = arrays_of(graph)
    if not any(node.op_type in _DROPPING for node in graph.node):
        return
    for node in reversed(graph.node):
        places = {_NMS: (4,), **dict.fromkeys(_COMPARING, (0, 1))}.get(node.op_type, ())
        for place, name in enumerate(node.input):
            if (
                place in places
                and name in arrays
                and arrays[name].size == 1
                and _LEAST_THRESHOLD <= arrays[name].item() < 1
            ):
                yield node, place, tidy(arrays[name].item())
        if node.op_type == "Conv":
            return


def built_in_score(model: onnx.ModelProto) -> float:
    """Return the score at which a graph drops boxes."""
    return max((value for _, _, value in _thresholds(model.graph)), default=0)


def revealing_graph(data: bytes) -> bytes:
    """Return a graph that shows its best boxes however low they score. Without any, no check of them could fail."""
    model = onnx.load_from_string(data)
    graph = model.graph
    lowest = add_constant(graph, "revealing.score", np.array([_NEXT_TO_NOTHING], np.float32))
    most = add_constant(graph, "revealing.count", np.array([_BOXES_OF_A_CLASS], np.int64))
    for node, place, _ in list(_thresholds(graph)):
        node.input[place] = lowest
    for node in graph.node:
        if node.op_type == _NMS and node.input[2:]:
            node.input[2] = most
    return model.SerializeToString()

"""Wrap a raw-heads ONNX model for a GPU, so that bytes go to the card and few cells come back."""

import numpy as np
import onnx
from onnx import TensorProto

from yolotiny.bundle.names import INPUT_NAME
from yolotiny.exporting.onnx_writer import OnnxNodes, declare
from yolotiny.model.settings import Settings

PIXELS = "pixels"
FLOOR = "objectness_floor"


def wrap_for_card(model: onnx.ModelProto, settings: Settings) -> onnx.ModelProto:
    """Change `model` to take uint8 [N, H, W, C] and a raw objectness floor.

    It then puts out the cells above the floor: their places [2, M], as the image's number and the cell's, and their
    values [M, 5 + classes]. Cells are numbered through the heads, and in each by anchor, row and column.
    """
    network = settings.network
    before = OnnxNodes("before_")
    before.normalised(PIXELS, settings.preprocessing, name=INPUT_NAME)
    after = OnnxNodes("after_")
    tables = []
    for name, head in zip(network.head_names, network.heads, strict=True):
        by_anchor = after.node("Reshape", name, after.integers(0, len(head.anchors), 5 + network.classes, -1))
        cells_first = after.node("Transpose", by_anchor, perm=[0, 1, 3, 2])
        tables.append(after.node("Reshape", cells_first, after.integers(0, -1, 5 + network.classes)))
    table = after.node("Concat", *tables, axis=1)
    objectness = after.node("Gather", table, after.constant(4, np.int64), axis=2)
    places = after.node("NonZero", after.node("Greater", objectness, FLOOR), name="places")
    after.node("GatherND", table, after.node("Transpose", places), name="values")
    graph = model.graph
    nodes = [*before.nodes, *graph.node, *after.nodes]
    del graph.node[:], graph.input[:], graph.output[:]
    graph.node.extend(nodes)
    graph.initializer.extend([*before.constants, *after.constants])
    graph.input.append(declare(PIXELS, ["batch", "height", "width", network.planes], TensorProto.UINT8))
    graph.input.append(declare(FLOOR, [1]))
    graph.output.append(declare("places", [2, "cells"], TensorProto.INT64))
    graph.output.append(declare("values", ["cells", 5 + network.classes]))
    return model

"""Wrap a raw-heads ONNX model for a GPU, so that images are sent as uint8 and only likely rows are copied back."""

import onnx
from onnx import TensorProto

from yolotiny.formats.onnx.arrays import OnnxArrays
from yolotiny.formats.onnx.nodes import OnnxNodes, declare
from yolotiny.spec.heads.head import RowValues
from yolotiny.spec.preprocessing import Preprocessing
from yolotiny.spec.raw_heads import HeadLayout
from yolotiny.spec.spec import INPUT_NAME

PIXELS = "pixels"
FLOOR = "floor"


def wrap_for_gpu(model: onnx.ModelProto, heads: HeadLayout, steps: Preprocessing) -> onnx.ModelProto:
    """Change `model` to take uint8 [N, H, W, C], and the floor for its heads' bound.

    It then puts out the rows above the floor: their places [2, M], as the image's number and the row's, and their
    values [M, row width]. Rows are numbered through the heads, and in each by their cell and then within it.
    """
    before = OnnxNodes("before_")
    before.normalised(PIXELS, steps, name=INPUT_NAME)
    after = OnnxNodes("after_")
    ops = OnnxArrays(after)
    tables = []
    bounds = []
    for name, placed in zip(heads.names, heads.heads, strict=True):
        head = placed.layer
        tables.append(ops.rows(ops.array(name), head.rows_per_cell, head.row_width))
        bounds.append(head.bound(ops, RowValues(ops, head, tables[-1])))
    row_width = heads.first_head.row_width
    table = ops.table(tables, row_width).name
    above = ops.table(bounds, 1).reshaped(0, -1).apply("Greater", FLOOR)
    places = after.node("NonZero", above.name, name="places")
    after.node("GatherND", table, after.node("Transpose", places), name="values")
    graph = model.graph
    nodes = [*before.nodes, *graph.node, *after.nodes]
    del graph.node[:], graph.input[:], graph.output[:]
    graph.node.extend(nodes)
    graph.initializer.extend([*before.constants, *after.constants])
    graph.input.append(declare(PIXELS, ["batch", "height", "width", steps.planes], TensorProto.UINT8))
    graph.input.append(declare(FLOOR, [1]))
    graph.output.append(declare("places", [2, "cells"], TensorProto.INT64))
    graph.output.append(declare("values", ["cells", row_width]))
    return model

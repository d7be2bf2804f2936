"""An ONNX model from uint8 pixels to final boxes, in standard operators."""

import numpy as np
import onnx
from onnx import TensorProto, helper

from yolotiny.bundle.manifest import INPUT_NAME
from yolotiny.exporting.onnx_writer import OnnxGraph, declare
from yolotiny.model.layers import Head
from yolotiny.model.numpy_ops import Arrays
from yolotiny.model.preprocessing import GREY_WEIGHTS, Preprocessing
from yolotiny.model.settings import Settings
from yolotiny.model.walk import walk

SCORE_CONSTANT = "score_threshold"


def _normalise(g: OnnxGraph, steps: Preprocessing) -> str:
    x = g.node("Cast", g.node("Transpose", INPUT_NAME, perm=[0, 3, 1, 2]), to=TensorProto.FLOAT)
    if steps.planes == 1:
        grey = g.node("ReduceSum", g.node("Mul", x, g.constant(np.reshape(GREY_WEIGHTS, (3, 1, 1)))), g.integers(1))
        x = g.node("Floor", g.add(grey, g.constant(0.5)))
    elif steps.channels == "bgr":
        x = g.node("Gather", x, g.integers(2, 1, 0), axis=1)
    mean, divisor = (g.constant(values.reshape(-1, 1, 1)) for values in steps.mean_and_divisor)
    return g.node("Div", g.node("Sub", x, mean), divisor)


def _decode(g: OnnxGraph, output: str, head: Head) -> tuple[str, str]:
    """Return boxes [N, cells, 4] and scores [N, cells, classes]."""
    classes = head.yolo.classes
    scale = head.yolo.scale_xy
    cells = g.node("Transpose", output, perm=[0, 2, 3, 1])
    cells = g.node("Reshape", cells, g.integers(0, 0, 0, len(head.anchors), 5 + classes))
    # Counting up a tensor of ones gives each cell's column and row at any input size.
    one = helper.make_tensor("one", TensorProto.FLOAT, [1], [1])
    ones = g.node("ConstantOfShape", g.node("Shape", g.part(cells, 4, 0, 1)), value=one)
    grid = g.node(
        "Concat", *(g.node("CumSum", ones, g.constant(axis, np.int64), exclusive=1) for axis in (2, 1)), axis=4
    )
    within = g.node("Mul", g.node("Sigmoid", g.part(cells, 4, 0, 2)), g.constant(scale))
    centre = g.node("Mul", g.add(g.add(within, g.constant((1 - scale) / 2)), grid), g.constant(head.stride))
    half = g.node("Mul", g.node("Exp", g.part(cells, 4, 2, 4)), g.constant(np.array(head.anchors) / 2))
    boxes = g.node("Concat", g.node("Sub", centre, half), g.add(centre, half), axis=4)
    scores = g.node(
        "Mul", g.node("Sigmoid", g.part(cells, 4, 4, 5)), g.node("Sigmoid", g.part(cells, 4, 5, 5 + classes))
    )
    return g.node("Reshape", boxes, g.integers(0, -1, 4)), g.node("Reshape", scores, g.integers(0, -1, classes))


def _suppress(g: OnnxGraph, boxes: str, scores: str, settings: Settings) -> tuple[str, str]:
    """Return each image's best scores [N, K], and their places in its class-by-cell table."""
    most = settings.max_boxes
    limits = g.integers(most), g.constant([settings.nms]), g.constant([settings.score], name=SCORE_CONSTANT)
    kept = g.node("NonMaxSuppression", boxes, scores, *limits)
    # NMS gives one list for the whole batch. Writing it into a table of zeros separates the images again.
    zeros = g.node("ConstantOfShape", g.node("Shape", scores))
    table = g.node("Reshape", g.node("ScatterND", zeros, kept, g.node("GatherND", scores, kept)), g.integers(0, -1))
    padded = g.node("Pad", table, g.integers(0, 0, 0, most))
    g.nodes.append(helper.make_node("TopK", [padded, g.integers(most)], ["scores", "places"], "best", axis=1))
    return "scores", "places"


def build_end_to_end(settings: Settings, arrays: Arrays) -> onnx.ModelProto:
    g = OnnxGraph(arrays)
    network = settings.network
    most = settings.max_boxes
    outputs = walk(network, g, _normalise(g, settings.preprocessing))
    decoded = [_decode(g, output, head) for output, head in zip(outputs, network.heads, strict=True)]
    boxes = g.concat([box for box, _ in decoded])
    scores = g.node("Transpose", g.concat([score for _, score in decoded]), perm=[0, 2, 1])
    best, places = _suppress(g, boxes, scores, settings)
    found = g.node("Greater", best, g.constant(0))
    cell_count = g.node("Gather", g.node("Shape", scores), g.integers(2))
    class_ids = g.node("Where", found, g.node("Div", places, cell_count), g.integers(-1))
    g.node("Cast", class_ids, to=TensorProto.INT32, name="class_ids")
    g.node("ReduceSum", g.node("Cast", found, to=TensorProto.INT32), g.integers(1), keepdims=0, name="counts")
    cells = g.node("Unsqueeze", g.node("Mod", places, cell_count), g.integers(2))
    picked = g.node("GatherElements", boxes, g.node("Expand", cells, g.integers(1, 1, 4)), axis=1)
    sides = g.node("Cast", g.node("Gather", g.node("Shape", INPUT_NAME), g.integers(2, 1, 2, 1)), to=TensorProto.FLOAT)
    clipped = g.node("Min", g.relu(picked), sides)
    g.node("Where", g.node("Unsqueeze", found, g.integers(2)), clipped, g.constant(0), name="boxes")
    return g.model(
        [declare(INPUT_NAME, ["batch", "height", "width", 3], TensorProto.UINT8)],
        [
            declare("boxes", ["batch", most, 4]),
            declare("scores", ["batch", most]),
            declare("class_ids", ["batch", most], TensorProto.INT32),
            declare("counts", ["batch"], TensorProto.INT32),
        ],
    )

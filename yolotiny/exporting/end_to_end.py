"""Decoding and suppression in standard ONNX operators, and a model from uint8 pixels to final boxes."""

import numpy as np
import onnx
from onnx import TensorProto, helper

from yolotiny.bundle.names import CLASS_SCORES_CONSTANT
from yolotiny.exporting.onnx_writer import OnnxLayers
from yolotiny.formats.onnx.arrays import OnnxArrays
from yolotiny.formats.onnx.nodes import OnnxNodes, declare
from yolotiny.network.model import Model
from yolotiny.network.network import Network
from yolotiny.network.walk import walk
from yolotiny.spec.heads.in_graphs import decode_in_graph
from yolotiny.spec.preprocessing import GREY_WEIGHTS, Channels, Preprocessing
from yolotiny.spec.spec import INPUT_NAME, Spec

SCORE_CONSTANT = "score_threshold"


def _from_rgb(graph: OnnxLayers, steps: Preprocessing) -> str:
    x = graph.node("Cast", graph.node("Transpose", INPUT_NAME, perm=[0, 3, 1, 2]), to=TensorProto.FLOAT)
    if steps.planes == 1:
        weighted = graph.multiply(x, graph.constant(np.reshape(GREY_WEIGHTS, (3, 1, 1))))
        grey = graph.node("ReduceSum", weighted, graph.integers(1))
        x = graph.node("Floor", graph.add(grey, graph.constant(0.5)))
    elif steps.channels == Channels.BGR:
        x = graph.node("Gather", x, graph.integers(2, 1, 0), axis=1)
    return graph.standardised(x, steps)


def add_decoding(
    graph: OnnxLayers, outputs: list[str], network: Network, size: tuple[int, int] | None = None
) -> tuple[str, str]:
    """Return boxes [N, rows, 4] and scores [N, rows, classes] for the raw heads of a free or a fixed size."""
    ops = OnnxArrays(graph)
    boxes, scores = decode_in_graph(ops, network.heads, list(map(ops.array, outputs)), size)
    return boxes.name, scores.name


def _best_class_only(graph: OnnxNodes, scores: str) -> str:
    """Set all but each row's best score to zero."""
    ops = OnnxArrays(graph)
    best = ops.largest(ops.array(scores)).name
    return graph.node("Where", graph.node("Less", scores, best), graph.constant(0), scores)


def _suppress(graph: OnnxNodes, boxes: str, scores: str, spec: Spec) -> tuple[str, str]:
    """Return each image's best scores [N, K], and their places in its class-by-cell table."""
    most = spec.max_boxes
    lowest = graph.constant([spec.lowest_score], name=SCORE_CONSTANT)
    limits = graph.integers(most), graph.constant([spec.nms]), lowest
    kept = graph.node("NonMaxSuppression", boxes, scores, *limits)
    # NMS gives one list for the whole batch. Writing it into a table of zeros separates the images again.
    zeros = graph.node("ConstantOfShape", graph.node("Shape", scores))
    table = graph.node("ScatterND", zeros, kept, graph.node("GatherND", scores, kept))
    padded = graph.node("Pad", graph.node("Reshape", table, graph.integers(0, -1)), graph.integers(0, 0, 0, most))
    graph.nodes.append(helper.make_node("TopK", [padded, graph.integers(most)], ["scores", "places"], "best", axis=1))
    return "scores", "places"


def add_suppression(
    graph: OnnxNodes, decoded: tuple[str, str], spec: Spec, sides: str, batch: int | str = "batch"
) -> list[onnx.ValueInfoProto]:
    """Add NMS, clip the boxes to `sides`, and return the four outputs. This needs opset 13."""
    clipped = graph.node("Min", graph.node("Relu", decoded[0]), sides)
    by_row = decoded[1] if spec.multilabel else _best_class_only(graph, decoded[1])
    if spec.class_scores:
        passing = graph.node("Greater", by_row, graph.constant(spec.floors, name=CLASS_SCORES_CONSTANT))
        by_row = graph.node("Where", passing, by_row, graph.constant(0))
    scores = graph.node("Transpose", by_row, perm=[0, 2, 1])
    best, places = _suppress(graph, clipped if spec.clip_before_nms else decoded[0], scores, spec)
    found = graph.node("Greater", best, graph.constant(0))
    cell_count = graph.node("Gather", graph.node("Shape", scores), graph.integers(2))
    classes = graph.node("Div", places, cell_count)
    class_ids = graph.node("Where", found, classes, graph.integers(-1))
    graph.node("Cast", class_ids, to=TensorProto.INT32, name="class_ids")
    graph.node(
        "ReduceSum", graph.node("Cast", found, to=TensorProto.INT32), graph.integers(1), keepdims=0, name="counts"
    )
    # TensorRT has Mod only from 8.5.
    remainders = graph.node("Sub", places, graph.node("Mul", classes, cell_count))
    cells = graph.node("Unsqueeze", remainders, graph.integers(2))
    picked = graph.node("GatherElements", clipped, graph.node("Expand", cells, graph.integers(1, 1, 4)), axis=1)
    graph.node("Where", graph.node("Unsqueeze", found, graph.integers(2)), picked, graph.constant(0), name="boxes")
    return [
        declare("boxes", [batch, spec.max_boxes, 4]),
        declare("scores", [batch, spec.max_boxes]),
        declare("class_ids", [batch, spec.max_boxes], TensorProto.INT32),
        declare("counts", [batch], TensorProto.INT32),
    ]


def build_end_to_end(model: Model) -> onnx.ModelProto:
    """Return the model from uint8 RGB pixels of any size to final boxes."""
    graph = OnnxLayers(model.weights)
    heads = walk(model.network, graph, _from_rgb(graph, model.spec.preprocessing))
    sides = graph.node("Gather", graph.node("Shape", INPUT_NAME), graph.integers(2, 1, 2, 1))
    outputs = add_suppression(
        graph,
        add_decoding(graph, heads, model.network),
        model.spec,
        graph.node("Cast", sides, to=TensorProto.FLOAT),
    )
    return graph.model([declare(INPUT_NAME, ["batch", "height", "width", 3], TensorProto.UINT8)], outputs)

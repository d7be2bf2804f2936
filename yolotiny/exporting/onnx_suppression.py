"""A model's rule for boxes in standard ONNX operators: thresholds, NMS and the limit on boxes."""

import numpy as np
import onnx
from onnx import TensorProto, helper

from yolotiny.bundle.names import CLASS_SCORES_CONSTANT
from yolotiny.formats.onnx.arrays import OnnxArrays
from yolotiny.formats.onnx.nodes import OnnxNodes, declare
from yolotiny.spec.box_rules import LEAST_DIVISOR, MATRIX_CANDIDATES
from yolotiny.spec.spec import NO_NMS, Spec

SCORE_CONSTANT = "score_threshold"


def _only_where(graph: OnnxNodes, wanted: str, values: str) -> str:
    return graph.node("Where", wanted, values, graph.constant(0))


def _largest(graph: OnnxNodes, x: str) -> str:
    ops = OnnxArrays(graph)
    return ops.largest(ops.array(x)).name


def _best_class_only(graph: OnnxNodes, scores: str) -> str:
    """Set all but each row's best score to zero."""
    return graph.node("Where", graph.node("Less", scores, _largest(graph, scores)), graph.constant(0), scores)


def _top_k(graph: OnnxNodes, table: str, count: str, names: tuple[str, str]) -> tuple[str, str]:
    graph.nodes.append(helper.make_node("TopK", [table, count], names, f"best_{names[0]}", axis=1))
    return names


def _class_and_cell(graph: OnnxNodes, places: str, cell_count: str) -> tuple[str, str]:
    """Turn places in a class-by-cell table into the class and the cell of each."""
    classes = graph.node("Div", places, cell_count)
    # TensorRT has Mod only from 8.5.
    return classes, graph.node("Sub", places, graph.node("Mul", classes, cell_count))


def _boxes_at(graph: OnnxNodes, boxes: str, cells: str) -> str:
    each_side = graph.node("Expand", graph.node("Unsqueeze", cells, graph.integers(2)), graph.integers(1, 1, 4))
    return graph.node("GatherElements", boxes, each_side, axis=1)


def _flat(graph: OnnxNodes, table: str) -> str:
    return graph.node("Reshape", table, graph.integers(0, -1))


def _kept_by_nms(graph: OnnxNodes, boxes: str, by_row: str, lowest: str, spec: Spec) -> str:
    """Return each image's class-by-cell table of scores, flat, with zero for each that NMS drops."""
    is_agnostic = spec.rule.agnostic and spec.nms < NO_NMS
    scores = graph.node("Transpose", _largest(graph, by_row) if is_agnostic else by_row, perm=[0, 2, 1])
    limits = graph.integers(spec.max_boxes), graph.constant([spec.nms]), lowest
    kept = graph.node("NonMaxSuppression", boxes, scores, *limits)
    # NMS gives one list for the whole batch. Writing it into a table of zeros separates the images again.
    zeros = graph.node("ConstantOfShape", graph.node("Shape", scores))
    table = graph.node("ScatterND", zeros, kept, graph.node("GatherND", scores, kept))
    if is_agnostic:
        # A box would suppress its own other classes, so only its best is left.
        by_class = graph.node("Transpose", _best_class_only(graph, by_row), perm=[0, 2, 1])
        table = _only_where(graph, graph.node("Greater", table, graph.constant(0)), by_class)
    return _flat(graph, table)


def _overlaps(graph: OnnxNodes, boxes: str) -> str:
    """Return the IoU of each pair of [N, K, 4], as [N, K, K]."""
    down = [graph.part(boxes, 2, side, side + 1) for side in range(4)]
    across = [graph.node("Transpose", side, perm=[0, 2, 1]) for side in down]

    def area(x1: str, y1: str, x2: str, y2: str) -> str:
        return graph.node("Mul", *(graph.node("Relu", graph.node("Sub", *ends)) for ends in ((x2, x1), (y2, y1))))

    shared = area(*map(graph.node, ("Max", "Max", "Min", "Min"), down, across))
    union = graph.node("Sub", graph.node("Add", area(*down), area(*across)), shared)
    return graph.node("Div", shared, graph.node("Max", union, graph.constant(LEAST_DIVISOR)))


def _matrix_decay(graph: OnnxNodes, with_better: str, sigma: float) -> str:
    """Say `matrix_decay` in operators. A row of [N, K, K] holds a box's IoU with each better rival."""
    covered = graph.node("Transpose", _largest(graph, with_better), perm=[0, 2, 1])
    if sigma:
        squares = (graph.node("Mul", x, x) for x in (covered, with_better))
        factors = graph.node("Exp", graph.node("Mul", graph.node("Sub", *squares), graph.constant(sigma)))
    else:
        free, uncovered = (graph.node("Sub", graph.constant(1), x) for x in (with_better, covered))
        factors = graph.node("Div", free, graph.node("Max", uncovered, graph.constant(LEAST_DIVISOR)))
    return _flat(graph, graph.node("Neg", _largest(graph, graph.node("Neg", factors))))


def _kept_by_matrix(graph: OnnxNodes, boxes: str, by_row: str, lowest: str, floors: str | None, spec: Spec) -> str:
    """Return each image's class-by-cell table of scores, flat, as Matrix NMS leaves them."""
    flat = _flat(graph, graph.node("Transpose", by_row, perm=[0, 2, 1]))
    # Comparing only as many boxes as pass keeps the matrix small.
    passing = graph.node("Cast", graph.node("Greater", flat, lowest), to=TensorProto.FLOAT)
    counts = graph.node("ReduceSum", passing, graph.integers(1), keepdims=0)
    most = graph.node("Clip", _largest(graph, counts), graph.constant(1), graph.constant(MATRIX_CANDIDATES))
    count = graph.node("Cast", most, to=TensorProto.INT64)
    scores, places = _top_k(graph, flat, count, ("matrix_scores", "matrix_places"))
    classes, cells = _class_and_cell(graph, places, graph.node("Gather", graph.node("Shape", boxes), graph.integers(1)))

    def each_pair(kind: str, x: str) -> str:
        return graph.node(kind, *(graph.node("Unsqueeze", x, graph.integers(axis)) for axis in (-1, -2)))

    ranks = graph.node("Slice", graph.integers(*range(MATRIX_CANDIDATES)), graph.integers(0), count)
    is_rival = each_pair("Greater", ranks)
    if not spec.rule.agnostic:
        is_rival = graph.node("And", is_rival, each_pair("Equal", classes))
    with_better = _only_where(graph, is_rival, _overlaps(graph, _boxes_at(graph, boxes, cells)))
    lowered = graph.node("Mul", scores, _matrix_decay(graph, with_better, spec.rule.matrix_sigma or 0))
    is_kept = graph.node("Greater", lowered, graph.node("Gather", floors, classes) if floors else lowest)
    zeros = graph.node("ConstantOfShape", graph.node("Shape", flat))
    return graph.node("ScatterElements", zeros, places, _only_where(graph, is_kept, lowered), axis=1)


def _kept(graph: OnnxNodes, boxes: str, scores: str, spec: Spec) -> str:
    """Apply the whole rule to scores [N, rows, classes]."""
    lowest = graph.constant([spec.lowest_score], name=SCORE_CONSTANT)
    floors = graph.constant(spec.floors, name=CLASS_SCORES_CONSTANT) if spec.class_scores else None
    if not spec.multilabel:
        scores = _best_class_only(graph, scores)
    if spec.rule.background is not None:
        scores = graph.node("Mul", scores, graph.constant(np.arange(len(spec.labels)) != spec.rule.background))
    if floors:
        scores = _only_where(graph, graph.node("Greater", scores, floors), scores)
    if spec.rule.is_matrix:
        return _kept_by_matrix(graph, boxes, scores, lowest, floors, spec)
    return _kept_by_nms(graph, boxes, scores, lowest, spec)


def add_suppression(
    graph: OnnxNodes, decoded: tuple[str, str], spec: Spec, sides: str, batch: int | str = "batch"
) -> list[onnx.ValueInfoProto]:
    """Add NMS, clip the boxes to `sides`, and return the four outputs. This needs opset 13."""
    boxes, scores = decoded
    clipped = graph.node("Min", graph.node("Relu", boxes), sides)
    table = _kept(graph, clipped if spec.clip_before_nms else boxes, scores, spec)
    padded = graph.node("Pad", table, graph.integers(0, 0, 0, spec.max_boxes))
    best, places = _top_k(graph, padded, graph.integers(spec.max_boxes), ("scores", "places"))
    found = graph.node("Greater", best, graph.constant(0))
    classes, cells = _class_and_cell(graph, places, graph.node("Gather", graph.node("Shape", boxes), graph.integers(1)))
    class_ids = graph.node("Where", found, classes, graph.integers(-1))
    graph.node("Cast", class_ids, to=TensorProto.INT32, name="class_ids")
    graph.node(
        "ReduceSum", graph.node("Cast", found, to=TensorProto.INT32), graph.integers(1), keepdims=0, name="counts"
    )
    picked = _boxes_at(graph, clipped, cells)
    graph.node("Where", graph.node("Unsqueeze", found, graph.integers(2)), picked, graph.constant(0), name="boxes")
    return [
        declare("boxes", [batch, spec.max_boxes, 4]),
        declare("scores", [batch, spec.max_boxes]),
        declare("class_ids", [batch, spec.max_boxes], TensorProto.INT32),
        declare("counts", [batch], TensorProto.INT32),
    ]

"""Decode every cell inside an ONNX or a Paddle graph."""

from collections.abc import Sequence

import numpy as np

from yolotiny.spec.heads.arrays import Array, GraphOps
from yolotiny.spec.heads.head import PlacedHead, RowValues
from yolotiny.spec.layer import grid_of


def cell_places(rows: int, columns: int) -> np.ndarray:
    """Return the column and the row of each cell of a grid, as [rows * columns, 2]."""
    return np.stack(np.meshgrid(np.arange(columns), np.arange(rows)), 2).reshape(-1, 2)


def decode_in_graph(
    ops: GraphOps, heads: Sequence[PlacedHead], outputs: Sequence[Array], size: tuple[int, int] | None
) -> tuple[Array, Array]:
    """Return boxes [N, rows, 4] and scores [N, rows, classes] for raw outputs, at a fixed input size or a free one."""
    boxes = []
    scores = []
    for placed, output in zip(heads, outputs, strict=True):
        head = placed.layer
        row = RowValues(ops, head, ops.rows(output, head.rows_per_cell, head.row_width))
        if size:
            cell = ops.constant(cell_places(*grid_of(placed.stride, size))[None, :, None])
        else:
            cell = ops.rows(ops.cells(output), 1, 2)
        boxes.append(head.boxes(ops, row, cell, placed.stride, ops.constant(np.array(head.priors))))
        scores.append(head.scores(ops, row))
    return ops.table(boxes, 4), ops.table(scores, heads[0].layer.classes)

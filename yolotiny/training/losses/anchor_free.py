"""The losses of heads with one row for each cell: distance heads, and YOLOX's."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from yolotiny.exporting.paddle_arrays import PaddleArrays
from yolotiny.network.paddle_ops import PaddleOperations, PaddleTensor
from yolotiny.spec.heads.arrays import NUMPY
from yolotiny.spec.heads.centre_size import CentreSizeHead
from yolotiny.spec.heads.distances import DistanceHead
from yolotiny.spec.heads.head import CLASSES, Head, RowValues
from yolotiny.spec.heads.in_graphs import cell_places
from yolotiny.training.losses.assigning import Assigned, Predicted, cheapest, task_aligned
from yolotiny.training.losses.truth import Truth

# Against the classes' cross entropy, as in the papers of PP-YOLOE and of YOLOX.
_OVERLAP_WEIGHT = 2.5
_SIDES_WEIGHT = 0.5
_YOLOX_OVERLAP_WEIGHT = 5.0
_ROWS_FOR_AN_OBJECT = 10
_LEAST_AREA = 1e-7
_LARGEST_EXPONENT = 15.0


class _Arrays(PaddleArrays):
    def exp(self, x: PaddleTensor) -> PaddleTensor:
        """One wild size must not make the loss infinite."""
        return super().exp(x.clip(max=_LARGEST_EXPONENT))


class _Batch:
    """All rows of a batch's heads, and those among them that were given an object."""

    def __init__(
        self,
        ops: PaddleOperations,
        head: Head,
        outputs: Sequence[PaddleTensor],
        strides: Sequence[int],
        truths: Sequence[Truth],
        assign: Callable[[Predicted, Truth], Assigned],
    ) -> None:
        self._ops = ops
        self._head = head
        self.arrays = _Arrays(ops)
        table = ops.paddle.concat([self.arrays.rows(output, 1, head.row_width) for output in outputs], 1)
        self.every_row = RowValues(self.arrays, head, table)
        grids = [cell_places(*output.shape[2:]) for output in outputs]
        cells = np.concatenate(grids).astype(np.float32)
        steps = np.repeat(np.array(strides, np.float32), list(map(len, grids)))[:, None]
        # For each chosen row: its image, its place, its true box, its class, its quality and its object's certainty.
        found = [np.zeros((0, 9))]
        for image, (values, truth) in enumerate(zip(table.numpy()[:, :, 0], truths, strict=True)):
            if len(truth.boxes):
                row = RowValues(NUMPY, head, values)
                boxes = head.boxes(NUMPY, row, cells, steps, 1)
                predicted = Predicted(boxes, head.scores(NUMPY, row), (cells + 0.5) * steps, steps[:, 0])
                rows, objects, qualities = assign(predicted, truth)
                columns = truth.boxes[objects], truth.class_ids[objects], qualities, truth.certainties[objects]
                found.append(np.column_stack([np.full(len(rows), image), rows, *columns]))
        chosen = np.concatenate(found)
        images, rows, self.class_ids = chosen[:, [0, 1, 6]].T.astype(int)
        self.qualities, self.certainties = chosen[:, 7:].T
        self.cells = cells[rows]
        # Boxes are compared in cells, so that every head has the same scale.
        self.true_boxes = chosen[:, 2:6] / steps[rows]
        self.places = images * len(cells) + rows
        self._table = table

    def as_rows(self, values: np.ndarray) -> PaddleTensor:
        """Return a tensor that has a line of `values` for each chosen row."""
        return self._ops.paddle.to_tensor(values.astype(np.float32).reshape(1, len(values), 1, -1))

    def chosen_rows(self) -> RowValues:
        paddle = self._ops.paddle
        flat = self._table.reshape([1, -1, 1, self._head.row_width])
        return RowValues(self.arrays, self._head, paddle.index_select(flat, paddle.to_tensor(self.places), 1))

    def spread(self, values: np.ndarray, columns: np.ndarray | int, width: int) -> PaddleTensor:
        """Return a target for every row: zero, but for the chosen rows' `values`."""
        target = np.zeros((*self._table.shape[:3], width), np.float32)
        target.reshape(-1, width)[self.places, columns] = values
        return self._ops.paddle.to_tensor(target)

    def generalised_iou(self, row: RowValues) -> PaddleTensor:
        """Return each chosen row's IoU, less the share of the enclosing box that is empty, which pulls from afar."""
        paddle = self._ops.paddle
        low, high = paddle.split(self._head.boxes(self.arrays, row, self.as_rows(self.cells), 1.0, 1.0), 2, 3)
        true_low, true_high = map(self.as_rows, np.split(self.true_boxes, 2, 1))

        def area(sides: PaddleTensor) -> PaddleTensor:
            width, height = paddle.split(paddle.nn.functional.relu(sides), 2, 3)
            return width * height

        shared = area(paddle.minimum(high, true_high) - paddle.maximum(low, true_low))
        union = area(high - low) + area(true_high - true_low) - shared + _LEAST_AREA
        enclosing = area(paddle.maximum(high, true_high) - paddle.minimum(low, true_low)) + _LEAST_AREA
        return shared / union + union / enclosing - 1


def _sides_loss(ops: PaddleOperations, head: DistanceHead, batch: _Batch, row: RowValues) -> PaddleTensor:
    """Return the mean error of each chosen row's four distances: by the distribution focal loss, or without bins L1."""
    point = batch.cells + head.offset
    wanted = np.hstack([point - batch.true_boxes[:, :2], batch.true_boxes[:, 2:] - point])
    if head.bins == 1:
        return (row["distances"] - batch.as_rows(wanted)).abs().mean(3, keepdim=True)
    # The two bins beside a distance share it, the nearer one more.
    in_bins = np.clip(wanted - head.first_bin, 0, head.bins - 1)
    shares = np.maximum(1 - np.abs(in_bins[..., None] - np.arange(head.bins)), 0)
    logs = ops.functional.log_softmax(row["distances"].reshape([1, len(wanted), -1, head.bins]))
    return -(logs.reshape([1, len(wanted), 1, -1]) * batch.as_rows(shares / 4)).sum(3, keepdim=True)


def distance_loss(
    ops: PaddleOperations,
    head: DistanceHead,
    outputs: Sequence[PaddleTensor],
    strides: Sequence[int],
    truths: Sequence[Truth],
    *,
    has_nms: bool,
) -> PaddleTensor:
    """Return the classes' cross entropy, and the box losses of the task-aligned rows, each by its quality."""
    # Without NMS, every further row of an object would be reported as another.
    assign = partial(task_aligned, count=_ROWS_FOR_AN_OBJECT if has_nms else 1)
    batch = _Batch(ops, head, outputs, strides, truths, assign)
    targets = batch.spread(batch.qualities, batch.class_ids, head.classes)
    if head.aligned:
        scores = head.scores(batch.arrays, batch.every_row).clip(max=1 - 1e-6)
        loss = ops.functional.binary_cross_entropy(scores, targets, reduction="sum")
    else:
        loss = ops.functional.binary_cross_entropy_with_logits(batch.every_row[CLASSES], targets, reduction="sum")
    if not len(batch.places):
        return loss
    row = batch.chosen_rows()
    errors = _OVERLAP_WEIGHT * (1 - batch.generalised_iou(row)) + _SIDES_WEIGHT * _sides_loss(ops, head, batch, row)
    return loss + (batch.as_rows(batch.qualities) * errors).sum()


def centre_size_loss(
    ops: PaddleOperations,
    head: CentreSizeHead,
    outputs: Sequence[PaddleTensor],
    strides: Sequence[int],
    truths: Sequence[Truth],
) -> PaddleTensor:
    """Return the objectness's cross entropy, and for SimOTA's rows that of the classes and the IoU loss."""
    cross_entropy = partial(ops.functional.binary_cross_entropy_with_logits, reduction="sum")
    batch = _Batch(ops, head, outputs, strides, truths, cheapest)
    loss = cross_entropy(batch.every_row["objectness"], batch.spread(np.ones(len(batch.places)), 0, 1))
    if not len(batch.places):
        return loss
    row = batch.chosen_rows()
    targets = batch.qualities[:, None] * (batch.class_ids[:, None] == np.arange(head.classes))
    misses = batch.as_rows(batch.certainties) * (1 - batch.generalised_iou(row))
    return loss + cross_entropy(row[CLASSES], batch.as_rows(targets)) + _YOLOX_OVERLAP_WEIGHT * misses.sum()

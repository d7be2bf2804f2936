"""Which boxes overlap which true boxes, in a time that grows about as the boxes do."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from yolotiny.boxes import iou, shared_areas
from yolotiny.measuring.tables import BoxTable, TrueBoxes

_PAIRS_AT_ONCE = 500_000
# Among more true boxes than this, trying every pair costs more than dividing the image.
_DENSE = 64
_FEW_PAIRS = 1500
# The rows of some boxes, and of the true box that each is paired with.
_Pairs = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Overlaps:
    """Pairs of a box and a true box in the same image: the row of each, and their IoU."""

    rows: np.ndarray
    true_rows: np.ndarray
    ious: np.ndarray

    def __getitem__(self, chosen: np.ndarray) -> "Overlaps":
        return Overlaps(self.rows[chosen], self.true_rows[chosen], self.ious[chosen])


def _overlap(table: BoxTable, truth: TrueBoxes) -> np.ndarray:
    """Return each pair's IoU. With an ignored region, such as a crowd, it is the share of the box that lies inside."""
    result = iou(table.boxes, truth.boxes)
    within = table.boxes[truth.ignored].astype(float)
    areas = (within[:, 2:] - within[:, :2]).prod(1)
    result[truth.ignored] = shared_areas(within, truth.boxes[truth.ignored]) / np.maximum(areas, 1e-9)
    return result


def _near_pairs(boxes: np.ndarray, rows: np.ndarray, targets: np.ndarray, true_rows: np.ndarray) -> Iterator[_Pairs]:
    """Pair some boxes with the true boxes within their reach, by halving them until few are left, as in a k-d tree.

    `targets` holds each true box's corners, and the area that a box must share with it.
    """
    lowest, highest = boxes[rows].min(0), boxes[rows].max(0)
    near = targets[true_rows]
    true_rows = true_rows[shared_areas(np.concatenate([lowest[:2], highest[2:]]), near[:, :4]) > near[:, 4]]
    if len(rows) == 1 or len(rows) * len(true_rows) <= _FEW_PAIRS:
        yield np.repeat(rows, len(true_rows)), np.tile(true_rows, len(rows))
        return
    middle = len(rows) // 2
    in_order = rows[np.argpartition(boxes[rows, (highest - lowest).argmax()], middle)]
    yield from _near_pairs(boxes, in_order[:middle], targets, true_rows)
    yield from _near_pairs(boxes, in_order[middle:], targets, true_rows)


def _possible_pairs(table: BoxTable, truth: TrueBoxes, least_iou: float, any_class: bool) -> Iterator[_Pairs]:
    """Pair boxes with the true boxes of their group, which is an image, or an image and a class."""
    true_groups = truth.images if any_class else truth.image_and_class
    by_group = np.argsort(true_groups, kind="stable")
    true_groups = true_groups[by_group]
    step = _PAIRS_AT_ONCE // _DENSE
    in_dense_groups = defaultdict(list)
    for start in range(0, max(len(table), 1), step):
        part = table[start : start + step]
        groups = part.images if any_class else part.image_and_class
        firsts = np.searchsorted(true_groups, groups, "left")
        counts = np.searchsorted(true_groups, groups, "right") - firsts
        for row in np.flatnonzero(counts > _DENSE).tolist():
            in_dense_groups[firsts.item(row), counts.item(row)].append(start + row)
        counts[counts > _DENSE] = 0
        places_in_group = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
        yield start + np.repeat(np.arange(len(counts)), counts), by_group[np.repeat(firsts, counts) + places_in_group]
    # An IoU is at most the share of the true box that is covered. The margin is for rounding.
    needed = 0.99 * least_iou * (truth.boxes[:, 2:] - truth.boxes[:, :2]).prod(1) * ~truth.ignored
    targets = np.column_stack([truth.boxes, needed])
    for (first, count), rows in in_dense_groups.items():
        yield from _near_pairs(table.boxes, np.array(rows), targets, by_group[first : first + count])


def overlaps(table: BoxTable, truth: TrueBoxes, least_iou: float, *, any_class: bool) -> Overlaps:
    """Find the pairs that overlap by at least `least_iou`, in the order of the table's rows."""
    parts = []
    for rows, true_rows in _possible_pairs(table, truth, least_iou, any_class):
        ious = _overlap(table[rows], truth[true_rows])
        is_near = ious >= least_iou
        parts.append((rows[is_near], true_rows[is_near], ious[is_near]))
    pairs = Overlaps(*(np.concatenate(column) for column in zip(*parts, strict=True)))
    return pairs[np.argsort(pairs.rows, kind="stable")]

"""The matcher: which detection takes which true box, by COCO's rules."""

from dataclasses import dataclass

import numpy as np

from yolotiny.boxes import iou
from yolotiny.measuring.tables import BoxTable, FoundBoxes, TrueBoxes

# AP is the mean over these least overlaps. AP50, and every figure at a confidence threshold, use the first.
IOU_LEVELS = np.linspace(0.5, 0.95, 10)
NO_BOX = -1
_PAIRS_AT_ONCE = 500_000


@dataclass(frozen=True)
class Overlaps:
    """Pairs of a box and a true box in the same image: the row of each, and their IoU."""

    rows: np.ndarray
    true_rows: np.ndarray
    ious: np.ndarray

    def __getitem__(self, chosen: np.ndarray) -> "Overlaps":
        return Overlaps(self.rows[chosen], self.true_rows[chosen], self.ious[chosen])


def _overlap(boxes: np.ndarray, truth: TrueBoxes) -> np.ndarray:
    """Return each pair's IoU. With an ignored region, such as a crowd, it is the share of the box that lies inside."""
    result = iou(boxes, truth.boxes)
    within = boxes[truth.ignored].astype(float)
    regions = truth.boxes[truth.ignored]
    sides = np.minimum(within[:, 2:], regions[:, 2:]) - np.maximum(within[:, :2], regions[:, :2])
    result[truth.ignored] = sides.clip(0).prod(1) / np.maximum((within[:, 2:] - within[:, :2]).prod(1), 1e-9)
    return result


def overlaps(table: BoxTable, truth: TrueBoxes, least_iou: float, *, any_class: bool) -> Overlaps:
    """Find the pairs that overlap by at least `least_iou`, in the order of the table's rows."""

    def groups(boxes: BoxTable) -> np.ndarray:
        return (boxes.images.astype(np.int64) << 32) + (0 if any_class else boxes.class_ids)

    true_groups = groups(truth)
    by_group = np.argsort(true_groups, kind="stable")
    true_groups = true_groups[by_group]
    largest_group = np.unique(true_groups, return_counts=True)[1].max(initial=1)
    step = max(1, _PAIRS_AT_ONCE // int(largest_group))
    parts = []
    for start in range(0, max(len(table), 1), step):
        own_groups = groups(table[start : start + step])
        firsts = np.searchsorted(true_groups, own_groups, "left")
        counts = np.searchsorted(true_groups, own_groups, "right") - firsts
        rows = start + np.repeat(np.arange(len(counts)), counts)
        places_in_group = np.arange(len(rows)) - np.repeat(counts.cumsum() - counts, counts)
        true_rows = by_group[np.repeat(firsts, counts) + places_in_group]
        ious = _overlap(table.boxes[rows], truth[true_rows])
        is_near = ious >= least_iou
        parts.append((rows[is_near], true_rows[is_near], ious[is_near]))
    return Overlaps(*(np.concatenate(column) for column in zip(*parts, strict=True)))


@dataclass(frozen=True)
class Matches:
    """What became of each detection. `hits` and `excused` have a bit for each of the IoU levels, the loosest lowest."""

    # Where it took a true box.
    hits: np.ndarray
    # Where it lay on an ignored region instead.
    excused: np.ndarray
    # The row of the true box or the region that it took at the loosest level, or NO_BOX.
    partners: np.ndarray


def match(found: FoundBoxes, truth: TrueBoxes, *, any_class: bool = False) -> Matches:
    """Let each detection, best first, take the free true box that it overlaps most.

    An ignored region takes any number of detections, but only those for which no true box is left.
    """
    pairs = overlaps(found, truth, IOU_LEVELS[0], any_class=any_class)
    # Of two true boxes that fit equally, pycocotools takes the later.
    pairs = pairs[np.lexsort((-pairs.true_rows, -pairs.ious, truth.ignored[pairs.true_rows], pairs.rows))]
    levels_reached = (1 << np.searchsorted(IOU_LEVELS, pairs.ious, "right")) - 1
    hits = np.zeros(len(found), np.uint16)
    excused = np.zeros(len(found), np.uint16)
    partners = np.full(len(found), NO_BOX, np.int32)
    taken = [0] * len(truth)
    is_ignored = truth.ignored.tolist()
    current = settled = -1
    # All levels are matched in one pass, as bits. Memory views give plain numbers, which are faster here than NumPy's.
    for row, true_row, reached in zip(pairs.rows.data, pairs.true_rows.data, levels_reached.data, strict=True):
        if row != current:
            current = row
            settled = 0
        won = reached & ~settled & ~taken[true_row]
        if not won:
            continue
        settled |= won
        if is_ignored[true_row]:
            excused[row] |= won
        else:
            hits[row] |= won
            taken[true_row] |= won
        if won & 1:
            partners[row] = true_row
    return Matches(hits, excused, partners)

"""The matcher: which detection takes which true box, by COCO's rules."""

from dataclasses import dataclass

import numpy as np

from yolotiny.measuring.overlaps import Overlaps, overlaps
from yolotiny.measuring.tables import FoundBoxes, TrueBoxes

# AP is the mean over these least overlaps. AP50, and every figure at a confidence threshold, use the first.
IOU_LEVELS = np.linspace(0.5, 0.95, 10)
NO_BOX = -1


@dataclass(frozen=True)
class Matches:
    """What became of each detection. `hits` and `excused` have a bit for each of the IoU levels, the loosest lowest."""

    # Where it took a true box.
    hits: np.ndarray
    # Where it lay on an ignored region instead.
    excused: np.ndarray
    # The row of the true box or the region that it took at the loosest level, or NO_BOX.
    partners: np.ndarray
    # All that might have been matched.
    pairs: Overlaps


def match(found: FoundBoxes, truth: TrueBoxes, *, any_class: bool = False) -> Matches:
    """Let each detection, best first, take the free true box that it overlaps most.

    An ignored region takes any number of detections, but only those for which no true box is left.
    """
    pairs = overlaps(found, truth, IOU_LEVELS[0], any_class=any_class)
    return match_pairs(pairs, len(found), truth, truth.ignored)


def match_pairs(pairs: Overlaps, detections: int, truth: TrueBoxes, uncounted: np.ndarray) -> Matches:
    """Match among known pairs. A true box that is `uncounted`, and no ignored region, excuses a single detection."""
    # Of two true boxes that fit equally, pycocotools takes the later.
    pairs = pairs[np.lexsort((-pairs.true_rows, -pairs.ious, uncounted[pairs.true_rows], pairs.rows))]
    levels_reached = (1 << np.searchsorted(IOU_LEVELS, pairs.ious, "right")) - 1
    hits = np.zeros(detections, np.uint16)
    excused = np.zeros(detections, np.uint16)
    partners = np.full(detections, NO_BOX, np.int32)
    taken = [0] * len(truth)
    is_region = truth.ignored.tolist()
    is_uncounted = uncounted.tolist()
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
        (excused if is_uncounted[true_row] else hits)[row] |= won
        if not is_region[true_row]:
            taken[true_row] |= won
        if won & 1:
            partners[row] = true_row
    return Matches(hits, excused, partners, pairs)

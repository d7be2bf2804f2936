"""COCO's average precision, read from a table of outcomes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from yolotiny.datasets.dataset import Sample
from yolotiny.measuring.matching import IOU_LEVELS
from yolotiny.measuring.outcomes import Outcomes
from yolotiny.measuring.tables import FoundBoxes
from yolotiny.predicting.detections import Detections

EVAL_SCORE = 0.005
EVAL_MAX_BOXES = 100
# COCO averages the precision at these recalls.
RECALLS = np.linspace(0, 1, 101)
# So many still fit the processor's cache.
_VALUES_AT_ONCE = 200_000


class _RankedClass:
    """One class's detections, best first, on some draws. `weights` is [images, draws]: how often each image counts."""

    def __init__(self, outcomes: Outcomes, class_id: int, weights: np.ndarray) -> None:
        rows = outcomes.ranked_by_class[class_id]
        truth = outcomes.truth
        true_images, boxes = np.unique(truth.images[(truth.class_ids == class_id) & ~truth.ignored], return_counts=True)
        self.true_counts = np.einsum("i,id->d", boxes, weights[true_images])
        self._weights = weights
        self._images = outcomes.found.images[rows]
        # Most detections are false at every level, and only their number matters.
        self._matched = np.flatnonzero(outcomes.matches.hits[rows] | outcomes.matches.excused[rows])
        self._hits = outcomes.matches.hits[rows[self._matched]]
        self._excused = outcomes.matches.excused[rows[self._matched]]

    def values_for_a_draw(self, levels: int) -> int:
        return 1 + len(self._images) + levels * len(self._matched)

    def steps(self, draws: slice, levels: int) -> tuple[np.ndarray, np.ndarray]:
        """For each matched detection, return the best precision from there on, and how many RECALLS it first reaches.

        Both are [draws, levels, detections].
        """
        all_weights = np.ascontiguousarray(self._weights[self._images, draws].T)
        so_far = all_weights.cumsum(1, dtype=np.int32).take(self._matched, 1)[:, None]
        matched_weights = all_weights.take(self._matched, 1)[:, None]
        shifts = np.arange(levels, dtype=np.uint16)[:, None]
        hits, excused = (
            (matched_weights * (bits >> shifts & 1)).cumsum(2, dtype=np.int32) for bits in (self._hits, self._excused)
        )
        precision = hits / np.maximum(so_far - excused, 1)
        recall = hits / np.maximum(self.true_counts[draws], 1)[:, None, None]
        nearest = np.rint(recall * (len(RECALLS) - 1)).astype(np.int32)
        reached = nearest + (RECALLS[nearest] <= recall)
        return np.maximum.accumulate(precision[..., ::-1], 2)[..., ::-1], np.diff(reached, prepend=0)


def average_precisions(outcomes: Outcomes, weights: np.ndarray, levels: int = len(IOU_LEVELS)) -> np.ndarray:
    """Return AP as [draws, classes, IoU levels], where each draw counts each image as often as `weights` say.

    It is NaN for a class that has no true box in a draw.
    """
    result = np.full((len(weights), len(outcomes.labels), levels), np.nan)
    # An image's weights are gathered far faster when they lie side by side.
    by_image = np.ascontiguousarray(weights.T)
    for class_id in np.flatnonzero(outcomes.box_counts).tolist():
        ranked = _RankedClass(outcomes, class_id, by_image)
        step = max(1, _VALUES_AT_ONCE // ranked.values_for_a_draw(levels))
        for draws in (slice(start, start + step) for start in range(0, len(weights), step)):
            precisions, widths = ranked.steps(draws, levels)
            result[draws, class_id] = (precisions * widths).sum(2) / len(RECALLS)
        result[ranked.true_counts == 0, class_id] = np.nan
    return result


def _each_image_once(outcomes: Outcomes) -> np.ndarray:
    return np.ones((1, len(outcomes.samples)), np.uint8)


def precision_curve(outcomes: Outcomes, class_id: int) -> np.ndarray:
    """Return a class's precision at each of RECALLS. AP50 is the mean of this."""
    precisions, widths = _RankedClass(outcomes, class_id, _each_image_once(outcomes).T).steps(slice(1), 1)
    reached = np.repeat(precisions[0, 0], widths[0, 0])
    return np.pad(reached, (0, len(RECALLS) - len(reached)))


def mean_of_classes(values: np.ndarray) -> np.ndarray:
    """Average along the last axis, over the classes that have a true box. NaN where none has."""
    with np.errstate(invalid="ignore"):
        return np.nansum(values, -1) / np.isfinite(values).sum(-1)


@dataclass(frozen=True)
class Scores:
    """Each class's AP and AP50. They are NaN for a class with no true box."""

    class_ap: np.ndarray
    class_ap50: np.ndarray

    @classmethod
    def of(cls, outcomes: Outcomes) -> "Scores":
        by_level = average_precisions(outcomes, _each_image_once(outcomes))[0]
        return cls(by_level.mean(1), by_level[:, 0])

    @property
    def ap(self) -> float:
        return float(np.nan_to_num(mean_of_classes(self.class_ap)))

    @property
    def ap50(self) -> float:
        return float(np.nan_to_num(mean_of_classes(self.class_ap50)))


def score(samples: Sequence[Sample], found: Sequence[Detections], labels: Sequence[str]) -> Scores:
    """Score each image's detections against its true boxes."""
    return Scores.of(Outcomes.of(samples, labels, FoundBoxes.of(found)))

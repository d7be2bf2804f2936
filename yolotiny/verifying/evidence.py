"""Estimate what a model that was made from another loses on new images, from labels and from agreement.

Labels measure the drop itself, but on a few dozen images their noise is as large as the limit. Agreement with the
original is steady, but says only roughly what it costs. Each counts by its certainty, so many labels decide alone.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from yolotiny.measuring.accuracy import Accuracy
from yolotiny.measuring.intervals import NORMAL_REACH, change_interval, images_with_boxes, resampled_point
from yolotiny.measuring.outcomes import Outcomes
from yolotiny.measuring.scoring import Scores

# However few and noisy the images are, agreement excuses no more than this of what they show.
MOST_EXCUSED = 0.02
# A small disagreement d costs about this share of a model's AP50, times d squared: see `_cost`.
_COST_OF_A_LITTLE = 0.3
# How far that rule is off, as a share of what it predicts. It was fitted to pruned and resized models on BCCD.
_SPREAD_OF_THE_COST = 0.6
# Agreement does not see all scores rise or fall together. That moves F1 by about this share of the change in boxes.
_F1_BY_BOXES = 0.25
# A class has next to no say with a box or two, and its full say from this many more.
_A_BOX_OR_TWO = 2
_ENOUGH_BOXES = 10
_LEAST_SAY = 0.01
_STEADY = 0.9


def _cost(disagreement: np.ndarray | float) -> np.ndarray:
    """Return the share of its AP50 that a model loses.

    Small shifts of boxes and scores gain about as often as they lose, hence the square. With no agreement, all is lost.
    """
    return np.square(disagreement) * np.interp(disagreement, [0, 1], [_COST_OF_A_LITTLE, 1])


def allowed_disagreement(max_drop: float) -> float:
    """Return the disagreement that costs a good model about this much AP50."""
    steps = np.linspace(0, 1, 101)
    return float(np.interp(max_drop, _cost(steps), steps))


@dataclass(frozen=True)
class Estimate:
    """A drop in a figure, with its standard error."""

    drop: float
    error: float = 0.0

    @classmethod
    def resampled(cls, drop: float, draws: np.ndarray, reference: Outcomes) -> "Estimate":
        """Take a measured drop, and what it is on each of the bootstrap's draws of the reference's images."""
        low, high = change_interval(drop, draws, images_with_boxes(reference))
        # Where no box changed every draw agrees, though the next box might have.
        one_box = 1 / max(int(reference.box_counts.sum()), 1)
        return cls(drop, max((high - low) / 2 / NORMAL_REACH, one_box))

    @property
    def reach(self) -> float:
        """Half the width of its 95% interval."""
        return NORMAL_REACH * self.error

    def joined(self, other: "Estimate") -> "Estimate":
        """Combine two estimates, each by its certainty."""
        share = self.error**2 / (self.error**2 + other.error**2)
        return Estimate(self.drop + share * (other.drop - self.drop), other.error * math.sqrt(share))

    def tempered(self, predicted: "Estimate") -> "Estimate":
        """Join a measured drop with a prediction, which cannot excuse more of it than its noise explains."""
        both = self.joined(predicted)
        return Estimate(max(both.drop, self.drop - min(self.reach, MOST_EXCUSED)), both.error)


def _mean_by_say(of_classes: np.ndarray, box_counts: np.ndarray) -> np.ndarray:
    """Average along the last axis. Rare classes count less, since they hold most of the noise in a plain mean."""
    say = np.clip(box_counts - _A_BOX_OR_TWO, _LEAST_SAY, _ENOUGH_BOXES) * (box_counts > 0) * np.isfinite(of_classes)
    with np.errstate(invalid="ignore"):
        return np.nansum(of_classes * say, -1) / say.sum(-1)


def drop_in_ap50(original: Accuracy, made: Accuracy) -> Estimate:
    """Measure what one model loses against another on the same images, by their labels alone."""
    box_counts = original.outcomes.box_counts
    drop = _mean_by_say(original.scores.class_ap50 - made.scores.class_ap50, box_counts)
    draws = _mean_by_say(original.resampled.class_ap50 - made.resampled.class_ap50, box_counts)
    return Estimate.resampled(float(drop), draws, original.outcomes)


def _found_by_class(result: Accuracy) -> np.ndarray:
    return np.bincount(result.thresholded.found.class_ids, minlength=len(result.labels))


class Drops(NamedTuple):
    """The drop in AP50 by labels alone, and the drops in AP50 and in F1 that are expected by all the evidence."""

    by_labels: Estimate
    ap50: Estimate
    f1: Estimate
    # For each class, whether the model finds about the original's boxes. Then what the labels show is mostly chance.
    is_steady: np.ndarray | bool = False


class Evidence:
    """An original's results, against which those of a model that was made from it are weighed."""

    def __init__(self, original: Accuracy) -> None:
        self._original = original

    @cached_property
    def _own(self) -> Outcomes:
        """The original's outcomes with its own detections as labels."""
        return self._original.against_itself().outcomes

    def _predicted(self, agreement: Scores) -> Estimate | None:
        """Predict the drop from agreement: the model's AP, with the original's detections as labels."""
        box_counts = self._own.box_counts * (self._original.outcomes.box_counts > 0)
        if not box_counts.any():
            return None
        drop = self._original.scores.ap50 * float(_cost(1 - _mean_by_say(agreement.class_ap, box_counts)))
        return Estimate(drop, _SPREAD_OF_THE_COST * drop)

    def drops(self, made: Accuracy) -> Drops:
        """Weigh the results of a model that was made from the original."""
        original = self._original
        ap50 = drop_in_ap50(original, made)
        f1 = Estimate.resampled(
            original.at_threshold().f1 - made.at_threshold().f1,
            resampled_point(original.thresholded)["f1"] - resampled_point(made.thresholded)["f1"],
            original.outcomes,
        )
        agreement = Scores.of(self._own.with_found(made.outcomes.found))
        predicted = self._predicted(agreement)
        if predicted is None:
            return Drops(ap50, ap50, f1)
        before, after = (_found_by_class(one) for one in (original, made))
        unseen = _F1_BY_BOXES * abs(after.sum() - before.sum()) / max(before.sum(), 1)
        predicted_f1 = Estimate(predicted.drop, predicted.error + float(unseen))
        finds_as_many = abs(after - before) <= np.maximum(_A_BOX_OR_TWO, (1 - _STEADY) * before)
        is_steady = (agreement.class_ap50 >= _STEADY) & finds_as_many
        return Drops(ap50, ap50.tempered(predicted), f1.tempered(predicted_f1), is_steady)

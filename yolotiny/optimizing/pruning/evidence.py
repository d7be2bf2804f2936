"""Estimate the AP50 that a pruned model loses on new images, from labels and from its agreement with the original.

Labels measure the drop itself, but on a few dozen images their noise is as large as the limit. Agreement is steady,
but says only roughly what it costs. Each counts by its certainty, so with many labelled images the labels decide.
"""

import math
from dataclasses import dataclass

import numpy as np

from yolotiny.measuring.intervals import NORMAL_REACH, Resampled, change_interval, images_with_boxes
from yolotiny.measuring.outcomes import Outcomes
from yolotiny.measuring.scoring import Scores

# A small disagreement d costs about this share of a model's AP50, times d squared: see `_cost`.
_COST_OF_A_LITTLE = 0.3
# How far that rule is off, as a share of what it predicts. It was fitted to pruned and resized models on BCCD.
_SPREAD_OF_THE_COST = 0.6
# A class with fewer detections than this has less say in the agreement.
_ENOUGH_BOXES = 10


def _cost(disagreement: np.ndarray | float) -> np.ndarray:
    """Return the share of its AP50 that a model loses.

    Small shifts of boxes and scores gain about as often as they lose, hence the square. With no agreement, all is lost.
    """
    return np.square(disagreement) * np.interp(disagreement, [0, 1], [_COST_OF_A_LITTLE, 1])


@dataclass(frozen=True)
class Estimate:
    """A drop in AP50, with its standard error."""

    drop: float
    error: float

    @classmethod
    def measured(cls, before: Outcomes, after: Outcomes) -> "Estimate":
        """Measure the drop between two models on the same images, and its error by the bootstrap."""
        drop = Scores.of(before).ap50 - Scores.of(after).ap50
        old, new = (Resampled.of(one, only_ap50=True).ap50 for one in (before, after))
        low, high = change_interval(drop, old - new, images_with_boxes(before))
        # Where no box changed every draw agrees, though the next box might have.
        one_box = 1 / max(int(before.box_counts.sum()), 1)
        return cls(drop, max((high - low) / 2 / NORMAL_REACH, one_box))

    @classmethod
    def from_disagreement(cls, disagreement: float, ap50: float) -> "Estimate":
        drop = ap50 * float(_cost(disagreement))
        return cls(drop, _SPREAD_OF_THE_COST * drop)

    @property
    def reach(self) -> float:
        """Half the width of its 95% interval."""
        return NORMAL_REACH * self.error

    def joined(self, other: "Estimate") -> "Estimate":
        """Combine two estimates, each by its certainty."""
        share = self.error**2 / (self.error**2 + other.error**2)
        return Estimate(self.drop + share * (other.drop - self.drop), other.error * math.sqrt(share))


def disagreement(against_original: Outcomes, classes: np.ndarray) -> float:
    """Return 1 less a model's AP, with the original's detections as labels. Only the `classes` in this mask count."""
    say = np.minimum(against_original.box_counts, _ENOUGH_BOXES) * classes
    return 1 - float(np.average(np.nan_to_num(Scores.of(against_original).class_ap), weights=say))


def allowed_disagreement(max_drop: float) -> float:
    """Return the disagreement that costs a good model about this much AP50."""
    steps = np.linspace(0, 1, 101)
    return float(np.interp(max_drop, _cost(steps), steps))

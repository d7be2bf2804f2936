"""How a model does at one threshold: its precision, recall and F1, and what it confuses with what.

A detection is right if it overlaps a true box of its class by an IoU of 0.5 or more, and no better one took that box.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from yolotiny.boxes import iou
from yolotiny.datasets.dataset import Sample
from yolotiny.predicting.detections import Detections

_LEAST_IOU = 0.5
_NO_BOX = -1


@dataclass(frozen=True)
class OperatingPoint:
    """The share of detections above `score` that are right, the share of true boxes found, and their harmonic mean."""

    score: float
    precision: float
    recall: float
    f1: float


def pair_up(sample: Sample, found: Detections, *, any_class: bool = False) -> np.ndarray:
    """Give each detection, best first, the true box that it takes, or -1. Ignored regions take any number."""
    overlaps = iou(found.boxes[:, None], sample.boxes)
    if sample.ignored.any():
        # As in COCO, a detection inside a crowd counts as lying on it.
        corners = np.maximum(found.boxes[:, None, :2], sample.boxes[:, :2])
        shared = (np.minimum(found.boxes[:, None, 2:], sample.boxes[:, 2:]) - corners).clip(0).prod(2)
        areas = (found.boxes[:, 2:] - found.boxes[:, :2]).prod(1)
        overlaps = np.where(sample.ignored, shared / np.maximum(areas[:, None], 1e-9), overlaps)
    same_class = found.class_ids[:, None] == sample.class_ids
    usable = (overlaps >= _LEAST_IOU) & (same_class | any_class)
    # A counted box comes before an ignored one.
    merit = np.where(usable, overlaps + 2 * ~sample.ignored, 0)
    pairs = np.full(len(found), _NO_BOX)
    # Boxes of the right class are paired first, so that the confusion matrix's diagonal holds all that are right.
    for choices in (merit * same_class, merit) if any_class else (merit,):
        for place in np.flatnonzero(choices.any(1) & (pairs == _NO_BOX)):
            free = choices[place] * (sample.ignored | ~np.isin(np.arange(len(sample.boxes)), pairs))
            if free.any():
                pairs[place] = free.argmax()
    return pairs


def mistakes(sample: Sample, found: Detections) -> tuple[int, int]:
    """Count the true boxes that were missed, and the detections that are false."""
    pairs = pair_up(sample, found)
    missed = np.setdiff1d(np.flatnonzero(~sample.ignored), pairs)
    return len(missed), int((pairs == _NO_BOX).sum())


@dataclass(frozen=True)
class Outcomes:
    """Every detection in a data set, best first, with whether it is right; and the classes of the true boxes."""

    scores: np.ndarray
    class_ids: np.ndarray
    right: np.ndarray
    true_class_ids: np.ndarray

    @classmethod
    def of(cls, samples: Sequence[Sample], found: Sequence[Detections]) -> "Outcomes":
        rows = []
        for sample, one in zip(samples, found, strict=True):
            pairs = pair_up(sample, one)
            counted = ~np.append(sample.ignored, False)[pairs]
            rows.append((one.scores[counted], one.class_ids[counted], pairs[counted] != _NO_BOX))
        scores, class_ids, right = (np.concatenate(column) for column in zip(*rows, strict=True))
        order = np.argsort(-scores, kind="stable")
        truth = np.concatenate([sample.class_ids[~sample.ignored] for sample in samples])
        return cls(scores[order], class_ids[order], right[order], truth)

    def of_class(self, class_id: int) -> "Outcomes":
        own = self.class_ids == class_id
        truth = self.true_class_ids[self.true_class_ids == class_id]
        return Outcomes(self.scores[own], self.class_ids[own], self.right[own], truth)

    def at(self, score: float) -> OperatingPoint:
        """Return the figures for the detections above `score`. One with nothing to count is 0."""
        right = self.right[self.scores > score]
        hits = int(right.sum())
        truths = len(self.true_class_ids)
        return OperatingPoint(
            score, hits / max(len(right), 1), hits / max(truths, 1), 2 * hits / max(len(right) + truths, 1)
        )

    def best(self, lowest: float) -> OperatingPoint:
        """Return the point with the best F1. Its score lies midway between two detections, and above `lowest`."""
        if not self.right.any():
            return self.at(lowest)
        following = np.append(self.scores[1:], lowest).astype(float)
        f1 = 2 * np.cumsum(self.right) / (np.arange(1, len(self.scores) + 1) + len(self.true_class_ids))
        # No threshold can part two detections with the same score.
        last = int(np.argmax(np.where(self.scores > following, f1, 0)))
        return self.at((float(self.scores[last]) + float(following[last])) / 2)


def confusion_matrix(samples: Sequence[Sample], found: Sequence[Detections], classes: int) -> np.ndarray:
    """Count boxes by true class (rows) and detected class (columns). The last of each stands for none."""
    counts = np.zeros((classes + 1, classes + 1), int)
    for sample, one in zip(samples, found, strict=True):
        pairs = pair_up(sample, one, any_class=True)
        counted = ~np.append(sample.ignored, False)[pairs]
        np.add.at(counts, (np.append(sample.class_ids, classes)[pairs][counted], one.class_ids[counted]), 1)
        missed = np.setdiff1d(np.flatnonzero(~sample.ignored), pairs)
        np.add.at(counts[:, classes], sample.class_ids[missed], 1)
    return counts

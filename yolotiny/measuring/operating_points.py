"""How a detector does at a confidence threshold: its precision, recall and F1, and what it confuses with what."""

import math
from dataclasses import dataclass

import numpy as np

from yolotiny.measuring.matching import NO_BOX, match
from yolotiny.measuring.outcomes import Outcomes

# Runtimes agree on a score to about this, so a threshold keeps that far from the detection that it is chosen for.
_SCORE_ROOM = 1e-4
_THRESHOLD_DECIMALS = 3


@dataclass(frozen=True)
class OperatingPoint:
    """The share of detections above `score` that are right, the share of true boxes found, and their harmonic mean."""

    score: float
    precision: float
    recall: float
    f1: float

    @classmethod
    def of(cls, score: float, hits: int, detections: int, true_boxes: int) -> "OperatingPoint":
        """A figure with nothing to count is 0."""
        return cls(
            score, hits / max(detections, 1), hits / max(true_boxes, 1), 2 * hits / max(detections + true_boxes, 1)
        )


@dataclass(frozen=True)
class Ranking:
    """The detections that count, best first, with whether each is right."""

    scores: np.ndarray
    right: np.ndarray
    true_boxes: int

    @classmethod
    def of(cls, outcomes: Outcomes, class_id: int | None = None) -> "Ranking":
        """Rank one class, or all together."""
        if class_id is None:
            rows = np.argsort(-outcomes.found.scores, kind="stable")
            true_boxes = outcomes.box_counts.sum()
        else:
            rows = outcomes.ranked_by_class[class_id]
            true_boxes = outcomes.box_counts[class_id]
        rows = rows[outcomes.is_hit[rows] | outcomes.is_false[rows]]
        return cls(outcomes.found.scores[rows], outcomes.is_hit[rows], int(true_boxes))

    def at(self, score: float) -> OperatingPoint:
        """Return the figures for the detections above `score`."""
        right = self.right[self.scores > score]
        return OperatingPoint.of(score, int(right.sum()), len(right), self.true_boxes)

    def best(self, lowest: float) -> OperatingPoint:
        """Return the point with the best F1. Its score lies midway between two detections, and above `lowest`."""
        # F1 only rises at a hit. No threshold can part two detections with the same score, so ties come along.
        hit_scores = self.scores[self.right]
        if not len(hit_scores):
            return self.at(lowest)
        counts = np.searchsorted(-self.scores, -hit_scores, "right")
        hits = np.searchsorted(-hit_scores, -hit_scores, "right")
        count = int(counts[np.argmax(hits / (counts + self.true_boxes))])
        following = self.scores[count] if count < len(self.scores) else lowest
        return self.at((float(self.scores[count - 1]) + float(following)) / 2)

    def for_recall(self, recall: float) -> OperatingPoint | None:
        """Return the point with the highest round threshold that reaches a recall, or None if none does."""
        hit_scores = self.scores[self.right]
        needed = max(1, math.ceil(recall * self.true_boxes - 1e-9))
        if needed > len(hit_scores):
            return None
        scale = 10**_THRESHOLD_DECIMALS
        return self.at(max(0, math.floor((float(hit_scores[needed - 1]) - _SCORE_ROOM) * scale)) / scale)


def confusion_matrix(outcomes: Outcomes) -> np.ndarray:
    """Count boxes by true class (rows) and detected class (columns). The last of each stands for none."""
    none = len(outcomes.labels)
    counts = np.zeros((none + 1, none + 1), int)
    hit_classes = outcomes.found.class_ids[outcomes.is_hit]
    np.add.at(counts, (hit_classes, hit_classes), 1)
    # What found no partner in its own class may find one in another.
    found = outcomes.found[outcomes.is_false]
    truth = outcomes.truth[outcomes.finders == NO_BOX]
    partners = match(found, truth, any_class=True).partners
    counted = ~np.append(truth.ignored, False)[partners]
    np.add.at(counts, (np.append(truth.class_ids, none)[partners][counted], found.class_ids[counted]), 1)
    missed = np.setdiff1d(np.flatnonzero(~truth.ignored), partners)
    np.add.at(counts[:, none], truth.class_ids[missed], 1)
    return counts

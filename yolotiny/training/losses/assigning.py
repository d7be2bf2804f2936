"""Choose the rows that are to find each object, by what they predict now. No gradient passes through this."""

from typing import NamedTuple

import numpy as np

from yolotiny.boxes import iou
from yolotiny.training.losses.truth import Truth

# Task-aligned assignment (Feng et al., TOOD, 2021) ranks rows by score and IoU, to these powers.
_SCORE_POWER = 0.5
_IOU_POWER = 6
# Box losses count by the score, so an object that no row overlaps yet would never be learnt.
_LEAST_PEAK = 0.1
# SimOTA (Ge et al., YOLOX, 2021) looks this many cells around an object's centre, and sums so many of the best IoUs.
_REACH = 1.5
_SUMMED = 10
_IOU_COST = 3
_TINY = 1e-12


class Predicted(NamedTuple):
    """Every row of an image's heads: its box, its scores, and its cell's middle and stride in input pixels."""

    boxes: np.ndarray
    scores: np.ndarray
    points: np.ndarray
    strides: np.ndarray


class Assigned(NamedTuple):
    """The rows that have an object, each one's object, and the score that it should give that."""

    rows: np.ndarray
    objects: np.ndarray
    qualities: np.ndarray


def _distances_from_centres(truth: Truth, points: np.ndarray) -> np.ndarray:
    """Return how far each point is from each object's centre, across and down, as [objects, rows, 2]."""
    return np.abs(points - (truth.boxes[:, None, :2] + truth.boxes[:, None, 2:]) / 2)


def _best_rows(merits: np.ndarray, allowed: np.ndarray, counts: np.ndarray | int) -> np.ndarray:
    """Mark for each object so many of its allowed rows with the most merit."""
    order = np.argsort(np.where(allowed, -merits, np.inf), 1, kind="stable")
    chosen = np.zeros_like(allowed)
    np.put_along_axis(chosen, order, np.arange(merits.shape[1]) < np.reshape(counts, (-1, 1)), 1)
    return chosen & allowed


def _owners(chosen: np.ndarray, claims: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the chosen rows, and for each the object with the best claim among those that chose it."""
    rows = np.flatnonzero(chosen.any(0))
    return rows, np.where(chosen[:, rows], claims[:, rows], -np.inf).argmax(0)


def task_aligned(predicted: Predicted, truth: Truth, count: int) -> Assigned:
    """Give each object the `count` rows inside it at which score and IoU are both high.

    Its best row is to score its best IoU, and the others less in proportion.
    """
    # An object that is smaller than a cell would fall between the points.
    sides = np.maximum(truth.boxes[:, None, 2:] - truth.boxes[:, None, :2], predicted.strides.min())
    inside = (_distances_from_centres(truth, predicted.points) <= sides / 2).all(2)
    near = np.flatnonzero(inside.any(0))
    overlaps = iou(truth.boxes[:, None], predicted.boxes[near])
    scores = predicted.scores[near][:, truth.class_ids].T
    merits = (scores + _TINY) ** _SCORE_POWER * (overlaps + _TINY) ** _IOU_POWER
    rows, objects = _owners(_best_rows(merits, inside[:, near], count), overlaps)
    best_merits, best_overlaps = np.zeros((2, len(truth.boxes)))
    np.maximum.at(best_merits, objects, merits[objects, rows])
    np.maximum.at(best_overlaps, objects, overlaps[objects, rows])
    peaks = np.minimum(np.maximum(best_overlaps, _LEAST_PEAK), truth.certainties)
    return Assigned(near[rows], objects, merits[objects, rows] / best_merits[objects] * peaks[objects])


def cheapest(predicted: Predicted, truth: Truth) -> Assigned:
    """Give each object the rows near its centre that cost least, and more of them where many fit it well: SimOTA."""
    allowed = (_distances_from_centres(truth, predicted.points) < _REACH * predicted.strides[:, None]).all(2)
    near = np.flatnonzero(allowed.any(0))
    allowed = allowed[:, near]
    overlaps = iou(truth.boxes[:, None], predicted.boxes[near])
    chances = np.sqrt(predicted.scores[near].astype(float)).clip(_TINY, 1 - _TINY)
    own = chances[:, truth.class_ids].T
    cross_entropies = np.log1p(-own) - np.log(own) - np.log1p(-chances).sum(1)
    costs = cross_entropies - _IOU_COST * np.log(overlaps + _TINY)
    counts = np.maximum(np.sort(overlaps * allowed, 1)[:, -_SUMMED:].sum(1).astype(int), 1)
    rows, objects = _owners(_best_rows(-costs, allowed, counts), -costs)
    return Assigned(near[rows], objects, np.minimum(overlaps[objects, rows], truth.certainties[objects]))

"""Fit anchors to the true boxes. A row's anchor is the size of the object that it fires on, over its growth."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from yolotiny.datasets.dataset import Sample
from yolotiny.measuring.settings.trials import Run
from yolotiny.spec.heads.anchors import Masks
from yolotiny.spec.heads.arrays import NUMPY
from yolotiny.spec.heads.cells import Cells
from yolotiny.spec.heads.head import PlacedHead, RowValues
from yolotiny.spec.spec import Spec

_FIRES = 0.05
# A row lies on an object if their centres are within this share of its sides, or this many pixels.
_NEAR_SHARE = 0.2
_NEAR_PIXELS = 2
# Sizes within this factor of each other are taken for the same anchor.
_SAME_ANCHOR = np.log(1.35)
_FEWEST_OBJECTS = 3
_MOST_VOTES = 2000


@dataclass(frozen=True)
class _Votes:
    """Parallel arrays with a row for each pair of a firing row and an object under it."""

    # The place of the row's anchor in the list.
    anchor: np.ndarray
    # The logarithms of the width and the height that the anchor would need.
    sides: np.ndarray
    weight: np.ndarray
    # A number for the object, since several cells may fire on one.
    target: np.ndarray


def _votes_in(head: PlacedHead, mask: Sequence[int], cells: Cells, truth: np.ndarray) -> tuple[np.ndarray, ...]:
    row = RowValues(NUMPY, head.layer, cells.values)
    chance = head.layer.confidence(NUMPY, row)[:, 0]
    (firing,) = (chance > _FIRES).nonzero()
    unit_boxes = head.layer.boxes(NUMPY, row, np.stack([cells.column, cells.row], 1), head.stride, 1)[firing]
    low, high = np.split(unit_boxes, 2, 1)
    true_sides = truth[:, 2:] - truth[:, :2]
    apart = np.abs((low + high)[:, None] - truth[:, :2] - truth[:, 2:]) / 2
    # A large object's centre is often near by chance, so the reach ends at a cell.
    reach = np.clip(_NEAR_SHARE * true_sides, _NEAR_PIXELS, head.stride)
    rows, targets = (apart < reach).all(2).nonzero()
    sides = np.log(true_sides[targets] / np.maximum(high - low, 1e-6)[rows])
    return np.array(mask)[cells.slot[firing][rows]], sides, chance[firing][rows], targets


def _votes(spec: Spec, masks: Masks, runs: Sequence[Run], samples: Sequence[Sample]) -> _Votes:
    assert spec.heads is not None
    columns = []
    objects = 0
    for (framing, likely), sample in zip(runs, samples, strict=False):
        truth = framing.placement.to_canvas(sample.boxes[~sample.ignored], framing.width, framing.height)
        for head, mask, cells in zip(spec.heads.heads, masks, likely, strict=True):
            *votes, targets = _votes_in(head, mask, cells, truth)
            columns.append((*votes, objects + targets))
        objects += len(truth)
    return _Votes(*map(np.concatenate, zip(*columns, strict=True)))


def _agreed_sides(votes: _Votes, anchor: int) -> tuple[float, float] | None:
    """Return the median of the votes that agree with most others. The rest lie on some other object nearby."""
    (own,) = (votes.anchor == anchor).nonzero()
    own = own[np.argsort(-votes.weight[own])[:_MOST_VOTES]]
    sides = votes.sides[own]
    agree = np.abs(sides[:, None] - sides).max(2, initial=0) < _SAME_ANCHOR
    if not len(own):
        return None
    agreeing = own[agree[(agree @ votes.weight[own]).argmax()]]
    if len(set(votes.target[agreeing].tolist())) < _FEWEST_OBJECTS:
        return None
    width, height = (_weighted_median(side, votes.weight[agreeing]) for side in np.exp(votes.sides[agreeing]).T)
    return float(f"{width:.3g}"), float(f"{height:.3g}")


def _weighted_median(values: np.ndarray, weights: np.ndarray) -> float:
    order = np.argsort(values)
    below = np.cumsum(weights[order]) - weights[order] / 2
    return float(np.interp(weights.sum() / 2, below, values[order]))


def with_fitted_anchors(
    spec: Spec, runs: Sequence[Run], samples: Sequence[Sample], *, keeps_masks: bool
) -> tuple[Spec, int]:
    """Return a spec with the anchors that the objects show, and the number of anchors that too few objects show."""
    heads = spec.heads
    assert heads is not None
    anchors = list(heads.anchors)
    masks = heads.masks
    used = [place for mask in masks for place in mask]
    if not keeps_masks and len(set(used)) < len(used):
        # Two heads that share an anchor here need not have done so in training.
        anchors = [anchor for head in heads.heads[::-1] for anchor in head.layer.priors]
        ends = len(anchors) - np.cumsum([0, *map(len, masks)])
        masks = tuple(tuple(range(end - len(mask), end)) for mask, end in zip(masks, ends.tolist(), strict=False))
    votes = _votes(spec, masks, runs, samples)
    fitted = {place: _agreed_sides(votes, place) for mask in masks for place in mask}
    chosen = tuple(fitted.get(place) or anchor for place, anchor in enumerate(anchors))
    return replace(spec, layout=heads.with_anchors(chosen, masks)), list(fitted.values()).count(None)

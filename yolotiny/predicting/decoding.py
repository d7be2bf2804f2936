"""From raw heads to boxes."""

import itertools
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from yolotiny.boxes import nms
from yolotiny.model.cells import Cells, objectness_floor
from yolotiny.model.layers import Head
from yolotiny.model.preprocessing import Placement
from yolotiny.model.settings import Settings
from yolotiny.predicting.class_rules import ANY_CLASS, ClassRules
from yolotiny.predicting.detections import Detections
from yolotiny.support.arrays import sigmoid

# Boxes [N, 4] in input pixels, scores and class ids.
Candidates = tuple[np.ndarray, np.ndarray, np.ndarray]

_LARGEST_EXPONENT = 30


@lru_cache(maxsize=32)
def _anchor_table(heads: tuple[Head, ...]) -> np.ndarray:
    """Return a row for each anchor of each head: stride, scale_xy, whether sizes are squared, width and height."""
    rows = [
        (head.stride, head.yolo.scale_xy, head.yolo.squared_sizes, *anchor) for head in heads for anchor in head.anchors
    ]
    return np.array(rows, np.float64)


def _candidates(cells: Sequence[Cells], heads: tuple[Head, ...], score: float) -> Candidates:
    """Decode all heads in one pass, since with so few cells the time goes to each call and not to the arithmetic."""
    firsts = itertools.accumulate((len(head.yolo.mask) for head in heads), initial=0)
    numbered = [(one.anchor + first, one.column, one.row) for one, first in zip(cells, firsts, strict=False)]
    places = np.concatenate(numbered, 1).T
    anchors = _anchor_table(heads)[places[:, 0]]
    stride, scale, squared, sizes = anchors[:, :1], anchors[:, 1:2], anchors[:, 2:3], anchors[:, 3:]
    values = np.concatenate([one.values for one in cells])
    chances = sigmoid(values)
    scores = chances[:, 4:5] * chances[:, 5:]
    cell, class_ids = (scores > score).nonzero()
    centre = ((chances[:, :2] - 0.5) * scale + 0.5 + places[:, 1:]) * stride
    growth = np.where(squared, (2 * chances[:, 2:4]) ** 2, np.exp(np.minimum(values[:, 2:4], _LARGEST_EXPONENT)))
    half = growth * sizes / 2
    boxes = np.concatenate([centre - half, centre + half], 1, dtype=np.float32)
    return boxes[cell], scores[cell, class_ids], class_ids


def cells_of(outputs: Sequence[np.ndarray], settings: Settings) -> list[Cells]:
    """Pick from one image's raw heads, each [C, H, W], the cells that may reach the score."""
    floor = objectness_floor(settings.score)
    return [Cells.above(output, head, floor) for output, head in zip(outputs, settings.network.heads, strict=True)]


def suppress_overlaps(found: Candidates, settings: Settings, rules: ClassRules = ANY_CLASS) -> Candidates:
    """Apply the rules for each class, then NMS, then the limit on boxes."""
    boxes, scores, class_ids = found
    if rules.floors is not None:
        wanted = scores > rules.floors[class_ids]
        boxes, scores, class_ids = boxes[wanted], scores[wanted], class_ids[wanted]
    kept = nms(boxes, scores, settings.nms, class_ids=None if rules.agnostic else class_ids, limit=settings.max_boxes)
    return boxes[kept], scores[kept], class_ids[kept]


def decode_cells(cells: Sequence[Cells], settings: Settings, rules: ClassRules = ANY_CLASS) -> Candidates:
    """Turn each head's cells into boxes. A box counts once for every class whose score passes."""
    found = _candidates(cells, settings.network.heads, rules.lowest_score(settings))
    return suppress_overlaps(found, settings, rules)


def decode_heads(outputs: Sequence[np.ndarray], settings: Settings) -> Candidates:
    """Turn one image's raw heads into boxes."""
    return decode_cells(cells_of(outputs, settings), settings)


def labelled(found: Candidates, settings: Settings, width: int, height: int) -> Detections:
    """Return boxes in a source's pixels as its Detections."""
    boxes, scores, class_ids = found
    # A box that lies wholly in the letterbox padding has nothing left after clipping.
    seen = (boxes[:, 2:] > boxes[:, :2]).all(1)
    labels = np.array([settings.labels[class_id] for class_id in class_ids[seen].tolist()], str)
    return Detections(boxes[seen], scores[seen], class_ids[seen], labels, width, height)


def placed(found: Candidates, settings: Settings, placement: Placement, width: int, height: int) -> Detections:
    """Move boxes from the network's canvas onto a source of this size."""
    boxes, scores, class_ids = found
    return labelled((placement.to_source(boxes, width, height), scores, class_ids), settings, width, height)


def detect(
    outputs: Sequence[np.ndarray], settings: Settings, placement: Placement, width: int, height: int
) -> Detections:
    """Turn one image's raw heads into its Detections."""
    return placed(decode_heads(outputs, settings), settings, placement, width, height)

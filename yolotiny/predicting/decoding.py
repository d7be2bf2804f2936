"""From raw heads to boxes."""

import math
from collections.abc import Sequence

import numpy as np

from yolotiny.boxes import nms
from yolotiny.model.layers import Head
from yolotiny.model.preprocessing import Placement
from yolotiny.model.settings import Settings
from yolotiny.predicting.detections import Detections

# Boxes [N, 4] in input pixels, scores and class ids.
Candidates = tuple[np.ndarray, np.ndarray, np.ndarray]

_LARGEST_EXPONENT = 30


def sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(np.minimum(-x, 80)))


def _decode_head(output: np.ndarray, head: Head, score: float) -> Candidates:
    cells = output.reshape(len(head.yolo.mask), -1, *output.shape[1:])
    # No score exceeds its objectness, so nearly every cell is ruled out before any arithmetic.
    floor = -math.inf if score <= 0 else math.inf if score >= 1 else math.log(score / (1 - score)) - 1e-4
    anchor, row, column = np.nonzero(cells[:, 4] > floor)
    values = cells[anchor, :, row, column]
    chances = sigmoid(values)
    scores = chances[:, 4:5] * chances[:, 5:]
    cell, class_ids = np.nonzero(scores > score)
    scale = head.yolo.scale_xy
    centre = (chances[:, :2] * scale + (1 - scale) / 2 + np.stack([column, row], 1)) * head.stride
    half = np.exp(np.minimum(values[:, 2:4], _LARGEST_EXPONENT)) * np.array(head.anchors)[anchor] / 2
    return np.concatenate([centre - half, centre + half], 1, dtype=np.float32)[cell], scores[cell, class_ids], class_ids


def decode(outputs: Sequence[np.ndarray], settings: Settings) -> Candidates:
    """Decode one image's heads, each [C, H, W]: a box is kept once for every class whose score passes, then NMS."""
    parts = [
        _decode_head(output, head, settings.score) for output, head in zip(outputs, settings.network.heads, strict=True)
    ]
    boxes, scores, class_ids = (np.concatenate(column) for column in zip(*parts, strict=True))
    kept = nms(boxes, scores, settings.nms, class_ids=class_ids, limit=settings.max_boxes)
    return boxes[kept], scores[kept], class_ids[kept]


def detect(
    outputs: Sequence[np.ndarray], settings: Settings, placement: Placement, width: int, height: int
) -> Detections:
    boxes, scores, class_ids = decode(outputs, settings)
    boxes = placement.to_source(boxes, width, height)
    # A box that lies wholly in the letterbox padding has nothing left after clipping.
    seen = (boxes[:, 2:] > boxes[:, :2]).all(1)
    labels = np.array([settings.labels[class_id] for class_id in class_ids[seen].tolist()], str)
    return Detections(boxes[seen], scores[seen], class_ids[seen], labels, width, height)

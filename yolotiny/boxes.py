"""Box arithmetic. A box is x1, y1, x2, y2 along the last axis."""

from collections import defaultdict

import numpy as np
from numpy.typing import ArrayLike

from yolotiny.errors import WrongArgumentError, YolotinyError, gist

__all__ = ["ciou", "iou", "nms"]


def _as_numbers(name: str, values: ArrayLike) -> np.ndarray:
    try:
        return np.asarray(values, np.float64)
    except (TypeError, ValueError) as error:
        raise WrongArgumentError(f"The {name} must be numbers: {gist(error)}") from None


def _as_boxes(boxes: ArrayLike) -> np.ndarray:
    array = _as_numbers("boxes", boxes)
    if array.shape == (0,):
        return array.reshape(0, 4)
    if array.shape[-1:] != (4,):
        raise YolotinyError(f"Boxes have shape {list(array.shape)}; the last axis must hold x1, y1, x2, y2.")
    return array


def _ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    return np.divide(top, bottom, out=np.zeros(np.broadcast(top, bottom).shape), where=bottom > 0)


def _sides(boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.maximum(boxes[..., 2] - boxes[..., 0], 0), np.maximum(boxes[..., 3] - boxes[..., 1], 0)


def shared_areas(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return the areas in which boxes overlap, broadcast."""
    width = np.minimum(boxes[..., 2], others[..., 2]) - np.maximum(boxes[..., 0], others[..., 0])
    height = np.minimum(boxes[..., 3], others[..., 3]) - np.maximum(boxes[..., 1], others[..., 1])
    return np.maximum(width, 0) * np.maximum(height, 0)


def iou(first: ArrayLike, second: ArrayLike) -> np.ndarray:
    """Intersection over union, broadcast: `iou(a[:, None], b)` is the full matrix. Empty boxes give 0."""
    a = _as_boxes(first)
    b = _as_boxes(second)
    shared = shared_areas(a, b)
    return _ratio(shared, np.multiply(*_sides(a)) + np.multiply(*_sides(b)) - shared)


def ciou(first: ArrayLike, second: ArrayLike) -> np.ndarray:
    """Complete IoU, broadcast: IoU less penalties for the distance of the centres and for unlike aspect."""
    a = _as_boxes(first)
    b = _as_boxes(second)
    overlap = iou(a, b)
    distance = (((a[..., :2] + a[..., 2:] - b[..., :2] - b[..., 2:]) / 2) ** 2).sum(-1)
    diagonal = ((np.maximum(a[..., 2:], b[..., 2:]) - np.minimum(a[..., :2], b[..., :2])) ** 2).sum(-1)
    aspect = 4 / np.pi**2 * (np.arctan2(*_sides(a)) - np.arctan2(*_sides(b))) ** 2
    return overlap - _ratio(distance, diagonal) - _ratio(aspect**2, 1 - overlap + aspect)


def overlaps_any(box: list[float], others: list[list[float]], threshold: float) -> bool:
    """Say whether a box's IoU with any of the others exceeds the threshold."""
    left, top, right, bottom = box
    area = (right - left) * (bottom - top)
    for x1, y1, x2, y2 in others:
        if x1 < right and left < x2 and y1 < bottom and top < y2:
            width = min(right, x2) - max(left, x1)
            height = min(bottom, y2) - max(top, y1)
            shared = width * height
            if width > 0 and shared > 0 and shared / (area + (x2 - x1) * (y2 - y1) - shared) > threshold:
                return True
    return False


def nms(
    boxes: ArrayLike,
    scores: ArrayLike,
    threshold: float = 0.45,
    *,
    class_ids: ArrayLike | None = None,
    limit: int | None = None,
) -> np.ndarray:
    """Return the indices that greedy suppression keeps, best first and at most `limit` of them.

    A box is dropped when its IoU with a better kept box exceeds `threshold`; with `class_ids`, only within its class.
    """
    corners = _as_boxes(boxes)
    ranks = _as_numbers("scores", scores)
    classes = np.zeros(ranks.shape, int) if class_ids is None else np.asarray(class_ids)
    if corners.ndim != 2 or not ranks.shape == classes.shape == corners.shape[:1]:
        raise YolotinyError("nms needs boxes of shape [N, 4], with N scores and N class ids.")
    best_first = np.argsort(-ranks, kind="stable")
    if _as_numbers("threshold", threshold) >= 1:
        return best_first[: None if limit is None else max(limit, 0)]
    # Plain Python beats arrays here: most pairs lie apart, which one comparison shows, and the limit ends the loop.
    kept: list[int] = []
    kept_boxes: dict[int, list[list[float]]] = defaultdict(list)
    for place in best_first.tolist():
        if limit is not None and len(kept) >= limit:
            break
        box = corners[place].tolist()
        rivals = kept_boxes[classes.item(place)]
        if not overlaps_any(box, rivals, threshold):
            kept.append(place)
            rivals.append(box)
    return np.array(kept, np.intp)

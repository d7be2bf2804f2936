"""Draw boxes on an image, with captions that hide no small object."""

import colorsys
from collections.abc import Sequence

import cv2
import numpy as np

from yolotiny.boxes import shared_areas

_FONT = cv2.FONT_HERSHEY_SIMPLEX
# OpenCV 5 draws any script; the fonts of 4 have ASCII only.
_DRAWS_UNICODE = int(cv2.__version__.partition(".")[0]) >= 5
_SMALLEST_SCALE = 0.4
# The font's scale is 1 for an image, or for a typical box, with a side of so many pixels.
_IMAGE_SIDE_OF_SCALE = 1400
_BOX_SIDE_OF_SCALE = 200
# A caption may cover this share of another box.
_MOST_COVERED = 0.12
# Outlines are at most this share of their box's shorter side.
_THICKEST_OUTLINE = 0.03


def _colour(class_id: int) -> tuple[int, ...]:
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb((0.3 + class_id * 0.618) % 1, 0.7, 1))


class _Space:
    """Finds a place for each caption, which covers no earlier caption and little of any box."""

    def __init__(self, boxes: np.ndarray, width: int, height: int) -> None:
        self._size = np.array([width, height])
        # The boxes, then the captions, each with the area of it that may be covered.
        self._taken = boxes
        self._allowed = _MOST_COVERED * (boxes[:, 2:] - boxes[:, :2]).prod(1)

    def take(self, box: np.ndarray, width: int, height: int) -> tuple[int, int] | None:
        """Return a caption's top left corner: above its box, else below it, else inside. None if there is no room."""
        left, top, right, bottom = box
        places = [(x, y) for y in (top - height, bottom, top) for x in (left, right - width)]
        for place in np.minimum(places, self._size - (width, height)).clip(0):
            caption = np.tile(place, 2) + np.array([0, 0, width, height])
            if (shared_areas(self._taken, caption) <= self._allowed).all():
                self._taken = np.vstack([self._taken, caption])
                self._allowed = np.append(self._allowed, 0)
                return int(place[0]), int(place[1])
        return None


def _draw_caption(
    canvas: np.ndarray, space: _Space, box: np.ndarray, class_id: int, caption: str, scale: float
) -> None:
    """Draw a caption, or with no room for it its label alone, or nothing."""
    weight = max(1, round(scale * 1.5))
    whole = caption if _DRAWS_UNICODE or all(ord(letter) < 128 for letter in caption) else f"class {class_id}"
    label = whole.rpartition(" ")[0] if whole == caption else ""
    for text in filter(None, (whole, label)):
        (width, height), below = cv2.getTextSize(text, _FONT, scale, weight)
        corner = space.take(box, width, height + below)
        if corner:
            left, top = corner
            cv2.rectangle(canvas, corner, (left + width, top + height + below), _colour(class_id), cv2.FILLED)
            cv2.putText(canvas, text, (left, top + height), _FONT, scale, (0, 0, 0), weight, cv2.LINE_AA)
            return


def draw_boxes(pixels: np.ndarray, boxes: np.ndarray, class_ids: np.ndarray, captions: Sequence[str]) -> np.ndarray:
    """Return a copy with the boxes on it. The first is on top, and has the first choice of a place for its caption."""
    canvas = pixels.copy()
    if not len(boxes):
        return canvas
    corners = boxes.round().astype(np.int64)
    sides = corners[:, 2:] - corners[:, :2]
    by_image = max(pixels.shape[:2]) / _IMAGE_SIDE_OF_SCALE
    scale = max(_SMALLEST_SCALE, min(by_image, float(np.median(sides)) / _BOX_SIDE_OF_SCALE))
    outlines = np.clip(sides.min(1) * _THICKEST_OUTLINE, 1, max(2, round(by_image * 1.5) + 1)).round().astype(int)
    for place in reversed(range(len(corners))):
        box = corners[place].tolist()
        cv2.rectangle(canvas, tuple(box[:2]), tuple(box[2:]), _colour(class_ids.item(place)), outlines.item(place))
    space = _Space(corners, pixels.shape[1], pixels.shape[0])
    for place, caption in enumerate(captions):
        _draw_caption(canvas, space, corners[place], class_ids.item(place), caption, scale)
    return canvas

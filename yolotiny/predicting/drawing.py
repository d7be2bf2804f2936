"""Draw boxes on a picture."""

import colorsys
from collections.abc import Sequence

import cv2
import numpy as np

_FONT = cv2.FONT_HERSHEY_SIMPLEX
# OpenCV 5 draws any script; the fonts of 4 have ASCII only.
_DRAWS_UNICODE = int(cv2.__version__.partition(".")[0]) >= 5


def _colour(class_id: int) -> tuple[int, ...]:
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb((0.3 + class_id * 0.618) % 1, 0.7, 1))


def draw_boxes(pixels: np.ndarray, boxes: np.ndarray, class_ids: np.ndarray, captions: Sequence[str]) -> np.ndarray:
    """Return a copy with the boxes on it, the first on top."""
    canvas = pixels.copy()
    scale = max(0.4, max(pixels.shape[:2]) / 1400)
    weight = max(1, round(scale * 1.5))
    entries = list(zip(boxes.round().astype(int).tolist(), class_ids.tolist(), captions, strict=True))
    for box, class_id, caption in reversed(entries):
        cv2.rectangle(canvas, box[:2], box[2:], _colour(class_id), weight + 1)
        if caption:
            text = caption if _DRAWS_UNICODE or caption.isascii() else f"class {class_id}"
            (width, height), below = cv2.getTextSize(text, _FONT, scale, weight)
            left = max(0, min(box[0], canvas.shape[1] - width))
            bottom = max(box[1], height + below)
            cv2.rectangle(
                canvas, (left, bottom - height - below), (left + width, bottom), _colour(class_id), cv2.FILLED
            )
            cv2.putText(canvas, text, (left, bottom - below), _FONT, scale, (0, 0, 0), weight, cv2.LINE_AA)
    return canvas

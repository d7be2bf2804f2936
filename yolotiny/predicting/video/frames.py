"""What every source of video gives."""

from typing import NamedTuple

import cv2
import numpy as np

from yolotiny.errors import YolotinyError

_USUAL_FRAME_RATE = 25.0
# Pixels nearer to square than this are left as they are, and a ratio beyond the widest is nonsense.
_NEARLY_SQUARE = 1.02
_WIDEST_PIXEL = 4
# OpenCV's numbers for these properties. Before 4.5 it has no names for them, and ignores them.
_ORIENTATION_META = 48
_ORIENTATION_AUTO = 49


class Frame(NamedTuple):
    """One frame, with its number and its time in seconds from the start."""

    number: int
    time: float
    pixels: np.ndarray


class DamagedFramesError(YolotinyError):
    """Some frames of a video could not be decoded. It is raised after all the others."""

    def __init__(self, message: str, count: int = 0) -> None:
        super().__init__(message)
        self.count = count


def plausible_rate(stated: float) -> float:
    """Return a stated frame rate, or the usual one in place of nonsense."""
    return stated if 0 < stated < 1000 else _USUAL_FRAME_RATE


def with_square_pixels(pixels: np.ndarray, aspect: float) -> np.ndarray:
    """Stretch a frame whose pixels are `aspect` times as wide as high to the shape in which a player shows it."""
    if not aspect > 0 or not _NEARLY_SQUARE < max(aspect, 1 / aspect) <= _WIDEST_PIXEL:
        return pixels
    height, width = pixels.shape[:2]
    return cv2.resize(pixels, (round(width * aspect), height) if aspect > 1 else (width, round(height / aspect)))


class Capture:
    """OpenCV's reader, whose frames are upright and have square pixels."""

    def __init__(self, *arguments: object) -> None:
        self.reader = reader = cv2.VideoCapture(*arguments)
        # OpenCV 4.11 would read a phone's video sideways.
        reader.set(_ORIENTATION_AUTO, 1)

    def pixels(self) -> np.ndarray | None:
        """Return the frame that the reader has grabbed."""
        _, pixels = self.reader.retrieve()
        wide, high = map(self.reader.get, (cv2.CAP_PROP_SAR_NUM, cv2.CAP_PROP_SAR_DEN))
        if pixels is None or min(wide, high) <= 0:
            return pixels
        is_turned = self.reader.get(_ORIENTATION_META) % 180 == 90
        return with_square_pixels(pixels, high / wide if is_turned else wide / high)

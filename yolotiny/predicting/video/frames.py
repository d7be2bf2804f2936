"""What every source of video gives."""

from dataclasses import dataclass

import numpy as np

from yolotiny.errors import YolotinyError

_USUAL_FRAME_RATE = 25.0


@dataclass(frozen=True)
class Frame:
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

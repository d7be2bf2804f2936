"""The few cells of a raw head that may hold an object."""

import math
from dataclasses import dataclass

import numpy as np

from yolotiny.model.layers import Head


@dataclass(frozen=True)
class Cells:
    """Parallel arrays: each cell's anchor, row and column, and its raw values [N, 5 + classes]."""

    anchor: np.ndarray
    row: np.ndarray
    column: np.ndarray
    values: np.ndarray

    @classmethod
    def above(cls, output: np.ndarray, head: Head, floor: float) -> "Cells":
        """Pick from one image's head, [C, H, W], the cells whose raw objectness is above `floor`."""
        by_anchor = output.reshape(len(head.yolo.mask), -1, *output.shape[1:])
        anchor, row, column = np.nonzero(by_anchor[:, 4] > floor)
        return cls(anchor, row, column, by_anchor[anchor, :, row, column])


def objectness_floor(score: float) -> float:
    """Return the raw objectness below which no box reaches `score`, since no score exceeds its objectness."""
    if not 0 < score < 1:
        return -math.inf if score <= 0 else math.inf
    return math.log(score / (1 - score)) - 1e-4

"""What any *layout* of a model's outputs provides: the way from one image's outputs to its scored boxes."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

# A model's outputs by name, for one image. Each keeps its batch axis.
Named = dict[str, np.ndarray]
# Boxes [N, 4] in input pixels, scores and class ids.
ScoredBoxes = tuple[np.ndarray, np.ndarray, np.ndarray]
# The few rows that may hold an object, in a form that only their layout knows.
Likely = Any


class Layout(ABC):
    """Reads in two steps, since a runtime may overwrite its outputs as soon as the first is done."""

    @abstractmethod
    def likely(self, outputs: Named, score: float) -> Likely:
        """Copy out the rows that may reach `score`."""

    @abstractmethod
    def boxes(self, likely: Likely, score: float, *, multilabel: bool) -> ScoredBoxes:
        """Return their boxes above `score`, before NMS. With `multilabel`, a box counts for every class that passes."""

    def read(self, outputs: Named, score: float, *, multilabel: bool = True) -> ScoredBoxes:
        return self.boxes(self.likely(outputs, score), score, multilabel=multilabel)


def passing_classes(scores: np.ndarray, score: float, multilabel: bool) -> tuple[np.ndarray, ...]:
    """Return the rows and the classes in [rows, classes] that are above `score`: all, or only each row's best."""
    if multilabel:
        return (scores > score).nonzero()
    (rows,) = (scores.max(1) > score).nonzero()
    return rows, scores[rows].argmax(1)


def part_of(found: ScoredBoxes, wanted: np.ndarray) -> ScoredBoxes:
    """Return the boxes at some places, or those of a mask."""
    return found[0][wanted], found[1][wanted], found[2][wanted]

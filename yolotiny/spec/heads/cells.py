"""Decode in NumPy only the few rows that may hold an object."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from yolotiny.spec.heads.arrays import NUMPY
from yolotiny.spec.heads.head import Head, PlacedHead, RowValues
from yolotiny.spec.layout import ScoredBoxes, passing_classes


def rows_of(output: np.ndarray, head: Head) -> np.ndarray:
    """View one image's output of a head, [C, H, W], as [rows per cell, H, W, values of a row]."""
    return output.reshape(head.rows_per_cell, -1, *output.shape[1:]).transpose(0, 2, 3, 1)


def confidence_map(output: np.ndarray, head: Head) -> np.ndarray:
    """Return, for each cell of one image's raw output, a number that none of its scores exceeds."""
    return head.confidence(NUMPY, RowValues(NUMPY, head, rows_of(output, head))).max((0, 3))


@dataclass(frozen=True)
class Cells:
    """Some rows of one head, as parallel arrays: each one's slot in its cell, that cell's place, and its values."""

    slot: np.ndarray
    row: np.ndarray
    column: np.ndarray
    values: np.ndarray

    @classmethod
    def above(cls, output: np.ndarray, head: Head, score: float) -> "Cells":
        """Pick from one image's raw output, [C, H, W], the rows that may reach `score`."""
        rows = rows_of(output, head)
        slot, row, column = head.may_pass(RowValues(NUMPY, head, rows), score).nonzero()
        return cls(slot, row, column, rows[slot, row, column])

    def write_into(self, output: np.ndarray, head: Head) -> None:
        """Put the values back at their places in a raw output."""
        rows_of(output, head)[self.slot, self.row, self.column] = self.values


class SameFormula:
    """Heads that differ only in their strides and priors.

    They are decoded in one pass, since with so few rows the time goes to each call and not to the arithmetic.
    """

    def __init__(self, heads: Sequence[PlacedHead]) -> None:
        self.head = heads[0].layer
        self.count = len(heads)
        # The stride and the prior of each slot of each head, and where each head's slots start among them.
        self._slots = np.array([(head.stride, *prior) for head in heads for prior in head.layer.priors], np.float64)
        self._firsts = list(itertools.accumulate((head.layer.rows_per_cell for head in heads), initial=0))

    def decode(self, cells: Sequence[Cells], score: float, multilabel: bool) -> ScoredBoxes:
        numbered = [(one.slot + first, one.column, one.row) for one, first in zip(cells, self._firsts, strict=False)]
        places = np.concatenate(numbered, 1).T
        slots = self._slots[places[:, 0]]
        row = RowValues(NUMPY, self.head, np.concatenate([one.values for one in cells]))
        scores = self.head.scores(NUMPY, row)
        passing, class_ids = passing_classes(scores, score, multilabel)
        boxes = self.head.boxes(NUMPY, row, places[:, 1:], slots[:, :1], slots[:, 1:])
        return boxes[passing].astype(np.float32), scores[passing, class_ids], class_ids

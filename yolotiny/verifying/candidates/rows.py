"""One head's rows on some images, decoded, so that files with and without decoding can be compared alike."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from yolotiny.spec.heads.arrays import NUMPY
from yolotiny.spec.heads.head import CLASSES, PlacedHead, RowValues
from yolotiny.spec.heads.in_graphs import cell_places

GEOMETRY = ("x", "y", "width", "height")
# A score closer than this to 0 or 1 has lost its logit to rounding.
LEAST_CHANCE = 1e-3
_SMALLEST_SIDE = 1e-3
_FARTHEST = 1e6


def logit(chances: np.ndarray, least: float = LEAST_CHANCE) -> np.ndarray:
    """Undo a sigmoid, as far as that can be done."""
    clipped = chances.astype(np.float64).clip(least, 1 - least)
    return np.log(clipped / (1 - clipped)).astype(np.float32)


@dataclass(frozen=True)
class Rows:
    """The arrays are [images, rows per cell, cells, ...]."""

    head: PlacedHead
    # The column and the row of each cell.
    cells: np.ndarray
    boxes: np.ndarray
    scores: np.ndarray
    # The channels that the scores are made from, and the name of each. The classes come last.
    logits: np.ndarray
    names: Sequence[str]

    @classmethod
    def of(cls, head: PlacedHead, raw: np.ndarray, labels: Sequence[str]) -> "Rows":
        """Decode a raw output, [images, C, H, W]."""
        layer = head.layer
        values = raw.reshape(len(raw), layer.rows_per_cell, layer.row_width, -1).transpose(0, 1, 3, 2)
        row = RowValues(NUMPY, layer, values)
        cells = cell_places(*raw.shape[2:])
        others = [part for part in layer.channels if part not in (*layer.box_parts, CLASSES)]
        boxes = layer.boxes(NUMPY, row, cells, head.stride, np.array(layer.priors)[:, None])
        logits = NUMPY.join([row[part] for part in (*others, CLASSES)])
        return cls(head, cells, boxes, layer.scores(NUMPY, row), logits, [*others, *labels])

    def as_decoded(self, boxes: np.ndarray, scores: np.ndarray, least: float) -> "Rows":
        """Return these rows as a graph that decodes gives them: with only boxes and final scores to go by."""
        classes = scores.shape[-1]
        scores = scores.clip(least, 1)
        return replace(self, boxes=boxes, scores=scores, logits=logit(scores, least), names=self.names[-classes:])

    @cached_property
    def geometry(self) -> np.ndarray:
        """Each box's centre, in cells from its own, and the logarithms of its sides."""
        low, high = np.split(np.nan_to_num(self.boxes).clip(-_FARTHEST, _FARTHEST), 2, -1)
        centres = (low + high) / 2 / self.head.stride - self.cells
        return NUMPY.join([centres, np.log((high - low).clip(_SMALLEST_SIDE))]).astype(np.float32)

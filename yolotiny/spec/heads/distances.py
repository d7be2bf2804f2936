"""Heads that give the distances from a cell to a box's four sides: PicoDet, PP-YOLOE, NanoDet, and YOLOv8 onwards."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from typing_extensions import Self

from yolotiny.spec.heads.arrays import NUMPY, Array, ArrayOps
from yolotiny.spec.heads.head import CLASSES, Head, Observed, Row
from yolotiny.spec.layer import Count

_SIDES = 4
_MOST_BINS = 64
_PICODET_BINS = 8
# YOLO26; PicoDet and NanoDet; the larger NanoDets; YOLOv8; PP-YOLOE.
_USUAL_BINS = (1, 8, 11, 16, 17)
# In distillation a bin counts by its share, and a little even without one, or nothing would keep it low.
_UNLIKELY_BIN = 0.01
_DISTANCE_WEIGHT = 0.25


@dataclass(frozen=True)
class DistanceHead(Head):
    """One row for each cell: the distances to the left, top, right and bottom, in cells, and the classes."""

    # The logits for each side, over which its distance is the expectation. With 1, the distance is given directly.
    bins: Count = 1
    # Whether a last logit says how well the box fits, as in PicoDet.
    aligned: bool = False
    classes_first: bool = False
    # The point of a cell that distances are measured from: 0 is its top left corner, and 0.5 its middle.
    offset: float = 0.5
    # The distance that the first bin stands for. PP-YOLOE's models for small objects start below zero.
    first_bin: float = 0.0

    title: ClassVar[str] = "distance"
    formulas: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "distances": {"offset": 0.5, "first_bin": 0.0},
        "distances-from-corner": {"offset": 0.0, "first_bin": 0.0},
    }
    box_parts: ClassVar[tuple[str, ...]] = ("distances",)

    def part_widths(self) -> dict[str, int]:
        box = {"distances": _SIDES * self.bins}
        classes = {"classes": self.classes}
        widths = classes | box if self.classes_first else box | classes
        return widths | {"alignment": 1} if self.aligned else widths

    def boxes(self, ops: ArrayOps, row: Row, cell: Array, stride: Array, prior: Array) -> Array:
        """Return x1, y1, x2, y2: a point of the cell, less two distances and plus the other two."""
        distances = row["distances"]
        if self.bins > 1:
            distances = ops.expectation(distances, [self.first_bin + step for step in range(self.bins)])
        point = cell + self.offset
        return ops.join([point - ops.columns(distances, 0, 2), point + ops.columns(distances, 2, 4)]) * stride

    def half_decoded(self, ops: ArrayOps, row: Row) -> dict[str, Array]:
        return {"distances": ops.expectation(row["distances"], range(self.bins))} if self.bins > 1 else {}

    def scores(self, ops: ArrayOps, row: Row) -> Array:
        """Return each class's chance, or with an alignment the root of the two's product."""
        chances = ops.sigmoid(row["classes"])
        if self.aligned:
            return ops.sqrt(chances * ops.sigmoid(row["alignment"]) + 1e-9)
        return chances

    def confidence(self, ops: ArrayOps, row: Row) -> Array:
        # A score rises with its logit, so only the best class needs decoding.
        best = {part: ops.largest(row[part]) for part in self.logit_parts}
        return self.scores(ops, best)

    @property
    def bound_power(self) -> int:
        return 2 if self.aligned else 1

    def error_weights(self, row: Row) -> tuple[dict[str, Array], dict[str, Array]]:
        chance = self.confidence(NUMPY, row)
        logits = row["distances"]
        sides = logits.reshape(*logits.shape[:-1], _SIDES, self.bins)
        likely = np.exp(sides - sides.max(-1, keepdims=True))
        shares = (likely / likely.sum(-1, keepdims=True)).reshape(logits.shape)
        entropy = {"classes": 1, "alignment": chance} if self.aligned else {"classes": 1}
        return entropy, {"distances": _DISTANCE_WEIGHT * chance * (shares + _UNLIKELY_BIN)}

    def runner_facts(self) -> dict[str, Any]:
        return {**super().runner_facts(), "bins": self.bins, "aligned": self.aligned}

    @classmethod
    def fields_from(cls, runner_facts: Mapping[str, Any]) -> dict[str, Any]:
        return {**runner_facts, "classes_first": runner_facts["channels"][CLASSES][0] == 0}

    @classmethod
    def of_width(cls, width: int, classes: int) -> Iterator[Self]:
        for aligned, classes_first in itertools.product((False, True), repeat=2):
            bins, rest = divmod(width - classes - aligned, _SIDES)
            if 0 < bins <= _MOST_BINS and not rest:
                yield cls((), classes, bins, aligned, classes_first)

    def suits_sources(self, widths: Sequence[int]) -> bool:
        # Without a convolution of its own, an alignment could not be told from one more class.
        return super().suits_sources(widths) and (not self.aligned or widths[-1] == 1)

    @property
    def is_usual(self) -> bool:
        # Beside other bins, one more channel is as likely to be an angle, or a pose model's only class.
        return self.bins == _PICODET_BINS if self.aligned else self.bins in _USUAL_BINS

    def fitted(self, observed: Observed) -> Iterator[Self]:
        plain = replace(self, offset=0.0, first_bin=0.0)
        shifts = (
            observed.boxes - plain.boxes(NUMPY, observed.row, observed.cell, observed.stride, 1)
        ) / observed.stride
        # The offset moves both corners the same way, and the first bin moves them apart.
        low, high = np.split(shifts, 2, 1)
        offset = round(float(np.median(high + low)) / 2, 3)
        first_bin = round(float(np.median(high - low)) / 2, 3)
        # Adding zero turns -0.0 into 0.0.
        yield replace(self, offset=offset + 0.0, first_bin=first_bin + 0.0 if self.bins > 1 else 0.0)

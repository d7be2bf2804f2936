"""Heads that give a centre and a size in cells: YOLOX."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from typing_extensions import Self

from yolotiny.spec.heads.arrays import NUMPY, Array, ArrayOps
from yolotiny.spec.heads.head import Observed, Row
from yolotiny.spec.heads.objectness import SIZE_WEIGHT, ObjectnessHead


@dataclass(frozen=True)
class CentreSizeHead(ObjectnessHead):
    """One row for each cell: centre, size, objectness and classes."""

    # The point of a cell that centres are measured from: 0 is its top left corner, and 0.5 its middle.
    offset: float = 0.0
    # Whether a score is the root of objectness times class, as in PaddleDetection's YOLOX.
    root_score: bool = False

    title: ClassVar[str] = "centre-and-size"
    formulas: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "yolox": {"offset": 0.0, "root_score": False},
        "yolox-centred": {"offset": 0.5, "root_score": False},
        "yolox-paddle": {"offset": 0.0, "root_score": True},
    }
    box_parts: ClassVar[tuple[str, ...]] = ("centre", "size")

    def part_widths(self) -> dict[str, int]:
        return {"centre": 2, "size": 2, "objectness": 1, "classes": self.classes}

    def boxes(self, ops: ArrayOps, row: Row, cell: Array, stride: Array, prior: Array) -> Array:
        """Return x1, y1, x2, y2: a centre counted from the cell, and a size that is exp(t) cells."""
        centre = row["centre"] + cell + self.offset
        half = ops.exp(row["size"]) * 0.5
        return ops.join([centre - half, centre + half]) * stride

    def scores(self, ops: ArrayOps, row: Row) -> Array:
        """Return objectness times class, or the root of that."""
        product = ops.sigmoid(row["objectness"]) * ops.sigmoid(row["classes"])
        return ops.sqrt(product) if self.root_score else product

    def confidence(self, ops: ArrayOps, row: Row) -> Array:
        chance = super().confidence(ops, row)
        return ops.sqrt(chance) if self.root_score else chance

    @property
    def bound_power(self) -> int:
        return 2 if self.root_score else 1

    def error_weights(self, row: Row) -> tuple[dict[str, Array], dict[str, Array]]:
        chance = NUMPY.sigmoid(row["objectness"])
        return {"objectness": 1, "classes": chance}, {"centre": chance, "size": SIZE_WEIGHT * chance}

    @classmethod
    def of_width(cls, width: int, classes: int) -> Iterator[Self]:
        head = cls((), classes)
        if head.width == width:
            yield head
            yield replace(head, root_score=True)

    def fitted(self, observed: Observed) -> Iterator[Self]:
        low, high = np.split(observed.boxes / observed.stride, 2, 1)
        offsets = (low + high) / 2 - observed.cell - observed.row["centre"]
        # Adding zero turns -0.0 into 0.0.
        yield replace(self, offset=round(float(np.median(offsets)), 3) + 0.0)

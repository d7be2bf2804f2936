"""Heads that grow each box from an anchor: YOLOv3, v4, v5, v7 and PP-YOLO."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from typing_extensions import Self

from yolotiny.spec.heads.arrays import NUMPY, Array, ArrayOps
from yolotiny.spec.heads.head import Mismatch, Observed, Priors, Row, RowValues
from yolotiny.spec.heads.objectness import SIZE_WEIGHT, ObjectnessHead
from yolotiny.spec.layer import LayerError

Anchors = Priors
# For each head, coarsest first, the places of its anchors in the network's list.
Masks = tuple[tuple[int, ...], ...]

_USUAL_ANCHORS_PER_HEAD = 3
# In a trained head, the raw centres and sizes average near 0, and the raw objectness well below it.
_WILD_COORDINATE = 2.5
_HIGH_OBJECTNESS = -0.5


@dataclass(frozen=True)
class AnchorHead(ObjectnessHead):
    """A row for each anchor: centre, size, objectness and classes."""

    anchors: Anchors
    # The places in `anchors` of those that this head uses.
    mask: tuple[int, ...]
    scale_x_y: float = 1.0
    # Whether a side is anchor * (2 * sigmoid(t))^2, as in Darknet's `new_coords`, and not anchor * exp(t).
    squared_sizes: bool = False
    # Whether the objectness alone scores a single class, whose own logit YOLOv7 never trains.
    objectness_only: bool = False

    title: ClassVar[str] = "anchor"
    formulas: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "yolov3": {"scale_x_y": 1.0, "squared_sizes": False, "objectness_only": False},
        "ppyolo": {"scale_x_y": 1.05, "squared_sizes": False, "objectness_only": False},
        "yolov5": {"scale_x_y": 2.0, "squared_sizes": True, "objectness_only": False},
        "yolov7": {"scale_x_y": 2.0, "squared_sizes": True, "objectness_only": True},
    }
    box_parts: ClassVar[tuple[str, ...]] = ("centre", "size")

    def part_widths(self) -> dict[str, int]:
        return {"centre": 2, "size": 2, "objectness": 1, "classes": self.classes}

    @property
    def priors(self) -> Priors:
        return tuple(self.anchors[slot] for slot in self.mask)

    def boxes(self, ops: ArrayOps, row: Row, cell: Array, stride: Array, prior: Array) -> Array:
        """Return x1, y1, x2, y2: a centre within the cell, and a size that is a multiple of the anchor."""
        centre = ((ops.sigmoid(row["centre"]) - 0.5) * self.scale_x_y + 0.5 + cell) * stride
        if self.squared_sizes:
            root = ops.sigmoid(row["size"]) * 2
            growth = root * root
        else:
            growth = ops.exp(row["size"])
        half = growth * prior * 0.5
        return ops.join([centre - half, centre + half])

    def scores(self, ops: ArrayOps, row: Row) -> Array:
        """Return objectness times class, or for YOLOv7's single class the objectness."""
        chance = ops.sigmoid(row["objectness"])
        return chance if self.objectness_only and self.classes == 1 else chance * ops.sigmoid(row["classes"])

    def with_classes(self, classes: int, widths: Sequence[int]) -> tuple[Self, list[int]]:
        head, needed = super().with_classes(classes, widths)
        # One class that is left of several has a trained logit, which must go on counting.
        return (replace(head, objectness_only=False) if classes == 1 < self.classes else head), needed

    def runner_facts(self) -> dict[str, Any]:
        return {**super().runner_facts(), "anchors": self.priors}

    @classmethod
    def fields_from(cls, runner_facts: Mapping[str, Any]) -> dict[str, Any]:
        return {**runner_facts, "mask": list(range(len(runner_facts["anchors"])))}

    def output_width(self, widths: Sequence[int]) -> int:
        if sum(widths) != self.width:
            raise LayerError(
                f"classes={self.classes} with {len(self.mask)} anchors needs filters={self.width} in the layer before, "
                f"not {sum(widths)}"
            )
        return self.width

    @property
    def needs_whole_cells(self) -> bool:
        # Darknet and Paddle scale these boxes by input / cells, which equals the stride only then.
        return True

    @classmethod
    def with_own_anchors(cls, classes: int, anchors: Anchors, scale_x_y: float = 1.0) -> Self:
        """Return a head that uses all of `anchors`. It has no sources yet."""
        return cls((), classes, anchors, tuple(range(len(anchors))), scale_x_y)

    @classmethod
    def of_width(cls, width: int, classes: int) -> Iterator[Self]:
        single = cls.with_own_anchors(classes, ((1.0, 1.0),))
        count, rest = divmod(width, single.row_width)
        if count and not rest:
            head = cls.with_own_anchors(classes, single.anchors * count)
            yield head
            yield replace(head, **cls.formulas["yolov5"])
            if classes == 1:
                yield replace(head, **cls.formulas["yolov7"])

    @property
    def is_usual(self) -> bool:
        return self.rows_per_cell == _USUAL_ANCHORS_PER_HEAD

    @property
    def logit_parts(self) -> tuple[str, ...]:
        return tuple(part for part in self.channels if part != "size" or self.squared_sizes)

    def fitted(self, observed: Observed) -> Iterator[Self]:
        if len(set(observed.slot.tolist())) < self.rows_per_cell:
            return
        low, high = np.split(observed.boxes, 2, 1)
        # Both are measured from the middle of the cell.
        found = (low + high) / 2 / observed.stride - observed.cell - 0.5
        unscaled = NUMPY.sigmoid(observed.row["centre"]) - 0.5
        scale = round(float(np.median(found / unscaled)), 3)
        for squared in (False, True):
            head = replace(self, scale_x_y=scale, squared_sizes=squared)
            unit = head.boxes(NUMPY, observed.row, observed.cell, observed.stride, 1)
            sides = (high - low) / (unit[:, 2:] - unit[:, :2])
            medians = [np.median(sides[observed.slot == slot], 0) for slot in range(self.rows_per_cell)]
            anchors = tuple((float(f"{width:.5g}"), float(f"{height:.5g}")) for width, height in medians)
            if np.min(anchors) > 0:
                yield replace(head, anchors=anchors, mask=tuple(range(len(anchors))))

    def mismatch(self, means: np.ndarray) -> Mismatch | None:
        row = RowValues(NUMPY, self, means.reshape(self.rows_per_cell, self.row_width))
        coordinates = NUMPY.join([row["centre"], row["size"]])
        wild = int((np.abs(coordinates) > _WILD_COORDINATE).sum())
        eager = int((row["objectness"] > _HIGH_OBJECTNESS).sum())
        if not wild or wild + eager < 2:
            return None
        return Mismatch(
            f"{wild} of its box coordinates average far from the cell's middle, "
            f"and {eager} of its anchors see an object in most cells",
            strong=bool(eager) or wild >= coordinates.size / 2,
        )

    def error_weights(self, row: Row) -> tuple[dict[str, Array], dict[str, Array]]:
        chance = self.confidence(NUMPY, row)
        return {"centre": chance, "objectness": 1, "classes": chance}, {"size": SIZE_WEIGHT * chance}


def anchors_and_masks(per_head: Sequence[Anchors], known: Anchors = ()) -> tuple[Anchors, Masks]:
    """Turn each head's anchors into one list and masks. The `known` list is kept if it holds them all."""
    pool = list(known)
    if not all(anchor in pool for anchors in per_head for anchor in anchors):
        pool = list(dict.fromkeys(anchor for anchors in reversed(per_head) for anchor in anchors))
    return tuple(pool), tuple(tuple(pool.index(anchor) for anchor in anchors) for anchors in per_head)

"""What every kind of head provides.

A head's *raw output* is the channels of its sources, joined. Each cell of it holds one or more *rows*, and each row
decodes to one box with a score for every class. A row is made of named *parts*, such as its class logits.
"""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from typing import Any, ClassVar, Protocol

import numpy as np
from typing_extensions import Self

from yolotiny.spec.heads.arrays import NUMPY, Array, ArrayOps
from yolotiny.spec.layer import WHOLE, BaseLayer, Count, LayerError

# The part that every row has.
CLASSES = "classes"
# Nearly every cell is background; starting there keeps the first steps from being spent on learning that.
_STARTING_LOGIT = -4.0
# A prior is the width and the height, in input pixels, from which a row's box grows.
Priors = tuple[tuple[float, float], ...]


class Row(Protocol):
    """Any number of rows along the leading axes. `row["classes"]` is that part of each."""

    def __getitem__(self, part: str, /) -> Array: ...


class RowValues:
    """Rows whose parts lie side by side along the last axis of one array."""

    __slots__ = ("_channels", "_ops", "_values")

    def __init__(self, ops: ArrayOps, head: "Head", values: Array) -> None:
        self._ops = ops
        self._channels = head.channels
        self._values = values

    def __getitem__(self, part: str) -> Array:
        return self._ops.columns(self._values, *self._channels[part])


@dataclass(frozen=True)
class Observed:
    """Rows of one head, with the boxes that someone else's decoding made of them. All are parallel arrays."""

    row: Row
    boxes: np.ndarray
    cell: np.ndarray
    # Which of its cell's rows each one is.
    slot: np.ndarray
    stride: int


@dataclass(frozen=True)
class Mismatch:
    """Why a head does not look trained, and whether that is enough for a refusal."""

    text: str
    strong: bool


@dataclass(frozen=True)
class Head(BaseLayer, ABC):
    """Marks its sources as a raw output, and says how to decode that.

    An export's `run.py` gets a copy of `boxes`, `scores`, `may_pass` and `floor`. So those use only their arguments
    and the head's fields.
    """

    classes: Count

    # How messages name the kind.
    title: ClassVar[str]
    # The values of its fields for each name that `--formula` takes.
    formulas: ClassVar[Mapping[str, Mapping[str, Any]]]
    # The parts that a box is made from. The others make the scores.
    box_parts: ClassVar[tuple[str, ...]]
    # The part that shows most cheaply whether a row can pass.
    bound_part: ClassVar[str] = CLASSES

    @abstractmethod
    def part_widths(self) -> dict[str, int]:
        """Return the width of each part of a row, in the order of the channels."""

    @abstractmethod
    def boxes(self, ops: ArrayOps, row: Row, cell: Array, stride: Array, prior: Array) -> Array:
        """Return x1, y1, x2, y2 in input pixels. `cell` holds each row's column and row in the grid."""

    @abstractmethod
    def scores(self, ops: ArrayOps, row: Row) -> Array:
        """Return the score of each class."""

    @abstractmethod
    def confidence(self, ops: ArrayOps, row: Row) -> Array:
        """Return a number that none of a row's scores exceeds."""

    def half_decoded(self, ops: ArrayOps, row: Row) -> dict[str, Array]:
        """Return any part in a further form that graphs put it out in, between its raw values and the box."""
        return {}

    def bound(self, ops: ArrayOps, row: Row) -> Array:
        """Return a cheap number for each row. Only one whose bound is above `floor(score)` can reach that score."""
        return ops.largest(row[self.bound_part])

    def floor(self, score: float) -> float:
        """Return the logit that `bound` must exceed, with room for another runtime's rounding."""
        chance = max(score, 0) ** self.bound_power - 1e-9
        if not 0 < chance < 1:
            return -math.inf if chance <= 0 else math.inf
        return math.log(chance / (1 - chance)) - 1e-4

    def may_pass(self, row: Row, score: float) -> np.ndarray:
        """Say for each row in NumPy whether its bound is above the floor."""
        # Listing the few values that are above it is faster than finding each row's largest.
        logits = row[self.bound_part]
        found = np.zeros(logits.shape[:-1], bool)
        found.flat[np.flatnonzero(logits > self.floor(score)) // logits.shape[-1]] = True
        return found

    @property
    def bound_power(self) -> int:
        """A score to this power is at most the chance of the best of `bound_part`."""
        return 1

    @classmethod
    @abstractmethod
    def of_width(cls, width: int, classes: int) -> Iterator[Self]:
        """Yield each head of this kind whose raw output has so many channels. They have no sources yet."""

    @abstractmethod
    def fitted(self, observed: Observed) -> Iterator[Self]:
        """Yield this head with the numbers that best explain the observed boxes. The caller checks that they do."""

    @abstractmethod
    def error_weights(self, row: Row) -> tuple[dict[str, Array], dict[str, Array]]:
        """Say how much each part of another model's rows counts against these: in a cross entropy, and squared.

        A part that is left out does not count. Each weight is a number, or a NumPy array that fits its part.
        """

    def distillation_weights(self, target: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return `error_weights` for each value of a raw output, [N, C, H, W]."""

        def as_rows(output: np.ndarray) -> RowValues:
            split = output.reshape(len(output), self.rows_per_cell, self.row_width, *output.shape[2:])
            return RowValues(NUMPY, self, np.moveaxis(split, 2, -1))

        entropy, squares = np.zeros((2, *target.shape), target.dtype)
        for output, weights in zip((entropy, squares), self.error_weights(as_rows(target)), strict=True):
            for part, weight in weights.items():
                as_rows(output)[part][...] = weight
        return entropy, squares

    def curvature(self, target: np.ndarray) -> np.ndarray:
        """Return what a small error in each raw value costs: the second derivative of the distillation loss."""
        entropy, squares = self.distillation_weights(target)
        chances = NUMPY.sigmoid(target)
        return entropy * chances * (1 - chances) + squares

    def starting_bias(self) -> np.ndarray:
        """Return the bias of each raw channel before training."""
        bias = np.zeros((self.rows_per_cell, self.row_width), np.float32)
        RowValues(NUMPY, self, bias)[self.bound_part][...] = _STARTING_LOGIT * self.bound_power
        return bias.ravel()

    def suits_sources(self, widths: Sequence[int]) -> bool:
        """Say whether convolutions of these widths, in this order, could make its raw output: none splits a part."""
        edges = {stop for _, stop in self.channels.values()} | {self.width}
        return edges.issuperset(itertools.accumulate(widths))

    @property
    def is_usual(self) -> bool:
        """Whether its shape is common enough to be assumed, where a graph does not decode its boxes."""
        return True

    @property
    def logit_parts(self) -> tuple[str, ...]:
        """The parts that go through a sigmoid first, which a graph may already have applied."""
        return tuple(part for part in self.channels if part not in self.box_parts)

    @property
    def priors(self) -> Priors:
        """One for each row of a cell. A head without anchors has one row, and ignores its prior."""
        return ((1.0, 1.0),)

    @property
    def needs_whole_cells(self) -> bool:
        """Whether its stride must divide the input's sides."""
        return False

    def mismatch(self, means: np.ndarray) -> Mismatch | None:
        """Say what is unlike a trained head in the expected mean of each raw channel, if this kind can tell."""
        return None

    def runner_facts(self) -> dict[str, Any]:
        """Return what `export.json` must hold, beside its stride, for a runner to decode this head."""
        return {"kind": self.kind(), "classes": self.classes, "channels": self.channels, **self.formula_numbers}

    @classmethod
    def fields_from(cls, runner_facts: Mapping[str, Any]) -> dict[str, Any]:
        """Undo `runner_facts`: return the head's fields, perhaps among other entries."""
        return dict(runner_facts)

    def _laid_out(self, parts: Sequence[str]) -> dict[str, tuple[int, int]]:
        widths = self.part_widths()
        edges = itertools.pairwise(itertools.accumulate((widths[part] for part in parts), initial=0))
        return dict(zip(parts, edges, strict=True))

    @cached_property
    def channels(self) -> dict[str, tuple[int, int]]:
        """Where each part starts and stops within a row."""
        return self._laid_out(list(self.part_widths()))

    @cached_property
    def boxes_first(self) -> dict[str, tuple[int, int]]:
        """The same for a row that starts with its box. A split head's map of boxes holds just that start."""
        return self._laid_out([*self.box_parts, *(part for part in self.channels if part not in self.box_parts)])

    @property
    def box_width(self) -> int:
        return self.boxes_first[self.box_parts[-1]][1]

    @cached_property
    def row_width(self) -> int:
        return sum(self.part_widths().values())

    @cached_property
    def rows_per_cell(self) -> int:
        return len(self.priors)

    @property
    def width(self) -> int:
        """The number of channels in its raw output."""
        return self.rows_per_cell * self.row_width

    @property
    def formula_numbers(self) -> dict[str, Any]:
        """The fields that `--formula` sets."""
        return {name: getattr(self, name) for name in next(iter(self.formulas.values()))}

    @property
    def formula(self) -> str:
        """Its decoding by name, or else by its numbers."""
        numbers = self.formula_numbers
        names = [name for name, known in self.formulas.items() if known == numbers]
        return names[0] if names else " ".join(f"{name}={value:g}" for name, value in numbers.items())

    def with_classes(self, classes: int, widths: Sequence[int]) -> tuple[Self, list[int]]:
        """Return the head for another class count, and the widths that its sources then need in place of `widths`."""
        resized = replace(self, classes=classes)
        holder = int(np.searchsorted(np.cumsum(widths), self.channels[CLASSES][0], side="right"))
        needed = list(widths)
        needed[holder] += resized.width - self.width
        return resized, needed

    def output_width(self, widths: Sequence[int]) -> int:
        if sum(widths) != self.width:
            raise LayerError(f"a head of {self.classes} classes needs {self.width} channels, not {sum(widths)}")
        return self.width

    def output_stride(self, strides: Sequence[Fraction]) -> Fraction:
        if WHOLE in strides:
            raise LayerError("a head cannot follow global pooling")
        return super().output_stride(strides)


@dataclass(frozen=True)
class PlacedHead:
    """A head with the stride of its grid, and its place in a network's list of layers if it is in one."""

    stride: int
    layer: Head
    index: int = 0

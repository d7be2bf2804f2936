"""Account for every value that a graph puts out, by what our heads make of the same raw values.

Graphs lay out their outputs in many ways, so each way is tried. In the right one, the columns read as a sequence of
known quantities: boxes, scores, or parts of the raw rows. Any other column is a difference.
"""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from yolotiny.importing.layouts.head_rows import Table, tables_in
from yolotiny.spec.agreement import ONNXRUNTIME_SIGMOID_STEP
from yolotiny.spec.heads.arrays import NUMPY, NumpyArrays
from yolotiny.spec.heads.head import Head, Observed, RowValues
from yolotiny.spec.heads.in_graphs import cell_places

_BOXES = "boxes"
_SCORES = "scores"
# Float32's rounding, and that of fitted anchors, stay well within these.
_PIXELS = 0.02
_BOX_SHARE = 2e-4
_SCORE_SHARE = 1e-3
_TINY_SCORE = 5e-5
_FEW_CELLS = 128
# Larger boxes come of an exponent that overflows, which runtimes treat differently.
_HUGE_BOX = 1e6


@dataclass(frozen=True)
class InputScale:
    """The input's width and height, and the factors from its pixels to those that the graph's boxes may be in."""

    size: tuple[int, int]
    scales: Sequence[tuple[float, float]] = ((1, 1),)
    # How far the runtime's sigmoid may be off in absolute terms, however small its result.
    sigmoid_step: float = 0

    @classmethod
    def of_onnx(cls, size: tuple[int, int]) -> "InputScale":
        """Return an ONNX graph's scale. Its boxes may be in the input's pixels, or in fractions of its sides."""
        width, height = size
        return cls(size, ((1, 1), (1 / width, 1 / height)), ONNXRUNTIME_SIGMOID_STEP)


@dataclass(frozen=True, order=True)
class Difference:
    """Columns that are not what they come nearest to."""

    # The median gap, as a share of the values themselves.
    share: float
    text: str


@dataclass(frozen=True)
class _Match:
    """A quantity that some columns hold."""

    quantity: str
    width: int
    # The head under which they do, which fitting may have changed.
    head: Head
    clipped: bool = False
    # For boxes: whether they are a centre and a size, and not corners.
    centred: bool = False


@dataclass
class Account:
    """What a graph's outputs turned out to be."""

    heads: list[Head]
    # For each head, the quantities that were found.
    found: list[set[str]]
    # The outputs that hold nothing but corners, and those that hold nothing but scores, as an NMS must be given.
    corner_outputs: set[str] = field(default_factory=set)
    score_outputs: set[str] = field(default_factory=set)
    clipped: bool = False
    columns: int = 0
    differences: list[Difference] = field(default_factory=list)

    def _has(self, quantity: str) -> bool:
        return all(quantity in found for found in self.found)

    @property
    def has_boxes(self) -> bool:
        """Whether the graph decodes the boxes of every head."""
        return self._has(_BOXES)

    @property
    def has_scores(self) -> bool:
        return self._has(_SCORES)

    @property
    def fault(self) -> str | None:
        """What keeps the heads from standing for the graph, if anything does."""
        if self.differences:
            return min(self.differences).text
        for head, found in zip(self.heads, self.found, strict=True):
            score_parts = head.channels.keys() - head.box_parts
            for quantity, parts in ((_BOXES, set(head.box_parts)), (_SCORES, score_parts)):
                if quantity not in found and not parts <= found:
                    return f"the outputs lack the {quantity} of a head"
        return None


def _difference(theirs: np.ndarray, ours: np.ndarray, subject: str, unit: str = "") -> Difference:
    gaps = np.nan_to_num(np.abs(theirs - ours), nan=_HUGE_BOX, posinf=_HUGE_BOX)
    shares = np.nan_to_num(gaps / (np.abs(theirs) + np.abs(ours)), nan=1)
    return Difference(float(np.median(shares)), f"{subject} differ by up to {gaps.max():.3g}{unit}")


def _from_centres(columns: np.ndarray) -> np.ndarray:
    centre, size = np.split(columns, 2, -1)
    return NUMPY.join([centre - size / 2, centre + size / 2])


def _same_boxes(theirs: np.ndarray, ours: np.ndarray) -> bool:
    reach = np.abs(ours).max(-1, keepdims=True)
    is_huge = reach > _HUGE_BOX
    return bool(((np.abs(theirs - ours) <= _PIXELS + _BOX_SHARE * reach) | is_huge).all() and not is_huge.all())


class _Nudged(NumpyArrays):
    """Computes with a sigmoid that is off by a step."""

    def __init__(self, step: float) -> None:
        self.step = step

    def sigmoid(self, x: np.ndarray) -> np.ndarray:
        return np.asarray(np.clip(super().sigmoid(x) + self.step, 0, 1))


class _Level:
    """One head, and its rows in several runs, as [runs, rows per cell, cells, row width]."""

    def __init__(
        self, head: Head, stride: int, rows: np.ndarray, cell: np.ndarray, frame: InputScale, may_fit: bool
    ) -> None:
        self.head = head
        self.stride = stride
        self.frame = frame
        self.may_fit = may_fit
        self.rows = rows
        self.row = RowValues(NUMPY, head, rows)
        self.cell = cell
        # Paddle clips to the last pixel, and others to the edge.
        self.last_pixel = np.array(frame.size * 2) - 1
        # Most mappings are wrong in every cell, so a few cells are tried first.
        self._step = max(len(cell) // math.ceil(_FEW_CELLS / len(rows)), 1)

    @classmethod
    def of(cls, head: Head, stride: int, raw: np.ndarray, frame: InputScale, may_fit: bool) -> "_Level":
        rows = raw.reshape(len(raw), head.rows_per_cell, head.row_width, -1).transpose(0, 1, 3, 2)
        return cls(head, stride, rows, cell_places(*raw.shape[2:]), frame, may_fit)

    @cached_property
    def _few(self) -> "_Level":
        rows = self.rows[:, :, :: self._step]
        return _Level(self.head, self.stride, rows, self.cell[:: self._step], self.frame, self.may_fit)

    def _quantities(self, ops: NumpyArrays) -> list[tuple[str, np.ndarray]]:
        raw = [(part, self.row[part]) for part in self.head.channels]
        chances = [(part, ops.sigmoid(self.row[part])) for part in self.head.logit_parts]
        scores = self.head.scores(ops, self.row)
        # Exports for Rockchip's NPUs add each cell's total score, those for OAK cameras its best, and YOLOv6
        # an objectness that is always 1.
        total = scores.sum(-1, keepdims=True).clip(0, 1)
        spare = [("total", total), ("one", np.ones_like(total)), ("best", scores.max(-1, keepdims=True))]
        return [(_SCORES, scores), *raw, *chances, *self.head.half_decoded(ops, self.row).items(), *spare]

    @cached_property
    def plain(self) -> list[tuple[str, np.ndarray, np.ndarray]]:
        """Each quantity that needs no fitting, with the least and the most that a runtime may make of it.

        Those are the scores, and each part before and after its sigmoid.
        """
        bounds = []
        step = self.frame.sigmoid_step
        lowest = self._quantities(_Nudged(-step))
        highest = self._quantities(_Nudged(step)) if step else lowest
        for (quantity, low), (_, high) in zip(lowest, highest, strict=True):
            room = min(_TINY_SCORE, _SCORE_SHARE * float(np.abs(high).max())) + _SCORE_SHARE * np.abs(high)
            bounds.append((quantity, low - room, high + room))
        return bounds

    def _boxes(self, head: Head) -> np.ndarray:
        return head.boxes(NUMPY, self.row, self.cell, self.stride, np.array(head.priors)[:, None])

    def _fitted(self, corners: np.ndarray) -> Iterator[Head]:
        at_edge = (corners == 0) | (corners == self.last_pixel) | (corners == self.last_pixel + 1)
        usable = ~at_edge.any(-1) & np.isfinite(corners).all(-1)
        if self.may_fit and usable.any():
            _, slot, cell = usable.nonzero()
            row = RowValues(NUMPY, self.head, self.rows[usable])
            yield from self.head.fitted(Observed(row, corners[usable], self.cell[cell], slot, self.stride))

    def _box_mappings(self, columns: np.ndarray) -> Iterator[tuple[_Match, np.ndarray]]:
        """Yield each way in which four columns may be boxes, with those columns as corners in input pixels."""
        for scale, centred in itertools.product(self.frame.scales if columns.shape[-1] >= 4 else (), (False, True)):
            pixels = columns[..., :4] / np.array(scale * 2)
            corners = _from_centres(pixels) if centred else pixels
            for head in itertools.chain([self.head], self._fitted(corners)):
                yield _Match(_BOXES, 4, head, centred=centred), corners

    def _are_clipped(self, corners: np.ndarray) -> bool:
        low, high = np.split(corners, 2, -1)
        return not ((low < -_PIXELS).any() or (high > np.add(self.frame.size, _PIXELS)).any())

    def matches(self, columns: np.ndarray) -> Iterator[_Match]:
        """Yield each quantity that `columns` start with."""
        if self._step > 1 and not any(self._few.matches(columns[:, :, :: self._step])):
            return
        for quantity, least, most in self.plain:
            theirs = columns[..., : least.shape[-1]]
            if theirs.shape == least.shape and ((least <= theirs) & (theirs <= most)).all():
                yield _Match(quantity, least.shape[-1], self.head)
        for match, corners in self._box_mappings(columns):
            ours = self._boxes(match.head)
            if _same_boxes(corners, ours):
                yield match
            elif self._are_clipped(corners) and _same_boxes(*(one.clip(0, self.last_pixel) for one in (corners, ours))):
                yield replace(match, clipped=True)

    def difference(self, columns: np.ndarray, name: str) -> Difference:
        """Say how far `columns` are from the boxes or the scores, whichever they are nearer to."""
        place = f"in {name}, at stride {self.stride},"
        found = [
            _difference(corners, self._boxes(match.head), f"the boxes {place}", " pixels")
            for match, corners in self._box_mappings(columns)
        ]
        scores = self.head.scores(NUMPY, self.row)
        if scores.shape[-1] <= columns.shape[-1]:
            found.append(_difference(columns[..., : scores.shape[-1]], scores, f"the scores {place}"))
        return min(found, default=_unknown(name))

    def rough_difference(self, columns: np.ndarray) -> float:
        """Return about the share by which `columns` differ, from a few cells."""
        return self._few.difference(columns[:, :, :: self._step], "").share


def _unknown(name: str) -> Difference:
    return Difference(np.inf, f"its output {name} holds neither boxes nor scores")


@dataclass
class _Mapping:
    """The quantities in a table from left to right, for each head, as far as they are known ones."""

    table: Table
    matches: list[tuple[int, _Match]] = field(default_factory=list)
    # The head and the columns at which it stopped short.
    rest: tuple[_Level, np.ndarray] | None = None

    @property
    def columns(self) -> int:
        return sum(match.width for _, match in self.matches)


def _read(table: Table, levels: Sequence[_Level]) -> _Mapping:
    mapping = _Mapping(table)
    starts = dict.fromkeys(table.values, 0)
    while pending := [number for number, start in starts.items() if start < table.values[number].shape[-1]]:
        for number in pending:
            columns = table.values[number][..., starts[number] :]
            match = next(levels[number].matches(columns), None)
            if match is None:
                mapping.rest = levels[number], columns
                return mapping
            mapping.matches.append((number, match))
            starts[number] += match.width
    return mapping


def _best_mapping(
    name: str, output: np.ndarray, levels: Sequence[_Level], quickly: bool
) -> tuple[_Mapping, Difference | None]:
    """Return the mapping that accounts for a whole output, or else the one that comes nearest, with what differs."""
    partial = []
    shapes = [(level.head.rows_per_cell, len(level.cell)) for level in levels]
    for table in tables_in(output, shapes):
        mapping = _read(table, levels)
        if mapping.rest is None:
            return mapping, None
        partial.append(mapping)
    furthest = max((mapping.columns for mapping in partial), default=0)
    nearest = [(mapping, *mapping.rest) for mapping in partial if mapping.rest and mapping.columns == furthest]
    if not nearest:
        return _Mapping(Table({}, None)), _unknown(name)
    if quickly:
        return nearest[0][0], _unknown(name)
    mapping, level, columns = min(nearest, key=lambda entry: entry[1].rough_difference(entry[2]))
    return mapping, level.difference(columns, name)


def _enter(account: Account, name: str, mapping: _Mapping) -> None:
    account.columns += mapping.columns
    for number, match in mapping.matches:
        account.found[number].add(match.quantity)
        if match.quantity == _BOXES:
            account.heads[number] = match.head
            account.clipped |= match.clipped
    held = {(match.quantity, match.centred) for _, match in mapping.matches}
    if held == {(_BOXES, False)}:
        account.corner_outputs.add(name)
    if held == {(_SCORES, False)}:
        account.score_outputs.add(name)


def account_for(
    outputs: Mapping[str, np.ndarray],
    heads: Sequence[Head],
    raws: Sequence[tuple[int, np.ndarray]],
    frame: InputScale,
    *,
    may_fit: bool = False,
    spare: Collection[str] = (),
    quickly: bool = False,
) -> Account:
    """Compare a graph's outputs, each [runs, ...], with what `heads` make of the same runs.

    Each of `raws` is a head's stride and its raw output, [runs, C, H, W]. With `may_fit`, numbers such as anchors are
    taken from the outputs. Those that are `spare` count if they hold something known, and may hold anything else.
    With `quickly`, it stops at the first difference, and does not measure that.
    """
    levels = [_Level.of(head, *raw, frame, may_fit) for head, raw in zip(heads, raws, strict=True)]
    account = Account(list(heads), [set() for _ in heads])
    tables = []
    unused = []
    # Wrong mappings divide by zero and overflow, and then simply do not match.
    with np.errstate(all="ignore"):
        for name, output in outputs.items():
            mapping, difference = _best_mapping(name, output.reshape(len(output), -1), levels, quickly)
            if difference and name in spare:
                unused.append(difference)
                continue
            _enter(account, name, mapping)
            if difference:
                account.differences.append(difference)
            else:
                tables.append(mapping.table)
            if difference and quickly:
                return account
    if account.fault:
        # What the heads lack may be what one of those was meant to hold.
        account.differences += unused
    for orders in ({table.slot_first for table in tables}, {table.coarsest_first for table in tables}):
        if orders >= {True, False}:
            account.differences.append(Difference(0, "its boxes and its scores list their rows in different orders"))
    return account

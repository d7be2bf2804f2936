"""Say a head's decoding in the layers of any target. Values lie along the channels, so nothing is transposed."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic

import numpy as np
from numpy.typing import ArrayLike

from yolotiny.network.activations import Sigmoid
from yolotiny.network.network import Network
from yolotiny.network.operations import Operations, T
from yolotiny.network.walk import walk
from yolotiny.spec.heads.arrays import ArrayOps
from yolotiny.spec.heads.head import Head


class DecodingOperations(Operations[T]):
    """What a writer needs for decoding, beside a network's own operations."""

    @abstractmethod
    def numbers(self, values: np.ndarray) -> T:
        """Store a constant of three axes, channels first. `add` and `multiply` take it second, and broadcast it."""

    @abstractmethod
    def exp(self, x: T) -> T: ...

    @abstractmethod
    def sqrt(self, x: T) -> T: ...

    @abstractmethod
    def side_by_side(self, parts: list[T]) -> T:
        """Join tensors of [N, C, 1, cells] along their last axis."""


@dataclass(frozen=True)
class LayerArray(Generic[T]):
    """A tensor of `width` channels. Arithmetic on it adds layers."""

    ops: DecodingOperations[T]
    value: T
    width: int

    # NumPy then leaves `array - self` to `__rsub__`.
    __array_ufunc__ = None

    def holding(self, value: T, width: int = 0) -> "LayerArray[T]":
        return LayerArray(self.ops, value, width or self.width)

    def _constant(self, values: ArrayLike) -> T:
        return self.ops.numbers(np.array(values, np.float32, ndmin=3))

    def __add__(self, other: "LayerArray[T] | ArrayLike") -> "LayerArray[T]":
        if isinstance(other, LayerArray):
            return self.holding(self.ops.add(self.value, other.value))
        return self.holding(self.ops.add(self.value, self._constant(other))) if np.any(other) else self

    def __mul__(self, other: "LayerArray[T] | ArrayLike") -> "LayerArray[T]":
        if isinstance(other, LayerArray):
            wide, narrow = (self, other) if self.width >= other.width else (other, self)
            return wide.holding(self.ops.multiply(wide.value, narrow.value))
        is_one = np.all(np.asarray(other) == 1)
        return self if is_one else self.holding(self.ops.multiply(self.value, self._constant(other)))

    __radd__ = __add__

    def __sub__(self, other: "LayerArray[T] | float") -> "LayerArray[T]":
        return self + other * -1

    def __rsub__(self, other: ArrayLike) -> "LayerArray[T]":
        return self * -1 + other

    def channels(self, start: int, stop: int) -> "LayerArray[T]":
        is_whole = stop - start == self.width
        return self if is_whole else self.holding(self.ops.channels(self.value, start, stop), stop - start)

    def flat(self) -> "LayerArray[T]":
        """Turn [N, C, H, W] into [N, C, 1, cells]."""
        return self.holding(self.ops.reshape(self.value, (self.width, 1, -1)))


class LayerArrays(ArrayOps):
    """The array operations of a head, along the channels."""

    def columns(self, x: LayerArray, start: int, stop: int) -> LayerArray:
        return x.channels(start, stop)

    def join(self, parts: Sequence[LayerArray]) -> LayerArray:
        first, *others = parts
        if not others:
            return first
        return first.holding(first.ops.concat([part.value for part in parts]), sum(part.width for part in parts))

    def sigmoid(self, x: LayerArray) -> LayerArray:
        return x.holding(x.ops.activate(x.value, Sigmoid()))

    def exp(self, x: LayerArray) -> LayerArray:
        return x.holding(x.ops.exp(x.value))

    def sqrt(self, x: LayerArray) -> LayerArray:
        return x.holding(x.ops.sqrt(x.value))

    def largest(self, x: LayerArray) -> LayerArray:
        raise AssertionError("neither boxes nor scores need the largest value")

    def expectation(self, logits: LayerArray, values: Sequence[float]) -> LayerArray:
        ops = logits.ops
        groups = logits.width // len(values)
        chances = ops.softmax(ops.transpose(ops.reshape(logits.value, (groups, len(values), -1)), (0, 2, 1)))
        means = ops.matmul(chances, ops.numbers(np.tile(np.array(values, np.float32)[:, None], (groups, 1, 1))))
        return logits.holding(ops.reshape(means, (groups, 1, -1)), groups)


LAYERS = LayerArrays()
# What one head's raw output is joined from.
Sources = Sequence[LayerArray]


def head_sources(network: Network, ops: DecodingOperations[T], image: T) -> list[Sources]:
    """Write a network up to its heads. Their sources are left apart, since decoding would only part them again."""
    indices = [index for head in network.heads for index in network.layers[head.index].sources]
    values = dict(zip(indices, walk(network, ops, image, indices), strict=True))
    return [
        [LayerArray(ops, values[index], network.widths[index]) for index in network.layers[head.index].sources]
        for head in network.heads
    ]


def _channels_of(sources: Sources, start: int, stop: int) -> LayerArray:
    pieces = []
    for source in sources:
        if start < source.width and stop > 0:
            pieces.append(source.channels(max(start, 0), min(stop, source.width)))
        start -= source.width
        stop -= source.width
    return LAYERS.join(pieces)


@dataclass(frozen=True)
class SlotRows:
    """One of the rows of each cell. A part is cut out only when it is asked for."""

    head: Head
    sources: Sources
    slot: int

    def __getitem__(self, part: str) -> LayerArray:
        start, stop = self.head.channels[part]
        first = self.slot * self.head.row_width
        return _channels_of(self.sources, first + start, first + stop)


def split_head(head: Head, sources: Sources) -> tuple[LayerArray, LayerArray]:
    """Return a head's map of raw boxes, and that of its scores."""
    slots = [SlotRows(head, sources, slot) for slot in range(head.rows_per_cell)]
    boxes = LAYERS.join([row[part] for row in slots for part in head.box_parts])
    return boxes, LAYERS.join([head.scores(LAYERS, row) for row in slots])

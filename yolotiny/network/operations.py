"""The operations in which every layer is said. NumPy, Paddle, each writer and each analysis supply them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Generic, TypeVar

from typing_extensions import Self

from yolotiny.arrays import Shape
from yolotiny.network.activations import Activation
from yolotiny.network.blocks import Block
from yolotiny.network.layers import AveragePool, Bilinear, MaxPool, Side
from yolotiny.spec.layer import WHOLE, BaseLayer, LayerError

# A shape without its batch. One side may be -1, for whatever is left.
Sides = Sequence[int | Side]
T = TypeVar("T")


@dataclass(frozen=True)
class Composite(BaseLayer, ABC):
    """A layer without weights, on one source. No writer knows it: it says itself in their operations."""

    @abstractmethod
    def lower(self, ops: "Operations[T]", x: T, width: int) -> T:
        """Compute the layer on an input of `width` channels."""

    @classmethod
    @abstractmethod
    def between(cls, width: int, output_width: int, shrink: int) -> Iterator[Self]:
        """Yield each layer of this kind that makes such an output, on a grid `shrink` times coarser.

        An import tries these on sample values, and so recognises the layer however a graph spells it.
        """

    def working_values(self, shape: Shape) -> int:
        """Count the values of the largest tensor that it makes from an input of shape [N, C, H, W]."""
        return math.prod(shape)

    def output_stride(self, strides: Sequence[Fraction]) -> Fraction:
        if strides[0] == WHOLE:
            raise LayerError(f"{self.kind()} is not supported after global pooling")
        return strides[0]


class Operations(ABC, Generic[T]):
    """What a walk needs. `T` stands for a layer's output: an array, a framework's tensor, or a name in a graph."""

    @abstractmethod
    def conv(self, x: T, block: Block) -> T:
        """Apply a convolution with its bias and batch norm, but not its activation."""

    @abstractmethod
    def activate(self, x: T, activation: Activation) -> T: ...

    @abstractmethod
    def max_pool(self, x: T, pool: MaxPool) -> T: ...

    @abstractmethod
    def average_pool(self, x: T, pool: AveragePool) -> T: ...

    @abstractmethod
    def global_pool(self, x: T) -> T: ...

    @abstractmethod
    def upsample(self, x: T, factor: int) -> T: ...

    @abstractmethod
    def bilinear(self, x: T, layer: Bilinear) -> T: ...

    @abstractmethod
    def tile(self, x: T, factor: int) -> T: ...

    @abstractmethod
    def concat(self, parts: list[T]) -> T: ...

    @abstractmethod
    def channels(self, x: T, start: int, stop: int) -> T: ...

    @abstractmethod
    def add(self, x: T, y: T) -> T: ...

    @abstractmethod
    def multiply(self, x: T, y: T) -> T:
        """Multiply `x` by `y`, which has the same grid or a single cell."""

    def dropout(self, x: T, probability: float) -> T:
        """Do nothing, except in training."""
        return x

    @abstractmethod
    def reshape(self, x: T, shape: Sides, like: T | None = None) -> T:
        """Give each image's values another shape, of up to four axes. Each `Side` is one of the grid of `like`."""

    @abstractmethod
    def transpose(self, x: T, axes: Sequence[int]) -> T:
        """Put the axes in this order. They are counted without the batch."""

    @abstractmethod
    def matmul(self, x: T, y: T) -> T:
        """Multiply [N, G, A, B] by [N, G, B, C]."""

    @abstractmethod
    def softmax(self, x: T) -> T:
        """Apply softmax along the last axis of [N, G, A, B]."""

    def to_grid(self, x: T, width: int, like: T, shrink: int = 1) -> T:
        """Reshape to `width` channels on the grid of `like`, or on one that is `shrink` times coarser."""
        return self.reshape(x, (width, Side.rows(shrink), Side.columns(shrink)), like)

    def composite(self, x: T, layer: Composite, width: int, stride: int) -> T:
        """Apply a composite layer to an input of this width and stride."""
        return layer.lower(self, x, width)


class Analysis(Operations[T]):
    """Operations that describe layers and do not compute them. A composite is taken whole, and never lowered."""

    @abstractmethod
    def composite(self, x: T, layer: Composite, width: int, stride: int) -> T: ...

    def _only_in_composites(self, *_: object, **__: object) -> T:
        raise AssertionError("an analysis does not lower composite layers")

    reshape = transpose = matmul = softmax = _only_in_composites


def fixed_sides(shape: Sides, like: Shape) -> Shape:
    """Replace each `Side` by its number, given the shape [N, C, H, W] that it refers to. A -1 stays."""
    return tuple(like[side.axis] // side.divisor if isinstance(side, Side) else side for side in shape)


def divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]

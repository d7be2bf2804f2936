"""What every composite layer provides."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import TYPE_CHECKING, TypeVar

from typing_extensions import Self

from yolotiny.model.layers import WHOLE, BaseLayer, LayerError
from yolotiny.support.arrays import Shape

if TYPE_CHECKING:
    from yolotiny.model.operations import Operations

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


def divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]

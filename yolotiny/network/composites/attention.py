"""Self-attention among the cells of a grid."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from typing_extensions import Self

from yolotiny.arrays import Shape
from yolotiny.network.activations import Scaled
from yolotiny.network.operations import Composite, T, divisors
from yolotiny.spec.layer import Count, LayerError

if TYPE_CHECKING:
    from yolotiny.network.operations import Operations


@dataclass(frozen=True)
class Attention(Composite):
    """Scaled dot-product attention. For each of its groups in turn, the source holds queries, keys and values."""

    # What the literature calls heads.
    groups: Count
    key_width: Count
    # Whether its scale, one over the root of `key_width`, was rounded to float16 with the rest of a model.
    half_scale: bool = False

    @property
    def scale(self) -> float:
        exact = self.key_width**-0.5
        return float(np.float16(exact)) if self.half_scale else exact

    def working_values(self, shape: Shape) -> int:
        batch, _, rows, columns = shape
        return batch * self.groups * (rows * columns) ** 2

    def output_width(self, widths: Sequence[int]) -> int:
        values = widths[0] - 2 * self.groups * self.key_width
        if values <= 0 or values % self.groups:
            raise LayerError(f"{widths[0]} channels are not {self.groups} groups of queries, keys and values")
        return values

    def lower(self, ops: "Operations[T]", x: T, width: int) -> T:
        share = width // self.groups
        # With a group's channels on the first axis, each of the three is a range of channels: [share, groups, cells].
        table = ops.transpose(ops.reshape(x, (self.groups, share, -1)), (1, 0, 2))
        queries = ops.transpose(ops.channels(table, 0, self.key_width), (1, 2, 0))
        keys = ops.transpose(ops.channels(table, self.key_width, 2 * self.key_width), (1, 0, 2))
        values = ops.transpose(ops.channels(table, 2 * self.key_width, share), (1, 2, 0))
        likeness = ops.activate(ops.matmul(queries, keys), Scaled(self.scale, 0.0))
        mixed = ops.matmul(ops.softmax(likeness), values)
        return ops.to_grid(ops.transpose(mixed, (0, 2, 1)), self.output_width([width]), like=x)

    @classmethod
    def between(cls, width: int, output_width: int, shrink: int) -> Iterator[Self]:
        for groups in divisors(output_width) if shrink == 1 else ():
            key_width, rest = divmod(width - output_width, 2 * groups)
            if key_width > 0 and not rest:
                yield cls((), groups, key_width)
                yield cls((), groups, key_width, half_scale=True)

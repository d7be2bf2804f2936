"""ShuffleNet's channel shuffle."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from typing_extensions import Self

from yolotiny.network.operations import Composite, T, divisors
from yolotiny.spec.layer import Count, LayerError

if TYPE_CHECKING:
    from yolotiny.network.operations import Operations


@dataclass(frozen=True)
class ChannelShuffle(Composite):
    """Cuts the channels into groups, then takes the first of each group, the second of each, and so on."""

    groups: Count

    def output_width(self, widths: Sequence[int]) -> int:
        if widths[0] % self.groups:
            raise LayerError(f"groups={self.groups} does not divide {widths[0]} channels")
        return widths[0]

    def lower(self, ops: "Operations[T]", x: T, width: int) -> T:
        grouped = ops.reshape(x, (self.groups, width // self.groups, -1))
        return ops.to_grid(ops.transpose(grouped, (1, 0, 2)), width, like=x)

    @classmethod
    def between(cls, width: int, output_width: int, shrink: int) -> Iterator[Self]:
        if (output_width, shrink) == (width, 1):
            yield from (cls((), groups) for groups in divisors(width)[1:-1])

"""Space to depth, which YOLOv5 and YOLOX call Focus."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import TYPE_CHECKING

from typing_extensions import Self

from yolotiny.network.layers import Side
from yolotiny.network.operations import Composite, T
from yolotiny.spec.layer import Count
from yolotiny.string_enum import StringEnum

if TYPE_CHECKING:
    from yolotiny.network.operations import Operations


class BlockOrder(StringEnum):
    """The order of the output's channels, slowest axis first."""

    # Focus.
    COLUMN_ROW_CHANNEL = "column, row, channel"
    # ONNX's SpaceToDepth.
    ROW_COLUMN_CHANNEL = "row, column, channel"
    # Pixel unshuffle.
    CHANNEL_ROW_COLUMN = "channel, row, column"


@dataclass(frozen=True)
class SpaceToDepth(Composite):
    """Turns each block of `factor` by `factor` cells into one cell, with all their channels."""

    factor: Count
    order: BlockOrder = BlockOrder.COLUMN_ROW_CHANNEL

    def output_width(self, widths: Sequence[int]) -> int:
        return widths[0] * self.factor**2

    def output_stride(self, strides: Sequence[Fraction]) -> Fraction:
        return super().output_stride(strides) * self.factor

    def lower(self, ops: "Operations[T]", x: T, width: int) -> T:
        factor = self.factor
        # ncnn allows four axes, so the channels share one with the rows of blocks.
        blocks = ops.reshape(x, (-1, factor, Side.columns(factor), factor), like=x)
        by_column = self.order is BlockOrder.COLUMN_ROW_CHANNEL
        planes = ops.transpose(blocks, (3, 1, 0, 2) if by_column else (1, 3, 0, 2))
        if self.order is BlockOrder.CHANNEL_ROW_COLUMN:
            planes = ops.transpose(ops.reshape(planes, (factor**2, width, -1)), (1, 0, 2))
        return ops.to_grid(planes, width * factor**2, like=x, shrink=factor)

    @classmethod
    def between(cls, width: int, output_width: int, shrink: int) -> Iterator[Self]:
        if shrink > 1 and output_width == width * shrink**2:
            yield from (cls((), shrink, order) for order in BlockOrder)

"""The basic kinds of layer. Each owns its numbers, and the rules for its output's width and stride."""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

from yolotiny.network.activations import LINEAR, Activation
from yolotiny.spec.layer import WHOLE, BaseLayer, Count, LayerError

NORM_EPSILON = 1e-5
# The source that stands for the network's input.
IMAGE = -1


def keeps_grid(size: int, stride: int, padding: int) -> bool:
    """Say whether a window with this much padding in all gives exactly input / stride cells."""
    return 0 < size - padding <= stride


@dataclass(frozen=True)
class Side:
    """In a shape: the rows or the columns of another tensor's grid, divided by a number."""

    # 2 or 3, in [N, C, H, W].
    axis: int
    divisor: int

    @classmethod
    def rows(cls, divisor: int = 1) -> "Side":
        return cls(2, divisor)

    @classmethod
    def columns(cls, divisor: int = 1) -> "Side":
        return cls(3, divisor)


@dataclass(frozen=True)
class Window(BaseLayer):
    """A layer that slides a square window over its input."""

    size: Count
    stride: Count
    # Cells added above and to the left. Those below and to the right follow from the rule that the grid is kept.
    padding: int

    @property
    def pads(self) -> tuple[int, int]:
        """Cells added before and after each side. Cells that no window reaches are left out."""
        return self.padding, max(0, self.size - self.stride - self.padding)

    def output_stride(self, strides: Sequence[Fraction]) -> Fraction:
        if not 0 <= self.padding < self.size:
            raise LayerError(f"a window of {self.size} cannot have a padding of {self.padding}")
        if strides[0] == WHOLE and (self.size, self.stride) != (1, 1):
            raise LayerError("after global pooling, only a size and a stride of 1 are supported")
        return strides[0] * self.stride


@dataclass(frozen=True)
class Conv(Window):
    """A convolution, then its bias and its batch norm if it has them, then its activation."""

    filters: Count
    groups: Count = 1
    bias: bool = False
    batch_norm: bool = False
    epsilon: float = NORM_EPSILON
    activation: Activation = LINEAR

    @property
    def pads(self) -> tuple[int, int]:
        """Cells added before and after each side: equal where that gives the same grid, as runtimes prefer."""
        if keeps_grid(self.size, self.stride, 2 * self.padding):
            return self.padding, self.padding
        return super().pads

    def output_width(self, widths: Sequence[int]) -> int:
        if widths[0] % self.groups or self.filters % self.groups:
            raise LayerError(f"groups={self.groups} must divide {widths[0]} input channels and {self.filters} filters")
        return self.filters

    @property
    def is_centred(self) -> bool:
        """Whether its window is centred on a cell. Then a side that the stride does not divide is rounded up."""
        return self.size == 2 * self.padding + 1

    def is_depthwise(self, input_width: int) -> bool:
        """Say whether each channel has exactly one filter of its own."""
        return 1 < self.groups == self.filters == input_width


@dataclass(frozen=True)
class MaxPool(Window):
    """The largest value in each window. Padded cells never win, unless `zero_padded` makes them count as 0."""

    zero_padded: bool = False


@dataclass(frozen=True)
class AveragePool(Window):
    """The mean of each window. Padded cells are left out, unless `zero_padded` makes them count as 0."""

    zero_padded: bool = False


@dataclass(frozen=True)
class GlobalPool(BaseLayer):
    """The mean of each channel over the whole image."""

    def output_stride(self, strides: Sequence[Fraction]) -> Fraction:
        return WHOLE


@dataclass(frozen=True)
class _Enlarging(BaseLayer):
    factor: Count

    def output_stride(self, strides: Sequence[Fraction]) -> Fraction:
        if strides[0] == WHOLE:
            raise LayerError("enlarging the result of global pooling is not supported")
        return strides[0] / self.factor


@dataclass(frozen=True)
class Upsample(_Enlarging):
    """Each cell repeated `factor` times along both axes."""


@dataclass(frozen=True)
class Bilinear(_Enlarging):
    """Linear interpolation along both axes, between the cells' middles or, with `align_corners`, the grid's corners."""

    align_corners: bool = False


@dataclass(frozen=True)
class Tile(_Enlarging):
    """The whole grid repeated `factor` times along both axes, which some hand-built networks use for upsampling."""


@dataclass(frozen=True)
class Route(BaseLayer):
    """The channels of its sources, joined. With `groups`, only that numbered share of each source."""

    groups: Count = 1
    group: int = 0

    def output_width(self, widths: Sequence[int]) -> int:
        if any(width % self.groups for width in widths):
            raise LayerError(f"groups={self.groups} does not divide the channels {list(widths)}")
        return sum(widths) // self.groups


@dataclass(frozen=True)
class Slice(BaseLayer):
    """The channels from `start` up to, but not including, `stop`."""

    start: int
    stop: int

    def output_width(self, widths: Sequence[int]) -> int:
        if not 0 <= self.start < self.stop <= widths[0]:
            raise LayerError(f"channels {self.start} to {self.stop} are not among the {widths[0]} of its input")
        return self.stop - self.start


@dataclass(frozen=True)
class Shortcut(BaseLayer):
    """The sum of its sources, over the channels that each shares with the first, then its activation."""

    activation: Activation = LINEAR


@dataclass(frozen=True)
class Multiply(BaseLayer):
    """The product of two sources. The second may be one cell for the whole image, as in squeeze-excite."""

    def output_width(self, widths: Sequence[int]) -> int:
        if widths[0] != widths[1]:
            raise LayerError(f"this multiplies {widths[0]} channels by {widths[1]}")
        return widths[0]

    def output_stride(self, strides: Sequence[Fraction]) -> Fraction:
        return strides[0] if strides[1] == WHOLE else super().output_stride(strides)


@dataclass(frozen=True)
class Activate(BaseLayer):
    """An activation on its own."""

    activation: Activation


@dataclass(frozen=True)
class Dropout(BaseLayer):
    """Drops values in training, and does nothing otherwise."""

    probability: float


BasicLayer = (
    Conv
    | MaxPool
    | AveragePool
    | GlobalPool
    | Upsample
    | Bilinear
    | Tile
    | Route
    | Slice
    | Shortcut
    | Multiply
    | Activate
    | Dropout
)

"""The kinds of layer. Each owns its numbers, and the rules for its output's width and stride.

A layer's *width* is its number of channels. Its *stride* is how many input pixels one of its cells spans.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from fractions import Fraction

from yolotiny.model.activations import LINEAR, Activation

NORM_EPSILON = 1e-5
# The source that stands for the network's input.
IMAGE = -1
# The stride of a single cell that spans the whole picture, as after global pooling.
WHOLE = Fraction(0)

Anchors = tuple[tuple[float, float], ...]


class LayerError(ValueError):
    """A layer does not suit its inputs."""


def keeps_grid(size: int, stride: int, padding: int) -> bool:
    """Say whether a window with this much padding in all gives exactly input / stride cells."""
    return 0 < size - padding <= stride


@dataclass(frozen=True)
class _Layer:
    # The indices of the earlier layers that it reads.
    sources: tuple[int, ...]
    # Where it was written down, for messages: a line of a cfg, or an operator of a graph.
    place: str = field(default="", compare=False, kw_only=True)

    def output_width(self, widths: Sequence[int]) -> int:
        """Return the output's width, given that of each source."""
        return widths[0]

    def output_stride(self, strides: Sequence[Fraction]) -> Fraction:
        """Return the output's stride, given that of each source."""
        if len(set(strides)) > 1:
            raise LayerError(f"this joins layers of different sizes (strides {', '.join(map(str, strides))})")
        return strides[0]


@dataclass(frozen=True)
class Window(_Layer):
    """A layer that slides a square window over its input."""

    size: int
    stride: int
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

    filters: int
    groups: int = 1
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
class GlobalPool(_Layer):
    """The mean of each channel over the whole picture."""

    def output_stride(self, strides: Sequence[Fraction]) -> Fraction:
        return WHOLE


@dataclass(frozen=True)
class _Enlarging(_Layer):
    factor: int

    def output_stride(self, strides: Sequence[Fraction]) -> Fraction:
        if strides[0] == WHOLE:
            raise LayerError("enlarging the result of global pooling is not supported")
        return strides[0] / self.factor


@dataclass(frozen=True)
class Upsample(_Enlarging):
    """Each cell repeated `factor` times along both axes."""


@dataclass(frozen=True)
class Tile(_Enlarging):
    """The whole grid repeated `factor` times along both axes, which some hand-built networks use for upsampling."""


@dataclass(frozen=True)
class Route(_Layer):
    """The channels of its sources, joined. With `groups`, only that numbered share of each source."""

    groups: int = 1
    group: int = 0

    def output_width(self, widths: Sequence[int]) -> int:
        if any(width % self.groups for width in widths):
            raise LayerError(f"groups={self.groups} does not divide the channels {list(widths)}")
        return sum(widths) // self.groups


@dataclass(frozen=True)
class Slice(_Layer):
    """The channels from `start` up to, but not including, `stop`."""

    start: int
    stop: int

    def output_width(self, widths: Sequence[int]) -> int:
        if not 0 <= self.start < self.stop <= widths[0]:
            raise LayerError(f"channels {self.start} to {self.stop} are not among the {widths[0]} of its input")
        return self.stop - self.start


@dataclass(frozen=True)
class Shortcut(_Layer):
    """The sum of its sources, over the channels that each shares with the first, then its activation."""

    activation: Activation = LINEAR


@dataclass(frozen=True)
class Multiply(_Layer):
    """The product of two sources. The second may be one cell for the whole picture, as in squeeze-excite."""

    def output_width(self, widths: Sequence[int]) -> int:
        if widths[0] != widths[1]:
            raise LayerError(f"this multiplies {widths[0]} channels by {widths[1]}")
        return widths[0]

    def output_stride(self, strides: Sequence[Fraction]) -> Fraction:
        return strides[0] if strides[1] == WHOLE else super().output_stride(strides)


@dataclass(frozen=True)
class Activate(_Layer):
    """An activation on its own."""

    activation: Activation


@dataclass(frozen=True)
class Dropout(_Layer):
    """Drops values in training, and does nothing otherwise."""

    probability: float


@dataclass(frozen=True)
class Yolo(_Layer):
    """Marks its source as a raw head, and says how to decode it."""

    classes: int
    anchors: Anchors
    # The places in `anchors` of those that this head uses.
    mask: tuple[int, ...]
    scale_xy: float = 1.0
    # Whether a side is anchor * (2 * sigmoid(t))^2, as in Darknet's `new_coords`, and not anchor * exp(t).
    squared_sizes: bool = False

    def output_width(self, widths: Sequence[int]) -> int:
        needed = len(self.mask) * (self.classes + 5)
        if widths[0] != needed:
            raise LayerError(
                f"classes={self.classes} with {len(self.mask)} anchors needs filters={needed} in the layer before, "
                f"not {widths[0]}"
            )
        return needed

    def output_stride(self, strides: Sequence[Fraction]) -> Fraction:
        if strides[0] == WHOLE:
            raise LayerError("a head cannot follow global pooling")
        return strides[0]


Layer = (
    Conv
    | MaxPool
    | AveragePool
    | GlobalPool
    | Upsample
    | Tile
    | Route
    | Slice
    | Shortcut
    | Multiply
    | Activate
    | Dropout
    | Yolo
)


@dataclass(frozen=True)
class Head:
    """A `Yolo` layer with its place in the network."""

    index: int
    stride: int
    yolo: Yolo

    @property
    def anchors(self) -> Anchors:
        return tuple(self.yolo.anchors[slot] for slot in self.yolo.mask)

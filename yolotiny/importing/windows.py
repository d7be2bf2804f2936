"""Make the nodes that hold weights or slide a window, from the numbers that any framework's operator has."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from yolotiny.arrays import Shape
from yolotiny.importing.nodes import Node, apply, pooled
from yolotiny.importing.operands import Padded
from yolotiny.network.blocks import Part
from yolotiny.network.layers import AveragePool, Conv, MaxPool, keeps_grid
from yolotiny.spec.layer import LayerError

_LARGEST_WINDOW = 63


@dataclass(frozen=True)
class Sliding:
    """An operator's window, and the cells that it adds before and after each side."""

    size: int
    stride: int
    before: int = 0
    after: int = 0

    def __post_init__(self) -> None:
        if not (0 < self.size <= _LARGEST_WINDOW and 0 < self.stride <= _LARGEST_WINDOW):
            raise LayerError(f"a size of {self.size} with a stride of {self.stride} is not supported")

    @classmethod
    def same(cls, size: int, stride: int, *, more_before: bool = False) -> "Sliding":
        """Return the window with the padding that frameworks call SAME."""
        cells = max(size - stride, 0)
        before = cells - cells // 2 if more_before else cells // 2
        return cls(size, stride, before, cells - before)

    def padding_with(self, source: Padded) -> int:
        """Count the cells that are added to a side in all."""
        return self.before + self.after + source.before + source.after

    def require_grid_kept(self, padding: int) -> None:
        if not keeps_grid(self.size, self.stride, padding):
            raise LayerError(
                f"size {self.size} and stride {self.stride} with {padding} cells of padding shrink or grow the grid, "
                "which is not supported"
            )


def convolved(source: Padded, window: Sliding, kernel: str, shape: Shape, groups: int, place: str) -> Node:
    """Return a convolution by the tensor named `kernel`, which has this shape."""
    window.require_grid_kept(window.padding_with(source))
    if shape[1] * groups != source.node.width:
        raise LayerError(f"its kernel {list(shape)} does not fit an input of {source.node.width} channels")
    conv = Conv((), window.size, window.stride, window.before + source.before, shape[0], groups, place=place)
    return apply(conv, source.node, tensors={Part.KERNEL: kernel})


def window_pool(
    source: Padded, window: Sliding, kind: type[MaxPool | AveragePool], *, rounds_up: bool, zeros_count: bool
) -> Node:
    """Return a pool. With `zeros_count`, the operator's own padding counts as cells that hold 0."""
    padding = window.padding_with(source)
    # Rounding the grid up amounts to more padding at the end, which no pool counts.
    overhang = (window.size - padding) % window.stride if rounds_up else 0
    window.require_grid_kept(padding + overhang)
    pads_itself = bool(window.before or window.after)
    zero_padded = bool(source.before or source.after or (zeros_count and pads_itself))
    if zero_padded and (overhang or (pads_itself and not zeros_count)):
        raise LayerError("a pool that is padded both with zeros and with cells that do not count is not supported")
    return pooled(source.node, kind((), window.size, window.stride, window.before + source.before, zero_padded))


def channel_gains(x: Node, gains: str | None, place: str) -> Node:
    """Return a depthwise 1x1 convolution. Without `gains` it changes nothing, and only carries a bias or a norm."""
    conv = Conv((), 1, 1, 0, x.width, groups=x.width, place=place)
    return apply(conv, x, tensors={Part.KERNEL: gains} if gains else {})


def _is_bare_convolution(x: Node) -> bool:
    return isinstance(x.layer, Conv) and not (x.layer.bias or x.layer.batch_norm)


def awaits_one_bias(x: Node) -> bool:
    """Say whether `x` is a bare convolution of one filter. A single number that is added to that is its bias."""
    return x.width == 1 and _is_bare_convolution(x)


def with_bias(x: Node, bias: str, place: str) -> Node:
    """Add a value for each channel, as part of the convolution before if that has room for it."""
    if not _is_bare_convolution(x):
        x = channel_gains(x, None, place)
    assert isinstance(x.layer, Conv)
    return apply(replace(x.layer, bias=True), *x.inputs, tensors={**x.tensors, Part.BIAS: bias})


def with_norm(x: Node, tensors: Mapping[Part, str], epsilon: float, place: str) -> Node:
    """Add a batch norm, as part of the convolution before if that has none yet."""
    if not isinstance(x.layer, Conv) or x.layer.batch_norm:
        x = channel_gains(x, None, place)
    assert isinstance(x.layer, Conv)
    return apply(replace(x.layer, batch_norm=True, epsilon=epsilon), *x.inputs, tensors={**x.tensors, **tensors})

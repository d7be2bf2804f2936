"""Paddle's operators that hold weights or slide a window, in each version's spelling."""

from dataclasses import replace

from yolotiny.importing.nodes import Node, apply, pooled, scaled
from yolotiny.importing.paddle.operands import Call, Padded, Stored, Volume, expect, same_on_both_axes
from yolotiny.model.activations import tidy
from yolotiny.model.blocks import Part
from yolotiny.model.layers import NORM_EPSILON, WHOLE, AveragePool, Conv, GlobalPool, LayerError, MaxPool, keeps_grid

_LARGEST_WINDOW = 63


def _window_input(call: Call) -> Padded:
    return call.first if isinstance(call.first, Padded) else Padded(call.x, 0, 0)


def _own_padding(call: Call, size: int, stride: int) -> tuple[int, int]:
    """Return the cells that an operator adds before and after each side."""
    if not (0 < size <= _LARGEST_WINDOW and 0 < stride <= _LARGEST_WINDOW):
        raise LayerError(f"a size of {size} with a stride of {stride} is not supported")
    match call.attribute("padding_algorithm", default="EXPLICIT"):
        case "VALID":
            return 0, 0
        case "SAME":
            cells = max(size - stride, 0)
            return cells // 2, cells - cells // 2
    pads = call.attribute("paddings")
    pairs = [(pad, pad) for pad in pads] if len(pads) == 2 else [tuple(pads[:2]), tuple(pads[2:])]
    return same_on_both_axes(pairs, "padding")


def _require_grid_kept(size: int, stride: int, padding: int) -> None:
    if not keeps_grid(size, stride, padding):
        raise LayerError(
            f"size {size} and stride {stride} with {padding} cells of padding shrink or grow the grid, "
            "which is not supported"
        )


def convolution(call: Call) -> Node:
    source = _window_input(call)
    kernel = call.stored("Filter")
    call.fixed("Bias", "ResidualData")
    if call.square("dilations", default=1) != 1:
        raise LayerError("dilation is not supported")
    size = same_on_both_axes(kernel.shape[2:], "kernel size")
    stride = call.square("strides")
    before, after = _own_padding(call, size, stride)
    _require_grid_kept(size, stride, before + after + source.before + source.after)
    groups = max(call.attribute("groups", default=1), 1)
    if kernel.shape[1] * groups != source.node.width:
        raise LayerError(f"its kernel {list(kernel.shape)} does not fit an input of {source.node.width} channels")
    conv = Conv((), size, stride, before + source.before, kernel.shape[0], groups, place=call.op.place)
    return apply(conv, source.node, tensors={Part.KERNEL: kernel.name})


def fully_connected(call: Call) -> Node:
    """A product with a matrix, as some squeeze-excite blocks have, is a convolution of a single cell."""
    matrix = call.stored("Y")
    transposed = call.attribute("transpose_X", "trans_x", "transpose_x", default=False) or call.attribute(
        "transpose_Y", "trans_y", "transpose_y", default=False
    )
    if call.x.stride != WHOLE or transposed or matrix.shape[:-1] != (call.x.width,):
        raise LayerError("a matrix product is supported only right after global pooling, and without transposing")
    conv = Conv((), 1, 1, 0, matrix.shape[1], place=call.op.place)
    return scaled(apply(conv, call.x, tensors={Part.KERNEL: matrix.name}), call.attribute("alpha", default=1))


def channel_gains(x: Node, gains: Stored | None, place: str) -> Node:
    """Return a depthwise 1x1 convolution. Without `gains` it changes nothing, and only carries a bias or a norm."""
    conv = Conv((), 1, 1, 0, x.width, groups=x.width, place=place)
    return apply(conv, x, tensors={Part.KERNEL: gains.name} if gains else {})


def with_bias(x: Node, bias: Stored, place: str) -> Node:
    """Add a value for each channel, as part of the convolution before if that has room for it."""
    if not isinstance(x.layer, Conv) or x.layer.bias or x.layer.batch_norm:
        x = channel_gains(x, None, place)
    assert isinstance(x.layer, Conv)
    return apply(replace(x.layer, bias=True), *x.inputs, tensors={**x.tensors, Part.BIAS: bias.name})


def batch_norm(call: Call) -> Node:
    """Also takes `affine_channel`, which is a batch norm without statistics."""
    x = call.x
    if not isinstance(x.layer, Conv) or x.layer.batch_norm:
        x = channel_gains(x, None, call.op.place)
    assert isinstance(x.layer, Conv)
    slots = {Part.SCALE: "Scale", Part.OFFSET: "Bias", Part.MEAN: "Mean", Part.VARIANCE: "Variance"}
    tensors = {part: call.stored(slot).name for part, slot in slots.items() if slot in call.operands}
    epsilon = tidy(call.attribute("epsilon", default=NORM_EPSILON)) if Part.VARIANCE in tensors else 0.0
    return apply(replace(x.layer, batch_norm=True, epsilon=epsilon), *x.inputs, tensors={**x.tensors, **tensors})


def pooling(call: Call) -> Node:
    is_average = call.attribute("pooling_type") == "avg"
    adaptive = call.attribute("adaptive", default=False)
    if call.attribute("global_pooling", default=False) or adaptive:
        if not is_average or (adaptive and call.square("ksize") != 1):
            raise LayerError("of the global and adaptive pools, only the mean of the whole grid is supported")
        return apply(GlobalPool(()), call.x)
    source = _window_input(call)
    size = call.square("ksize")
    stride = call.square("strides")
    before, after = _own_padding(call, size, stride)
    padding = before + after + source.before + source.after
    # Rounding the grid up amounts to more padding at the end, which no pool counts.
    overhang = (size - padding) % stride if call.attribute("ceil_mode", default=False) else 0
    _require_grid_kept(size, stride, padding + overhang)
    zeros_count = is_average and not call.attribute("exclusive", default=True)
    zero_padded = bool(source.before or source.after or (zeros_count and (before or after)))
    if zero_padded and (overhang or ((before or after) and not zeros_count)):
        raise LayerError("a pool that is padded both with zeros and with cells that do not count is not supported")
    kind = AveragePool if is_average else MaxPool
    return pooled(source.node, kind((), size, stride, before + source.before, zero_padded))


def mean(call: Call) -> Node:
    if sorted(axis % 4 for axis in call.attribute("dim", "axis")) != [2, 3]:
        raise LayerError("a mean is supported only over both height and width")
    return apply(GlobalPool(()), call.x)


def padding(call: Call) -> Padded | Volume:
    """Takes `pad`, `pad2d` and `pad3d`, which each list the sides in another order."""
    call.fixed("Paddings")
    pads = call.attribute("paddings")
    if call.attribute("mode", default="constant") != "constant" or call.attribute("pad_value", "value", default=0):
        raise LayerError("only padding with zeros is supported")
    volume = call.first if isinstance(call.first, Volume) else None
    sides, others = (pads[4:], pads[:4]) if call.op.kind == "pad" else (pads[:4], pads[4:])
    if any(others) or min(sides) < 0:
        raise LayerError("only padding of the height and the width is supported")
    before, after = same_on_both_axes([tuple(sides[:2]), tuple(sides[2:])], "padding")
    x = expect(volume.grid, Node) if volume else call.x
    padded = Padded(x, before, after)
    return Volume(padded) if volume else padded

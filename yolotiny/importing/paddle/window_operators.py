"""Paddle's operators that hold weights or slide a window, in each version's spelling."""

from yolotiny.arrays import tidy
from yolotiny.importing.nodes import Node, apply, scaled
from yolotiny.importing.operands import Padded, as_padded, expect, same_on_both_axes
from yolotiny.importing.paddle.operands import Call, Volume
from yolotiny.importing.windows import Sliding, convolved, window_pool, with_norm
from yolotiny.network.blocks import Part
from yolotiny.network.layers import NORM_EPSILON, AveragePool, Conv, GlobalPool, MaxPool
from yolotiny.spec.layer import WHOLE, LayerError


def _window(call: Call, size: int) -> Sliding:
    stride = call.square("strides")
    match call.attribute("padding_algorithm", default="EXPLICIT"):
        case "VALID":
            return Sliding(size, stride)
        case "SAME":
            return Sliding.same(size, stride)
    pads = call.attribute("paddings")
    pairs = [(pad, pad) for pad in pads] if len(pads) == 2 else [tuple(pads[:2]), tuple(pads[2:])]
    return Sliding(size, stride, *same_on_both_axes(pairs, "padding"))


def convolution(call: Call) -> Node:
    source = as_padded(call.first)
    kernel = call.stored("Filter")
    call.fixed("Bias", "ResidualData")
    if call.square("dilations", default=1) != 1:
        raise LayerError("dilation is not supported")
    window = _window(call, same_on_both_axes(kernel.shape[2:], "kernel size"))
    groups = max(call.attribute("groups", default=1), 1)
    return convolved(source, window, kernel.name, kernel.shape, groups, call.op.place)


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


def batch_norm(call: Call) -> Node:
    """Also takes `affine_channel`, which is a batch norm without statistics."""
    slots = {Part.SCALE: "Scale", Part.OFFSET: "Bias", Part.MEAN: "Mean", Part.VARIANCE: "Variance"}
    tensors = {part: call.stored(slot).name for part, slot in slots.items() if slot in call.operands}
    epsilon = tidy(call.attribute("epsilon", default=NORM_EPSILON)) if Part.VARIANCE in tensors else 0.0
    return with_norm(call.x, tensors, epsilon, call.op.place)


def pooling(call: Call) -> Node:
    is_average = call.attribute("pooling_type") == "avg"
    adaptive = call.attribute("adaptive", default=False)
    if call.attribute("global_pooling", default=False) or adaptive:
        if not is_average or (adaptive and call.square("ksize") != 1):
            raise LayerError("of the global and adaptive pools, only the mean of the whole grid is supported")
        return apply(GlobalPool(()), call.x)
    return window_pool(
        as_padded(call.first),
        _window(call, call.square("ksize")),
        AveragePool if is_average else MaxPool,
        rounds_up=call.attribute("ceil_mode", default=False),
        zeros_count=is_average and not call.attribute("exclusive", default=True),
    )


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

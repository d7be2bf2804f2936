"""ONNX's operators that hold weights, slide a window or change the grid."""

import numpy as np

from yolotiny.arrays import tidy
from yolotiny.importing.nodes import Node, apply, enlarged, pooled
from yolotiny.importing.onnx.operands import Call
from yolotiny.importing.operands import Padded, as_padded, same_on_both_axes
from yolotiny.importing.windows import Sliding, convolved, window_pool, with_bias, with_norm
from yolotiny.network.blocks import Part
from yolotiny.network.layers import NORM_EPSILON, AveragePool, Bilinear, GlobalPool, MaxPool, Upsample
from yolotiny.spec.layer import WHOLE, LayerError

_LARGEST_FACTOR = 32
_FROM_CELL_MIDDLES = ("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric")
_ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil")
# The ways to place and to round with which nearest resizing repeats each cell: at any whole factor, or only at 2.
_REPEATING = {
    ("asymmetric", "floor"),
    ("tf_half_pixel_for_nn", "floor"),
    *((placing, rounding) for placing in _FROM_CELL_MIDDLES for rounding in _ROUNDINGS),
}
_DOUBLING = {("asymmetric", "round_prefer_floor"), *(("align_corners", rounding) for rounding in _ROUNDINGS)}


def _window(call: Call, size: int) -> Sliding:
    if call.square("dilations", 1) != 1:
        raise LayerError("dilation is not supported")
    stride = call.square("strides", 1)
    automatic = call.attribute("auto_pad", "NOTSET")
    if automatic.startswith("SAME"):
        return Sliding.same(size, stride, more_before=automatic == "SAME_LOWER")
    top, left, bottom, right = [0] * 4 if automatic == "VALID" else call.attribute("pads", [0] * 4)
    return Sliding(size, stride, *same_on_both_axes([(top, bottom), (left, right)], "padding"))


def _with_any_bias(call: Call, x: Node, gain: float = 1) -> Node:
    if not call.has(2):
        return x
    bias = call.constant(2)
    return with_bias(x, call.weight(bias, np.broadcast_to(bias.values.ravel() * gain, x.width)), call.place)


def convolution(call: Call) -> Node:
    source = as_padded(call.first)
    kernel = call.constant(1)
    shape = kernel.values.shape
    if len(shape) != 4:
        raise LayerError("only convolutions over height and width are supported")
    window = _window(call, same_on_both_axes(shape[2:], "kernel size"))
    groups = max(call.attribute("group", 1), 1)
    return _with_any_bias(call, convolved(source, window, call.weight(kernel), shape, groups, call.place))


def fully_connected(call: Call) -> Node:
    """A product with a matrix, as some squeeze-excite blocks have, is a convolution of a single cell."""
    if call.x.stride != WHOLE or call.attribute("transA", 0):
        raise LayerError("a product with a matrix of weights is supported only right after global pooling")
    matrix = call.constant(1)
    rows = matrix.values if call.attribute("transB", 0) else matrix.values.T
    kernel = rows.reshape(len(rows), -1, 1, 1) * call.attribute("alpha", 1)
    x = convolved(as_padded(call.x), Sliding(1, 1), call.weight(matrix, kernel), kernel.shape, 1, call.place)
    return _with_any_bias(call, x, call.attribute("beta", 1))


def batch_norm(call: Call) -> Node:
    if call.attribute("training_mode", 0) or any(call.operator.outputs[1:]):
        raise LayerError("a batch norm in training mode is not supported")
    parts = (Part.SCALE, Part.OFFSET, Part.MEAN, Part.VARIANCE)
    tensors = {part: call.weight(call.constant(index)) for index, part in enumerate(parts, 1)}
    return with_norm(call.x, tensors, tidy(call.attribute("epsilon", NORM_EPSILON)), call.place)


def max_pool(call: Call) -> Node:
    window = _window(call, call.square("kernel_shape"))
    rounds_up = bool(call.attribute("ceil_mode", 0))
    return window_pool(as_padded(call.first), window, MaxPool, rounds_up=rounds_up, zeros_count=False)


def average_pool(call: Call) -> Node:
    source = as_padded(call.first)
    is_padded = source.before or source.after or any(call.attribute("pads", ()))
    # At a fixed size, PyTorch writes an adaptive pool as a window of the whole grid.
    covers_grid = tuple(call.attribute("kernel_shape")) == call.sampler.shape(source.node)[2:]
    if covers_grid and not is_padded and not call.attribute("auto_pad", "NOTSET").startswith("SAME"):
        return apply(GlobalPool(()), source.node)
    return window_pool(
        source,
        _window(call, call.square("kernel_shape")),
        AveragePool,
        rounds_up=bool(call.attribute("ceil_mode", 0)),
        zeros_count=bool(call.attribute("count_include_pad", 0)),
    )


def mean(call: Call) -> Node:
    if sorted(axis % 4 for axis in call.numbers("axes", 1, ())) != [2, 3]:
        raise LayerError("a mean is supported only over both height and width")
    return apply(GlobalPool(()), call.x)


def padding(call: Call) -> Node | Padded:
    axes = [axis % 4 for axis in call.numbers("axes", 3, range(4))]
    pads = call.numbers("pads", 1)
    sides = dict(zip(axes, zip(pads[: len(axes)], pads[len(axes) :], strict=True), strict=True))
    batch, channels, rows, columns = (sides.get(axis, (0, 0)) for axis in range(4))
    if not any(pads):
        return call.x
    if call.attribute("mode", "constant") != "constant" or any(call.numbers("value", 2, 0)):
        raise LayerError("only padding with zeros is supported")
    if any((*batch, *channels)) or min(pads) < 0:
        raise LayerError("only padding of the height and the width is supported")
    return Padded(call.x, *same_on_both_axes([rows, columns], "padding"))


def _resizing_factor(call: Call) -> float:
    shape = call.sampler.shape(call.x)
    axes = [axis % 4 for axis in call.attribute("axes", range(4))]
    if call.has(3) and call.constant(3).values.size:
        factors = [new / shape[axis] for axis, new in zip(axes, call.numbers("sizes", 3), strict=True)]
    else:
        factors = call.numbers("scales", 1 if call.opset < 11 else 2)
    by_axis = dict(zip(axes, factors, strict=True))
    if (by_axis.get(0, 1), by_axis.get(1, 1)) != (1, 1):
        raise LayerError("only resizing of the height and the width is supported")
    return same_on_both_axes([by_axis.get(2, 1), by_axis.get(3, 1)], "factor")


def resizing(call: Call) -> Node:
    """Takes Resize, and the Upsample of opset 9."""
    factor = _resizing_factor(call)
    mode = call.attribute("mode", "nearest")
    is_old = call.opset < 11
    placing = call.attribute("coordinate_transformation_mode", "asymmetric" if is_old else "half_pixel")
    rounding = call.attribute("nearest_mode", "floor" if is_old else "round_prefer_floor")
    if factor == 1:
        return call.x
    if (mode, factor) == ("linear", 0.5) and placing in _FROM_CELL_MIDDLES and not call.attribute("antialias", 0):
        # Each new cell lies midway between four old ones. NanoDet goes down its pyramid that way.
        return pooled(call.x, AveragePool((), 2, 2, 0))
    if not 1 <= factor <= _LARGEST_FACTOR or factor != int(factor):
        raise LayerError(f"a factor of {factor:g} is not supported; whole ones up to {_LARGEST_FACTOR} are")
    if mode == "linear" and placing in (*_FROM_CELL_MIDDLES, "align_corners"):
        return enlarged(call.x, Bilinear((), int(factor), align_corners=placing == "align_corners"))
    if (mode, placing) == ("linear", "asymmetric"):
        # Each new cell mixes its old one with the next, as a window that looks ahead over repeated cells does.
        return pooled(enlarged(call.x, Upsample((), int(factor))), AveragePool((), int(factor), 1, 0))
    if mode == "nearest" and (placing, rounding) in (_REPEATING | _DOUBLING if factor == 2 else _REPEATING):
        return enlarged(call.x, Upsample((), int(factor)))
    way = f"{placing} and {rounding}" if mode == "nearest" else placing
    raise LayerError(f"{mode} resizing with {way} is not supported")

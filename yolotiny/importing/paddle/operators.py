"""The table of Paddle's operators that are layers, and those of them that hold no weights."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from yolotiny.importing.nodes import Node, activated, clipped, enlarged, joined, product, scaled, sliced, total
from yolotiny.importing.operands import MishPart, expect, same_on_both_axes, tanh_of
from yolotiny.importing.paddle import window_operators
from yolotiny.importing.paddle.array_operators import section_edges
from yolotiny.importing.paddle.operands import Call, Folded, Operand, Stored, Volume, single_number
from yolotiny.importing.samples import SampleValues
from yolotiny.importing.windows import awaits_one_bias, channel_gains, with_bias
from yolotiny.network.activations import HardSigmoid, Leaky, Mish, Relu, Sigmoid
from yolotiny.network.layers import Bilinear, Tile, Upsample
from yolotiny.spec.layer import WHOLE, LayerError

_CHANNEL_AXES = (1, -3)


def _clip(call: Call) -> Node:
    call.fixed("Min", "Max")
    return clipped(call.x, call.attribute("min", "t_min"), call.attribute("max", "t_max"))


def _hard_swish(call: Call) -> Node:
    shifted = scaled(call.x, 1, call.attribute("offset", default=3))
    gate = clipped(shifted, 0, call.attribute("threshold", default=6))
    return scaled(product(call.x, gate), 1 / call.attribute("scale", default=6))


def _softplus(call: Call) -> MishPart:
    if call.attribute("beta", default=1) != 1:
        raise LayerError("softplus is supported only as a part of mish")
    return MishPart(call.x)


def _dropout(call: Call) -> Node:
    # Paddle 1.x scales at inference unless it is told otherwise.
    if call.attribute("dropout_implementation", "mode", default="downgrade_in_infer") == "upscale_in_train":
        return call.x
    return scaled(call.x, 1 - call.attribute("dropout_prob"))


def _pair(call: Call) -> tuple[Operand, Operand]:
    """Return the two inputs of an operator whose order does not matter, a layer's output first."""
    x = call.first
    y = call.operands["Y"][0]
    return (x, y) if isinstance(x, Node) else (y, x)


def _per_channel(call: Call, x: Node, stored: Stored) -> Stored:
    """Return `stored` if it is broadcast along the channels of `x`."""
    axis = call.attribute("axis", default=-1)
    first_axis = call.rank("X") - len(stored.shape) if axis == -1 else axis
    along_channels = first_axis <= 1 and stored.shape[1 - first_axis :][:1] == (x.width,)
    if not (along_channels or x.width == 1) or math.prod(stored.shape) != x.width:
        raise LayerError(f"a stored tensor of shape {list(stored.shape)} is supported only as one value a channel")
    return stored


def _divide(call: Call) -> Node:
    divisor = single_number(call.operands["Y"][0])
    if divisor is None:
        raise LayerError("only dividing by a fixed number is supported")
    return scaled(call.x, 1 / divisor)


def _add(call: Call) -> Node:
    match _pair(call):
        case Node() as x, Node() as y:
            return total(x, y)
        case Node() as x, Stored() as bias if single_number(bias) is None or awaits_one_bias(x):
            return with_bias(x, _per_channel(call, x, bias).name, call.op.place)
        case Node() as x, other if (value := single_number(other)) is not None:
            return scaled(x, 1, value)
    raise LayerError("it is not supported on these inputs")


def _sum(call: Call) -> Node:
    if call.graph.is_pir and call.op.kind == "sum":
        raise LayerError("summing along an axis is not supported")
    return reduce(total, call.nodes)


def _multiply(call: Call) -> Operand:
    match _pair(call):
        case Node() as x, Node() as y:
            if call.rank("X") != call.rank("Y") and call.attribute("axis", default=-1) != 0:
                raise LayerError("its inputs are not lined up by their channels")
            return product(x, y)
        case Node() as x, MishPart(node, complete=True) if node is x:
            return activated(x, Mish())
        case Node() as x, other if (value := single_number(other)) is not None:
            return scaled(x, value)
        case Node() as x, Stored() as gains:
            return channel_gains(x, _per_channel(call, x, gains).name, call.op.place)
    raise LayerError("it is not supported on these inputs")


def _concat(call: Call) -> Operand:
    call.fixed("AxisTensor")
    if call.attribute("axis") not in _CHANNEL_AXES:
        raise LayerError("only joining along the channels is supported")
    return joined(call.nodes)


def _split(call: Call) -> list[Node]:
    call.fixed("AxisTensor", "SectionsTensorList")
    x = call.x
    if call.attribute("axis") not in _CHANNEL_AXES:
        raise LayerError("only splitting along the channels is supported")
    edges = section_edges(call, x.width)
    return [sliced(x, start, stop) for start, stop in itertools.pairwise(edges)]


def _slice(call: Call) -> Operand:
    call.fixed("StartsTensor", "EndsTensor", "StartsTensorList", "EndsTensorList", "starts", "ends")
    if call.attribute("decrease_axis", default=()):
        raise LayerError("a slice that drops an axis is not supported")
    x = call.x
    for axis, start, stop in zip(call.attribute("axes"), call.attribute("starts"), call.attribute("ends"), strict=True):
        if axis in _CHANNEL_AXES:
            x = sliced(x, *slice(start, stop).indices(x.width)[:2])
        elif start != 0 or stop < 2**31 - 1:
            raise LayerError("only slicing along the channels is supported")
    return x


def _upsampling_factor(call: Call) -> float:
    """Work out the factor from whichever of its many forms the graph uses, in Paddle's order of precedence."""
    sizes = [*call.operands.get("SizeTensor", ()), *call.operands.get("OutSize", ())]
    if (
        sizes
        and all(isinstance(size, Folded) for size in sizes)
        and any(expect(size, Folded).from_shape for size in sizes)
    ):
        wanted = zip(call.integers("SizeTensor", "OutSize"), call.sampler.shape(call.x)[2:], strict=True)
        return same_on_both_axes([new / old for new, old in wanted], "factor")
    scales = call.operands.get("Scale", ())
    if not sizes and scales and isinstance(scales[0], Folded):
        return same_on_both_axes(scales[0].values.ravel().tolist(), "factor")
    if (scale := call.square("Scale", "scale", default=0)) > 0:
        return scale
    before = call.graph.shapes.get(call.op.inputs["X"][0], ())[2:]
    after = call.graph.shapes.get(call.op.outputs[0], ())[2:]
    if min((*before, *after), default=0) <= 0:
        raise LayerError("its factor is not fixed")
    return same_on_both_axes([new / old for old, new in zip(before, after, strict=True)], "factor")


def _whole_factor(call: Call) -> int:
    factor = _upsampling_factor(call)
    if factor < 1 or factor != int(factor):
        raise LayerError(f"a factor of {factor:g} is not supported; whole factors are")
    return int(factor)


def _upsample(call: Call) -> Node:
    factor = _whole_factor(call)
    # Aligned corners pick the same cells as plain repetition only when doubling.
    if call.attribute("align_corners", default=False) and factor > 2:
        raise LayerError("aligned corners are supported only with a factor of 2")
    return enlarged(call.x, Upsample((), factor))


def _bilinear(call: Call) -> Node:
    align_corners = bool(call.attribute("align_corners", default=True))
    if not align_corners and call.attribute("align_mode", default=1) != 0:
        raise LayerError("without aligned corners, only align_mode 0 is supported")
    return enlarged(call.x, Bilinear((), _whole_factor(call), align_corners))


def _tile(call: Call) -> Node:
    call.fixed("ExpandTimes", "expand_times_tensor", "RepeatTimes", "repeat_times_tensor")
    *others, down, across = call.attribute("repeat_times", "expand_times")
    if any(count != 1 for count in others) or down < 1:
        raise LayerError("only tiling of the height and the width is supported")
    return enlarged(call.x, Tile((), same_on_both_axes([down, across], "count")))


def _reshape(call: Call) -> Operand:
    """Follow the operators that only add or drop axes of length 1."""
    x = call.first
    if isinstance(x, Stored):
        shape = call.attribute("shape", default=call.graph.shapes.get(call.op.outputs[0], ()))
        return replace(x, shape=tuple(math.prod(x.shape) if side == -1 else side for side in shape))
    if isinstance(x, Node) and x.stride == WHOLE:
        return x
    if call.attribute("axes", default=()) == [2]:
        if isinstance(x, Node) and call.op.kind.startswith("unsqueeze"):
            return Volume(x)
        if isinstance(x, Volume) and call.op.kind.startswith("squeeze"):
            return x.grid
    raise LayerError("changing the shape of a layer's output is not supported")


def _shape(call: Call) -> Folded:
    shape = call.first.values.shape if isinstance(call.first, SampleValues) else call.sampler.shape(call.x)
    return Folded(np.array(shape), from_shape=True)


def _swish(call: Call) -> Node:
    return product(call.x, activated(scaled(call.x, call.attribute("beta", default=1)), Sigmoid()))


def _hard_sigmoid(call: Call) -> Node:
    return activated(call.x, HardSigmoid(call.attribute("slope", default=0.2), call.attribute("offset", default=0.5)))


# Each way to follow an operator, with the operator's names in Paddle 1.x, 2.x and 3.x.
_RULES: dict[str, Callable[[Call], Operand | Sequence[Operand]]] = {
    "conv2d depthwise_conv2d": window_operators.convolution,
    "mul matmul matmul_v2": window_operators.fully_connected,
    "batch_norm sync_batch_norm affine_channel": window_operators.batch_norm,
    "pool2d": window_operators.pooling,
    "reduce_mean mean": window_operators.mean,
    "pad pad2d pad3d": window_operators.padding,
    "relu": lambda call: activated(call.x, Relu()),
    "leaky_relu": lambda call: activated(call.x, Leaky(call.attribute("alpha", "negative_slope", default=0.02))),
    "relu6": lambda call: clipped(call.x, 0, call.attribute("threshold", default=6)),
    "clip brelu hardtanh": _clip,
    "sigmoid": lambda call: activated(call.x, Sigmoid()),
    "hard_sigmoid hardsigmoid": _hard_sigmoid,
    "hard_swish hardswish": _hard_swish,
    "swish silu": _swish,
    "mish": lambda call: activated(call.x, Mish()),
    "softplus": _softplus,
    "tanh": lambda call: tanh_of(call.first),
    "scale": lambda call: scaled(call.x, *call.gain_and_shift()),
    "dropout": _dropout,
    "elementwise_add add": _add,
    "sum add_n": _sum,
    "elementwise_mul multiply": _multiply,
    "elementwise_div divide": _divide,
    "concat": _concat,
    "split split_with_num": _split,
    "slice": _slice,
    "nearest_interp nearest_interp_v2": _upsample,
    "bilinear_interp bilinear_interp_v2": _bilinear,
    "expand tile": _tile,
    "reshape reshape2 squeeze squeeze2 unsqueeze unsqueeze2 flatten flatten2 flatten_contiguous_range": _reshape,
    "assign share_data": lambda call: call.first,
    "shape shape64": _shape,
}
OPERATORS = {name: rule for names, rule in _RULES.items() for name in names.split()}

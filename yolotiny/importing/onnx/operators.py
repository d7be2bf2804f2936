"""The table of ONNX's operators that are layers, and those of them that hold no weights."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce

import numpy as np
from onnx import TensorProto

from yolotiny.importing.nodes import Node, activated, apply, clipped, joined, product, scaled, sliced, total
from yolotiny.importing.onnx import window_operators
from yolotiny.importing.onnx.operands import Call, Constant, Operand, single_number
from yolotiny.importing.operands import MishPart, expect, tanh_of
from yolotiny.importing.samples import SampleValues
from yolotiny.importing.windows import awaits_one_bias, channel_gains, with_bias
from yolotiny.network.activations import HardSigmoid, HardSwish, Leaky, Mish, Relu, Sigmoid
from yolotiny.network.layers import GlobalPool
from yolotiny.spec.layer import WHOLE, LayerError

_CHANNEL_AXES = (1, -3)


def _clip(call: Call) -> Node:
    (low,) = call.numbers("min", 1, -math.inf)
    (high,) = call.numbers("max", 2, math.inf)
    return clipped(call.x, low, high)


def _prelu(call: Call) -> Node:
    slopes = np.unique(call.constant(1).values)
    if len(slopes) != 1:
        raise LayerError("a slope for each channel is not supported")
    return activated(call.x, Leaky(float(slopes[0])))


def _pair(call: Call) -> tuple[Operand, Operand]:
    """Return the two inputs of an operator whose order does not matter, a layer's output first."""
    x, y = call.given
    return (x, y) if isinstance(x, Node) else (y, x)


def _per_channel(x: Node, constant: Constant) -> np.ndarray:
    """Return a constant as one value for each channel of `x`, if it is broadcast that way."""
    values = constant.values
    is_along_channels = x.stride == WHOLE or x.width == 1 or values.shape[-3:] == (x.width, 1, 1)
    if values.size != x.width or not is_along_channels:
        raise LayerError(f"a constant of shape {list(values.shape)} is supported only as one value a channel")
    return values.ravel()


def _sum_of(call: Call, first: Operand, second: Operand) -> Node:
    x = expect(first, Node)
    if isinstance(second, Node):
        return total(x, second)
    number = single_number(second)
    if number is None or awaits_one_bias(x):
        bias = expect(second, Constant)
        return with_bias(x, call.weight(bias, _per_channel(x, bias)), call.place)
    return scaled(x, 1, number)


def _subtract(call: Call) -> Node:
    constant = call.constant(1)
    return _sum_of(call, call.first, replace(constant, values=-constant.values))


def _product_of(call: Call, first: Operand, second: Operand) -> Node:
    x = expect(first, Node)
    if isinstance(second, Node):
        return product(x, second)
    if second == MishPart(x, complete=True):
        return activated(x, Mish())
    if (number := single_number(second)) is not None:
        return scaled(x, number)
    gains = expect(second, Constant)
    return channel_gains(x, call.weight(gains, _per_channel(x, gains).reshape(-1, 1, 1, 1)), call.place)


def _divide(call: Call) -> Node:
    divisor = call.constant(1)
    if (number := single_number(divisor)) is not None:
        return scaled(call.x, 1 / number)
    return _product_of(call, call.first, replace(divisor, values=1 / divisor.values))


def _concat(call: Call) -> Node:
    if call.attribute("axis") not in _CHANNEL_AXES:
        raise LayerError("only joining along the channels is supported")
    return joined([expect(operand, Node) for operand in call.given])


def _split(call: Call) -> list[Node]:
    x = call.x
    if call.attribute("axis", 0) not in _CHANNEL_AXES:
        raise LayerError("only splitting along the channels is supported")
    count = len(call.operator.outputs)
    widths = call.numbers("split", 1, [math.ceil(x.width / count)] * count)
    edges = [min(edge, x.width) for edge in itertools.accumulate(widths, initial=0)]
    return [sliced(x, start, stop) for start, stop in itertools.pairwise(edges)]


def _slice(call: Call) -> Node:
    x = call.x
    (start,) = call.numbers("starts", 1)
    (stop,) = call.numbers("ends", 2)
    if call.numbers("axes", 3, 0)[0] not in _CHANNEL_AXES or call.numbers("steps", 4, 1) != [1]:
        raise LayerError("only slicing along the channels is supported")
    return sliced(x, *slice(start, stop).indices(x.width)[:2])


def _reshape(call: Call) -> Node:
    """Follow the operators that give a globally pooled layer other axes, as squeeze-excite blocks do."""
    if call.x.stride != WHOLE:
        raise LayerError("changing the shape of a layer's output is not supported")
    return call.x


def _cast(call: Call) -> Operand:
    if call.attribute("to", TensorProto.FLOAT) != TensorProto.FLOAT:
        raise LayerError("only a cast to float is supported")
    return call.first


def _shape(call: Call) -> Constant:
    x = call.first
    shape = x.values.shape if isinstance(x, SampleValues) else call.sampler.shape(call.x)
    wanted = shape[call.attribute("start", 0) : call.attribute("end", len(shape))]
    return Constant(call.operator.outputs[0], np.array(wanted, np.int64), from_shape=True)


def _swish(call: Call) -> Node:
    return product(call.x, activated(scaled(call.x, call.attribute("alpha", 1)), Sigmoid()))


def _hard_sigmoid(call: Call) -> Node:
    return activated(call.x, HardSigmoid(call.attribute("alpha", 0.2), call.attribute("beta", 0.5)))


_RULES: dict[str, Callable[[Call], Operand | Sequence[Operand]]] = {
    "Conv": window_operators.convolution,
    "Gemm MatMul": window_operators.fully_connected,
    "BatchNormalization": window_operators.batch_norm,
    "MaxPool": window_operators.max_pool,
    "AveragePool": window_operators.average_pool,
    "GlobalAveragePool": lambda call: apply(GlobalPool(()), call.x),
    "ReduceMean": window_operators.mean,
    "Pad": window_operators.padding,
    "Resize Upsample": window_operators.resizing,
    "Relu": lambda call: activated(call.x, Relu()),
    "LeakyRelu": lambda call: activated(call.x, Leaky(call.attribute("alpha", 0.01))),
    "PRelu": _prelu,
    "Clip": _clip,
    "Sigmoid": lambda call: activated(call.x, Sigmoid()),
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": lambda call: activated(call.x, HardSwish()),
    "Swish": _swish,
    "Mish": lambda call: activated(call.x, Mish()),
    "Softplus": lambda call: MishPart(call.x),
    "Tanh": lambda call: tanh_of(call.first),
    "Add": lambda call: _sum_of(call, *_pair(call)),
    "Sum": lambda call: reduce(total, [expect(operand, Node) for operand in call.given]),
    "Sub": _subtract,
    "Mul": lambda call: _product_of(call, *_pair(call)),
    "Div": _divide,
    "Concat": _concat,
    "Split": _split,
    "Slice": _slice,
    "Reshape Flatten Squeeze Unsqueeze Expand": _reshape,
    "Identity Dropout": lambda call: call.first,
    "Cast CastLike": _cast,
    "Shape": _shape,
}
OPERATORS = {name: rule for names, rule in _RULES.items() for name in names.split()}

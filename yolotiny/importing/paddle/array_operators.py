"""Paddle's operators that reshape, pick and do arithmetic, computed by NumPy.

They fold constants and shape arithmetic, and follow sample values through composite layers.
"""

import math
from collections.abc import Callable

import numpy as np

from yolotiny.arrays import softmax
from yolotiny.importing.paddle.operands import Call
from yolotiny.importing.samples import require_small
from yolotiny.spec.layer import LayerError

_Rule = Callable[[Call], np.ndarray | list[np.ndarray]]


def _fill(call: Call) -> np.ndarray:
    call.fixed("ValueTensor")
    shape = call.integers("ShapeTensor", "ShapeTensorList", "shape", default=())
    require_small(math.prod(shape))
    return np.full(shape, float(call.attribute("value", "str_value")))


def _listed(call: Call) -> np.ndarray:
    values = np.array(call.attribute("value", "fp32_values", "int32_values", "int64_values", "values"), float)
    return values.reshape(call.attribute("shape", default=values.shape))


def _reshape(call: Call) -> np.ndarray:
    x = call.array()
    shape = call.integers("ShapeTensor", "Shape", "shape", default=())
    return x.reshape([x.shape[axis] if side == 0 else side for axis, side in enumerate(shape)])


def _flatten(call: Call) -> np.ndarray:
    x = call.array()
    if "start_axis" not in call.op.attributes:
        return x.reshape(math.prod(x.shape[: call.attribute("axis")]), -1)
    start, stop = (call.attribute(name) % x.ndim for name in ("start_axis", "stop_axis"))
    return x.reshape(*x.shape[:start], -1, *x.shape[stop + 1 :])


def _squeeze(call: Call) -> np.ndarray:
    x = call.array()
    axes = call.integers("axes", default=range(x.ndim))
    return x.squeeze(tuple(axis for axis in axes if x.shape[axis] == 1))


def _slice(call: Call) -> np.ndarray:
    x = call.array()
    axes = call.attribute("axes")
    starts = call.integers("StartsTensor", "StartsTensorList", "starts")
    ends = call.integers("EndsTensor", "EndsTensorList", "ends")
    steps = call.integers("StridesTensor", "StridesTensorList", "strides", default=[1] * len(axes))
    index = [slice(None)] * x.ndim
    for axis, *bounds in zip(axes, starts, ends, steps, strict=True):
        index[axis] = slice(*bounds)
    return x[tuple(index)].squeeze(tuple(call.attribute("decrease_axis", default=())))


def section_edges(call: Call, length: int) -> list[int]:
    """Return where each part of a split starts, and where the last one ends."""
    count = len(call.op.outputs)
    evenly = call.attribute("num", default=0)
    sizes = [length // count] * count if evenly else call.integers("SectionsTensorList", "sections")
    rest = length - sum(size for size in sizes if size > 0)
    return [0, *np.cumsum([size if size > 0 else rest for size in sizes]).tolist()]


def _split(call: Call) -> list[np.ndarray]:
    x = call.array()
    (axis,) = call.integers("AxisTensor", "axis")
    return np.split(x, section_edges(call, x.shape[axis])[1:-1], axis)


def _concat(call: Call) -> np.ndarray:
    parts = [np.atleast_1d(part) for part in call.arrays("X")]
    require_small(sum(part.size for part in parts))
    (axis,) = call.integers("AxisTensor", "axis")
    return np.concatenate(parts, axis)


def _scale(call: Call) -> np.ndarray:
    gain, shift = call.gain_and_shift()
    return call.array() * gain + shift


def _elementwise(function: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> _Rule:
    def rule(call: Call) -> np.ndarray:
        x, y = call.array(), call.array("Y")
        if call.attribute("axis", default=-1) != -1 and x.ndim != y.ndim and min(x.size, y.size) > 1:
            raise LayerError("its inputs are not lined up by their last axes")
        require_small(math.prod(np.broadcast_shapes(x.shape, y.shape)))
        return function(x, y)

    return rule


def _matmul(call: Call) -> np.ndarray:
    x, y = call.array(), call.array("Y")
    if call.attribute("transpose_X", "trans_x", "transpose_x", default=False):
        x = x.swapaxes(-1, -2)
    if call.attribute("transpose_Y", "trans_y", "transpose_y", default=False):
        y = y.swapaxes(-1, -2)
    require_small(max(x.size * y.shape[-1], y.size * x.shape[-2]) // x.shape[-1])
    return x @ y * call.attribute("alpha", default=1)


def _cast(call: Call) -> np.ndarray:
    to_integers = call.graph.dtypes.get(call.op.outputs[0], "").startswith("int")
    return np.trunc(call.array()) if to_integers else call.array()


def _channel_shuffle(call: Call) -> np.ndarray:
    x = call.array()
    return x.reshape(len(x), call.attribute("group", "groups"), -1, *x.shape[2:]).swapaxes(1, 2).reshape(x.shape)


def _pixel_unshuffle(call: Call) -> np.ndarray:
    batch, channels, rows, columns = call.array().shape
    factor = call.attribute("downscale_factor")
    blocks = call.array().reshape(batch, channels, rows // factor, factor, columns // factor, factor)
    return blocks.transpose(0, 1, 3, 5, 2, 4).reshape(batch, -1, rows // factor, columns // factor)


# Those that only move values, with their names in Paddle 1.x, 2.x and 3.x.
_MOVING: dict[str, _Rule] = {
    "reshape reshape2": _reshape,
    "flatten flatten2 flatten_contiguous_range": _flatten,
    "squeeze squeeze2": _squeeze,
    "unsqueeze unsqueeze2": lambda call: np.expand_dims(call.array(), call.integers("axes")),
    "transpose transpose2": lambda call: call.array().transpose(call.attribute("axis", "perm")),
    "slice strided_slice": _slice,
    "split split_with_num": _split,
    "concat": _concat,
    "stack": lambda call: np.stack(call.arrays("X"), call.attribute("axis", default=0)),
    "assign share_data": lambda call: call.array(),
    "shuffle_channel channel_shuffle": _channel_shuffle,
    "pixel_unshuffle": _pixel_unshuffle,
}
_COMPUTING: dict[str, _Rule] = {
    "fill_constant full": _fill,
    "assign_value full_int_array": _listed,
    "cast": _cast,
    "scale": _scale,
    "elementwise_add add": _elementwise(np.add),
    "elementwise_sub subtract": _elementwise(np.subtract),
    "elementwise_mul multiply": _elementwise(np.multiply),
    "elementwise_div divide": _elementwise(np.divide),
    "elementwise_floordiv floor_divide": _elementwise(np.floor_divide),
    "matmul matmul_v2 bmm": _matmul,
    "softmax": lambda call: softmax(call.array(), call.attribute("axis", default=-1)),
}
MOVING_OPERATORS = frozenset(name for names in _MOVING for name in names.split())
ARRAY_OPERATORS = {name: rule for names, rule in (_MOVING | _COMPUTING).items() for name in names.split()}

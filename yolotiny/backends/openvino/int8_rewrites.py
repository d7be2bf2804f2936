"""Rewrites that make an int8 model faster on OpenVINO. The integer sums, and so the outputs, stay the same."""

from typing import Any

import numpy as np

from yolotiny.backends.openvino.graphs import has, is_plain_3x3, nodes, upstream
from yolotiny.support.extras import require

_DEQUANTIZE = ("Multiply", "Subtract", "Convert")
_QUANTIZE = ("Convert", "FakeQuantize")
_THIN_FILTERS = 16


def _pad_first(conv: Any) -> None:
    """Pad ahead of a convolution. Left to pad with a zero point itself, it sums its weights on every call."""
    op = require("openvino.opset13")
    pools = upstream(conv, 0, "MaxPool")
    steps = upstream(pools[0] if pools else conv, 0, *_DEQUANTIZE)
    zero = steps and upstream(steps[1], 1, "Convert", "Constant")
    if not zero or zero[-1].data.size != 1 or not is_plain_3x3(conv):
        return
    multiply, subtract, convert = steps
    x = convert.input_value(0)
    border = np.array([0, 0, 1, 1])
    for pool in (pool.get_attributes() for pool in pools):
        x = op.max_pool(x, pool["strides"], [1, 1], pool["pads_begin"], pool["pads_end"], pool["kernel"]).output(0)
    x = op.pad(x, border, border, "constant", op.constant(zero[-1].data.reshape(())))
    x = op.multiply(op.subtract(op.convert(x, "f32"), subtract.input_value(1)), multiply.input_value(1))
    conv.output(0).replace(op.convolution(x, conv.input_value(1), [1, 1], [0, 0], [0, 0], [1, 1]).output(0))


def _regrouped(x: Any, height: int, width: int, channels: int) -> Any:
    """Read the same channels-last bytes in another shape, which costs nothing."""
    op = require("openvino.opset13")
    x = op.reshape(op.transpose(x, np.array([0, 2, 3, 1])), np.array([1, height, width, channels]), False)
    return op.transpose(x, np.array([0, 3, 1, 2])).output(0)


def _pool_two_at_once(pool: Any) -> None:
    """Halve the work of pooling a thin layer, which costs the same for each pixel however few its channels.

    The convolution before it writes each four columns in the order 0, 2, 1, 3, and two pixels pass for one.
    """
    steps = upstream(pool, 0, *_DEQUANTIZE, *_QUANTIZE, "PRelu|Relu", "Add", "Convolution")
    if not steps or not has(pool, kernel=[2, 2], strides=[2, 2], pads_begin=[0, 0]):
        return
    op = require("openvino.opset13")
    (add, conv) = steps[-2:]
    _, filters, height, width = conv.get_output_shape(0)
    weights = upstream(conv, 1, *_DEQUANTIZE, "Constant")
    bias = upstream(add, 1, "Reshape", "Constant")
    scale = weights and upstream(weights[0], 1, "Reshape", "Constant")
    zero = weights and upstream(weights[1], 1, "Reshape", "Convert", "Constant")
    private = all(len(step.output(0).get_target_inputs()) == 1 for step in steps[:-1])
    fits = filters <= _THIN_FILTERS and not width % 4 and not height % 2 and is_plain_3x3(conv)
    if not (scale and zero and bias and private and fits) or zero[-1].data.any():
        return

    def four_times(constant: Any, *shape: int) -> np.ndarray:
        return np.tile(constant.data, 4).reshape(shape)

    kernel = np.concatenate([np.pad(weights[-1].data, [(0, 0)] * 3 + [(left, 3 - left)]) for left in (0, 2, 1, 3)])
    kernel = op.multiply(op.convert(op.constant(kernel), "f32"), four_times(scale[-1], -1, 1, 1, 1))
    x = op.convolution(conv.input_value(0), kernel, [1, 4], [1, 1], [1, 1], [1, 1])
    add.output(0).replace(op.add(x, four_times(bias[-1], 1, -1, 1, 1)).output(0))
    for step in reversed(steps[:-2]):
        step.validate_and_infer_types()
    x = _regrouped(steps[0], height, width // 2, 2 * filters)
    x = op.max_pool(x, [2, 2], [1, 1], [0, 0], [0, 0], [2, 2]).output(0)
    pool.output(0).replace(_regrouped(x, height // 2, width // 2, filters))


def rewrite(model: Any) -> None:
    """Change `model`, which must have a fixed shape and a batch of one, in place."""
    for pool in nodes(model, "MaxPool"):
        _pool_two_at_once(pool)
    for conv in nodes(model, "Convolution"):
        _pad_first(conv)

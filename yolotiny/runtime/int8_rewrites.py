"""Rewrites that make an int8 model faster on OpenVINO. The integer sums, and so the outputs, stay the same."""

from typing import Any

import numpy as np

from yolotiny.extras import require

_DEQUANTIZE = ("Multiply", "Subtract", "Convert")
_QUANTIZE = ("Convert", "FakeQuantize")
_THIN_FILTERS = 16


def _upstream(node: Any, port: int, *kinds: str) -> list[Any]:
    """The nodes that feed a port, nearest first and along their first inputs. Empty unless they are of these kinds."""
    found = []
    for kind in kinds:
        node, port = node.input_value(port).get_node(), 0
        if node.get_type_name() not in kind.split("|"):
            return []
        found.append(node)
    return found


def _nodes(model: Any, kind: str) -> list[Any]:
    return [node for node in model.get_ordered_ops() if node.get_type_name() == kind]


def _has(node: Any, **expected: list[int]) -> bool:
    attributes = node.get_attributes()
    return all(list(attributes[name]) == value for name, value in expected.items())


def _is_plain_3x3(conv: Any) -> bool:
    ones = [1, 1]
    return list(conv.get_input_shape(1))[2:] == [3, 3] and _has(conv, strides=ones, pads_begin=ones, pads_end=ones)


def _pad_first(conv: Any) -> None:
    """Left to pad with a zero point itself, a convolution sums all its weights again on every call."""
    op, pools = require("openvino.opset13"), _upstream(conv, 0, "MaxPool")
    steps = _upstream(pools[0] if pools else conv, 0, *_DEQUANTIZE)
    zero = steps and _upstream(steps[1], 1, "Convert", "Constant")
    if not zero or zero[-1].data.size != 1 or not _is_plain_3x3(conv):
        return
    multiply, subtract, convert = steps
    x, border = convert.input_value(0), np.array([0, 0, 1, 1])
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
    """Pooling costs the same for each pixel, however few its channels.

    So the convolution before it writes each four columns in the order 0, 2, 1, 3, and two pixels pass for one.
    """
    steps = _upstream(pool, 0, *_DEQUANTIZE, *_QUANTIZE, "PRelu|Relu", "Add", "Convolution")
    if not steps or not _has(pool, kernel=[2, 2], strides=[2, 2], pads_begin=[0, 0]):
        return
    op, (add, conv) = require("openvino.opset13"), steps[-2:]
    _, filters, height, width = conv.get_output_shape(0)
    weights, bias = _upstream(conv, 1, *_DEQUANTIZE, "Constant"), _upstream(add, 1, "Reshape", "Constant")
    scale = weights and _upstream(weights[0], 1, "Reshape", "Constant")
    zero = weights and _upstream(weights[1], 1, "Reshape", "Convert", "Constant")
    private = all(len(step.output(0).get_target_inputs()) == 1 for step in steps[:-1])
    fits = filters <= _THIN_FILTERS and not width % 4 and not height % 2 and _is_plain_3x3(conv)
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
    for pool in _nodes(model, "MaxPool"):
        _pool_two_at_once(pool)
    for conv in _nodes(model, "Convolution"):
        _pad_first(conv)

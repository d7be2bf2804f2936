"""Rewrites that make an int8 model faster on OpenVINO. The integer sums, and so the outputs, stay the same.

OpenVINO runs a node in integers only if it recognises the steps around it. So each rewrite keeps those in their usual
order, and a test checks what was compiled.
"""

from typing import Any

import numpy as np

from yolotiny.extras import require
from yolotiny.runtimes.machine import cpu_flags
from yolotiny.runtimes.openvino.graphs import channels_first, channels_last, has, is_plain_3x3, nodes, upstream
from yolotiny.runtimes.openvino.levels import DEQUANTIZE, QUANTIZE, Levels, reads_bytes

_THIN_FILTERS = 64


def _lanes() -> int:
    """Count the filters that a convolution works on at once. Fewer cost the same."""
    return 16 if "avx512f" in cpu_flags() else 8


def _pad_first(conv: Any) -> None:
    """Pad ahead of a convolution. Left to pad with a zero point itself, it sums its weights on every call."""
    op = require("openvino.opset13")
    pools = upstream(conv, 0, "MaxPool")
    steps = upstream(pools[0] if pools else conv, 0, *DEQUANTIZE)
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


def _quantize_image_by_rows(conv: Any) -> None:
    """Quantize the image as it lies. OpenVINO would take one pixel at a time, and copy it for a second reader."""
    levels = Levels.before(conv)
    if levels is None or not upstream(levels.quantize, 0, "Parameter"):
        return
    if any(limit.get_shape() and max(limit.get_shape()) > 1 for limit in levels.quantize.input_values()[1:]):
        return
    rows = channels_last(levels.quantize.input_value(0), 1, 0, -1)
    values = channels_first(levels.to_values(levels.to_bytes(rows)), 1, 0, -1, conv.get_input_shape(0)[1])
    conv.input(0).replace_source_output(values.output(0))


def _pool_whole_rows(pool: Any) -> None:
    """Make the pooling of a thin layer nearly free. OpenVINO's costs the same for each pixel, however few its channels.

    Two convolutions make the even and the odd columns. Then a whole row of either passes for one pixel.
    """
    levels = Levels.before(pool)
    steps = upstream(pool, 0, *DEQUANTIZE, *QUANTIZE, "PRelu|Relu", "Add", "Convolution")
    if not levels or not steps or not has(pool, kernel=[2, 2], strides=[2, 2], pads_begin=[0, 0]):
        return
    op = require("openvino.opset13")
    activation, add, conv = steps[-3:]
    # A convolution in float would need its result reordered, which costs more than the pooling.
    if not reads_bytes(conv):
        return
    _, filters, height, width = conv.get_output_shape(0)
    # With very few filters, one step of the convolution makes several columns.
    columns = max(1, _lanes() // filters)
    weights = upstream(conv, 1, *DEQUANTIZE, "Constant")
    bias = upstream(add, 1, "Reshape", "Constant")
    scale = weights and upstream(weights[0], 1, "Reshape", "Constant")
    zero = weights and upstream(weights[1], 1, "Reshape", "Convert", "Constant")
    private = all(len(step.output(0).get_target_inputs()) == 1 for step in steps[:-1])
    fits = filters <= _THIN_FILTERS and not width % (2 * columns) and not height % 2 and is_plain_3x3(conv)
    if not (scale and zero and bias and private and fits) or zero[-1].data.any():
        return
    margins = [(2 * column, 2 * (columns - 1 - column)) for column in range(columns)]
    kernel = np.concatenate([np.pad(weights[-1].data, [(0, 0)] * 3 + [margin]) for margin in margins])
    source = conv.input_value(0)
    halves = []
    for odd in (0, 1):
        scaled = op.multiply(
            op.convert(op.constant(kernel), "f32"), np.tile(scale[-1].data, columns).reshape(-1, 1, 1, 1)
        )
        x = op.convolution(source, scaled, [1, 2 * columns], [1, 1 - odd], [1, odd], [1, 1])
        x = op.add(x, np.tile(bias[-1].data, columns).reshape(1, -1, 1, 1))
        x = op.prelu(x, activation.input_value(1)) if activation.get_type_name() == "PRelu" else op.relu(x)
        halves.append(op.unsqueeze(channels_last(levels.to_bytes(x), 1, 0, -1), 1))
    x = channels_first(levels.to_values(op.concat(halves, 1)), 1, 2, 0, -1)
    x = op.max_pool(x, [2, 2], [1, 1], [0, 0], [0, 0], [2, 2]).output(0)
    rows = op.squeeze(op.transpose(x, np.array([0, 2, 3, 1])), 1)
    pool.output(0).replace(channels_first(rows, 1, 0, -1, filters).output(0))


def _has_signed_activations(model: Any) -> bool:
    to_bytes = [node for node in nodes(model, "Convert") if upstream(node, 0, "FakeQuantize")]
    return any(node.get_element_type().is_signed() for node in to_bytes)


def rewrite(model: Any) -> None:
    """Change `model`, which must have a fixed shape and a batch of one, in place. Multiples of its sides work too."""
    # The rewrites are right for unsigned bytes only, and a bundle of format 1 can hold signed ones.
    if _has_signed_activations(model):
        return
    for conv in nodes(model, "Convolution"):
        _quantize_image_by_rows(conv)
    for pool in nodes(model, "MaxPool"):
        _pool_whole_rows(pool)
    for conv in nodes(model, "Convolution"):
        _pad_first(conv)

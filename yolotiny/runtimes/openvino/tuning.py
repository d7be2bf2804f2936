"""The rewrites that a bundle's session and an export share."""

import math
from typing import Any

import numpy as np

from yolotiny.extras import require
from yolotiny.runtimes.artifact import UNROUNDED
from yolotiny.runtimes.openvino import float_kernels, hard_sigmoids
from yolotiny.runtimes.openvino.graphs import nodes
from yolotiny.spec.spec import INPUT_NAME, Spec


def drop_result_quantizers(model: Any) -> None:
    """Take out the quantizers that only ONNX Runtime needs, in place. They would cost time and accuracy here."""
    values = {name: value for node in model.get_ordered_ops() for value in node.outputs() for name in value.names}
    for name, value in values.items():
        if name.endswith(UNROUNDED) and (rounded := values.get(name.removesuffix(UNROUNDED))) is not None:
            for reader in rounded.get_target_inputs():
                reader.replace_source_output(value)


def is_int8(model: Any) -> bool:
    return bool(nodes(model, "FakeQuantize"))


def rewrite_for_any_shape(model: Any) -> None:
    """Respell what OpenVINO runs slowly, or with several streams wrongly, in place."""
    hard_sigmoids.rewrite(model)
    if is_int8(model):
        float_kernels.rewrite(model)


def leave_heads_channels_last(model: Any) -> None:
    """Put the heads out as [N, H, W, C], in place. The convolutions write them so, which spares a reordering."""
    for result in model.get_results():
        head = result.input_value(0)
        turned = require("openvino.opset13").transpose(head, np.array([0, 2, 3, 1])).output(0)
        names = head.names
        head.set_names(set())
        result.input(0).replace_source_output(turned)
        turned.set_names(names)
    model.validate_nodes_and_infer_types()


def with_pixel_input(model: Any, spec: Spec) -> Any:
    """Return the model with uint8 [N, H, W, C] as its input, and the normalisation inside."""
    openvino = require("openvino")
    op = require("openvino.opset13")
    (image,) = model.get_parameters()
    shape = openvino.PartialShape([image.get_partial_shape()[axis] for axis in (0, 2, 3, 1)])
    pixels = op.parameter(shape, np.uint8, name=INPUT_NAME)
    steps = spec.preprocessing
    # One number for all channels vectorises better than three.
    mean, divisor = (v[:1] if len(set(v)) == 1 else v for v in steps.mean_and_divisor)
    # This stays ahead of the first convolution, whose zero padding must mean zero after normalisation.
    # Transposing last costs nothing, since the convolutions work channels-last.
    x = op.convert(pixels, "f32")
    in_runs = shape.is_static and max(len(mean), len(divisor)) > 1
    if in_runs:
        # A run of pixels at once vectorises better than one pixel's three values.
        run = math.gcd(steps.width, spec.size_step)
        mean, divisor = (np.tile(v, run) if len(v) > 1 else v for v in (mean, divisor))
        x = op.reshape(x, np.array([0, 0, -1, run * steps.planes]), True)
    x = op.divide(op.subtract(x, op.constant(mean)), op.constant(divisor))
    if in_runs:
        x = op.reshape(x, np.array([0, 0, -1, steps.planes]), True)
    image.output(0).set_names(set())
    image.output(0).replace(op.transpose(x, np.array([0, 3, 1, 2])).output(0))
    pixels.output(0).set_names({INPUT_NAME})
    return openvino.Model(model.get_results(), [pixels])

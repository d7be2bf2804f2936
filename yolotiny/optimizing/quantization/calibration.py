"""Place the quantizers and calibrate their ranges, with NNCF."""

import io
import logging
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import replace

import numpy as np
import onnx

from yolotiny.exporting.targets.target import Int8Rules
from yolotiny.extras import require
from yolotiny.formats.onnx.editing import after_convolutions
from yolotiny.spec.spec import INPUT_NAME

# It cuts the error in the scores of yolov3-tiny by an eighth, and raises that of YOLOv8n by as much.
_HEADROOM = 1.2


def _make_activations_unsigned(model: onnx.ModelProto) -> None:
    """Shift the activations' levels up by 128. With signed ones, OpenVINO gets the heads badly wrong."""
    zero_points = {node.input[2] for node in model.graph.node if node.op_type == "QuantizeLinear"}
    for tensor in model.graph.initializer:
        if tensor.name in zero_points and tensor.data_type == onnx.TensorProto.INT8:
            shifted = onnx.numpy_helper.to_array(tensor).astype(int) + 128
            tensor.CopyFrom(onnx.numpy_helper.from_array(shifted.astype(np.uint8), tensor.name))
    del model.graph.value_info[:]


def _make_activations_signed(model: onnx.ModelProto) -> None:
    """NNCF gives 255 unsigned levels to what is never negative. Cover the same range with the 127 positive ones."""
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    for node in (node for node in model.graph.node if node.op_type == "QuantizeLinear"):
        scale, zero_point = (stored[name] for name in node.input[1:])
        if zero_point.data_type == onnx.TensorProto.UINT8:
            step = np.array(onnx.numpy_helper.to_array(scale) * 255 / 127, np.float32)
            scale.CopyFrom(onnx.numpy_helper.from_array(step, scale.name))
            zero_point.CopyFrom(onnx.numpy_helper.from_array(np.zeros(step.shape, np.int8), zero_point.name))
    del model.graph.value_info[:]


def with_headroom(quantized: onnx.ModelProto) -> onnx.ModelProto:
    """Return a copy whose ranges are wider, the image's aside. They clip less of what few images showed."""
    copy = onnx.ModelProto()
    copy.CopyFrom(quantized)
    quantizers = (node for node in copy.graph.node if node.op_type == "QuantizeLinear")
    steps = {node.input[1] for node in quantizers if node.input[0] != INPUT_NAME}
    for tensor in (tensor for tensor in copy.graph.initializer if tensor.name in steps):
        wider = np.array(_HEADROOM * onnx.numpy_helper.to_array(tensor), np.float32)
        tensor.CopyFrom(onnx.numpy_helper.from_array(wider, tensor.name))
    return copy


def _quantizes_a_convolution_by_channel(model: onnx.ModelProto) -> bool:
    """Say whether a convolution's own result has a range for each channel, which ONNX Runtime cannot run."""
    results = {node.output[0] for node in model.graph.node if node.op_type == "Conv"}
    lists = {tensor.name for tensor in model.graph.initializer if np.prod(tensor.dims) > 1}
    quantizers = (node for node in model.graph.node if node.op_type == "QuantizeLinear")
    return any(node.input[0] in results and node.input[1] in lists for node in quantizers)


def quantize(model: onnx.ModelProto, inputs: Sequence[np.ndarray], rules: Int8Rules) -> onnx.ModelProto:
    """Return standard quantized ONNX, which OpenVINO and ONNX Runtime both run. Any decoding stays in float."""
    require("onnxruntime", "Calibrating int8")
    nncf = require("nncf", "Making an int8 model")
    ranges = require("nncf.quantization.range_estimator", "Making an int8 model").RangeEstimatorParametersSet
    parameters = require("nncf.quantization.advanced_parameters", "Making an int8 model")
    advanced = nncf.AdvancedQuantizationParameters(
        overflow_fix=nncf.OverflowFix.DISABLE if rules.full_range else nncf.OverflowFix.ENABLE,
        # An activation's range is the one with the least squared error. The default is the mean of each image's
        # extremes, which clips the response to an object that few show.
        activations_range_estimator_params=ranges.HISTOGRAM,
        # On YOLOv3-tiny and its slimmed forms, NNCF's correction moves the heads further from fp32's.
        disable_bias_correction=True,
        activations_quantization_params=parameters.QuantizationParameters(
            per_channel=False if rules.per_tensor or rules.symmetric else None
        ),
    )
    logging.getLogger("nncf").setLevel(logging.ERROR)
    with redirect_stdout(io.StringIO()):
        quantized = nncf.quantize(
            model,
            nncf.Dataset(inputs, lambda image: {INPUT_NAME: image}),
            preset=nncf.QuantizationPreset.PERFORMANCE if rules.symmetric else nncf.QuantizationPreset.MIXED,
            subset_size=len(inputs),
            ignored_scope=nncf.IgnoredScope(
                names=[node.name for node in after_convolutions(model.graph)], validate=False
            ),
            advanced_parameters=advanced,
        )
    if rules.symmetric:
        _make_activations_signed(quantized)
    else:
        _make_activations_unsigned(quantized)
    if _quantizes_a_convolution_by_channel(quantized) and not rules.per_tensor:
        return quantize(model, inputs, replace(rules, per_tensor=True))
    return quantized

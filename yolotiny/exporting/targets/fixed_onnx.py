"""ONNX in plain operators, of a fixed size for vendors' converters or on pixels for speed; and OpenVINO's format."""

from pathlib import Path
from typing import Any

import onnx

from yolotiny.errors import gist
from yolotiny.exporting.onnx_writer import build_onnx, save_onnx
from yolotiny.exporting.targets import ultralytics_layout
from yolotiny.exporting.targets.onnx_outputs import add_postprocessing
from yolotiny.exporting.targets.pixel_input import take_pixels
from yolotiny.exporting.targets.target import ExportRequest
from yolotiny.extras import require
from yolotiny.formats.onnx.editing import after_convolutions
from yolotiny.formats.onnx.levels import quantize_biases, store_kernels_as_floats
from yolotiny.formats.onnx.nodes import declare
from yolotiny.network.model import GraphModel
from yolotiny.runtimes.choices import NumberFormat
from yolotiny.runtimes.openvino import int8_rewrites, thin_layers, tuning
from yolotiny.runtimes.openvino.core import core
from yolotiny.spec.layer import grid_of
from yolotiny.spec.spec import INPUT_NAME, Spec


def _with_heads(request: ExportRequest) -> onnx.ModelProto:
    network = request.lifted.network
    if request.quantized:
        built = onnx.load_from_string(request.quantized.graph)
    else:
        spec = request.model.spec
        built = build_onnx(request.lifted, opset=request.opset, size=None if spec.preprocessing.canvases else spec.size)
    batch, _, height, width = request.input_shape
    del built.graph.input[:], built.graph.output[:]
    built.graph.input.append(declare(INPUT_NAME, [batch, network.planes, height, width]))
    for name, head in zip(network.layout.names, network.heads, strict=True):
        built.graph.output.append(
            declare(name, [batch, network.widths[head.index], *grid_of(head.stride, (width, height))])
        )
    return built


def _without_postprocessing(request: ExportRequest) -> onnx.ModelProto:
    """Return the model up to where it ends by itself."""
    if not isinstance(request.model, GraphModel):
        built = _with_heads(request)
    else:
        built = onnx.load_from_string(request.quantized.graph if request.quantized else request.model.graph)
    del built.metadata_props[:]
    return built


def _in_half_precision(model: onnx.ModelProto) -> onnx.ModelProto:
    """Compute in float16, between an input and outputs that stay float32."""
    convert = require("onnxruntime.transformers.float16").convert_float_to_float16
    # Boxes would lose whole pixels.
    half = convert(model, keep_io_types=True, node_block_list=[node.name for node in after_convolutions(model.graph)])
    # The converter appends its casts, and ONNX wants each node after those that it reads.
    sorter = require("onnxruntime.transformers.onnx_model").OnnxModel(half)
    sorter.topological_sort(is_deterministic=True)
    return sorter.model


def write_fixed_onnx(request: ExportRequest, path: Path) -> None:
    """Write the model with every tensor's shape declared, which some converters need."""
    model = _without_postprocessing(request)
    if request.number_format is NumberFormat.FP16:
        model = _in_half_precision(model)
    add_postprocessing(model, request)
    if request.takes_pixels:
        take_pixels(model, request.model.spec)
    if request.quantized and request.quantized.rules.results:
        quantize_biases(model.graph)
    if request.quantized and request.quantized.rules.float_kernels:
        store_kernels_as_floats(model.graph)
    spec = request.model.spec
    stated = ultralytics_layout.metadata(spec, request.batch) if request.is_ultralytics else {}
    save_onnx(onnx.shape_inference.infer_shapes(model), path, spec, **stated)


def _tuned(model: Any, spec: Spec) -> Any:
    """Return an OpenVINO model on pixels, with those of the session's rewrites that suit any CPU and any canvas."""
    steps = spec.preprocessing
    tuning.rewrite_for_any_shape(model)
    if steps.canvases:
        # What suits the smallest input suits every multiple of it.
        model.reshape([1, steps.planes, spec.size_step, spec.size_step])
    if spec.heads and tuning.is_int8(model):
        int8_rewrites.rewrite(model)
        thin_layers.prefer_vnni(model)
    if spec.heads:
        tuning.leave_heads_channels_last(model)
    model = tuning.with_pixel_input(model, spec)
    if steps.canvases:
        model.reshape([1, -1, -1, steps.planes])
    return model


def write_openvino(request: ExportRequest, path: Path) -> None:
    """Write `.xml` and `.bin`."""
    openvino = require("openvino")
    built = _without_postprocessing(request)
    add_postprocessing(built, request)
    model = core().read_model(built.SerializeToString())
    tuning.drop_result_quantizers(model)
    if request.takes_pixels:
        model = _tuned(model, request.model.spec)
    try:
        openvino.save_model(model, path, compress_to_fp16=request.number_format is NumberFormat.FP16)
    except RuntimeError as error:
        raise OSError(f"OpenVINO could not save it ({gist(error)})") from error

"""ONNX in plain operators, of a fixed size for vendors' converters or on pixels for speed; and OpenVINO's format."""

from pathlib import Path
from typing import Any

import onnx

from yolotiny.errors import gist
from yolotiny.exporting.end_to_end import add_decoding
from yolotiny.exporting.onnx_suppression import add_suppression
from yolotiny.exporting.onnx_writer import OnnxLayers, build_onnx, save_onnx
from yolotiny.exporting.targets.pixel_input import take_pixels
from yolotiny.exporting.targets.target import ExportRequest, Outputs
from yolotiny.extras import require
from yolotiny.formats.onnx.editing import after_convolutions, rename_values
from yolotiny.formats.onnx.levels import quantize_biases
from yolotiny.formats.onnx.nodes import OnnxNodes, declare
from yolotiny.network.model import GraphModel
from yolotiny.network.walk import walk
from yolotiny.runtimes.choices import NumberFormat
from yolotiny.runtimes.openvino import int8_rewrites, thin_layers, tuning
from yolotiny.runtimes.openvino.core import core
from yolotiny.spec.layer import grid_of
from yolotiny.spec.spec import INPUT_NAME, Spec


def _with_decoding(request: ExportRequest) -> onnx.ModelProto:
    model = request.lifted
    width, height = model.spec.size
    graph = OnnxLayers(model.weights, opset=request.opset, size=(width, height))
    decoded = add_decoding(graph, walk(model.network, graph, INPUT_NAME), model.network, (width, height))
    if request.outputs is Outputs.BOXES:
        outputs = add_suppression(graph, decoded, model.spec, graph.constant([width, height] * 2), request.batch)
    else:
        cells = sum(
            head.layer.rows_per_cell * model.network.cells(head.index, width, height) for head in model.network.heads
        )
        graph.node("Identity", decoded[0], name="boxes")
        graph.node("Identity", decoded[1], name="scores")
        outputs = [
            declare("boxes", [request.batch, cells, 4]),
            declare("scores", [request.batch, cells, model.network.classes]),
        ]
    return graph.model([declare(INPUT_NAME, request.input_shape)], outputs)


def _with_heads(request: ExportRequest) -> onnx.ModelProto:
    network = request.lifted.network
    if request.quantized:
        built = onnx.load_from_string(request.quantized.graph)
    else:
        spec = request.model.spec
        built = build_onnx(request.lifted, opset=request.opset, size=None if spec.preprocessing.canvases else spec.size)
    batch, _, height, width = request.input_shape
    del built.graph.input[:], built.graph.output[:]
    built.graph.input.append(declare(INPUT_NAME, request.input_shape))
    for name, head in zip(network.layout.names, network.heads, strict=True):
        built.graph.output.append(
            declare(name, [batch, network.widths[head.index], *grid_of(head.stride, (width, height))])
        )
    return built


def _own_graph(request: ExportRequest, model: GraphModel) -> onnx.ModelProto:
    """Return the graph of a model without a network, with our NMS after it if that was asked for."""
    built = onnx.load_from_string(request.quantized.graph if request.quantized else model.graph)
    del built.metadata_props[:]
    if request.outputs is Outputs.BOXES:
        graph = built.graph
        # Our NMS has fixed names, which the user's graph may have taken.
        graph.CopyFrom(onnx.compose.add_prefix_graph(graph, "model/"))
        rename_values(graph, {f"model/{INPUT_NAME}": INPUT_NAME})
        decoded = "model/boxes", "model/scores"
        nodes = OnnxNodes("suppression_", built.opset_import[0].version)
        outputs = add_suppression(nodes, decoded, model.spec, nodes.constant(model.spec.size * 2), 1)
        del graph.output[:]
        graph.output.extend(outputs)
        graph.node.extend(nodes.nodes)
        graph.initializer.extend(nodes.constants)
    return built


def _fixed(request: ExportRequest) -> onnx.ModelProto:
    if isinstance(request.model, GraphModel):
        return _own_graph(request, request.model)
    return _with_heads(request) if request.outputs is Outputs.HEADS else _with_decoding(request)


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
    model = _fixed(request)
    if request.number_format is NumberFormat.FP16:
        model = _in_half_precision(model)
    if request.takes_pixels:
        take_pixels(model, request.model.spec)
    if request.quantized and request.quantized.rules.results:
        quantize_biases(model.graph)
    save_onnx(onnx.shape_inference.infer_shapes(model), path, request.model.spec)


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
    model = core().read_model(_fixed(request).SerializeToString())
    tuning.drop_result_quantizers(model)
    if request.takes_pixels:
        model = _tuned(model, request.model.spec)
    try:
        openvino.save_model(model, path, compress_to_fp16=request.number_format is NumberFormat.FP16)
    except RuntimeError as error:
        raise OSError(f"OpenVINO could not save it ({gist(error)})") from error

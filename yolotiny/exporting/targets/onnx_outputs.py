"""Add what `--outputs` asks for to an ONNX graph. It computes in float, whatever the network's number format."""

from collections.abc import Callable, Sequence

import numpy as np
import onnx

from yolotiny.exporting.end_to_end import add_decoding
from yolotiny.exporting.onnx_suppression import add_suppression
from yolotiny.exporting.onnx_writer import OnnxLayers
from yolotiny.exporting.targets import ultralytics_layout
from yolotiny.exporting.targets.layer_arrays import DecodingOperations, LayerArray, Sources, split_head
from yolotiny.exporting.targets.target import ExportRequest, Outputs
from yolotiny.formats.onnx.arrays import OnnxArrays
from yolotiny.formats.onnx.editing import drop_unused, rename_values, set_nodes
from yolotiny.formats.onnx.nodes import declare
from yolotiny.network.model import GraphModel
from yolotiny.network.network import Network
from yolotiny.spec.layer import grid_of
from yolotiny.spec.spec import INPUT_NAME
from yolotiny.spec.split_heads import SplitLayout
from yolotiny.spec.tables import ULTRALYTICS_OUTPUT

# Before each name of a graph that is the user's own, which may have taken any of ours.
_THEIRS = "model/"
# With six rows, Ultralytics would read the table as final boxes. Frigate needs more rows than columns.
_FEWEST_ROWS = 7
# For each new output: the tensor that holds it, and its declaration.
_Ends = list[tuple[str, onnx.ValueInfoProto]]


class _Layers(OnnxLayers, DecodingOperations[str]):
    def numbers(self, values: np.ndarray) -> str:
        return self.constant(values[None] if values.size > 1 else values.item())

    def exp(self, x: str) -> str:
        return self.node("Exp", x)

    def sqrt(self, x: str) -> str:
        arrays = OnnxArrays(self)
        return arrays.sqrt(arrays.array(x)).name

    def side_by_side(self, parts: list[str]) -> str:
        return self.node("Concat", *parts, axis=3)


def _head_sources(graph: onnx.GraphProto, layers: _Layers, network: Network) -> list[Sources]:
    """Return what each head is joined from, or the head itself where the graph does not end in that joining."""
    joined = {node.output[0]: list(node.input) for node in graph.node if node.op_type == "Concat"}
    heads: list[Sources] = []
    for name, head in zip(network.layout.names, network.heads, strict=True):
        widths = [network.widths[index] for index in network.layers[head.index].sources]
        is_joined = len(joined.get(name, ())) == len(widths)
        parts = zip(joined[name], widths, strict=True) if is_joined else [(name, sum(widths))]
        heads.append([LayerArray(layers, *part) for part in parts])
    return heads


def _rows(layers: _Layers, request: ExportRequest) -> tuple[str, str]:
    """Return every row's box and scores."""
    model = request.model
    if isinstance(model, GraphModel):
        return f"{_THEIRS}boxes", f"{_THEIRS}scores"
    return add_decoding(layers, model.network.layout.names, model.network, model.spec.size)


def _decoded(_: onnx.GraphProto, layers: _Layers, request: ExportRequest) -> _Ends:
    spec = request.model.spec
    boxes, scores = _rows(layers, request)
    shape = [request.batch, request.lifted.network.layout.row_count(spec.size)]
    return [(boxes, declare("boxes", [*shape, 4])), (scores, declare("scores", [*shape, len(spec.labels)]))]


def _final_boxes(_: onnx.GraphProto, layers: _Layers, request: ExportRequest) -> _Ends:
    spec = request.model.spec
    outputs = add_suppression(layers, _rows(layers, request), spec, layers.constant(spec.size * 2), request.batch)
    return [(output.name, output) for output in outputs]


def _split(graph: onnx.GraphProto, layers: _Layers, request: ExportRequest) -> _Ends:
    network = request.lifted.network
    heads = _head_sources(graph, layers, network)[::-1]
    ends = []
    for (head, *names), sources in zip(SplitLayout(network.layout).pairs, heads, strict=True):
        grid = grid_of(head.stride, request.model.spec.size)
        for name, part in zip(names, split_head(head.layer, sources), strict=True):
            ends.append((part.value, declare(name, [request.batch, part.width, *grid])))
    return ends


def _one_table(graph: onnx.GraphProto, layers: _Layers, request: ExportRequest) -> _Ends:
    model = request.model
    classes = len(model.spec.labels)
    rows: int | str
    if isinstance(model, GraphModel):
        turned = (layers.transpose(name, (1, 0)) for name in _rows(layers, request))
        corners, scores = (LayerArray(layers, *pair).flat() for pair in zip(turned, (4, classes), strict=True))
        table = ultralytics_layout.joined_output(corners, scores)
        own_rows = graph.output[0].type.tensor_type.shape.dim[1].dim_value
        # Its readers know the axes by their lengths, so a graph that selects a few boxes gets empty rows after those.
        spare = 0 if own_rows > _FEWEST_ROWS + classes else _FEWEST_ROWS + classes
        if spare:
            table = layers.node("Concat", table, layers.constant(np.zeros((1, 4 + classes, spare))), axis=2)
        rows = own_rows + spare if own_rows else "rows"
    else:
        table = ultralytics_layout.decoded_output(model.spec, _head_sources(graph, layers, model.network))
        rows = model.network.layout.row_count(model.spec.size)
    return [(table, declare(ULTRALYTICS_OUTPUT, [request.batch, 4 + classes, rows]))]


_ENDINGS: dict[Outputs, Callable[[onnx.GraphProto, _Layers, ExportRequest], _Ends]] = {
    Outputs.SPLIT: _split,
    Outputs.DECODED: _decoded,
    Outputs.ULTRALYTICS: _one_table,
    Outputs.BOXES: _final_boxes,
}


def _feed_as_ultralytics(built: onnx.ModelProto, request: ExportRequest) -> None:
    graph = built.graph
    spec = request.model.spec
    before = _Layers({}, opset=built.opset_import[0].version, prefix="input_")
    own = ultralytics_layout.own_input(before, request.input_name, spec.preprocessing)
    rename_values(graph, {INPUT_NAME: own})
    set_nodes(graph, [*before.nodes, *graph.node])
    graph.initializer.extend(before.constants)
    graph.input[0].CopyFrom(declare(request.input_name, request.input_shape))


def _name_end_nodes(graph: onnx.GraphProto, names: Sequence[str]) -> None:
    """Hailo's parser is told where to cut by the names of nodes, not of tensors."""
    for node in graph.node:
        node.name = node.output[0] if node.output[0] in names else node.name


def add_postprocessing(built: onnx.ModelProto, request: ExportRequest) -> None:
    """Change a graph that ends where its model does, in place."""
    if request.outputs is request.own_outputs:
        return
    graph = built.graph
    if isinstance(request.model, GraphModel):
        graph.CopyFrom(onnx.compose.add_prefix_graph(graph, _THEIRS))
        rename_values(graph, {_THEIRS + INPUT_NAME: INPUT_NAME})
    layers = _Layers({}, opset=built.opset_import[0].version, prefix="output_")
    ends = _ENDINGS[request.outputs](graph, layers, request)
    del graph.output[:]
    graph.node.extend(layers.nodes)
    graph.initializer.extend(layers.constants)
    rename_values(graph, {tensor: output.name for tensor, output in ends})
    graph.output.extend(output for _, output in ends)
    _name_end_nodes(graph, [output.name for output in graph.output])
    drop_unused(graph)
    if request.is_ultralytics:
        _feed_as_ultralytics(built, request)

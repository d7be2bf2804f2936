"""Decoding in standard ONNX operators, and a model from uint8 pixels to final boxes."""

import numpy as np
import onnx
from onnx import TensorProto

from yolotiny.exporting.onnx_suppression import add_suppression
from yolotiny.exporting.onnx_writer import OnnxLayers
from yolotiny.formats.onnx.arrays import OnnxArrays
from yolotiny.formats.onnx.nodes import OnnxNodes, declare
from yolotiny.network.model import Model
from yolotiny.network.network import Network
from yolotiny.network.walk import walk
from yolotiny.spec.heads.in_graphs import decode_in_graph
from yolotiny.spec.preprocessing import GREY_WEIGHTS, Channels, Preprocessing
from yolotiny.spec.spec import INPUT_NAME


def _from_rgb(graph: OnnxLayers, steps: Preprocessing) -> str:
    # TensorRT can do nothing with uint8 but cast it.
    x = graph.node("Transpose", graph.node("Cast", INPUT_NAME, to=TensorProto.FLOAT), perm=[0, 3, 1, 2])
    if steps.planes == 1:
        weighted = graph.multiply(x, graph.constant(np.reshape(GREY_WEIGHTS, (3, 1, 1))))
        grey = graph.node("ReduceSum", weighted, graph.integers(1))
        x = graph.node("Floor", graph.add(grey, graph.constant(0.5)))
    elif steps.channels == Channels.BGR:
        x = graph.node("Gather", x, graph.integers(2, 1, 0), axis=1)
    return graph.standardised(x, steps)


def add_decoding(
    graph: OnnxNodes, outputs: list[str], network: Network, size: tuple[int, int] | None = None
) -> tuple[str, str]:
    """Return boxes [N, rows, 4] and scores [N, rows, classes] for the raw heads of a free or a fixed size."""
    ops = OnnxArrays(graph)
    boxes, scores = decode_in_graph(ops, network.heads, list(map(ops.array, outputs)), size)
    return boxes.name, scores.name


def build_end_to_end(model: Model) -> onnx.ModelProto:
    """Return the model from uint8 RGB pixels of any size to final boxes."""
    graph = OnnxLayers(model.weights)
    heads = walk(model.network, graph, _from_rgb(graph, model.spec.preprocessing))
    sides = graph.node("Gather", graph.node("Shape", INPUT_NAME), graph.integers(2, 1, 2, 1))
    outputs = add_suppression(
        graph,
        add_decoding(graph, heads, model.network),
        model.spec,
        graph.node("Cast", sides, to=TensorProto.FLOAT),
    )
    return graph.model([declare(INPUT_NAME, ["batch", "height", "width", 3], TensorProto.UINT8)], outputs)

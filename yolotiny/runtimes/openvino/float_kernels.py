"""Put into float the parts of an int8 model that OpenVINO would get wrong, with no error."""

from typing import Any

from yolotiny.extras import require
from yolotiny.runtimes.openvino.graphs import nodes
from yolotiny.runtimes.openvino.levels import Levels, reads_bytes


def rewrite(model: Any) -> None:
    """Give a float kernel to each convolution that computes in float, in place.

    OpenVINO would dequantize such a kernel while it loads, in memory that all its streams share. With several streams
    that often leaves wrong weights, while one image at a time is always right.
    """
    convs = nodes(model, "Convolution") + nodes(model, "GroupConvolution")
    kernels = [conv.input_value(1) for conv in convs if not reads_bytes(conv)]
    passes = require("openvino.passes")
    manager = passes.Manager()
    manager.register_pass(passes.ConstantFolding())
    # This part shares its nodes with `model`, so they are folded there too.
    manager.run_passes(require("openvino").Model(kernels, []))
    model.validate_nodes_and_infer_types()


def dequantizes_while_loading(compiled: Any) -> bool:
    """Say whether OpenVINO has left a convolution in float whose kernel is int8. Several streams would get it wrong."""

    def kind(node: Any) -> str:
        return node.get_rt_info()["layerType"].astype(str)

    converts = (node for node in compiled.get_runtime_model().get_ordered_ops() if kind(node) == "Convert")
    sources = (node.input_value(0) for node in converts)
    # A zero point is converted too, but has no axes for a window.
    return any(kind(source.get_node()) == "Const" and len(source.get_partial_shape()) >= 4 for source in sources)


def unquantize_attention(model: Any) -> None:
    """Let attention read its source in float, in a `model` of a free shape.

    Where a quantized tensor's shape is read too, OpenVINO computes the attention over it wrongly.
    """
    if not nodes(model, "MatMul"):
        return
    for levels in filter(None, map(Levels.before, nodes(model, "ShapeOf"))):
        levels.multiply.output(0).replace(levels.quantize.input_value(0))
    rewrite(model)

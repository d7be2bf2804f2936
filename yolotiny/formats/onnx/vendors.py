"""Say again in standard operators what ONNX Runtime has merged, and take off TensorRT's NMS plugins."""

from typing import Any

import onnx
from onnx import helper

from yolotiny.arrays import tidy
from yolotiny.formats.onnx.editing import attributes_of, drop_unused, set_nodes
from yolotiny.formats.onnx.nodes import OnnxNodes, declare

_NMS_PLUGINS = ("EfficientNMS_TRT", "BatchedNMS_TRT", "BatchedNMSDynamic_TRT", "TRTBatchedNMS")
# For each setting of an NMS plugin, the names that its attribute has.
_PLUGIN_SETTINGS = {
    "score": ("score_threshold", "scoreThreshold"),
    "nms": ("iou_threshold", "iouThreshold"),
    "max_boxes": ("max_output_boxes", "keepTopK", "keep_topk"),
}
_BACKGROUND = ("background_class", "backgroundLabelId", "background_label_id")
_ACTIVATION_NUMBERS = {"LeakyRelu": ("alpha",), "HardSigmoid": ("alpha", "beta")}


def _unmerged(node: onnx.NodeProto, nodes: OnnxNodes) -> str | None:
    """Add the operators that one of ONNX Runtime's own stands for, and return their result."""
    attributes = dict(attributes_of(node))
    if node.op_type == "QuickGelu":
        (x,) = node.input
        alpha = attributes.get("alpha", 1.702)
        scaled = x if alpha == 1 else nodes.node("Mul", x, nodes.constant(alpha))
        return nodes.node("Mul", x, nodes.node("Sigmoid", scaled))
    if node.op_type == "FusedConv":
        activation = attributes.pop("activation")
        numbers = attributes.pop("activation_params", ())
        x = nodes.node("Conv", *node.input[:3], **attributes)
        x = nodes.node("Add", x, node.input[3]) if node.input[3:] else x
        if activation == "Clip":
            return nodes.node(activation, x, *map(nodes.constant, numbers))
        return nodes.node(activation, x, **dict(zip(_ACTIVATION_NUMBERS.get(activation, ()), numbers, strict=False)))
    if node.op_type == "FusedMatMul" and not (attributes.get("transBatchA") or attributes.get("transBatchB")):
        # Attention, which is where a detector has these, works on four axes.
        turned = zip(node.input, (attributes.get("transA"), attributes.get("transB")), strict=True)
        factors = [nodes.node("Transpose", name, perm=[0, 1, 3, 2]) if turns else name for name, turns in turned]
        return nodes.node("Mul", nodes.node("MatMul", *factors), nodes.constant(attributes.get("alpha", 1)))
    return None


def unmerge(graph: onnx.GraphProto) -> bool:
    """Undo ONNX Runtime's merging in place, and say whether there was any."""
    nodes = OnnxNodes("unmerged_")
    for node in graph.node:
        if node.domain == "com.microsoft" and _unmerged(node, nodes):
            nodes.nodes[-1].output[0] = node.output[0]
        else:
            nodes.nodes.append(node)
    if is_changed := len(nodes.nodes) > len(graph.node):
        set_nodes(graph, nodes.nodes)
        graph.initializer.extend(nodes.constants)
    return is_changed


def cut_nms_plugin(graph: onnx.GraphProto) -> dict[str, Any]:
    """End a graph before an NMS plugin, in place. Returns the plugin's settings, by our names."""
    plugin = next((node for node in graph.node if node.op_type in _NMS_PLUGINS), None)
    if plugin is None:
        return {}
    attributes = attributes_of(plugin)
    # With a third input it decodes the boxes too. Such a plugin stays, and is refused as unknown.
    if len(plugin.input) != 2:
        return {}
    boxes, scores = plugin.input
    if attributes.get("score_activation"):
        graph.node.append(helper.make_node("Sigmoid", [scores], [f"{scores}.chances"]))
        scores = graph.node[-1].output[0]
    del graph.output[:]
    graph.output.extend([declare(boxes, None), declare(scores, None)])
    drop_unused(graph)
    stated = {
        ours: attributes[name] for ours, names in _PLUGIN_SETTINGS.items() for name in names if name in attributes
    }
    return {
        **{name: value if isinstance(value, int) else tidy(value) for name, value in stated.items()},
        "background": next((attributes[name] for name in _BACKGROUND if attributes.get(name, -1) >= 0), None),
        "agnostic": bool(attributes.get("class_agnostic")) or None,
    }

"""Tell a detector's family from its layers, and know how that family's own code feeds it and filters its boxes."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from yolotiny.formats.checkpoint import Tensor
from yolotiny.formats.onnx.graphs import OnnxGraph
from yolotiny.importing.endings import TracedHead
from yolotiny.importing.nodes import Node, ancestors
from yolotiny.importing.onnx.inputs import Inputs
from yolotiny.importing.onnx.tracing import is_convolution, is_transformer
from yolotiny.network.activations import HardSwish, Scaled, Swish
from yolotiny.network.blocks import Part
from yolotiny.network.composites.attention import Attention
from yolotiny.network.composites.channel_shuffle import ChannelShuffle
from yolotiny.network.composites.space_to_depth import SpaceToDepth
from yolotiny.network.layers import Conv
from yolotiny.spec.heads.anchors import AnchorHead
from yolotiny.spec.heads.distances import DistanceHead
from yolotiny.spec.partial_settings import PartialSettings
from yolotiny.spec.preprocessing import NORMALIZATIONS, Channels, Interpolation, Normalization, Resize
from yolotiny.spec.spec import NO_NMS

_PADDING = 114
# A graph that makes its input this much smaller takes pixel values, and not shares of 255.
_SHRINKING_GAIN = 0.1

_DARKNET = PartialSettings(resize=Resize.LETTERBOX, normalize=NORMALIZATIONS["unit"], channels=Channels.RGB, nms=0.45)
_YOLOV5 = replace(_DARKNET, padding=_PADDING, multilabel=False)
_ULTRALYTICS = replace(_YOLOV5, nms=0.7)
_YOLOX = replace(_YOLOV5, resize=Resize.TOP_LEFT, normalize=NORMALIZATIONS["none"], channels=Channels.BGR)
_PICODET = PartialSettings(resize=Resize.STRETCH, normalize=NORMALIZATIONS["imagenet"], channels=Channels.RGB, nms=0.6)
_NANODET = replace(_PICODET, channels=Channels.BGR)
_PP_YOLO = replace(_PICODET, interpolation=Interpolation.CUBIC, nms=0.45)
_DETR = replace(_DARKNET, resize=Resize.STRETCH, nms=NO_NMS)
_SSD = replace(_DARKNET, resize=Resize.STRETCH, normalize=NORMALIZATIONS["symmetric"])
_PP_YOLOE = replace(_PP_YOLO, normalize=NORMALIZATIONS["unit"], nms=0.7)


@dataclass(frozen=True)
class Family:
    """A line of detectors, and its habits: the settings that its own code uses, and that no file states."""

    name: str
    habits: PartialSettings
    # The licence that its makers publish under, where that binds whoever ships the weights.
    copyleft: str | None = None


def _ultralytics(name: str, habits: PartialSettings = _ULTRALYTICS) -> Family:
    return Family(name, habits, "AGPL-3.0")


def _named_by_ultralytics(metadata: Mapping[str, str]) -> Family | None:
    """Ultralytics builds many networks on one head, and names each in its description."""
    named = re.match(r"Ultralytics (YOLOv?\d+)", metadata.get("description", ""))
    return named and _ultralytics(named[1])


@dataclass(frozen=True)
class Evidence:
    """What a graph shows of its family."""

    heads: Sequence[TracedHead]
    metadata: Mapping[str, str]
    has_top_k: bool
    from_paddle: bool
    # Whether an output gives the anchors an axis of their own, as the repositories of YOLOv5 and v7 write raw heads.
    has_anchor_axis: bool

    def has(self, *kinds: type) -> bool:
        """Say whether any layer, or any activation, is of one of these kinds."""
        nodes = ancestors(source for head in self.heads for source in head.sources)
        return any(isinstance(node.layer, kinds) or isinstance(node.activation, kinds) for node in nodes)

    @property
    def is_like_yolov5(self) -> bool:
        """Whether a network of anchor heads has what came with YOLOv5."""
        return "stride" in self.metadata or self.has(Swish, SpaceToDepth, ChannelShuffle)


def _of_anchors(head: AnchorHead, evidence: Evidence) -> Family:
    if not head.squared_sizes:
        return Family("PP-YOLO" if head.scale_x_y != 1 else "YOLOv3", _PP_YOLO if evidence.from_paddle else _DARKNET)
    if evidence.has(ChannelShuffle):
        return Family("YOLOv5-Lite", _YOLOV5, "GPL-3.0")
    return _ultralytics("YOLOv5", _YOLOV5) if evidence.is_like_yolov5 else Family("YOLOv7", _YOLOV5, "GPL-3.0")


def _of_distances(head: DistanceHead, evidence: Evidence) -> Family:
    if named := _named_by_ultralytics(evidence.metadata):
        return named
    if head.bins == 17:
        return Family("PP-YOLOE", _PP_YOLOE)
    if head.bins == 8 and (evidence.from_paddle or head.aligned or evidence.has(HardSwish)):
        return Family("PicoDet", _PICODET)
    if head.bins in (8, 11):
        return Family("NanoDet-Plus" if len(evidence.heads) == 4 else "NanoDet", _NANODET)
    if head.bins == 1:
        return _ultralytics("YOLO26") if evidence.has(Attention) or evidence.has_top_k else Family("YOLOv6", _YOLOV5)
    if evidence.has_top_k and evidence.has(Attention):
        return _ultralytics("YOLOv10")
    return _ultralytics("YOLO11" if evidence.has(Attention) else "YOLOv8")


def family_of(evidence: Evidence) -> Family:
    """Return the family that a graph is nearest to."""
    match evidence.heads[0].layer:
        case AnchorHead() as head:
            return _of_anchors(head, evidence)
        case DistanceHead() as head:
            return _of_distances(head, evidence)
    return Family("YOLOX", _YOLOX)


def likely_formula(evidence: Evidence) -> str | None:
    """Name the formula of raw heads that nothing decodes, where the family's is not the first of their kind."""
    head = evidence.heads[0].layer
    if isinstance(head, AnchorHead) and (evidence.is_like_yolov5 or evidence.has_anchor_axis):
        return "yolov5"
    return "distances-from-corner" if family_of(evidence).name == "NanoDet-Plus" else None


def _gain(node: Node, tensors: Mapping[str, Tensor]) -> float | None:
    """Return about how much a node scales its input, if all that it does is to scale and shift each channel."""
    if isinstance(node.activation, Scaled):
        return abs(node.activation.gain)
    if isinstance(node.layer, Conv) and node.layer.size == 1 and node.layer.is_depthwise(node.inputs[0].width):
        return float(np.abs(tensors[node.tensors[Part.KERNEL]].array).mean()) if Part.KERNEL in node.tensors else 1
    return None


def own_normalization(heads: Sequence[TracedHead], tensors: Mapping[str, Tensor]) -> Normalization | None:
    """Return what is left for us to do, if a graph starts by normalising its input itself."""
    nodes = ancestors(source for head in heads for source in head.sources)[1:]
    gains = []
    for node in nodes:
        if (gain := _gain(node, tensors)) is None:
            break
        gains.append(gain)
    if not gains:
        return None
    return NORMALIZATIONS["none" if math.prod(gains) < _SHRINKING_GAIN else "unit"]


def _takes_pixels(graph: OnnxGraph, inputs: Inputs) -> bool:
    """Say whether a graph makes its image much smaller on the way to its first convolution."""
    first = next((one for one in graph.operators if is_convolution(graph, one)), None)
    gain = 1.0
    for operator in graph.upstream(first.inputs[:1]) if first else ():
        factors = [graph.constants[name] for name in operator.inputs if name in graph.constants]
        if operator.kind in ("Mul", "Div") and factors and factors[0].dtype.kind == "f":
            gain *= float(np.abs(factors[0]).mean() ** (1 if operator.kind == "Mul" else -1))
    return inputs.image.dtype == "uint8" or gain < _SHRINKING_GAIN


def graph_family(graph: OnnxGraph, inputs: Inputs, *, resizes_itself: bool) -> Family:
    """Return the family of a graph whose layers are not known. One that shows none has no name, and a YOLO's habits."""
    last_weights = max((place for place, one in enumerate(graph.operators) if is_convolution(graph, one)), default=0)
    ending = {one.kind for one in graph.operators[last_weights:]}
    # An SSD scores its classes by a softmax, and a YOLO by sigmoids.
    is_ssd = "Softmax" in ending and "Sigmoid" not in ending
    if is_transformer(graph):
        family = Family("DETR", _DETR)
    else:
        family = _named_by_ultralytics(graph.summary.metadata) or (
            Family("SSD", _SSD) if is_ssd else Family("", _YOLOV5)
        )
    habits = family.habits
    # Hugging Face names its input so, and normalises it for all its DETRs but RT-DETR, which samples from grids.
    if inputs.image.name == "pixel_values" and "GridSample" not in graph.summary.operators:
        habits = replace(habits, normalize=NORMALIZATIONS["imagenet"])
    if resizes_itself:
        habits = replace(habits, resize=Resize.STRETCH, padding=None)
    if _takes_pixels(graph, inputs):
        habits = replace(habits, normalize=NORMALIZATIONS["none"])
    if "bgr" in inputs.image.name.lower():
        habits = replace(habits, channels=Channels.BGR)
    return replace(family, habits=habits)

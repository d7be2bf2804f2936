"""Tell a detector's family by what marks it, and know how that family's own code feeds it and filters its boxes."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from yolotiny.importing.nodes import Node, ancestors
from yolotiny.importing.postprocessing import TracedHead
from yolotiny.network.activations import HardSwish, Leaky, Mish, Relu6, Swish
from yolotiny.network.composites.attention import Attention
from yolotiny.network.composites.channel_shuffle import ChannelShuffle
from yolotiny.network.composites.space_to_depth import SpaceToDepth
from yolotiny.network.layers import AveragePool, Conv, MaxPool, Multiply, Shortcut, Slice
from yolotiny.spec.heads.anchors import AnchorHead
from yolotiny.spec.heads.centre_size import CentreSizeHead
from yolotiny.spec.heads.distances import DistanceHead
from yolotiny.spec.partial_settings import PartialSettings
from yolotiny.spec.preprocessing import NORMALIZATIONS, Channels, Interpolation, Normalization, Resize
from yolotiny.spec.spec import NO_NMS

USUAL_SIZE = (640, 640)
_UNIT = NORMALIZATIONS["unit"]
_IMAGENET = NORMALIZATIONS["imagenet"]
# The usual model, and the three for small objects.
_PP_YOLOE_BINS = (17, 10, 19, 22)
_RTMDET_NANO_STEM = 8

_DARKNET = PartialSettings(resize=Resize.LETTERBOX, normalize=_UNIT, channels=Channels.RGB, nms=0.45)
_YOLO = replace(_DARKNET, padding=114, multilabel=False)
_YOLOV5 = replace(_YOLO, size=USUAL_SIZE)
_YOLOV8 = replace(_YOLOV5, nms=0.7)
_YOLOX = replace(_YOLO, resize=Resize.TOP_LEFT, normalize=NORMALIZATIONS["none"], channels=Channels.BGR)
_PP_YOLO = replace(_DARKNET, resize=Resize.STRETCH, interpolation=Interpolation.CUBIC, normalize=_IMAGENET)
_NANODET_PLUS = PartialSettings(resize=Resize.STRETCH, normalize=_IMAGENET, channels=Channels.BGR, nms=0.6)
# As in the programs that it ships for ncnn, MNN and libtorch.
_NANODET = replace(_NANODET_PLUS, resize=Resize.LETTERBOX, padding=0, nms=0.5)
_RTMDET = replace(_NANODET_PLUS, size=USUAL_SIZE, resize=Resize.TOP_LEFT, padding=114, nms=0.65)


@dataclass(frozen=True)
class Family:
    """A line of detectors. One whose head is known, and its maker not, has no name."""

    name: str
    # The settings that its own code uses, and that no file states. It has a size only if all its models share one.
    defaults: PartialSettings
    # The licence that its makers publish under, where that binds whoever ships the weights.
    copyleft: str | None = None
    # Whether its models differ in their normalisation, so that the default is only a guess.
    varies: bool = False

    def licence_warning(self, path: str, stated: str | None) -> str | None:
        if stated or not self.copyleft:
            return None
        return (
            f"{path} states no licence. {self.name} is published under {self.copyleft}, "
            "which may bind these weights too."
        )


UNKNOWN = Family("", _YOLO, varies=True)
LIKE_YOLOV8 = Family("", _YOLOV8)
YOLOV6 = Family("YOLOv6", _YOLOV5, "GPL-3.0")
YOLOX = Family("YOLOX", _YOLOX)
# Until August 2021, YOLOX normalised its input.
EARLY_YOLOX = PartialSettings(normalize=_IMAGENET, channels=Channels.RGB)
DETR = Family("DETR", replace(_DARKNET, size=USUAL_SIZE, resize=Resize.STRETCH, nms=NO_NMS))
SSD = Family("SSD", replace(_DARKNET, resize=Resize.STRETCH, normalize=NORMALIZATIONS["symmetric"]))


def _ultralytics(name: str, defaults: PartialSettings = _YOLOV8) -> Family:
    return Family(name, defaults, "AGPL-3.0")


def named_by_ultralytics(metadata: Mapping[str, str]) -> Family | None:
    """Ultralytics builds many networks on one head, and names each in its description."""
    named = re.match(r"Ultralytics (YOLOv?\d+)", metadata.get("description", ""))
    return named and _ultralytics(named[1])


def unmarked(metadata: Mapping[str, str]) -> Family:
    """Return the family of layers that mark none. Ultralytics feeds all its exports alike, whatever their layers."""
    return LIKE_YOLOV8 if {"task", "imgsz"} <= metadata.keys() else UNKNOWN


@dataclass(frozen=True)
class Marks:
    """What a graph shows of its family."""

    heads: Sequence[TracedHead]
    from_paddle: bool
    metadata: Mapping[str, str] = field(default_factory=dict)
    has_top_k: bool = False
    # Whether an output gives the anchors an axis of their own, as the repositories of YOLOv5 and v7 write raw heads.
    has_anchor_axis: bool = False

    @cached_property
    def nodes(self) -> list[Node]:
        return ancestors(source for head in self.heads for source in head.sources)

    @cached_property
    def convolutions(self) -> list[tuple[Conv, bool]]:
        """Each convolution, with whether it is depthwise."""
        layers = ((node.layer, node.inputs) for node in self.nodes)
        return [(one, one.is_depthwise(inputs[0].width)) for one, inputs in layers if isinstance(one, Conv)]

    def has(self, *kinds: type) -> bool:
        """Say whether any layer, or any activation, is of one of these kinds."""
        return any(isinstance(node.layer, kinds) or isinstance(node.activation, kinds) for node in self.nodes)

    @property
    def last_depthwise_size(self) -> int | None:
        """The kernel size of the depthwise convolution that is nearest to a head."""
        return next((conv.size for conv, is_depthwise in reversed(self.convolutions) if is_depthwise), None)

    @property
    def is_like_yolov5(self) -> bool:
        """Whether a network of anchor heads has what came with YOLOv5."""
        return "stride" in self.metadata or self.has(Swish, SpaceToDepth, ChannelShuffle)


def _of_anchors(head: AnchorHead, marks: Marks) -> Family:
    if not head.squared_sizes:
        if marks.from_paddle:
            return Family("PP-YOLO" if head.scale_x_y != 1 else "YOLOv3", _PP_YOLO)
        # The small networks that others put under this head, such as MobileNets, have other activations.
        is_darknet = marks.has(Leaky, Mish) and not marks.has(Relu6, HardSwish)
        return Family("YOLOv3", _DARKNET) if is_darknet else replace(UNKNOWN, defaults=_DARKNET)
    if marks.has(ChannelShuffle):
        return Family("YOLOv5-Lite", replace(_YOLO, nms=0.5), "GPL-3.0")
    # YOLOv7 shrinks its grids by pooling, and has no residual blocks.
    pools = any(isinstance(node.layer, MaxPool) and node.layer.stride == 2 for node in marks.nodes)
    if marks.has(Shortcut) and marks.is_like_yolov5:
        return _ultralytics("YOLOv5", _YOLOV5)
    return Family("YOLOv7", _YOLOV5, "GPL-3.0") if pools and not marks.has(Shortcut) else Family("", _YOLOV5)


def _of_eight_bins(head: DistanceHead, marks: Marks) -> Family:
    if marks.from_paddle or head.aligned or marks.has(HardSwish):
        return Family("PicoDet", replace(_PP_YOLO, nms=0.6))
    if marks.has(Relu6):
        # These are the ones on EfficientNet-Lite.
        return Family("NanoDet", replace(_NANODET, normalize=Normalization.of([127], [128])))
    if not marks.has(Leaky):
        return unmarked(marks.metadata)
    is_plus = len(marks.heads) == 4 or marks.last_depthwise_size == 5
    return Family("NanoDet-Plus", _NANODET_PLUS) if is_plus else Family("NanoDet", _NANODET)


def _of_direct_distances(marks: Marks) -> Family:
    if marks.has(Attention):
        return _ultralytics("YOLO26")
    has_wide_depthwise = any(is_depthwise and conv.size == 5 for conv, is_depthwise in marks.convolutions)
    if not (has_wide_depthwise and marks.has(Swish) and marks.has(Multiply)):
        return unmarked(marks.metadata)
    # Only the narrowest was trained at another size than 640.
    is_nano = marks.convolutions[0][0].filters == _RTMDET_NANO_STEM
    return Family("RTMDet", replace(_RTMDET, size=(320, 320)) if is_nano else _RTMDET)


def _of_distances(head: DistanceHead, marks: Marks) -> Family:
    if named := named_by_ultralytics(marks.metadata):
        return named
    if head.bins in _PP_YOLOE_BINS and marks.has(Swish) and marks.has(Multiply):
        # PP-YOLOE+ has the same layers as the first PP-YOLOE, which takes `imagenet`.
        return Family("PP-YOLOE", replace(_PP_YOLO, size=USUAL_SIZE, normalize=_UNIT, nms=0.7), varies=True)
    if head.bins in (8, 11):
        return _of_eight_bins(head, marks)
    if head.bins == 1:
        return _of_direct_distances(marks)
    if head.bins != 16:
        return unmarked(marks.metadata)
    if marks.has(Attention):
        return _ultralytics("YOLOv10" if marks.has_top_k else "YOLO11")
    return _ultralytics("YOLOv8") if marks.has(Slice) and not marks.has(AveragePool) else LIKE_YOLOV8


def family_of(marks: Marks) -> Family:
    """Return the family that a network's layers mark it as."""
    match marks.heads[0].layer:
        case AnchorHead() as head:
            return _of_anchors(head, marks)
        case DistanceHead() as head:
            return _of_distances(head, marks)
        case CentreSizeHead() as head if marks.from_paddle or head.root_score:
            return Family("YOLOX", replace(_YOLOX, channels=Channels.RGB, nms=0.65, multilabel=None))
    return YOLOX if marks.has(SpaceToDepth, Swish) else UNKNOWN


def likely_formula(marks: Marks) -> str | None:
    """Name the formula of raw heads that nothing decodes, where the family's is not the first of their kind."""
    if isinstance(marks.heads[0].layer, AnchorHead) and (marks.is_like_yolov5 or marks.has_anchor_axis):
        return "yolov5"
    return "distances-from-corner" if family_of(marks).name in ("NanoDet-Plus", "RTMDet") else None


def scores_by_objectness(marks: Marks) -> bool:
    """Say whether the family's code scores a single class by its objectness alone.

    No descendant of YOLOv5 trains that class's logit. Only YOLOv5 itself starts it so high that it does no harm.
    """
    head = marks.heads[0].layer
    is_single = isinstance(head, AnchorHead) and head.squared_sizes and head.classes == 1
    return is_single and not family_of(marks).name.startswith("YOLOv5")

"""Find where a traced Paddle graph's network stops, and what its post-processing puts out."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from yolotiny.arrays import tidy
from yolotiny.formats.programs import Op
from yolotiny.importing.nodes import Node, ancestors
from yolotiny.importing.operands import Unsupported
from yolotiny.importing.paddle.array_operators import MOVING_OPERATORS
from yolotiny.importing.paddle.operands import Stored
from yolotiny.importing.paddle.tracing import Step, Tracer, Variable
from yolotiny.importing.postprocessing import Recognised, TracedHead
from yolotiny.importing.traces import unread_convolutions
from yolotiny.network.activations import Sigmoid
from yolotiny.network.layers import Conv
from yolotiny.spec.heads.anchors import AnchorHead
from yolotiny.spec.layer import WHOLE

DECODERS = ("yolo_box", "yolov3_loss", "yolo_loss")
_SUPPRESSIONS = ("multiclass_nms", "multiclass_nms2", "multiclass_nms3", "matrix_nms")
_CONVOLUTIONS = ("conv2d", "depthwise_conv2d")


@dataclass(frozen=True)
class Suppression:
    """A graph's NMS, and the real outputs that follow from it."""

    op: Op
    boxes: Variable
    scores: Variable
    results: tuple[Variable, ...]

    @property
    def matrix_sigma(self) -> float | None:
        """For Matrix NMS, its Gaussian's sigma, or 0 if it is linear."""
        if self.op.kind != "matrix_nms":
            return None
        return tidy(self.op.attributes["gaussian_sigma"]) if self.op.attributes.get("use_gaussian") else 0.0

    @property
    def is_adaptive(self) -> bool:
        """Whether its IoU threshold falls with each box that it keeps, which Paddle does only down to 0.5."""
        return bool(self.op.attributes.get("nms_eta", 1) < 1 and self.op.attributes["nms_threshold"] > 0.5)


@dataclass(frozen=True)
class Postprocessing:
    """What a graph does with its raw heads."""

    # The outputs that hold something for every cell. Where there is an NMS, its inputs stand for what follows it.
    outputs: tuple[Variable, ...] = ()
    suppression: Suppression | None = None


def _steps_of(tracer: Tracer, kinds: Sequence[str]) -> list[Step]:
    return [step for step in tracer.steps.values() if step.op.kind in kinds]


def find_postprocessing(tracer: Tracer, sources: Iterable[Node] | None = None) -> Postprocessing:
    """Sort the outputs that depend on the network, or on these `sources` of it, by whether they pass an NMS."""
    wanted = None if sources is None else set(sources)
    plain = []
    suppressed: dict[int, list[Variable]] = {}
    for variable in tracer.fetched:
        steps, nodes = tracer.upstream([variable])
        suppressions = [step.op.number for step in steps if step.op.kind in _SUPPRESSIONS]
        if suppressions:
            suppressed.setdefault(suppressions[0], []).append(variable)
        elif nodes if wanted is None else nodes & wanted:
            plain.append(variable)
    if not suppressed:
        return Postprocessing(tuple(plain))
    step, *others = (tracer.steps[number] for number in suppressed)
    if others:
        raise tracer.refusal(Unsupported(others[0].op.place, "a second NMS is not supported"))
    (boxes,), (scores,) = step.reads["BBoxes"], step.reads["Scores"]
    return Postprocessing(
        (boxes, scores, *plain), Suppression(step.op, boxes, scores, tuple(suppressed[step.op.number]))
    )


def _stated_head(tracer: Tracer, step: Step) -> TracedHead:
    node = tracer.layer(step.first)
    attributes = step.op.attributes
    if attributes.get("iou_aware"):
        raise tracer.refusal(Unsupported(step.op.place, "IoU-aware heads are not supported"))
    # These operators use only anchor / downsample_ratio, whatever the head's true stride.
    unit = attributes["downsample_ratio"] / float(node.stride)
    sides = [side / unit for side in attributes["anchors"]]
    pairs = list(zip(sides[::2], sides[1::2], strict=True))
    anchors = tuple(pairs[slot] for slot in attributes.get("anchor_mask") or range(len(pairs)))
    head = AnchorHead.with_own_anchors(attributes["class_num"], anchors, tidy(attributes.get("scale_x_y", 1)))
    if head.width != node.width or head.classes < 1:
        cause = f"{len(anchors)} anchors and {head.classes} classes do not fit its input of {node.width} channels"
        raise tracer.refusal(Unsupported(step.op.place, cause))
    return TracedHead(head, (node,))


def stated_heads(tracer: Tracer) -> Recognised | None:
    """Return the heads that Paddle's own YOLO operators describe, if the graph has any."""
    steps = _steps_of(tracer, DECODERS)
    # A training program may both decode a head and compute its loss.
    heads = {head.sources[0]: head for head in (_stated_head(tracer, step) for step in steps)}
    if not heads:
        return None
    ordered = sorted(heads.values(), key=lambda head: (-head.stride, head.sources[0].order))
    # Before it had that attribute, the operator always clipped.
    clips = any(step.op.attributes.get("clip_bbox", True) for step in steps if step.op.kind == "yolo_box")
    return Recognised(tuple(ordered), decodes=True, clips=clips)


def _require_followed(tracer: Tracer, steps: Iterable[Step]) -> None:
    """Refuse a convolution that was not followed, unless it is the single filter that sums a side's bins."""
    for step in steps:
        if step.op.kind in _CONVOLUTIONS:
            kernel = tracer.operands[step.reads["Filter"][0]]
            result = tracer.operands[Variable(step.op.outputs[0], step.op.number)]
            sums_bins = not isinstance(kernel, Stored) or (kernel.shape[:1], kernel.shape[2:]) == ((1,), (1, 1))
            if isinstance(result, Unsupported) and not sums_bins:
                raise tracer.refusal(result)


def last_convolutions(tracer: Tracer, postprocessing: Postprocessing) -> list[Node]:
    """Return the convolutions that the outputs depend on, and that no other convolution does."""
    steps, nodes = tracer.upstream(postprocessing.outputs)
    _require_followed(tracer, steps)
    if not nodes:
        for variable in tracer.fetched:
            tracer.layer(variable)
    return unread_convolutions(ancestors(nodes))


def unread_plain_convolutions(tracer: Tracer) -> list[Node]:
    """For a program with no outputs: the convolutions with a bias and no batch norm that no other one depends on."""
    _require_followed(tracer, tracer.steps.values())
    convolutions = [node for node in tracer.holders if isinstance(node.layer, Conv)]

    def is_plain(node: Node) -> bool:
        goes_into_norm = any(node.tensors.items() < other.tensors.items() for other in convolutions)
        return isinstance(node.layer, Conv) and node.layer.bias and not node.layer.batch_norm and not goes_into_norm

    return list(filter(is_plain, unread_convolutions(convolutions)))


def _only_moves(op: Op) -> bool:
    # Paddle puts a scale by one before each output.
    is_copy = op.kind == "scale" and (op.attributes.get("scale"), op.attributes.get("bias")) == (1, 0)
    return is_copy or op.kind in MOVING_OPERATORS


def raw_outputs(tracer: Tracer, postprocessing: Postprocessing, sources: Sequence[Node]) -> list[Node] | None:
    """Return the raw heads of a graph that puts out nothing but those, in whatever shape. None for any other."""
    steps, nodes = tracer.upstream(postprocessing.outputs)
    after = set(ancestors(nodes)) - set(ancestors(sources))
    if any(node.activation == Sigmoid() for node in after) or not all(_only_moves(step.op) for step in steps):
        return None
    if not steps:
        return [node for node in nodes if node.stride != WHOLE]
    return None if any(node.activation for node in after) else list(sources)

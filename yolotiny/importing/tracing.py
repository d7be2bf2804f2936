"""Follow a Paddle graph from its image to its raw heads, and read how it decodes them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from yolotiny.errors import gist, some
from yolotiny.formats.checkpoint import COPY_AGAIN, MALFORMED, MisfitError, Tensor
from yolotiny.formats.programs import Graph, Op
from yolotiny.importing.nodes import Node, ancestors, image_node
from yolotiny.importing.operands import Call, Constant, Operand, Stored, Unsupported
from yolotiny.importing.operators import OPERATORS
from yolotiny.model.activations import Sigmoid, tidy
from yolotiny.model.layers import WHOLE, Anchors, Conv, LayerError
from yolotiny.model.network import Network
from yolotiny.model.stated import Stated

_DECODERS = ("yolo_box", "yolov3_loss", "yolo_loss")
_CONVOLUTIONS = ("conv2d", "depthwise_conv2d")
# A decoding that is written in plain operators starts by rearranging the head.
_REARRANGING = ("reshape", "transpose", "flatten", "slice", "strided_slice", "split", "concat")
# Only PaddleDetection's and PaddleX's exports take one of these beside the image.
_SIZE_INPUTS = ("im_shape", "im_size", "scale_factor")


@dataclass(frozen=True)
class TracedHead:
    """A raw head, and the anchors and `scale_x_y` of the operator that decodes it, if one does."""

    node: Node
    variable: str
    # The number of the last operator that it depends on.
    last_operator: int
    anchors: Anchors | None = None
    scale_xy: float = 1.0


@dataclass(frozen=True)
class Trace:
    """The part of a graph that is a network."""

    graph: Graph
    image: str
    # Coarsest first.
    heads: tuple[TracedHead, ...]
    # The input size and the thresholds, where the graph fixes them.
    stated: Stated
    from_paddledetection: bool

    @property
    def decodes(self) -> bool:
        return self.heads[0].anchors is not None


class _Tracer:
    """Goes through the operators in order, and keeps what each variable stands for."""

    def __init__(self, graph: Graph, scalars: Mapping[str, float]) -> None:
        self.graph = graph
        self.values: dict[str, Operand] = {name: Stored(name, shape) for name, (_, shape) in graph.parameters.items()}
        self.values |= {name: Constant(value) for name, value in scalars.items()}
        self.images: dict[Node, str] = {}
        # For each node, the first variable that held it.
        self.holders: dict[Node, TracedHead] = {}
        self.decoded: list[tuple[Op, Operand]] = []
        self.fetched: list[Operand] = []
        self.failed_convolutions: list[Unsupported] = []

    def take_as_image(self, name: str, planes: int) -> None:
        self.values[name] = node = image_node(planes)
        self.images[node] = name

    def _input(self, name: str, op: Op) -> Operand:
        shape = self.graph.shapes.get(name, ())
        if len(shape) == 4 and shape[1] in (1, 3):
            self.take_as_image(name, shape[1])
            return self.values[name]
        return Unsupported(op, f"its input {name} has the shape {list(shape)}, not [N, 3 or 1, H, W]")

    def _read(self, name: str, op: Op, later: set[str]) -> Operand:
        if name not in self.values and name in later:
            raise MisfitError(
                f"{self.graph.path} has a cycle, or its operators are out of order: {op.place} reads {name} before "
                "anything has written it. Export the model again."
            )
        if name not in self.values:
            # A training program has no operator that feeds its inputs.
            self.values[name] = self._input(name, op)
        return self.values[name]

    def _results(self, call: Call) -> Sequence[Operand]:
        op = call.op
        operands = [operand for group in call.operands.values() for operand in group]
        refused = next((operand for operand in operands if isinstance(operand, Unsupported)), None)
        # A size or a shape that was computed in a way that we cannot follow may be known by other means.
        takes_hints = op.kind.startswith(("nearest_interp", "reshape")) and not isinstance(call.first, Unsupported)
        if refused and not takes_hints:
            return [refused] * len(op.outputs)
        try:
            if op.kind not in OPERATORS:
                raise LayerError("this operator is not supported")
            if {op.attributes.get("data_format"), op.attributes.get("data_layout")} & {"NHWC", "NDHWC"}:
                raise LayerError("a channels-last layout is not supported")
            results = OPERATORS[op.kind](call)
        except LayerError as error:
            return [Unsupported(op, str(error))] * len(op.outputs)
        except (*MALFORMED, ZeroDivisionError) as error:
            return [Unsupported(op, f"it cannot be understood ({gist(error)})")] * len(op.outputs)
        return results if isinstance(results, list) else [results]  # type: ignore[list-item]

    def run(self, ops: Sequence[Op]) -> None:
        written = {name for op in ops for name in op.outputs}
        for op in ops:
            if op.kind in ("feed", "data"):
                self.values |= {name: self._input(name, op) for name in op.outputs}
                continue
            operands = {slot: [self._read(name, op, written) for name in names] for slot, names in op.inputs.items()}
            call = Call(op, self.graph, operands)
            if op.kind == "fetch":
                self.fetched.append(call.first)
                continue
            if op.kind in _DECODERS:
                self.decoded.append((op, call.first))
            for name, result in zip(op.outputs, self._results(call), strict=False):
                self.values[name] = result
                if isinstance(result, Node):
                    self.holders.setdefault(result, TracedHead(result, name, op.number))
                elif isinstance(result, Unsupported) and op.kind in _CONVOLUTIONS:
                    self.failed_convolutions.append(result)

    def refusal(self, operand: Operand) -> MisfitError:
        cause = "a head is not the output of a layer"
        if isinstance(operand, Unsupported):
            cause = f"at {operand.op.place}, {operand.cause}"
        return MisfitError(
            f"{self.graph.path} cannot be read as a network: {cause}. Export a model without it; "
            "the manual's page on formats lists what is supported.",
            400,
        )

    def head(self, operand: Operand) -> TracedHead:
        if not isinstance(operand, Node) or operand not in self.holders:
            raise self.refusal(operand)
        return self.holders[operand]

    def decoded_head(self, op: Op, operand: Operand) -> TracedHead:
        head = self.head(operand)
        attributes = op.attributes
        if attributes.get("iou_aware"):
            raise self.refusal(Unsupported(op, "IoU-aware heads are not supported"))
        # These operators use only anchor / downsample_ratio, whatever the head's true stride.
        unit = attributes["downsample_ratio"] / float(head.node.stride)
        sides = [side / unit for side in attributes["anchors"]]
        pairs = list(zip(sides[::2], sides[1::2], strict=True))
        anchors = tuple(pairs[slot] for slot in attributes.get("anchor_mask") or range(len(pairs)))
        return replace(head, anchors=anchors, scale_xy=tidy(attributes.get("scale_x_y", 1)))

    def last_convolutions(self) -> list[TracedHead]:
        """Take as heads the plain convolutions that no other one depends on."""
        if self.failed_convolutions:
            raise self.refusal(self.failed_convolutions[0])
        convolutions = [node for node in self.holders if isinstance(node.layer, Conv)]
        read = set(ancestors(source for node in convolutions for source in node.inputs))
        return [
            self.holders[node]
            for node in convolutions
            if isinstance(node.layer, Conv) and node.layer.bias and not node.layer.batch_norm
            if node not in read and node.stride != WHOLE and not self._gets_norm(node, convolutions)
        ]

    @staticmethod
    def _gets_norm(node: Node, convolutions: list[Node]) -> bool:
        """Say whether a convolution with a bias goes on into a batch norm."""
        return any(other is not node and node.tensors.items() < other.tensors.items() for other in convolutions)

    def heads(self) -> list[TracedHead]:
        """Return the inputs of the decoders, or else the fetches, or else the last convolutions."""
        if self.decoded:
            # A training program may both decode a head and compute its loss.
            decoded = {head.node: head for head in (self.decoded_head(*entry) for entry in self.decoded)}
            return list(decoded.values())
        for operand in self.fetched:
            if isinstance(operand, Unsupported) and not operand.op.kind.startswith(_REARRANGING):
                raise self.refusal(operand)
        raw = [node for node in self.fetched if isinstance(node, Node) and node.activation != Sigmoid()]
        if raw and len(raw) == len(self.fetched):
            return [self.head(node) for node in raw if node.stride != WHOLE]
        return self.last_convolutions()


def _thresholds(graph: Graph) -> Stated:
    """Read the thresholds from the operators that decode and suppress."""
    attributes = [op.attributes for op in graph.ops if op.kind == "yolo_box" or "nms" in op.kind]

    def numbers(*names: str) -> list[float]:
        found = (entry.get(name) for entry in attributes for name in names)
        return [tidy(value) for value in found if isinstance(value, int | float) and value > 0]

    most = max(numbers("keep_top_k"), default=None)
    return Stated(
        score=max(numbers("conf_thresh", "score_threshold", "post_threshold"), default=None),
        nms=max(numbers("nms_threshold"), default=None),
        max_boxes=None if most is None else int(most),
    )


def _trace(graph: Graph, tracer: _Tracer, ops: Sequence[Op]) -> Trace:
    tracer.run(ops)
    heads = sorted(tracer.heads(), key=lambda head: (-head.node.stride, head.node.order))
    if not heads:
        raise MisfitError(
            f"{graph.path} has no detection heads, so it is a backbone only, or a classifier. Give a detector.", 500
        )
    images = [tracer.images[node] for node in ancestors(head.node for head in heads) if node.layer is None]
    if len(images) != 1:
        raise MisfitError(f"{graph.path} reads several pictures, {some(images)}. Give a model that reads one.", 500)
    height, width = graph.shapes.get(images[0], (0, 0, 0, 0))[2:]
    stated = replace(_thresholds(graph), size=(width, height) if min(width, height) > 0 else None)
    names = {op.attributes.get("name") for op in ops} | graph.shapes.keys()
    return Trace(graph, images[0], tuple(heads), stated, any(name in names for name in _SIZE_INPUTS))


def trace_graph(graph: Graph, tensors: Sequence[Tensor] = ()) -> Trace:
    """Find the network in a graph, or raise MisfitError with the operator that stands in the way.

    `tensors` supply the values of the single numbers that some exports store as parameters.
    """
    used_whole = {name for op in graph.ops for slot, names in op.inputs.items() if slot != "Y" for name in names}
    scalars = {
        tensor.name: float(np.real(tensor.array).item())
        for tensor in tensors
        if tensor.name in graph.parameters and tensor.name not in used_whole and tensor.array.size == 1
        if not tensor.name.endswith(".b_0")
    }
    try:
        return _trace(graph, _Tracer(graph, scalars), graph.ops)
    except (*MALFORMED, ZeroDivisionError) as error:
        raise MisfitError(
            f"{graph.path} has an operator that cannot be understood ({gist(error)}). {COPY_AGAIN}"
        ) from error


def trace_end_to_end(graph: Graph, network: Network) -> Trace:
    """Find the network in an end-to-end model of our own, which normalises before it and decodes after it."""
    start = next(place for place, op in enumerate(graph.ops) if op.kind == "concat")
    tracer = _Tracer(graph, {})
    tracer.take_as_image(graph.ops[start].outputs[0], network.planes)
    ops = graph.ops[start + 1 :]
    if any(head.yolo.squared_sizes for head in network.heads):
        # Such a head is rewritten on its way to the decoder.
        ops = [op for op in ops if op.kind not in (*_DECODERS, "fetch")]
    return _trace(graph, tracer, ops)

"""Compare a frozen graph with a network, operator by operator. Where they agree, the graph names every tensor."""

from dataclasses import dataclass, field
from typing import Any

from yolotiny.errors import gist
from yolotiny.formats.checkpoint import COPY_AGAIN, MALFORMED, MisfitError
from yolotiny.formats.programs import Graph, Op
from yolotiny.model.layers import LEAKY_SLOPE, NORM_EPSILON, Anchors, Block, MaxPool
from yolotiny.model.network import Network
from yolotiny.model.walk import Operations, walk

_ACTIVATIONS = frozenset({"relu", "leaky relu"})
_NETWORK_KINDS = ("convolution", "batch norm", "relu", "leaky relu", "max pool", "upsample", "concat", "add")


@dataclass(eq=False)
class _Node:
    # The operator and its settings in words. Two nodes do the same where these are equal.
    kind: str
    settings: str = ""
    inputs: tuple["_Node", ...] = ()
    tensors: tuple[str, ...] = ()
    layer: str = ""
    # How much this node shrinks its input; after creation, how much smaller it is than the image.
    stride: float = 1
    depth: int = field(init=False)

    def __post_init__(self) -> None:
        self.depth = 1 + max((node.depth for node in self.inputs), default=0)
        self.stride *= next((node.stride for node in self.inputs), 1)
        self.layer = self.layer or next((node.layer for node in self.inputs), "the input")

    def __str__(self) -> str:
        return f"{self.kind} ({self.settings})" if self.settings else self.kind


def _conv_words(size: Any, stride: Any, pads: Any, groups: int) -> str:
    return f"size {size}, stride {stride}, padding {pads}, groups {groups}"


class _Expected(Operations[_Node]):
    def conv(self, x: _Node, block: Block) -> _Node:
        conv = block.conv
        names = block.names
        words = _conv_words(conv.size, conv.stride, (conv.padding,) * 2, conv.groups)
        x = _Node("convolution", words, (x,), (block.kernel,), block.name)
        if block.norm is None:
            return _Node("bias", "", (x,), (names["bias"],))
        statistics = tuple(names[part] for part in ("scale", "offset", "mean", "variance"))
        return _Node("batch norm", f"epsilon {NORM_EPSILON:.4g}", (x,), statistics)

    def relu(self, x: _Node) -> _Node:
        return _Node("relu", "", (x,))

    def leaky(self, x: _Node) -> _Node:
        return _Node("leaky relu", f"slope {LEAKY_SLOPE:.4g}", (x,))

    def max_pool(self, x: _Node, pool: MaxPool) -> _Node:
        return _Node("max pool", f"size {pool.size}, stride {pool.stride}, padding {pool.pads}", (x,))

    def upsample(self, x: _Node, factor: int) -> _Node:
        return _Node("upsample", f"nearest, by {factor:g}", (x,))

    def concat(self, parts: list[_Node]) -> _Node:
        return _Node("concat", f"{len(parts)} inputs, axis 1", tuple(parts))

    def channels(self, x: _Node, start: int, stop: int) -> _Node:
        return _Node("slice", f"axes [1], from [{start}] to [{stop}]", (x,))

    def add(self, x: _Node, y: _Node) -> _Node:
        return _Node("add", "", (x, y))


def _one(values: Any) -> Any:
    """A setting that is the same along both axes, as one value."""
    return values[0] if isinstance(values, list | tuple) and len(set(values)) == 1 else values


def _pads(attributes: dict[str, Any], size: Any, stride: Any) -> Any:
    algorithm = attributes.get("padding_algorithm", "EXPLICIT")
    pads = list(attributes["paddings"])
    if algorithm != "EXPLICIT":
        total = max(size - stride, 0) if algorithm == "SAME" else 0
        return total // 2, total - total // 2
    return _one([(pad, pad) for pad in pads] if len(pads) == 2 else [tuple(pads[:2]), tuple(pads[2:])])


def _pool(attributes: dict[str, Any]) -> tuple[str, str]:
    size = _one(attributes["ksize"])
    stride = _one(attributes["strides"])
    before, after = _pads(attributes, size, stride)
    reached = max(0, size - stride - before)
    if reached <= after < reached + stride and not (attributes.get("ceil_mode") and (before + after - size) % stride):
        after = reached
    whole = "global " if attributes.get("global_pooling") or attributes.get("adaptive") else ""
    return f"{whole}{attributes['pooling_type']} pool", f"size {size}, stride {stride}, padding {(before, after)}"


def _upsample_factor(op: Op, graph: Graph) -> float:
    if (scale := _one(op.attributes.get("scale") or 0)) > 0:
        return scale
    # With a computed output size, the declared shapes tell the factor. If they are free too, it is not known.
    before, after = (graph.shapes.get(name or "", (-1,))[-1] for name in (op.inputs["X"][0], op.output))
    return after / before if min(before, after) > 0 else float("nan")


def _node(op: Op, graph: Graph, values: dict[str, _Node]) -> _Node:
    def value(name: str) -> _Node:
        stored = name in graph.parameters
        return values.setdefault(name, _Node("tensor", tensors=(name,)) if stored else _Node("image", tensors=(name,)))

    inputs = {slot: [value(name) for name in names] for slot, names in op.inputs.items()}
    kind = op.kind.removesuffix("_v2")
    at = op.attributes
    sources = tuple(inputs.get("X") or inputs.get("Input") or ())
    if "NHWC" in (at.get("data_format"), at.get("data_layout")):
        return _Node(op.kind, "channels last", sources)
    match kind:
        case "conv2d" | "depthwise_conv2d" if inputs["Filter"][0].kind == "tensor" and _one(at["dilations"]) == 1:
            size = _one(graph.parameters[op.inputs["Filter"][0]][1][2:])
            stride = _one(at["strides"])
            words = _conv_words(size, stride, _pads(at, size, stride), max(at["groups"], 1))
            return _Node("convolution", words, sources, (op.inputs["Filter"][0],), stride=at["strides"][0])
        case "batch_norm" | "sync_batch_norm":
            statistics = tuple(op.inputs[slot][0] for slot in ("Scale", "Bias", "Mean", "Variance"))
            return _Node("batch norm", f"epsilon {at['epsilon']:.4g}", sources, statistics)
        case "elementwise_add" | "add":
            other = inputs["Y"][0]
            is_bias = other.kind == "tensor"
            return _Node("bias", "", sources, other.tensors) if is_bias else _Node("add", "", (*sources, other))
        case "reshape" | "reshape2" | "unsqueeze2" if sources[0].kind == "tensor":
            return sources[0]
        case "scale" if at.get("scale") == 1 and not at.get("bias"):
            return sources[0]
        case "dropout" if "upscale_in_train" in (at.get("dropout_implementation"), at.get("mode")):
            return sources[0]
        case "assign":
            return sources[0]
        case "feed":
            return _Node("image", tensors=(op.output or "",))
        case "leaky_relu":
            return _Node("leaky relu", f"slope {at.get('alpha', at.get('negative_slope')):.4g}", sources)
        case "pool2d":
            return _Node(*_pool(at), sources, stride=at["strides"][0])
        case "nearest_interp":
            factor = _upsample_factor(op, graph)
            # Aligned corners pick the same cells as plain repetition only when doubling.
            aligned = ", corners aligned" if at.get("align_corners") and factor != 2 else ""
            return _Node("upsample", f"nearest, by {factor:g}{aligned}", sources, stride=1 / factor)
        case "concat":
            return _Node("concat", f"{len(sources)} inputs, axis {at['axis']:g}", sources)
        case "slice":
            return _Node("slice", f"axes {at['axes']}, from {at.get('starts')} to {at.get('ends')}", sources)
    return _Node(op.kind, "", sources)


@dataclass
class GraphMatch:
    # The network's tensor names, each with the graph's name for it.
    names: dict[str, str] = field(default_factory=dict)
    size: tuple[int, int] | None = None
    # Where the graph decodes its heads: the anchors and scale_x_y of each, coarsest first.
    decoders: list[tuple[Anchors, float]] = field(default_factory=list)


def _trace(graph: Graph) -> tuple[list[_Node], dict[_Node, tuple[Anchors, float]]]:
    """Return the raw heads, and the decoding of those that have one."""
    values: dict[str, _Node] = {}
    ends: dict[_Node, None] = {}
    decoders = {}
    for op in graph.ops:
        at = op.attributes
        if at.get("op_role") not in (None, 0, 256) or op.kind.endswith("_grad"):
            continue
        node = _node(op, graph, values)
        if op.kind in ("yolo_box", "yolov3_loss", "yolo_loss"):
            # These operators use only anchor / downsample_ratio, whatever the head's true stride.
            unit = at["downsample_ratio"] / node.stride
            pairs = [(w / unit, h / unit) for w, h in zip(at["anchors"][::2], at["anchors"][1::2], strict=True)]
            anchors = tuple(pairs[slot] for slot in at.get("anchor_mask") or range(len(pairs)))
            decoders[node.inputs[0]] = anchors, round(float(at.get("scale_x_y", 1)), 6)
        for source in node.inputs if node.kind in _NETWORK_KINDS else ():
            ends.pop(source, None)
        if node.kind == "bias" and node.inputs[0].kind == "convolution" and op.kind in ("elementwise_add", "add"):
            ends[node] = None
        values[op.output or ""] = node
    return list(decoders or ends), decoders


def _compare(network: Network, graph: Graph, any_input: bool) -> GraphMatch:
    def misfit(cause: str, distance: float) -> MisfitError:
        advice = "Give the cfg of the network that it really is with --arch."
        return MisfitError(f"{graph.path} is another network than {network.name}: {cause}. {advice}", distance)

    heads, decoders = _trace(graph)
    expected = walk(network, _Expected(), _Node("image"))
    if not heads:
        raise misfit("it has no detection heads, so it is a backbone only, or a classifier", 500)
    if len(heads) != len(expected):
        raise misfit(f"it has {len(heads)} heads, not {len(expected)}", 500)
    heads.sort(key=lambda node: (-node.stride, node.depth))
    match = GraphMatch()
    differences = []
    paired: dict[_Node, _Node] = {}
    # Above a difference in structure the two graphs are out of step, and what differs there explains nothing.
    pending = [(ours, theirs, True) for ours, theirs in zip(expected, heads, strict=True)]
    while pending:
        ours, theirs, in_step = pending.pop()
        if any_input and ours.kind == "image":
            continue
        if ours in paired:
            if paired[ours] is not theirs:
                differences.append(
                    (not in_step, ours.depth, 1.0, f"the output of {ours.layer} is wired to other layers")
                )
            continue
        paired[ours] = theirs
        same = str(ours) == str(theirs)
        # Activations are easily changed; other layers mean a more distant network.
        slight = {ours.kind, theirs.kind} <= _ACTIVATIONS
        if not same:
            text = f"at {ours.layer} it has {theirs} where the network has {ours}"
            differences.append((not in_step, ours.depth, 0.01 if slight else 1.0, text))
        elif ours.kind == "image" and len(shape := graph.shapes.get(theirs.tensors[0], ())) == 4 and min(shape[2:]) > 0:
            match.size = shape[3], shape[2]
        match.names.update(zip(ours.tensors, theirs.tensors, strict=False))
        if len(ours.inputs) == len(theirs.inputs):
            order = (lambda node: node.depth) if ours.kind == "add" else (lambda node: 0)
            pairs = zip(sorted(ours.inputs, key=order), sorted(theirs.inputs, key=order), strict=True)
            in_step &= same or slight
            pending += [(*pair, in_step) for pair in pairs]
    if differences:
        raise misfit(min(differences)[-1], sum(weight for _, _, weight, _ in differences))
    match.decoders = [decoders[head] for head in heads] if decoders else []
    return match


def match_graph(network: Network, graph: Graph, *, any_input: bool = False) -> GraphMatch:
    """With `any_input`, whatever comes before the first layer is passed over: an end-to-end model normalises there."""
    try:
        return _compare(network, graph, any_input)
    except (*MALFORMED, ZeroDivisionError) as error:
        raise MisfitError(
            f"{graph.path} has an operator that cannot be understood ({gist(error)}). {COPY_AGAIN}"
        ) from error

"""A network as linked nodes, in one standard spelling.

A Paddle graph and a `Network` are both turned into nodes by the functions here, which fold the many spellings of
an operation into one. So two that compute the same can be compared, and a graph can be written down as a `Network`.
"""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction

from yolotiny.arrays import tidy
from yolotiny.network.activations import (
    LINEAR,
    Activation,
    HardSigmoid,
    HardSwish,
    Leaky,
    Linear,
    Relu,
    Relu6,
    Scaled,
    Sigmoid,
    Swish,
)
from yolotiny.network.blocks import Block, Part
from yolotiny.network.kinds import Layer
from yolotiny.network.layers import (
    Activate,
    AveragePool,
    Bilinear,
    GlobalPool,
    MaxPool,
    Multiply,
    Route,
    Shortcut,
    Slice,
    Tile,
    Upsample,
)
from yolotiny.network.operations import Analysis, Composite
from yolotiny.spec.layer import WHOLE, LayerError

_SEQUENCE = itertools.count()


@dataclass(frozen=True, eq=False)
class Node:
    """One layer, with its inputs in place of its sources. An activation is always a node of its own."""

    # None for the image.
    layer: Layer | None
    inputs: tuple["Node", ...]
    width: int
    stride: Fraction
    # The length of the longest way back to the image.
    depth: int = 0
    # For a convolution, the names of its tensors. A part that it has, and that is not named, is neutral.
    tensors: Mapping[Part, str] = field(default_factory=dict)
    # Every node comes after its inputs in this order.
    order: int = field(default_factory=lambda: next(_SEQUENCE))

    @property
    def activation(self) -> Activation | None:
        """The activation that this node is, if it is one."""
        return self.layer.activation if isinstance(self.layer, Activate) else None


def image_node(planes: int) -> Node:
    return Node(None, (), planes, Fraction(1))


def apply(layer: Layer, *inputs: Node, tensors: Mapping[Part, str] | None = None) -> Node:
    """Return the node of a layer. Raises LayerError if the layer does not suit the inputs."""
    width = layer.output_width([node.width for node in inputs])
    stride = layer.output_stride([node.stride for node in inputs])
    depth = 1 + max(node.depth for node in inputs)
    return Node(replace(layer, sources=()), inputs, width, stride, depth, tensors or {})


def ancestors(nodes: Iterable[Node]) -> list[Node]:
    """Return the given nodes and all that they read, each after its inputs."""
    found: set[Node] = set()
    pending = list(nodes)
    while pending:
        node = pending.pop()
        if node not in found:
            found.add(node)
            pending += node.inputs
    return sorted(found, key=lambda node: node.order)


def _near(number: float, other: float) -> bool:
    return math.isclose(number, other, rel_tol=1e-6)


def scaled(x: Node, gain: float, shift: float = 0) -> Node:
    """Return gain * x + shift."""
    if isinstance(before := x.activation, Scaled):
        return scaled(x.inputs[0], gain * before.gain, gain * before.shift + shift)
    if _near(gain, 1) and shift == 0:
        return x
    return apply(Activate((), Scaled(tidy(gain), tidy(shift))), x)


def clipped(x: Node, low: float, high: float) -> Node:
    """Return clip(x, low, high)."""
    if low == 0 and high > 1e30:
        return activated(x, Relu())
    if (low, high) == (0, 6) and not isinstance(x.activation, Scaled):
        return apply(Activate((), Relu6()), x)
    span = high - low
    if not 0 < span < 1e3:
        raise LayerError(f"clipping from {low:g} to {high:g} is not supported")
    return scaled(activated(x, HardSigmoid(1 / span, -low / span)), span, low)


def activated(x: Node, activation: Activation) -> Node:
    """Return the activation of `x`."""
    if isinstance(activation, Linear):
        return x
    if isinstance(activation, Scaled):
        return scaled(x, activation.gain, activation.shift)
    if isinstance(activation, Relu6):
        return clipped(x, 0, 6)
    if isinstance(activation, Leaky):
        activation = Leaky(tidy(activation.slope)) if activation.slope else Relu()
    if isinstance(activation, HardSigmoid):
        slope = activation.slope
        offset = activation.offset
        if isinstance(before := x.activation, Scaled):
            x = x.inputs[0]
            offset += slope * before.shift
            slope *= before.gain
        activation = HardSigmoid(tidy(slope), tidy(offset))
    return apply(Activate((), activation), x)


def _self_gated(x: Node, gate: Node) -> Activation | None:
    """Recognise an activation that is spelled as its input times a gate."""
    function = gate.activation
    if function is None or gate.inputs[0] is not x:
        return None
    if isinstance(function, HardSigmoid) and _near(function.slope, 1 / 6) and _near(function.offset, 0.5):
        return HardSwish()
    return Swish() if isinstance(function, Sigmoid) else None


def product(x: Node, y: Node) -> Node:
    """Return x * y."""
    for one, other in ((x, y), (y, x)):
        if activation := _self_gated(one, other):
            return activated(one, activation)
    for one, other in ((x, y), (y, x)):
        if isinstance(factor := other.activation, Scaled) and factor.shift == 0:
            return scaled(product(one, other.inputs[0]), factor.gain)
    return apply(Multiply(()), *((y, x) if x.stride == WHOLE != y.stride else (x, y)))


def total(x: Node, y: Node) -> Node:
    """Return x + y."""
    if x.width != y.width:
        raise LayerError(f"this adds {x.width} channels to {y.width}")
    return apply(Shortcut(()), x, y)


def joined(parts: Sequence[Node]) -> Node:
    """Return the channels of all parts, in order."""
    return parts[0] if len(parts) == 1 else apply(Route(()), *parts)


def sliced(x: Node, start: int, stop: int) -> Node:
    """Return a range of channels."""
    return x if (start, stop) == (0, x.width) else apply(Slice((), start, stop), x)


def pooled(x: Node, pool: MaxPool | AveragePool) -> Node:
    """Return a pooling of `x`."""
    return apply(replace(pool, zero_padded=pool.zero_padded and any(pool.pads)), x)


def enlarged(x: Node, layer: Upsample | Bilinear | Tile) -> Node:
    """Return `x` on a larger grid."""
    return x if layer.factor == 1 else apply(layer, x)


class NodeOperations(Analysis[Node]):
    """Turns a `Network` into nodes."""

    def conv(self, x: Node, block: Block) -> Node:
        conv = replace(block.conv, activation=LINEAR, epsilon=tidy(block.conv.epsilon), place=block.name)
        return apply(conv, x, tensors=block.names)

    def activate(self, x: Node, activation: Activation) -> Node:
        return activated(x, activation)

    def max_pool(self, x: Node, pool: MaxPool) -> Node:
        return pooled(x, pool)

    def average_pool(self, x: Node, pool: AveragePool) -> Node:
        return pooled(x, pool)

    def global_pool(self, x: Node) -> Node:
        return apply(GlobalPool(()), x)

    def upsample(self, x: Node, factor: int) -> Node:
        return enlarged(x, Upsample((), factor))

    def bilinear(self, x: Node, layer: Bilinear) -> Node:
        return enlarged(x, layer)

    def composite(self, x: Node, layer: Composite, width: int, stride: int) -> Node:
        return apply(layer, x)

    def tile(self, x: Node, factor: int) -> Node:
        return enlarged(x, Tile((), factor))

    def concat(self, parts: list[Node]) -> Node:
        return joined(parts)

    def channels(self, x: Node, start: int, stop: int) -> Node:
        return sliced(x, start, stop)

    def add(self, x: Node, y: Node) -> Node:
        return total(x, y)

    def multiply(self, x: Node, y: Node) -> Node:
        return product(x, y)

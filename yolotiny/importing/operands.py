"""What a graph's variables stand for while it is traced, and one operator's view of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import TypeVar

from yolotiny.formats.programs import AttributeValue, Graph, Op
from yolotiny.importing.nodes import Node
from yolotiny.model.layers import LayerError
from yolotiny.support.arrays import Shape

T = TypeVar("T")


@dataclass(frozen=True)
class Stored:
    """A parameter, in the shape in which it is used."""

    name: str
    shape: Shape


@dataclass(frozen=True)
class Constant:
    """One number."""

    value: float


@dataclass(frozen=True)
class Extent:
    """The sides of a grid of this stride, which some graphs compute to tell an upsampling its size."""

    stride: Fraction


@dataclass(frozen=True)
class Padded:
    """A node with zeros around it, which only a convolution or a pool may read."""

    node: Node
    before: int
    after: int


@dataclass(frozen=True)
class Volume:
    """A grid with a third axis of length 1, as Paddle 2 makes in order to pad."""

    grid: Node | Padded


@dataclass(frozen=True)
class MishPart:
    """softplus(x), or with `complete` its tanh: the steps towards mish."""

    node: Node
    complete: bool = False


@dataclass(frozen=True)
class Unsupported:
    """The result of an operator that we cannot follow. That is an error only if a head depends on it."""

    op: Op
    cause: str


Operand = Node | Stored | Constant | Extent | Padded | Volume | MishPart | Unsupported


@dataclass(frozen=True)
class Call:
    """An operator, with what its inputs stand for."""

    op: Op
    graph: Graph
    operands: Mapping[str, Sequence[Operand]]

    def attribute(self, *names: str, default: AttributeValue = None) -> AttributeValue:
        """Return the first of these attributes that is set. Paddle's versions spell some differently."""
        for name in names:
            if self.op.attributes.get(name) not in (None, []):
                return self.op.attributes[name]
        if default is None:
            raise LayerError(f"it has no fixed `{names[0]}`")
        return default

    def square(self, *names: str, default: AttributeValue = None) -> AttributeValue:
        """Return an attribute that must be the same along both axes, as one value."""
        return same_on_both_axes(self.attribute(*names, default=default), names[0])

    def fixed(self, *slots: str) -> None:
        """Refuse an operator that takes any of these settings from a tensor."""
        for slot in slots:
            if slot in self.operands:
                raise LayerError(f"a computed `{slot}` is not supported")

    @property
    def first(self) -> Operand:
        """The main input."""
        return (self.operands.get("X") or self.operands["Input"])[0]

    @property
    def x(self) -> Node:
        """The main input, which must be a layer's output."""
        return expect(self.first, Node)

    @property
    def nodes(self) -> list[Node]:
        """All the inputs of an operator that takes a list."""
        return [expect(operand, Node) for operand in self.operands["X"]]

    def stored(self, slot: str) -> Stored:
        return expect(self.operands[slot][0], Stored)

    def rank(self, slot: str) -> int:
        """Count the axes that the graph declares for an input."""
        return len(self.graph.shapes.get(self.op.inputs[slot][0], (0, 0, 0, 0)))


def expect(operand: Operand, kind: type[T]) -> T:
    """Return `operand` if it is of this kind, or refuse the operator."""
    if isinstance(operand, kind):
        return operand
    if isinstance(operand, Padded):
        raise LayerError("padding is supported only right before a convolution or a pool")
    raise LayerError("it is not supported on this kind of input")


def same_on_both_axes(values: AttributeValue, name: str) -> AttributeValue:
    """Return the one value in a list for height and width."""
    if not isinstance(values, list | tuple):
        return values
    if len(set(values)) != 1:
        raise LayerError(f"its {name} {list(values)} differs between height and width, which is not supported")
    return values[0]

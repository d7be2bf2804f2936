"""What a graph's variables stand for while it is traced, and one operator's view of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from yolotiny.arrays import Shape
from yolotiny.formats.programs import AttributeValue, Graph, Op
from yolotiny.importing.nodes import Node
from yolotiny.importing.operands import MishPart, Padded, Unsupported, expect, same_on_both_axes
from yolotiny.importing.samples import Sampler, SampleValues
from yolotiny.spec.layer import LayerError


@dataclass(frozen=True, eq=False)
class Stored:
    """A parameter, in the shape in which it is used."""

    name: str
    shape: Shape
    # Its values, where they are known.
    values: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class Folded:
    """Numbers that do not depend on the image's pixels."""

    values: np.ndarray
    # Whether they follow from a tensor's shape, and so hold only for the size at which the graph is followed.
    from_shape: bool = False


@dataclass(frozen=True)
class Volume:
    """A grid with a third axis of length 1, as Paddle 2 makes in order to pad."""

    grid: Node | Padded


Operand = Node | Stored | Folded | SampleValues | Padded | Volume | MishPart | Unsupported


@dataclass(frozen=True)
class Call:
    """An operator, with what its inputs stand for."""

    op: Op
    graph: Graph
    operands: Mapping[str, Sequence[Operand]]
    sampler: Sampler

    @property
    def all_operands(self) -> list[Operand]:
        return [operand for group in self.operands.values() for operand in group]

    def attribute(self, *names: str, default: AttributeValue = None) -> AttributeValue:
        """Return the first of these attributes that is set. Paddle's versions spell some differently."""
        for name in names:
            if self.op.attributes.get(name) not in (None, []):
                return self.op.attributes[name]
        if default is None:
            raise LayerError(f"it has no fixed `{names[0]}`")
        return default

    def integers(self, *names: str, default: AttributeValue = None) -> list[int]:
        """Return a setting from the first of these slots that is connected, or else from the attribute named last."""
        for slot in names:
            if slot in self.operands:
                return [int(value) for operand in self.operands[slot] for value in expect(operand, Folded).values.flat]
        return [int(value) for value in np.array(self.attribute(names[-1], default=default), object).flat]

    def gain_and_shift(self) -> tuple[float, float]:
        """Return the two numbers of a `scale` operator."""
        self.fixed("ScaleTensor", "scale")
        gain = self.attribute("scale", default=1)
        shift = self.attribute("bias", default=0)
        return gain, shift if self.attribute("bias_after_scale", default=True) else shift * gain

    def _as_array(self, operand: Operand) -> np.ndarray:
        if isinstance(operand, Node):
            return self.sampler.values(operand)
        if isinstance(operand, SampleValues | Folded):
            return operand.values
        if (number := single_number(operand)) is not None:
            return np.array([number])
        raise LayerError("it is not supported on this kind of input")

    def arrays(self, slot: str) -> list[np.ndarray]:
        """Return the values in a slot: constants as they are, and for layers their sample values."""
        return [self._as_array(operand) for operand in self.operands[slot]]

    def array(self, slot: str | None = None) -> np.ndarray:
        """Return the values of one input, by default the main one."""
        return self._as_array(self.operands[slot][0] if slot else self.first)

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


def single_number(operand: Operand) -> float | None:
    """Return the one number that a constant or a parameter holds, if it is the same at every input size."""
    if isinstance(operand, Stored) or (isinstance(operand, Folded) and not operand.from_shape):
        values = operand.values
        return float(np.real(values).item()) if values is not None and values.size == 1 else None
    return None

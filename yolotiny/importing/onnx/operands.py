"""What an ONNX graph's values stand for while it is traced, and one operator's view of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from yolotiny.formats.checkpoint import Tensor
from yolotiny.formats.onnx.graphs import Operator
from yolotiny.importing.nodes import Node
from yolotiny.importing.operands import MishPart, Padded, Unsupported, expect, same_on_both_axes
from yolotiny.importing.samples import Sampler, SampleValues
from yolotiny.spec.layer import LayerError


@dataclass(frozen=True, eq=False)
class Constant:
    """Numbers that do not depend on the image's pixels."""

    # That of the stored tensor which they come from, where there is one.
    name: str
    values: np.ndarray
    # Whether they follow from a tensor's shape, and so hold only for the size at which the graph is followed.
    from_shape: bool = False


Operand = Node | Constant | SampleValues | Padded | MishPart | Unsupported


class Weights:
    """The tensors that the layers name. Each is the file's own, unless the graph first reshapes or computes it."""

    def __init__(self, stored: Mapping[str, Tensor]) -> None:
        self._stored = stored
        self.tensors: dict[str, Tensor] = {}

    def add(self, constant: Constant, values: np.ndarray, place: str) -> str:
        """Take `values`, which were made from `constant`, as a layer's tensor. Returns the name to find it by."""
        if values.dtype.kind != "f" or constant.from_shape:
            raise LayerError("its weights are not fixed floats")
        stored = self._stored.get(constant.name)
        if stored and stored.shape == values.shape and np.array_equal(stored.array, values, equal_nan=True):
            self.tensors[constant.name] = stored
            return constant.name
        key = f"{constant.name} at {place}"
        made = stored or Tensor(constant.name, values, values.dtype.name, values.nbytes)
        self.tensors[key] = replace(made, array=values, dtype=values.dtype.name)
        return key


@dataclass(frozen=True)
class Call:
    """An operator, with what its inputs stand for. One that is left out is None."""

    operator: Operator
    operands: Sequence[Operand | None]
    opset: int
    sampler: Sampler
    weights: Weights

    @property
    def place(self) -> str:
        return self.operator.place

    @property
    def given(self) -> list[Operand]:
        return [operand for operand in self.operands if operand is not None]

    @property
    def first(self) -> Operand:
        return self.given[0]

    @property
    def x(self) -> Node:
        """The main input, which must be a layer's output."""
        return expect(self.first, Node)

    def has(self, index: int) -> bool:
        return index < len(self.operands) and self.operands[index] is not None

    def constant(self, index: int) -> Constant:
        if not (self.has(index) and isinstance(self.operands[index], Constant)):
            raise LayerError(f"its input {index} must be a constant")
        return expect(self.operands[index], Constant)

    def attribute(self, name: str, default: Any = None) -> Any:
        value = self.operator.attributes.get(name, default)
        if value is None:
            raise LayerError(f"it has no `{name}`")
        return value

    def numbers(self, name: str, index: int, default: Any = None) -> list[Any]:
        """Return a setting that older opsets give as an attribute, and newer ones as the input at `index`."""
        if self.has(index):
            return self.constant(index).values.ravel().tolist()
        return np.ravel(self.attribute(name, default)).tolist()

    def square(self, name: str, default: Any = None) -> Any:
        """Return an attribute that must be the same along both axes, as one value."""
        return same_on_both_axes(self.attribute(name, default), name)

    def weight(self, constant: Constant, values: np.ndarray | None = None) -> str:
        """Take a constant, or these values that were made from it, as a layer's tensor. Returns its name."""
        return self.weights.add(constant, constant.values if values is None else values, self.place)


def single_number(operand: Operand) -> float | None:
    """Return the one number that a constant holds, if it is the same at every input size."""
    if isinstance(operand, Constant) and operand.values.size == 1 and not operand.from_shape:
        return float(operand.values.item())
    return None

"""What a graph's values may stand for on their way to being layers, in any framework."""

from dataclasses import dataclass
from typing import Any, TypeVar

from yolotiny.errors import gist
from yolotiny.formats.checkpoint import MALFORMED, NotLiftedError
from yolotiny.importing.nodes import Node
from yolotiny.spec.layer import LayerError

T = TypeVar("T")

# What following an operator with senseless settings can raise.
NOT_UNDERSTOOD = (*MALFORMED, ZeroDivisionError)


@dataclass(frozen=True)
class Padded:
    """A node with zeros around it, which only a convolution or a pool may read."""

    node: Node
    before: int
    after: int


@dataclass(frozen=True)
class MishPart:
    """softplus(x), or with `complete` its tanh: the steps towards mish."""

    node: Node
    complete: bool = False


@dataclass(frozen=True)
class Unsupported:
    """The result of an operator that we cannot follow. That is an error only if a head depends on it."""

    place: str
    cause: str

    def __str__(self) -> str:
        return f"at {self.place}, {self.cause}"


def cause_of(error: Exception) -> str:
    """Word why an operator could not be followed."""
    return str(error) if isinstance(error, LayerError) else f"it cannot be understood ({gist(error)})"


def not_a_network(path: str, cause: Unsupported | str) -> NotLiftedError:
    """Word why a graph cannot be read."""
    return NotLiftedError(
        path, str(cause), "Export a model without it; the manual's page on formats lists what is supported."
    )


def expect(operand: object, kind: type[T]) -> T:
    """Return `operand` if it is of this kind, or refuse the operator."""
    if isinstance(operand, kind):
        return operand
    if isinstance(operand, Padded):
        raise LayerError("padding is supported only right before a convolution or a pool")
    raise LayerError("it is not supported on this kind of input")


def as_padded(operand: object) -> Padded:
    """Return the input of a convolution or a pool, with whatever padding it already has."""
    return operand if isinstance(operand, Padded) else Padded(expect(operand, Node), 0, 0)


def tanh_of(operand: object) -> MishPart:
    """Follow a tanh, which must be the second step towards mish."""
    if not isinstance(operand, MishPart) or operand.complete:
        raise LayerError("tanh is supported only as a part of mish")
    return MishPart(operand.node, complete=True)


def same_on_both_axes(values: Any, name: str) -> Any:
    """Return the one value in a list for height and width."""
    if not isinstance(values, list | tuple):
        return values
    if len(set(values)) != 1:
        raise LayerError(f"its {name} {list(values)} differs between height and width, which is not supported")
    return values[0]

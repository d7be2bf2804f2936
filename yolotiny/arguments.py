"""Check the arguments of a public function against its annotations, so that a wrong one is named at once."""

import difflib
import inspect
import numbers
import os
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import wraps
from types import NoneType, UnionType
from typing import Any, ParamSpec, TypeVar, Union, get_args, get_origin

import numpy as np

from yolotiny.errors import WrongArgumentError

P = ParamSpec("P")
R = TypeVar("R")


@dataclass(frozen=True)
class _Accepted:
    """One of the types that a parameter takes: its name in a message, and the test for it."""

    words: str
    holds: Callable[[Any], bool]


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) or (getattr(value, "shape", None) == () and np.isreal(value))  # type: ignore[call-overload]


def _is_list(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping) and not _is_number(value)


# NumPy's numbers and arrays count as Python's, which a type-checking library would refuse.
_USUAL_TYPES: dict[object, _Accepted] = {
    NoneType: _Accepted("None", lambda value: value is None),
    bool: _Accepted("True or False", lambda value: value is None or isinstance(value, numbers.Integral | np.bool_)),
    int: _Accepted("a whole number", lambda value: _is_number(value) and float(value).is_integer()),
    float: _Accepted("a number", _is_number),
    str: _Accepted("a string", lambda value: isinstance(value, str) and "\0" not in value),
    os.PathLike: _Accepted("a path", lambda value: isinstance(value, os.PathLike)),
    Sequence: _Accepted("a list", _is_list),
    Mapping: _Accepted("a dict", lambda value: isinstance(value, Mapping)),
}


def _accepted(annotation: Any) -> list[_Accepted]:
    """List what an annotation allows. It is empty for images and arrays, whose readers name a fault better."""
    members = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)
    accepted = []
    for kind in dict.fromkeys(get_origin(member) or member for member in members):
        if kind in _USUAL_TYPES:
            accepted.append(_USUAL_TYPES[kind])
        elif isinstance(kind, type) and kind.__module__.startswith("yolotiny."):
            accepted.append(_Accepted(f"a {kind.__name__}", kind.__instancecheck__))
        else:
            return []
    return accepted


def _bound(
    name: str, signature: inspect.Signature, given: Sequence[Any], named: Mapping[str, Any]
) -> inspect.BoundArguments:
    """Match a call's arguments to the parameters, or refuse a call that does not fit the signature."""
    for keyword in named.keys() - signature.parameters.keys():
        (nearest,) = difflib.get_close_matches(keyword, signature.parameters.keys() - {"self"}, 1, cutoff=0)
        raise WrongArgumentError(f"{name}() has no argument {keyword!r}. The nearest is {nearest!r}.")
    try:
        return signature.bind(*given, **named)
    except TypeError as error:
        raise WrongArgumentError(f"{name}(): {error}. See its help() for what it takes.") from None


def checks_arguments(function: Callable[P, R]) -> Callable[P, R]:
    """Make a public function refuse an unknown, missing or wrongly typed argument with a YolotinyError."""
    name = function.__qualname__.removesuffix(".__init__").replace("Predictor.__call__", "predictor")
    signature = inspect.signature(function)
    accepted = {one.name: _accepted(one.annotation) for one in signature.parameters.values()}

    @wraps(function)
    def checked(*given: P.args, **named: P.kwargs) -> R:
        call = _bound(name, signature, given, named)
        for parameter, value in call.arguments.items():
            kinds = accepted[parameter]
            if kinds and not any(kind.holds(value) for kind in kinds):
                wanted = " or ".join(kind.words for kind in kinds)
                raise WrongArgumentError(f"{name}(): {parameter} cannot be {reprlib.repr(value)}. Give {wanted}.")
            if _USUAL_TYPES[int] in kinds and _USUAL_TYPES[int].holds(value):
                call.arguments[parameter] = int(value)
        return function(*call.args, **call.kwargs)

    return checked


def as_list(texts: str | Sequence[str]) -> list[str]:
    """Return the values of a flag that may be repeated, of which a caller may give just one."""
    return [texts] if isinstance(texts, str) else [str(text) for text in texts]


def call_with(function: Callable[..., R], values: Mapping[str, Any], **others: Any) -> R:
    """Call a function with those of `values`, such as a command's `locals()`, that it has a parameter for.

    A None leaves the parameter its default.
    """
    parameters = inspect.signature(function).parameters
    return function(**{name: values[name] for name in parameters if values.get(name) is not None} | others)

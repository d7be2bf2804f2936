"""Copy a head's decoding into an export's `run.py`, which must work without yolotiny."""

import ast
import inspect
import re
import textwrap
from collections.abc import Callable, Iterable

from yolotiny.spec.heads.arrays import NumpyArrays
from yolotiny.spec.heads.head import Head


def _without_annotations(method: Callable[..., object]) -> str:
    (function,) = ast.parse(textwrap.dedent(inspect.getsource(method))).body
    assert isinstance(function, ast.FunctionDef)
    function.returns = None
    for argument in function.args.args:
        argument.annotation = None
    return ast.unparse(function)


def _class_body(owner: type, names: Iterable[str]) -> str:
    methods = (_without_annotations(getattr(owner, name)) for name in names)
    return textwrap.indent("\n\n".join(methods), "    ")


def decoding_source(head: Head) -> tuple[str, str]:
    """Return the bodies of two classes: the head's `boxes` and `scores`, and the array operations that they use."""
    decoding = _class_body(type(head), ("boxes", "scores"))
    used = sorted(set(re.findall(r"\bops\.(\w+)\(", decoding)))
    return decoding, _class_body(NumpyArrays, used)

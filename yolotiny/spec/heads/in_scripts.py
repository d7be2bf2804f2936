"""Copy a head's decoding into an export's `run.py`, which must work without yolotiny."""

import ast
import inspect
import re
import textwrap
from collections.abc import Callable, Iterable

from yolotiny.spec.heads.arrays import NumpyArrays
from yolotiny.spec.heads.head import Head


def plain_source(function: Callable[..., object]) -> str:
    """Return a function's source without its annotations, whose names a script would lack."""
    tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            node.returns = None
        elif isinstance(node, ast.arg):
            node.annotation = None
    return ast.unparse(tree)


def _class_body(owner: type, names: Iterable[str]) -> str:
    methods = (plain_source(getattr(owner, name)) for name in names)
    return textwrap.indent("\n\n".join(methods), "    ")


def decoding_source(head: Head) -> tuple[str, str]:
    """Return the bodies of two classes: the head's decoding, and the array operations that it uses."""
    decoding = _class_body(type(head), ("may_pass", "floor", "boxes", "scores"))
    used = sorted(set(re.findall(r"\bops\.(\w+)\(", decoding)))
    return decoding, _class_body(NumpyArrays, used)

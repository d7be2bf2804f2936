"""Copy a head's decoding into an export's `run.py`, which must work without yolotiny."""

import inspect
import re
from collections.abc import Iterable

from yolotiny.spec.heads.arrays import NumpyArrays
from yolotiny.spec.heads.head import Head


def _class_body(owner: type, names: Iterable[str]) -> str:
    return "\n".join(inspect.getsource(getattr(owner, name)) for name in names).rstrip()


def decoding_source(head: Head) -> tuple[str, str]:
    """Return the bodies of two classes: the head's decoding, and the array operations that it uses."""
    decoding = _class_body(type(head), ("may_pass", "floor", "boxes", "scores"))
    used = sorted(set(re.findall(r"\bops\.(\w+)\(", decoding)))
    return decoding, _class_body(NumpyArrays, used)

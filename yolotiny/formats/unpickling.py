"""Read a pickle without unpickling it: a small interpreter builds plain data, and calls nothing that the file names."""

import io
import pickletools
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from yolotiny.errors import YolotinyError

_ALLOWED = {
    **{(f"numpy.{core}.multiarray", "_reconstruct"): "array" for core in ("core", "_core")},
    **{(f"numpy.{core}.multiarray", "scalar"): "scalar" for core in ("core", "_core")},
    **{(f"numpy.{core}.numeric", "_frombuffer"): "buffer" for core in ("core", "_core")},
    **{(module, name): name for module in ("builtins", "__builtin__") for name in ("tuple", "eval", "bytes")},
    ("numpy", "ndarray"): "ndarray",
    ("numpy", "dtype"): "dtype",
    ("_codecs", "encode"): "encode",
    ("collections", "OrderedDict"): "dict",
}


_LITERAL = re.compile(r"(SHORT_)?BIN(UNICODE|BYTES|STRING)8?|BININT[12]?|BINFLOAT|LONG1?|INT|BYTEARRAY8")


_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}


_LENGTH_BYTES = {b"B": 4, b"T": 4, b"X": 4, b"C": 1, b"U": 1, b"\x8c": 1, b"\x8d": 8, b"\x8e": 8, b"\x96": 8}


_MAX_STEPS = 2_000_000


@dataclass(eq=False)
class Global:
    """A function or a class that the file names. It is never looked up."""

    name: str


@dataclass(eq=False)
class Pending:
    """An array or a dtype, which pickle creates first and fills later."""

    value: Any = None


def _array(data: Any, dtype: Pending, shape: Any, order: Any) -> np.ndarray:
    if not isinstance(dtype.value, np.dtype) or not all(isinstance(side, int) and side >= 0 for side in shape):
        raise ValueError("an array has no valid type or shape")
    # Python 2 wrote bytes as strings.
    array = np.frombuffer(data.encode("latin-1") if isinstance(data, str) else data, dtype.value)
    return array.reshape(shape, order=order).astype(array.dtype.newbyteorder("="), order="C", copy=False)


class Interpreter:
    """Follows pickle's stack machine for the few operations that state dicts use."""

    # What each name that a file may mention stands for.
    allowed: Mapping[tuple[str, str], str] = _ALLOWED

    def __init__(self, data: bytes, path: str) -> None:
        self.data = data
        self.path = path
        self.stream = io.BytesIO(data)
        # Where the last operation that succeeded ends.
        self.reached = 0
        self.budget = 4 * len(data)
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: dict[int, Any] = {}

    def _pop(self, count: int | None = None) -> list[Any]:
        start = self.marks.pop() if count is None else len(self.stack) - count
        if start < 0:
            raise ValueError("an operation lacks its operands")
        items = self.stack[start:]
        self.stack[start:] = []
        return items

    def _global(self, module: Any, name: Any) -> Global:
        if not (isinstance(module, str) and isinstance(name, str)):
            raise ValueError("a name is not text")
        if (module, name) not in self.allowed:
            raise self._refusal(f"{module[:60]}.{name[:60]}")
        return Global(self.allowed[module, name])

    def _refusal(self, what: str) -> YolotinyError:
        return YolotinyError(
            f"{self.path} is a pickle that asks to run {what}, which is not on the allow-list. Nothing was run. "
            "Save only the state dict, not the model object."
        )

    def _spend(self, data: Any) -> None:
        """Count `data` against the budget, so that one stored string cannot be copied without end."""
        self.budget -= len(data)
        if self.budget < 0:
            raise ValueError("it repeats its data too often")

    def _call(self, function: Global, arguments: Any) -> Any:
        """Do by hand what calling `function` would do."""
        match function.name, arguments:
            case "array", _:
                return Pending()
            case "dtype", (str(code), *_):
                return Pending(np.dtype(code) if re.fullmatch(r"[biufc]\d{1,2}", code) else None)
            case "scalar", _:
                return None
            case "buffer", (data, dtype, shape, "C" | "F" as order):
                self._spend(data)
                return Pending(_array(data, dtype, shape, order))
            case "encode", (str(text), "latin1"):
                self._spend(text)
                return text.encode("latin-1")
            case "tuple", (list() | tuple() as items,):
                self._spend(items)
                return tuple(items)
            case "dict", ():
                return {}
            case "dict", (list(pairs),):
                self._spend(pairs)
                return self._fill({}, [item for key, value in pairs for item in (key, value)])
            case "bytes", ():
                return b""
            # Paddle stores a raw tensor as eval("data", {"data": array}).
            case "eval", ("data", {"data": Pending() as array}):
                return array
        raise self._refusal(function.name)

    def _build(self, target: Pending, state: Any) -> None:
        if isinstance(target.value, np.dtype):
            target.value = target.value.newbyteorder(">") if state[1] == ">" else target.value
        elif len(state) == 5:
            _, shape, dtype, fortran, data = state
            self._spend(data)
            target.value = _array(data, dtype, shape, "F" if fortran else "C")

    @staticmethod
    def _fill(target: Any, items: list[Any]) -> Any:
        if not isinstance(target, dict) or not all(isinstance(key, str | int | None) for key in items[::2]):
            raise ValueError("a dictionary has keys that are not names")
        target.update(zip(items[::2], items[1::2], strict=True))
        return target

    def _step(self, code: str, argument: Any) -> None:
        stack = self.stack
        match code:
            case "PROTO" | "FRAME" | "STOP":
                pass
            case "MARK":
                self.marks.append(len(stack))
            case "MEMOIZE" | "BINPUT" | "LONG_BINPUT":
                self.memo[len(self.memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(self.memo[argument])
            case "EMPTY_DICT" | "EMPTY_LIST":
                stack.append({} if code == "EMPTY_DICT" else [])
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(self._pop(int(code[5:]) if code[5:] else None)))
            case "APPEND" | "APPENDS":
                items = self._pop(1 if code == "APPEND" else None)
                stack[-1].extend(items if isinstance(stack[-1], list) else ())
            case "SETITEM" | "SETITEMS":
                items = self._pop(2 if code == "SETITEM" else None)
                self._fill(stack[-1], items)
            case "GLOBAL" | "STACK_GLOBAL":
                stack.append(self._global(*(argument.split(" ", 1) if code == "GLOBAL" else self._pop(2))))
            case "REDUCE":
                stack.append(self._call(*self._pop(2)))
            case "BUILD":
                (state,) = self._pop(1)
                if not isinstance(stack[-1], dict):
                    self._build(stack[-1], state)
            case _ if code in _CONSTANTS:
                stack.append(_CONSTANTS[code])
            case _ if _LITERAL.fullmatch(code):
                stack.append(argument)
            case _:
                raise self._refusal(f"the operation {code}")

    def load(self) -> Any:
        """Read the next pickle in the data, and return its value."""
        self.stack = []
        self.memo = {}
        for steps, (code, argument, _) in enumerate(pickletools.genops(self.stream)):
            if steps > _MAX_STEPS:
                raise ValueError(f"it takes more than {_MAX_STEPS:,} operations")
            self._step(code.name, argument)
            self.reached = self.stream.tell()
        (root,) = self.stack
        return root

    def missing_bytes(self) -> int:
        """After a failure, count the bytes that are missing at least. It is 0 if the data did not run out."""
        data = self.data
        width = _LENGTH_BYTES.get(data[self.reached : self.reached + 1], 0)
        start = self.reached + 1 + width
        missing = start + int.from_bytes(data[self.reached + 1 : start], "little") - len(data)
        ran_out = missing > 0 or self.stream.tell() >= len(data)
        stopped = self.reached == len(data) and data.endswith(b".") and len(self.stack) != 1 and not self.marks
        return max(missing, 1) if ran_out and not stopped else 0

    def unfinished(self) -> tuple[dict[Any, Any], str]:
        """Return what an interrupted run had read, and the key that it had reached."""
        found: dict[Any, Any] = {}
        key = "?"
        for before, item in zip([None, *self.stack], self.stack, strict=False):
            if isinstance(item, dict):
                found |= item
            elif isinstance(before, str) and isinstance(item, Pending | tuple | Global):
                if key == "?" or as_array(found.get(key)) is not None:
                    key = before
                found[before] = item
        return found, key


def as_array(value: Any) -> np.ndarray | None:
    """Return the array that a value stands for, if it stands for one."""
    # Inside a nested dict, paddle.save writes a tensor as (internal name, array).
    if isinstance(value, tuple) and len(value) == 2 and isinstance(value[0], str):
        value = value[1]
    return value.value if isinstance(value, Pending) and isinstance(value.value, np.ndarray) else None


def plain_data(data: bytes, path: str) -> Any:
    """Read a pickle of plain dicts, lists and strings."""
    return Interpreter(data, path).load()

"""Read `.pdparams` without unpickling: a small interpreter builds plain data and calls nothing the file names."""

import io
import pickletools
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from yolotiny.errors import YolotinyError, gist
from yolotiny.formats.checkpoint import COPY_AGAIN, MALFORMED, MAX_TENSORS, Checkpoint, Tensor, widen_bfloat16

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
_MAX_DEPTH = 16
_NAME_TABLE = "StructuredToParameterName@@"
_SLICE_TABLE = "UnpackBigParamInfor@@"


@dataclass(eq=False)
class _Global:
    name: str


@dataclass(eq=False)
class _Pending:
    """An array or a dtype, which pickle creates first and fills later."""

    value: Any = None


def _array(data: Any, dtype: _Pending, shape: Any, order: Any) -> np.ndarray:
    if not isinstance(dtype.value, np.dtype) or not all(isinstance(side, int) and side >= 0 for side in shape):
        raise ValueError("an array has no valid type or shape")
    # Python 2 wrote bytes as strings.
    array = np.frombuffer(data.encode("latin-1") if isinstance(data, str) else data, dtype.value)
    return array.reshape(shape, order=order).astype(array.dtype.newbyteorder("="), order="C", copy=False)


class _Interpreter:
    def __init__(self, path: str, size: int) -> None:
        self.path = path
        self.budget = 4 * size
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

    def _global(self, module: Any, name: Any) -> _Global:
        if not (isinstance(module, str) and isinstance(name, str)):
            raise ValueError("a name is not text")
        if (module, name) not in _ALLOWED:
            raise self._refusal(f"{module[:60]}.{name[:60]}")
        return _Global(_ALLOWED[module, name])

    def _refusal(self, what: str) -> YolotinyError:
        return YolotinyError(
            f"{self.path} is a pickle that asks to run {what}, which is not on the allow-list. Nothing was run. "
            "Save only the state dict, as plain arrays."
        )

    def _spend(self, data: Any) -> None:
        """One stored string must not be copied without end."""
        self.budget -= len(data)
        if self.budget < 0:
            raise ValueError("it repeats its data too often")

    def _call(self, function: _Global, arguments: Any) -> Any:
        match function.name, arguments:
            case "array", _:
                return _Pending()
            case "dtype", (str(code), *_):
                return _Pending(np.dtype(code) if re.fullmatch(r"[biufc]\d{1,2}", code) else None)
            case "scalar", _:
                return None
            case "buffer", (data, dtype, shape, "C" | "F" as order):
                self._spend(data)
                return _Pending(_array(data, dtype, shape, order))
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
            case "eval", ("data", {"data": _Pending() as array}):
                return array
        raise self._refusal(function.name)

    def _build(self, target: _Pending, state: Any) -> None:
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

    def step(self, code: str, argument: Any) -> None:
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

    def unfinished(self) -> tuple[dict[Any, Any], str]:
        """What an interrupted run had read, and the key it had reached."""
        found: dict[Any, Any] = {}
        key = "?"
        for before, item in zip([None, *self.stack], self.stack, strict=False):
            if isinstance(item, dict):
                found |= item
            elif isinstance(before, str) and isinstance(item, _Pending | tuple | _Global):
                found[before], key = item, before if key == "?" or _as_array(found.get(key)) is not None else key
        return found, key


def _as_array(value: Any) -> np.ndarray | None:
    # Inside a nested dict, paddle.save writes a tensor as (internal name, array).
    if isinstance(value, tuple) and len(value) == 2 and isinstance(value[0], str):
        value = value[1]
    return value.value if isinstance(value, _Pending) and isinstance(value.value, np.ndarray) else None


def _join_slices(entries: dict[Any, Any], size: int) -> dict[Any, Any]:
    entries = dict(entries)
    for key, layout in entries.pop(_SLICE_TABLE, {}).items():
        pieces = [entries.pop(name).value for name in layout["slices"]]
        if sum(piece.nbytes for piece in pieces) > size:
            raise ValueError("it repeats its data too often")
        entries[key] = _Pending(np.concatenate(pieces).reshape(layout["OriginShape"]))
    return entries


def _flatten(root: Any, size: int) -> list[Tensor]:
    tensors: dict[str, Tensor] = {}
    pending: list[tuple[tuple[str, ...], Any]] = [((), root)]
    queued = 0
    total = 0
    while pending:
        keys, value = pending.pop()
        if (array := _as_array(value)) is not None:
            name = ".".join(keys) or (value[0] if isinstance(value, tuple) else "tensor")
            if name in tensors:
                raise ValueError(f"two tensors are both named {name}")
            total += array.nbytes
            bits = array.dtype == np.uint16
            dtype = "bfloat16" if bits else array.dtype.name
            tensors[name] = Tensor(name, widen_bfloat16(array) if bits else array, dtype, array.nbytes)
        elif isinstance(value, dict | list | tuple):
            items = _join_slices(value, size).items() if isinstance(value, dict) else enumerate(value)
            children = [((*keys, str(key)[:500]), child) for key, child in items if key != _NAME_TABLE]
            queued += len(children)
            pending += reversed(children)
        if len(keys) > _MAX_DEPTH or queued > 4 * MAX_TENSORS or total > 4 * size:
            raise ValueError("it nests or repeats its data past the limits")
    return list(tensors.values())


def _missing_bytes(data: bytes, position: int) -> int:
    width = _LENGTH_BYTES.get(data[position : position + 1], 0)
    length = int.from_bytes(data[position + 1 : position + 1 + width], "little")
    return position + 1 + width + length - len(data)


def read_pickle(data: bytes, path: str) -> Checkpoint:
    checkpoint = Checkpoint(path, "pdparams", ordered=True)
    machine = _Interpreter(path, len(data))
    stream = io.BytesIO(data)
    reached = 0
    try:
        for steps, (code, argument, _) in enumerate(pickletools.genops(stream)):
            if steps > _MAX_STEPS:
                raise ValueError(f"it takes more than {_MAX_STEPS:,} operations")
            machine.step(code.name, argument)
            reached = stream.tell()
        (root,) = machine.stack
        if reached < len(data):
            checkpoint.problems.append(f"{path} has {len(data) - reached:,} trailing bytes after its end. {COPY_AGAIN}")
    except YolotinyError as error:
        checkpoint.problems.append(str(error))
        return checkpoint
    except MALFORMED as error:
        root, key = machine.unfinished()
        missing = _missing_bytes(data, reached)
        if (missing > 0 or stream.tell() >= len(data)) and reached and not (reached == len(data) and data[-1:] == b"."):
            cause = f"is truncated at or after {key[:100]}: at least {max(missing, 1):,} bytes are missing"
        else:
            cause = f"is a damaged pickle, at byte {reached:,} ({gist(error)})"
        checkpoint.problems.append(f"{path} {cause}. {COPY_AGAIN}")
    try:
        checkpoint.tensors = _flatten(root, len(data))
    except MALFORMED as error:
        checkpoint.problems.append(f"{path} is not a usable state dict: {gist(error)}. Save only the state dict.")
    return checkpoint

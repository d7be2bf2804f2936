"""Paddle's pickled state dicts, `.pdparams`."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from yolotiny.errors import YolotinyError, gist
from yolotiny.formats.checkpoint import COPY_AGAIN, MALFORMED, MAX_TENSORS, Checkpoint, Format, Tensor, widen_bfloat16
from yolotiny.formats.unpickling import Interpreter, Pending, as_array

_MAX_DEPTH = 16
_NAME_TABLE = "StructuredToParameterName@@"
_SLICE_TABLE = "UnpackBigParamInfor@@"


def _join_slices(entries: dict[Any, Any], size: int) -> dict[Any, Any]:
    """Put together the arrays that Paddle cut up to fit an old pickle protocol."""
    entries = dict(entries)
    for key, layout in entries.pop(_SLICE_TABLE, {}).items():
        pieces = [entries.pop(name).value for name in layout["slices"]]
        if sum(piece.nbytes for piece in pieces) > size:
            raise ValueError("it repeats its data too often")
        entries[key] = Pending(np.concatenate(pieces).reshape(layout["OriginShape"]))
    return entries


def _tensor(name: str, array: np.ndarray) -> Tensor:
    # NumPy has no bfloat16, so it is saved as its bit patterns.
    if array.dtype == np.uint16:
        return Tensor(name, widen_bfloat16(array), "bfloat16", array.nbytes)
    return Tensor(name, array, array.dtype.name, array.nbytes)


def _children(container: Any, size: int) -> Iterable[tuple[Any, Any]]:
    return _join_slices(container, size).items() if isinstance(container, dict) else enumerate(container)


def _flatten(root: Any, size: int) -> list[Tensor]:
    """List the arrays at any depth, each named by the keys that lead to it, joined with dots."""
    tensors: dict[str, Tensor] = {}
    pending: list[tuple[tuple[str, ...], Any]] = [((), root)]
    queued = 0
    total = 0
    while pending:
        keys, value = pending.pop()
        if (array := as_array(value)) is not None:
            name = ".".join(keys) or (value[0] if isinstance(value, tuple) else "tensor")
            if name in tensors:
                raise ValueError(f"two tensors are both named {name}")
            total += array.nbytes
            tensors[name] = _tensor(name, array)
        elif isinstance(value, dict | list | tuple):
            children = [((*keys, str(key)[:500]), child) for key, child in _children(value, size) if key != _NAME_TABLE]
            queued += len(children)
            pending += reversed(children)
        if len(keys) > _MAX_DEPTH or queued > 4 * MAX_TENSORS or total > 4 * size:
            raise ValueError("it nests or repeats its data past the limits")
    return list(tensors.values())


def take_tensors(checkpoint: Checkpoint, root: Any, size: int) -> None:
    """Give `checkpoint` the tensors of a state dict that was read from `size` bytes."""
    try:
        checkpoint.tensors = _flatten(root, size)
    except MALFORMED as error:
        checkpoint.problems.append(
            f"{checkpoint.path} is not a usable state dict: {gist(error)}. Save only the state dict."
        )


def report_failure(checkpoint: Checkpoint, machine: Interpreter, error: Exception) -> None:
    """Add the problem that stopped `machine`."""
    if isinstance(error, YolotinyError):
        checkpoint.problems.append(str(error))
    elif missing := machine.missing_bytes():
        key = machine.unfinished()[1]
        checkpoint.report_truncated(f" at or after {key[:100]}: at least {missing:,} bytes are missing")
    else:
        checkpoint.problems.append(
            f"{checkpoint.path} is a damaged pickle, at byte {machine.reached:,} ({gist(error)}). {COPY_AGAIN}"
        )


def read_pickle(data: bytes, path: str) -> Checkpoint:
    """Read a state dict, as far as the file goes."""
    checkpoint = Checkpoint(path, Format.PDPARAMS, ordered=True)
    machine = Interpreter(data, path)
    try:
        root = machine.load()
    except (YolotinyError, *MALFORMED) as error:
        report_failure(checkpoint, machine, error)
        root = None if isinstance(error, YolotinyError) else machine.unfinished()[0]
    else:
        if extra := len(data) - machine.reached:
            checkpoint.problems.append(f"{path} has {extra:,} trailing bytes after its end. {COPY_AGAIN}")
    take_tensors(checkpoint, root, len(data))
    if isinstance(root, dict) and isinstance(root.get(_NAME_TABLE), dict):
        checkpoint.variable_names = {key: name for key, name in root[_NAME_TABLE].items() if isinstance(name, str)}
    return checkpoint

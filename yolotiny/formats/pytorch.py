"""PyTorch's state dicts, in its zip format and in the one before version 1.6. Neither needs torch, or runs code."""

import math
import shlex
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from yolotiny.errors import YolotinyError
from yolotiny.files.disk import Buffer
from yolotiny.formats.checkpoint import COPY_AGAIN, MALFORMED, Checkpoint, Format
from yolotiny.formats.pickles import report_failure, take_tensors
from yolotiny.formats.unpickling import Global, Interpreter, Pending

# The older format opens with this number, pickled.
_OLD_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_STORAGE_DTYPES = {
    "FloatStorage": "<f4",
    "DoubleStorage": "<f8",
    "HalfStorage": "<f2",
    "BFloat16Storage": "<u2",
    "LongStorage": "<i8",
    "IntStorage": "<i4",
    "ShortStorage": "<i2",
    "CharStorage": "i1",
    "ByteStorage": "u1",
    "BoolStorage": "?",
}
# By a module that a pickled model names: who saves such files, and their command that writes ONNX.
_EXPORT_COMMANDS = {
    b"ultralytics.nn.": ("Ultralytics", "yolo export model={} format=onnx"),
    b"models.yolo": ("the YOLOv5 repository", "python export.py --weights {} --include onnx"),
}


@dataclass(frozen=True)
class _View:
    """A tensor: a strided window on a storage, whose bytes lie elsewhere in the file."""

    result: Pending
    storage: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def fill(self, values: np.ndarray) -> None:
        if not all(isinstance(number, int) and number >= 0 for number in (self.offset, *self.shape, *self.strides)):
            raise ValueError("a tensor has an impossible shape")
        if math.prod(self.shape) > len(values):
            raise ValueError("a tensor is larger than its storage")
        size = values.itemsize
        # NumPy refuses a window that reaches outside the buffer.
        strides = [stride * size for stride in self.strides]
        self.result.value = np.ndarray(self.shape, values.dtype, values.data, self.offset * size, strides)


class _TorchInterpreter(Interpreter):
    allowed: Mapping[tuple[str, str], str] = {
        **Interpreter.allowed,
        **{(module, name): name for module in ("torch", "torch.cuda") for name in _STORAGE_DTYPES},
        ("torch", "Size"): "tuple",
        ("torch._utils", "_rebuild_tensor"): "tensor",
        ("torch._utils", "_rebuild_tensor_v2"): "tensor",
        ("torch._utils", "_rebuild_parameter"): "parameter",
    }

    def __init__(self, data: bytes, path: str) -> None:
        super().__init__(data, path)
        self.views: list[_View] = []
        self.dtypes: dict[str, np.dtype] = {}

    def _refusal(self, what: str) -> YolotinyError:
        quoted = shlex.quote(self.path)
        for module, (maker, command) in _EXPORT_COMMANDS.items():
            if module in self.data:
                return YolotinyError(
                    f"{self.path} is a whole model as {maker} saves it, which only its own code can load. "
                    f"Nothing was run. Export it there, and give the .onnx file: {command.format(quoted)}"
                )
        return super()._refusal(what)

    def _step(self, code: str, argument: Any) -> None:
        if code == "BINPERSID":
            _, kind, key, *_ = self.stack.pop()
            self.dtypes[key] = np.dtype(_STORAGE_DTYPES[kind.name])
            self.stack.append(key)
        else:
            super()._step(code, argument)

    def _call(self, function: Global, arguments: Any) -> Any:
        match function.name, arguments:
            case "tensor", (str(storage), offset, tuple(shape), tuple(strides), *_):
                self.views.append(_View(Pending(), storage, offset, shape, strides))
                return self.views[-1].result
            case "parameter", (Pending() as tensor, *_):
                return tensor
        return super()._call(function, arguments)

    def fill(self, storages: Mapping[str, Buffer]) -> None:
        """Give every tensor its values."""
        for view in self.views:
            view.fill(np.frombuffer(storages[view.storage], self.dtypes[view.storage]))


def is_old_pytorch(data: bytes) -> bool:
    """Say whether a pickle is PyTorch's format from before version 1.6."""
    return _OLD_MAGIC in data[:32]


def _old_storages(machine: _TorchInterpreter, checkpoint: Checkpoint) -> dict[str, Buffer]:
    """Read what follows the state dict: the storages' keys, then each one's element count and bytes."""
    data = memoryview(machine.data)
    keys = machine.load()
    position = machine.reached
    storages: dict[str, Buffer] = {}
    for key in keys:
        start = position + 8
        position = start + int.from_bytes(data[position:start], "little") * machine.dtypes[key].itemsize
        if position > len(data):
            checkpoint.report_truncated(f": at least {position - len(data):,} bytes of its tensors are missing")
            return storages
        storages[key] = data[start:position]
    if extra := len(data) - position:
        checkpoint.problems.append(f"{checkpoint.path} has {extra:,} trailing bytes after its end. {COPY_AGAIN}")
    return storages


def read_old_pytorch(data: bytes, path: str) -> Checkpoint:
    """Read the format from before version 1.6: five pickles, then the storages."""
    checkpoint = Checkpoint(path, Format.PYTORCH, ordered=True)
    machine = _TorchInterpreter(data, path)
    try:
        _magic, _protocol, _system, root = [machine.load() for _ in range(4)]
        storages = _old_storages(machine, checkpoint)
        if not checkpoint.truncated:
            machine.fill(storages)
            take_tensors(checkpoint, root, len(data))
    except (YolotinyError, *MALFORMED) as error:
        report_failure(checkpoint, machine, error)
    return checkpoint


def pytorch_folder(archive: zipfile.ZipFile) -> str | None:
    """Return the folder in which a zip holds a PyTorch checkpoint, if it is one."""
    pickles = [name for name in archive.namelist() if name.endswith("/data.pkl")]
    return pickles[0].removesuffix("data.pkl") if pickles else None


def read_pytorch_zip(archive: zipfile.ZipFile, folder: str, path: str) -> Checkpoint:
    """Read the zip format: one pickle, and a file for each storage."""
    names = archive.namelist()
    if f"{folder}constants.pkl" in names:
        raise YolotinyError(f"{path} is a TorchScript program. Save its state dict with torch.save, and give that.")
    if f"{folder}byteorder" in names and archive.read(f"{folder}byteorder") != b"little":
        raise YolotinyError(f"{path} was saved on a big-endian machine. Save it again on another.")
    checkpoint = Checkpoint(path, Format.PYTORCH, ordered=True)
    machine = _TorchInterpreter(archive.read(f"{folder}data.pkl"), path)
    root = machine.load()
    storages = {key: archive.read(f"{folder}data/{key}") for key in machine.dtypes}
    machine.fill(storages)
    take_tensors(checkpoint, root, sum(map(len, storages.values())) + len(machine.data))
    return checkpoint

"""Paddle's tensor record: the content of persistables files and of frozen parameters."""

import math
import struct
from dataclasses import dataclass

import numpy as np

from yolotiny.arrays import Shape
from yolotiny.files.disk import Buffer
from yolotiny.formats.checkpoint import COPY_AGAIN, MAX_TENSORS, Tensor, array_from, item_size
from yolotiny.formats.programs import DTYPES, dtype_and_shape
from yolotiny.formats.protobuf import message_type, parse

_CODES = {name: code for code, name in DTYPES.items()}
_MAX_LEVELS = 8
_MAX_DESCRIPTOR = 128
_MAX_RANK = 9


@dataclass(frozen=True)
class BrokenEnd:
    """Where and how a run of records stops making sense."""

    position: int
    left: int
    in_header: bool = False
    dtype: str = ""
    shape: Shape | None = None
    missing: int = 0

    @property
    def inside_tensor(self) -> bool:
        """Whether the data ends in the middle of a tensor, and not in bytes that are none."""
        return self.in_header or self.shape is not None

    def explain(self, path: str, tensor: str, *, complete: bool) -> str:
        """Word the damage. `complete` says that every expected tensor came before this place."""
        if complete or not self.inside_tensor:
            return (
                f"{path} has {self.left:,} trailing bytes, from byte {self.position:,}, that are not a tensor: "
                f"something was appended, or the file is damaged there. {COPY_AGAIN}"
            )
        if self.shape is None:
            return (
                f"{path} is truncated inside the header of {tensor}, or has {self.left:,} trailing bytes: "
                f"all the values of that tensor are missing. {COPY_AGAIN}"
            )
        return (
            f"{path} is truncated: {self.missing:,} bytes of {tensor}, {self.dtype} {list(self.shape)}, "
            f"are missing, with any tensor after it. {COPY_AGAIN}"
        )


def read_header(data: Buffer, position: int) -> tuple[str, Shape, int]:
    """Return the type, the shape and where the payload starts. Raises struct.error where the data runs out."""
    if any(data[position : position + 4]):
        raise ValueError("unknown record version")
    (levels,) = struct.unpack_from("<Q", data, position + 4)
    if levels > _MAX_LEVELS:
        raise ValueError("too many levels")
    position += 12
    for _ in range(levels):
        position += 8 + min(struct.unpack_from("<Q", data, position)[0], len(data))
    version, length = struct.unpack_from("<Ii", data, position)
    if version or not 0 < length <= _MAX_DESCRIPTOR:
        raise ValueError("unknown tensor version")
    (descriptor,) = struct.unpack_from(f"{length}s", data, position + 8)
    dtype, shape = dtype_and_shape(parse("TensorDescription", descriptor))
    if len(shape) > _MAX_RANK or min(shape, default=0) < 0 or (0 in shape and math.prod(filter(None, shape)) > 1 << 32):
        raise ValueError("impossible shape")
    return dtype, shape, position + 8 + length


def read_records(data: bytes) -> tuple[list[Tensor], BrokenEnd | None]:
    """Read records from the start for as long as they are whole, and say where that ended if it was early."""
    view = memoryview(data)
    position = 0
    tensors: list[Tensor] = []
    while position < len(data) and len(tensors) < MAX_TENSORS:
        left = len(data) - position
        try:
            dtype, shape, start = read_header(view, position)
        except (ValueError, struct.error) as error:
            return tensors, BrokenEnd(position, left, in_header=isinstance(error, struct.error))
        end = start + math.prod(shape) * item_size(dtype)
        if end > len(data):
            return tensors, BrokenEnd(position, left, dtype=dtype, shape=shape, missing=end - len(data))
        array = array_from(view[start:end], dtype, shape)
        tensors.append(Tensor(None, array, dtype, end - position, position, ends_file=end == len(data)))
        position = end
    return tensors, BrokenEnd(position, len(data) - position) if position < len(data) else None


def _header(dtype: str, shape: Shape) -> bytes:
    descriptor = message_type("TensorDescription")(dtype=_CODES[dtype], dims=shape).SerializeToString()
    return struct.pack("<IQIi", 0, 0, 0, len(descriptor)) + descriptor


def record_size(shape: Shape, dtype: str = "float32") -> int:
    """Count the bytes of a record, header included."""
    return len(_header(dtype, shape)) + math.prod(shape) * item_size(dtype)


def write_record(array: np.ndarray) -> bytes:
    """Return an array as a record."""
    return _header(array.dtype.name, array.shape) + array.tobytes()

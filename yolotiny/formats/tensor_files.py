"""Files of named tensors: safetensors and npz."""

import io
import json
import math
import zipfile
from collections.abc import Mapping
from tokenize import TokenError

import numpy as np

from yolotiny.arrays import payload
from yolotiny.errors import gist
from yolotiny.files.disk import sha256
from yolotiny.formats.checkpoint import COPY_AGAIN, MALFORMED, Checkpoint, Format, Tensor, array_from, item_size

# The metadata key under which the files that we write carry their settings.
RECORD_KEY = "yolotiny"

_SAFETENSORS_DTYPES = {
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"{code}{bits}": f"{name}{bits}" for code, name in (("I", "int"), ("U", "uint")) for bits in (8, 16, 32, 64)},
    "BF16": "bfloat16",
    "BOOL": "bool",
}
_MAX_HEADER_BYTES = 16 << 20


def _read_safetensors(data: bytes, checkpoint: Checkpoint) -> None:
    """Fill `checkpoint` as far as the file goes. The library would refuse a cut file without naming the tensor."""
    path = checkpoint.path
    start = 8 + int.from_bytes(data[:8], "little")
    if start > len(data):
        checkpoint.report_truncated(f": {start - len(data):,} bytes of its header are missing, with every tensor")
        return
    if start > _MAX_HEADER_BYTES:
        raise ValueError(f"its header is past the limit of {_MAX_HEADER_BYTES:,} bytes")
    header = json.loads(data[8:start])
    metadata = header.pop("__metadata__", None) or {}
    checkpoint.recorded = dict(json.loads(metadata[RECORD_KEY])) if RECORD_KEY in metadata else None
    position = start
    total = start + max((entry["data_offsets"][1] for entry in header.values()), default=0)
    for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        if entry["dtype"].startswith(("F8", "F6", "F4")):
            checkpoint.problems.append(f"{path} holds {entry['dtype']} values. Use the unquantized checkpoint.")
            return
        dtype = _SAFETENSORS_DTYPES[entry["dtype"]]
        shape = tuple(entry["shape"])
        if not all(isinstance(side, int) and side >= 0 for side in shape[:33]) or len(shape) > 32:
            raise ValueError(f"{name} has an impossible shape")
        end = position + math.prod(shape) * item_size(dtype)
        if entry["data_offsets"] != [position - start, end - start]:
            raise ValueError(f"the shape and the place of {name} disagree")
        if end > len(data):
            missing = total - len(data)
            checkpoint.report_truncated(f" inside {name}, {dtype} {list(shape)}: {missing:,} bytes are missing")
            return
        array = array_from(memoryview(data)[position:end], dtype, shape)
        checkpoint.tensors.append(Tensor(name, array, dtype, end - position, position, ends_file=end == len(data)))
        position = end
    expected = (checkpoint.recorded or {}).get("values_sha256")
    if position < len(data):
        extra = len(data) - position
        checkpoint.problems.append(f"{path} has {extra:,} trailing bytes after its last tensor. {COPY_AGAIN}")
    elif expected and expected != values_sha256({str(tensor.name): tensor.array for tensor in checkpoint.tensors}):
        checkpoint.problems.append(
            f"{path} is damaged: its values no longer have the SHA-256 that was stored with them. {COPY_AGAIN}"
        )


def values_sha256(arrays: dict[str, np.ndarray]) -> str:
    """Hash named arrays, in a way that does not depend on their order."""
    return sha256("".join(f"{name}:{sha256(payload(arrays[name]))}\n" for name in sorted(arrays)).encode())


def read_safetensors(data: bytes, path: str) -> Checkpoint:
    """Read a safetensors file, with the record that we may have put in its metadata."""
    checkpoint = Checkpoint(path, Format.SAFETENSORS)
    try:
        _read_safetensors(data, checkpoint)
    except MALFORMED as error:
        checkpoint.problems.append(f"{path} has a damaged safetensors header ({gist(error)}). {COPY_AGAIN}")
    return checkpoint


def safetensors_bytes(arrays: Mapping[str, np.ndarray], record: Mapping[str, object] | None) -> bytes:
    """Return arrays as a safetensors file. A `record` goes into its metadata, with a hash of the values."""
    from safetensors.numpy import save

    plain = {name: np.require(array, requirements="C") for name, array in arrays.items()}
    if record is None:
        return save(plain)
    return save(plain, {RECORD_KEY: json.dumps({**record, "values_sha256": values_sha256(plain)})})


def _read_npy(data: bytes) -> np.ndarray:
    stream = io.BytesIO(data)
    npy = np.lib.format
    read_header = npy.read_array_header_1_0 if npy.read_magic(stream)[0] == 1 else npy.read_array_header_2_0
    shape, fortran, dtype = read_header(stream)
    if dtype.kind not in "biufc":
        raise ValueError(f"it holds {dtype} objects, which are never loaded")
    # np.load would allocate whatever the header claims.
    if (claimed := math.prod(shape) * dtype.itemsize) != (held := len(data) - stream.tell()):
        raise ValueError(f"its header claims {claimed:,} bytes and it holds {held:,}")
    array = np.frombuffer(data, dtype, offset=stream.tell()).reshape(shape, order="F" if fortran else "C")
    return array.astype(dtype.newbyteorder("="), order="C", copy=False)


def read_npz(archive: zipfile.ZipFile, path: str) -> Checkpoint:
    """Read NumPy's archive of arrays, without ever unpickling."""
    checkpoint = Checkpoint(path, Format.NPZ, ordered=True)
    for member in archive.infolist():
        name = member.filename.removesuffix(".npy")
        data = archive.read(member)
        try:
            array = _read_npy(data)
            checkpoint.tensors.append(Tensor(name, array, array.dtype.name, member.file_size))
        except (*MALFORMED, SyntaxError, TokenError) as error:
            checkpoint.problems.append(f"{path} has an unusable tensor {name}: {gist(error)}. Save it again.")
    return checkpoint

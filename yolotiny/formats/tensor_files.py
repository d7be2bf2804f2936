"""Files of named tensors: safetensors, npz, and the initializers of an ONNX model."""

import io
import json
import math
import zipfile
from contextlib import suppress
from tokenize import TokenError
from typing import Any

import numpy as np

from yolotiny.errors import gist
from yolotiny.formats.checkpoint import COPY_AGAIN, MALFORMED, Checkpoint, Tensor, array_from, item_size
from yolotiny.formats.protobuf import integers, parse, text
from yolotiny.support.files import Buffer, sha256

# Metadata keys in the files that this project writes.
RECORD_KEY = "yolotiny"
GRAPH_HASH_KEY = "yolotiny.graph_sha256"

_SAFETENSORS_DTYPES = {
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"{code}{bits}": f"{name}{bits}" for code, name in (("I", "int"), ("U", "uint")) for bits in (8, 16, 32, 64)},
    "BF16": "bfloat16",
    "BOOL": "bool",
}
_ONNX_DTYPES = {1: "float32", 2: "uint8", 3: "int8", 6: "int32", 7: "int64", 10: "float16", 11: "float64"}
_MAX_HEADER_BYTES = 16 << 20


def _read_safetensors(data: bytes, checkpoint: Checkpoint) -> str | None:
    start = 8 + int.from_bytes(data[:8], "little")
    if start > len(data):
        return f"is truncated: {start - len(data):,} bytes of its header are missing, with every tensor"
    if start > _MAX_HEADER_BYTES:
        raise ValueError(f"its header is past the limit of {_MAX_HEADER_BYTES:,} bytes")
    header = json.loads(data[8:start])
    metadata = header.pop("__metadata__", None) or {}
    checkpoint.recorded = dict(json.loads(metadata[RECORD_KEY])) if RECORD_KEY in metadata else None
    position = start
    total = start + max((entry["data_offsets"][1] for entry in header.values()), default=0)
    for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        dtype = _SAFETENSORS_DTYPES[entry["dtype"]]
        shape = tuple(entry["shape"])
        if not all(isinstance(side, int) and side >= 0 for side in shape[:33]) or len(shape) > 32:
            raise ValueError(f"{name} has an impossible shape")
        end = position + math.prod(shape) * item_size(dtype)
        if entry["data_offsets"] != [position - start, end - start]:
            raise ValueError(f"the shape and the place of {name} disagree")
        if end > len(data):
            return f"is truncated inside {name}, {dtype} {list(shape)}: {total - len(data):,} bytes are missing"
        array = array_from(memoryview(data)[position:end], dtype, shape)
        checkpoint.tensors.append(Tensor(name, array, dtype, end - position, position, ends_file=end == len(data)))
        position = end
    if position < len(data):
        return f"has {len(data) - position:,} trailing bytes after its last tensor"
    expected = (checkpoint.recorded or {}).get("values_sha256")
    if expected and expected != values_sha256({str(tensor.name): tensor.array for tensor in checkpoint.tensors}):
        return "is damaged: its values no longer have the SHA-256 that was stored with them"
    return None


def payload(array: np.ndarray) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def values_sha256(arrays: dict[str, np.ndarray]) -> str:
    return sha256("".join(f"{name}:{sha256(payload(arrays[name]))}\n" for name in sorted(arrays)).encode())


def read_safetensors(data: bytes, path: str) -> Checkpoint:
    checkpoint = Checkpoint(path, "safetensors")
    try:
        problem = _read_safetensors(data, checkpoint)
    except MALFORMED as error:
        problem = f"has a damaged safetensors header ({gist(error)})"
    checkpoint.problems += [f"{path} {problem}. {COPY_AGAIN}"] if problem else []
    return checkpoint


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
    checkpoint = Checkpoint(path, "npz", ordered=True)
    for member in archive.infolist():
        name = member.filename.removesuffix(".npy")
        data = archive.read(member)
        try:
            array = _read_npy(data)
            checkpoint.tensors.append(Tensor(name, array, array.dtype.name, member.file_size))
        except (*MALFORMED, SyntaxError, TokenError) as error:
            checkpoint.problems.append(f"{path} has an unusable tensor {name}: {gist(error)}. Save it again.")
    return checkpoint


def onnx_parts(data: Buffer) -> tuple[memoryview, dict[str, str]]:
    """Return the bytes of an ONNX model's graph, and its metadata."""
    model = parse(data)
    (graph,) = model[7]
    return memoryview(graph), {text(entry[1][0]): text(entry[2][0]) for entry in map(parse, model[14]) if entry[2]}


def read_onnx(data: bytes, path: str) -> Checkpoint:
    checkpoint = Checkpoint(path, "onnx")
    try:
        graph, metadata = onnx_parts(data)
        recorded: dict[str, Any] | None = dict(json.loads(metadata[RECORD_KEY])) if RECORD_KEY in metadata else None
        parameters = {entry["name"] for entry in recorded["tensors"]} if recorded else None
        for stored in parse(graph)[5]:
            entry = parse(stored)
            name = text(entry[8][0])
            values = entry[9] or entry[4]
            with suppress(KeyError):
                if values and (parameters is None or name in parameters):
                    dtype = _ONNX_DTYPES[integers(entry[2])[0]]
                    array = array_from(values[0], dtype, tuple(integers(entry[1])))
                    checkpoint.tensors.append(Tensor(name, array, dtype, len(stored)))
        checkpoint.recorded = recorded
        if recorded and metadata.get(GRAPH_HASH_KEY) != sha256(graph):
            raise ValueError("its graph no longer has the SHA-256 that was stored with it")
    except MALFORMED as error:
        checkpoint.problems.append(f"{path} is a damaged ONNX model: {gist(error)}. {COPY_AGAIN}")
    return checkpoint

"""An ONNX model's metadata, and the parameters of one of our own, read without the onnx package."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np

from yolotiny.errors import YolotinyError, gist
from yolotiny.files.disk import sha256
from yolotiny.formats.checkpoint import COPY_AGAIN, MALFORMED, Checkpoint, Format, Tensor, array_from
from yolotiny.formats.protobuf import CutShortError, parse
from yolotiny.formats.tensor_files import RECORD_KEY

GRAPH_HASH_KEY = "yolotiny.graph_sha256"
_DTYPES = {1: "float32", 2: "uint8", 3: "int8", 6: "int32", 7: "int64", 10: "float16", 11: "float64"}


@dataclass(frozen=True)
class OnnxFile:
    """An ONNX model's graph, still as bytes, and its metadata."""

    graph: bytes
    metadata: dict[str, str]

    @classmethod
    def of(cls, data: bytes) -> "OnnxFile":
        """Raises ValueError if `data` is not an ONNX model."""
        model = parse("OnnxModel", data)
        if not model.HasField("graph"):
            raise CutShortError("it has no graph")
        return cls(model.graph, {entry.key.decode(): entry.value.decode() for entry in model.metadata})

    @property
    def unchanged(self) -> bool:
        """Whether the graph still has the hash that we stored beside it."""
        return self.metadata.get(GRAPH_HASH_KEY) == sha256(self.graph)


def onnx_problem(path: object, error: Exception) -> str:
    """Word the reason that an ONNX file could not be read."""
    cause = "is truncated" if isinstance(error, CutShortError) else "is a damaged ONNX model"
    return f"{path} {cause}: {gist(error)}."


def _tensor(stored: Any) -> Tensor | None:
    values = stored.raw or np.array(stored.floats, "<f4").tobytes()
    if not values or stored.dtype not in _DTYPES:
        return None
    dtype = _DTYPES[stored.dtype]
    return Tensor(stored.name.decode(), array_from(values, dtype, tuple(stored.dims)), dtype, stored.ByteSize())


def read_onnx(data: bytes, path: str) -> Checkpoint:
    """Read the parameters of a model that carries our manifest, or the tensors and the graph of any other."""
    checkpoint = Checkpoint(path, Format.ONNX)
    try:
        file = OnnxFile.of(data)
        if RECORD_KEY not in file.metadata:
            # Predicting from a bundle does without the onnx package, which is slow to import.
            from yolotiny.formats.onnx.foreign import read_foreign_onnx

            read_foreign_onnx(data, checkpoint)
            return checkpoint
        tensors = filter(None, map(_tensor, parse("OnnxGraph", file.graph).initializers))
        checkpoint.recorded = dict(json.loads(file.metadata[RECORD_KEY]))
        checkpoint.own_graph = data if checkpoint.recorded.get("without_network") else None
        parameters = {entry["name"] for entry in checkpoint.recorded["tensors"]}
        checkpoint.tensors = [tensor for tensor in tensors if tensor.name in parameters]
        if not file.unchanged:
            raise ValueError("its graph no longer has the SHA-256 that was stored with it")
    except YolotinyError as error:
        checkpoint.problems.append(str(error))
    except MALFORMED as error:
        checkpoint.problems.append(f"{onnx_problem(path, error)} {COPY_AGAIN}")
    return checkpoint

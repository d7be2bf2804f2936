"""The manifest: what a bundle is, and the size and SHA-256 of every file and tensor in it."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from yolotiny.formats.records import record_size
from yolotiny.formats.tensor_files import payload
from yolotiny.importing.loading import FORMAT_VERSION
from yolotiny.model.settings import Settings
from yolotiny.support.files import file_sha256, sha256

FORMAT = "yolotiny-bundle"
PADDLE_GRAPHS = {"pdmodel": "model.pdmodel", "pir": "model.json"}
PADDLE_PARAMETERS = "model.pdiparams"
ONNX_MODEL = "model.onnx"
INT8_MODEL = "model.int8.onnx"
END_TO_END_ONNX = "end_to_end.onnx"
END_TO_END_PADDLE = "end_to_end.pdmodel"
REFERENCE = "reference.npz"
ALL_FILES = (
    *PADDLE_GRAPHS.values(),
    *(PADDLE_PARAMETERS, ONNX_MODEL, INT8_MODEL, END_TO_END_ONNX, END_TO_END_PADDLE, "end_to_end.pdiparams", REFERENCE),
)
INPUT_NAME = "image"


@dataclass(frozen=True)
class FileEntry:
    bytes: int
    sha256: str

    @classmethod
    def of(cls, path: Path) -> "FileEntry":
        return cls(path.stat().st_size, file_sha256(path))


@dataclass(frozen=True)
class TensorEntry:
    name: str
    shape: tuple[int, ...]
    dtype: str
    payload_bytes: int
    # As a Paddle record, header included.
    stored_bytes: int
    sha256: str

    @classmethod
    def of(cls, name: str, array: np.ndarray) -> "TensorEntry":
        dtype = array.dtype.name
        return cls(name, array.shape, dtype, array.nbytes, record_size(array.shape, dtype), sha256(payload(array)))


@dataclass(frozen=True)
class Variant:
    """A faster way to run the model that `optimize` measured and kept."""

    precision: str
    backend: str
    device: str
    images_per_second: float
    ap50: float
    drop: float
    # How far its heads were from the reference, relatively, on the machine where it was judged.
    reference_error: float
    judged_by: str
    cpu_features: str


@dataclass(frozen=True)
class Manifest:
    settings: Settings
    source: Mapping[str, str]
    tensors: tuple[TensorEntry, ...]
    pruned: tuple[str, ...] = ()
    writers: Mapping[str, str] = field(default_factory=dict)
    files: Mapping[str, FileEntry] = field(default_factory=dict)
    variants: tuple[Variant, ...] = ()

    def to_json(self) -> dict[str, Any]:
        content = {
            "format": FORMAT,
            "format_version": FORMAT_VERSION,
            **self.settings.to_json(),
            "source": dict(self.source),
            "pruned": list(self.pruned),
            "writers": dict(self.writers),
            "files": {name: asdict(entry) for name, entry in sorted(self.files.items())},
            "variants": [asdict(variant) for variant in self.variants],
            "tensors": [{**asdict(entry), "shape": list(entry.shape)} for entry in self.tensors],
        }
        return {**content, "sha256": seal(content)}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Manifest":
        files = {name: FileEntry(**entry) for name, entry in data["files"].items()}
        if any(Path(name).name != name for name in files):
            raise ValueError("it lists a file outside the bundle")
        return cls(
            Settings.from_json(data),
            data["source"],
            tuple(TensorEntry(**{**entry, "shape": tuple(entry["shape"])}) for entry in data["tensors"]),
            tuple(data["pruned"]),
            data["writers"],
            files,
            tuple(Variant(**variant) for variant in data["variants"]),
        )


def seal(content: Mapping[str, Any]) -> str:
    """Hash the content and not the text, so that other line ends or indentation do no harm."""
    return sha256(json.dumps({key: content[key] for key in content if key != "sha256"}, sort_keys=True).encode())

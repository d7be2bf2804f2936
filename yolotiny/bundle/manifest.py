"""The manifest: what a bundle is, and the size and SHA-256 of every file and tensor in it."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from yolotiny.bundle.variants import Variant
from yolotiny.bundle.versions import FORMAT_VERSION
from yolotiny.formats.records import record_size
from yolotiny.model.settings import Model, Settings
from yolotiny.support.arrays import payload
from yolotiny.support.files import file_sha256, sha256
from yolotiny.support.words import Word

FORMAT = "yolotiny-bundle"


@dataclass(frozen=True)
class FileEntry:
    """The size and the hash of a file."""

    bytes: int
    sha256: str

    @classmethod
    def of(cls, path: Path) -> "FileEntry":
        return cls(path.stat().st_size, file_sha256(path))


@dataclass(frozen=True)
class TensorEntry:
    """The name, shape, sizes and hash of a parameter."""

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


class Soundness(Word):
    """What the audit of the weights came to."""

    SOUND = "sound"
    # Something was unusual, but the evidence was too weak for a refusal.
    DOUBTFUL = "doubtful"
    # It would have been refused, and the user accepted it.
    SUSPECT = "suspect"
    NOT_AUDITED = "not audited"


@dataclass(frozen=True)
class Audit:
    """The result of auditing the weights, and its evidence in words."""

    result: Soundness
    detail: str


@dataclass(frozen=True)
class Slimmed:
    """What a slimmed model was made from, and what that cost."""

    # The hash of the original's manifest.
    original_sha256: str
    flops_before: int
    flops_after: int
    ap50_before: float
    ap50_after: float
    judged_by: str


@dataclass(frozen=True)
class Source:
    """The checkpoint that a bundle was frozen from."""

    name: str
    format: str


@dataclass(frozen=True)
class Manifest:
    """All that a bundle says about itself."""

    settings: Settings
    source: Source | None
    tensors: tuple[TensorEntry, ...]
    # The blocks that were left out, since no head depends on them.
    pruned: tuple[str, ...] = ()
    # For each kind of model file, the program that wrote it.
    writers: Mapping[str, str] = field(default_factory=dict)
    files: Mapping[str, FileEntry] = field(default_factory=dict)
    variants: tuple[Variant, ...] = ()
    audit: Audit | None = None
    slimmed: Slimmed | None = None

    @classmethod
    def of(cls, model: Model, source: Source | None = None) -> "Manifest":
        """Describe a model that has no files yet."""
        tensors = tuple(TensorEntry.of(name, model.weights[name]) for name in model.network.shapes())
        return cls(model.settings, source, tensors, tuple(block.name for block in model.network.unread_blocks))

    def to_json(self) -> dict[str, Any]:
        """Return the content of `manifest.json`, sealed by its own hash."""
        content = {
            "format": FORMAT,
            "format_version": FORMAT_VERSION,
            **self.settings.to_json(),
            "source": asdict(self.source) if self.source else {},
            "audit": self.audit and {"result": self.audit.result.value, "detail": self.audit.detail},
            "slimmed": self.slimmed and asdict(self.slimmed),
            "pruned": list(self.pruned),
            "writers": dict(self.writers),
            "files": {name: asdict(entry) for name, entry in sorted(self.files.items())},
            "variants": [variant.to_json() for variant in self.variants],
            "tensors": [{**asdict(entry), "shape": list(entry.shape)} for entry in self.tensors],
        }
        return {**content, "sha256": seal(content)}

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> "Manifest":
        """Read a manifest in today's layout."""
        files = {name: FileEntry(**entry) for name, entry in record["files"].items()}
        if any(Path(name).name != name for name in files):
            raise ValueError("it lists a file outside the bundle")
        audit = record["audit"]
        return cls(
            settings=Settings.from_json(record),
            source=Source(**record["source"]) if record["source"] else None,
            tensors=tuple(TensorEntry(**{**entry, "shape": tuple(entry["shape"])}) for entry in record["tensors"]),
            pruned=tuple(record["pruned"]),
            writers=dict(record["writers"]),
            files=files,
            variants=tuple(map(Variant.from_json, record["variants"])),
            audit=audit and Audit(Soundness(audit["result"]), audit["detail"]),
            slimmed=record["slimmed"] and Slimmed(**record["slimmed"]),
        )


def seal(content: Mapping[str, Any]) -> str:
    """Hash a manifest's content, and not its text, so that other line ends or indentation do no harm."""
    return sha256(json.dumps({key: content[key] for key in content if key != "sha256"}, sort_keys=True).encode())

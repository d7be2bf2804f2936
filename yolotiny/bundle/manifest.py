"""The manifest: what a bundle is, and the size and SHA-256 of every file and tensor in it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import numpy as np

from yolotiny.arrays import payload
from yolotiny.bundle.records import Json, from_plain, settings_from_plain, settings_to_plain, to_plain
from yolotiny.bundle.variants import Variant
from yolotiny.bundle.versions import FORMAT_VERSION
from yolotiny.files.disk import file_sha256, sha256
from yolotiny.formats.records import record_size
from yolotiny.network.model import AnyModel, GraphModel
from yolotiny.network.network import Network
from yolotiny.spec.spec import Spec
from yolotiny.string_enum import StringEnum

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


class Soundness(StringEnum):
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
class Spent:
    """What a model has lost against the user's original, as the accuracy gate counts it."""

    ap50: float = 0.0
    ap: float = 0.0
    f1: float = 0.0


@dataclass(frozen=True)
class FittedOn:
    """The images that a slimmed model has learnt from. It is known to work only on their like."""

    # The name of the data set, the folder or the video.
    source: str
    images: int
    # Without labels, it has learnt the original's detections.
    labelled: bool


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
    # The budget, and what all pruning so far has taken of it. Later steps get only the rest.
    max_drop: float | None = None
    spent: Spent = field(default_factory=Spent)
    # The hash of the weights of each model that it was made from.
    made_from: tuple[str, ...] = ()
    # These repeat the run, on the same images.
    seed: int | None = None
    steps: int | None = None
    fitted_on: FittedOn | None = None


@dataclass(frozen=True)
class Settled:
    """What the user's images showed of the settings."""

    # The name of the data set or the folder, and how many of its images were used.
    source: str
    images: int
    # For each setting that they changed, what that gained: in AP, `score` in F1, and without labels in steadiness.
    gains: Mapping[str, float]
    confirmed: tuple[str, ...]
    # With labels, the bundle's figures on those images.
    ap: float | None = None
    ap50: float | None = None


@dataclass(frozen=True)
class SourceCheckpoint:
    """The checkpoint that a bundle was frozen from."""

    name: str
    format: str
    # How many images its training had seen, where the file says so.
    images_seen: int | None = None


@dataclass(frozen=True)
class _Contents:
    """What a manifest records beside the settings."""

    source: SourceCheckpoint | None
    tensors: tuple[TensorEntry, ...]
    # The blocks that were left out, since no head depends on them.
    pruned: tuple[str, ...] = ()
    # For each kind of model file, the program that wrote it.
    writers: Mapping[str, str] = field(default_factory=dict)
    files: Mapping[str, FileEntry] = field(default_factory=dict)
    variants: tuple[Variant, ...] = ()
    audit: Audit | None = None
    slimmed: Slimmed | None = None
    # For a model that is only a graph: what kept it from being read as a network.
    without_network: str | None = None
    settled: Settled | None = None


@dataclass(frozen=True)
class Manifest(_Contents):
    """All that a bundle says about itself."""

    spec: Spec = field(kw_only=True)
    network: Network | None = field(kw_only=True)

    @classmethod
    def of(cls, model: AnyModel, source: SourceCheckpoint | None = None) -> "Manifest":
        """Describe a model that has no files yet."""
        if isinstance(model, GraphModel):
            tensors = tuple(TensorEntry.of(*entry) for entry in model.weights.items())
            return cls(source, tensors, without_network=model.obstacle, spec=model.spec, network=None)
        tensors = tuple(TensorEntry.of(name, model.weights[name]) for name in model.network.shapes())
        unread = tuple(block.name for block in model.network.unread_blocks)
        return cls(source, tensors, unread, spec=model.spec, network=model.network)


def manifest_to_plain(manifest: Manifest) -> Json:
    """Return the content of `manifest.json`, sealed by its own hash."""
    contents = to_plain({entry.name: getattr(manifest, entry.name) for entry in fields(_Contents)})
    content = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        **settings_to_plain(manifest.spec, manifest.network),
        **contents,
        "source": contents["source"] or {},
    }
    return {**content, "sha256": seal(content)}


def manifest_from_plain(record: Mapping[str, Any]) -> Manifest:
    """Read a manifest in today's layout."""
    if missing := [entry.name for entry in fields(_Contents) if entry.name not in (*record, "settled")]:
        raise ValueError(f"`{missing[0]}` is missing")
    contents = from_plain({**record, "source": record["source"] or None}, _Contents)
    if any(Path(name).name != name for name in contents.files):
        raise ValueError("it lists a file outside the bundle")
    spec, network = settings_from_plain(record)
    if (network is None) != bool(contents.without_network):
        raise ValueError("it lists no layers")
    return Manifest(**vars(contents), spec=spec, network=network)


def seal(content: Mapping[str, Any]) -> str:
    """Hash a manifest's content, and not its text, so that other line ends or indentation do no harm."""
    return sha256(json.dumps({key: content[key] for key in content if key != "sha256"}, sort_keys=True).encode())

"""Open a bundle, and hand out its files only after checking them."""

import json
import shlex
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from yolotiny.bundle.manifest import FORMAT, FileEntry, Manifest, manifest_from_plain, seal
from yolotiny.bundle.names import (
    EVERY_EXPORT_HAS,
    EXPORT_FORMAT,
    EXPORT_RECORD,
    MANIFEST,
    ONNX_MODEL,
    PADDLE_GRAPHS,
    PADDLE_PARAMETERS,
    REFERENCE,
)
from yolotiny.bundle.versions import check_format_version, migrated
from yolotiny.errors import DamagedBundleError, NoNetworkError, YolotinyError, gist
from yolotiny.files.disk import PathLike, read_bytes, sha256
from yolotiny.formats.checkpoint import MALFORMED, MAX_CHECKPOINT_BYTES, Checkpoint, Format
from yolotiny.formats.frozen import read_frozen
from yolotiny.formats.kinds import NOT_CHECKPOINTS, PLACEHOLDERS, Kind, holds_model, kind_of, locate
from yolotiny.formats.onnx.parameters import OnnxFile, onnx_problem, read_onnx
from yolotiny.formats.tensor_files import RECORD_KEY
from yolotiny.network.model import AnyModel, GraphModel, Model
from yolotiny.spec.spec import Spec

RESTORE = "Copy the bundle again, or freeze it again."
MAX_MANIFEST_BYTES = 16 << 20


class NotABundleError(YolotinyError):
    """A path holds something other than a bundle."""


class NotFrozenError(NotABundleError):
    """A path holds a model that `freeze` may take."""


@dataclass(frozen=True)
class Bundle:
    """A bundle folder, or a lone `model.onnx`, which carries its own manifest."""

    path: Path
    manifest: Manifest
    # The hash that was written into the manifest, and whether the manifest still has it.
    sha256: str
    sealed: bool
    lone: bool = False
    # For a temporary bundle: the file that the user gave, which was frozen on the way.
    frozen_from: Path | None = None

    @property
    def name(self) -> Path:
        """The path that the user knows it by."""
        return self.frozen_from or self.path

    @property
    def spec(self) -> Spec:
        return self.manifest.spec

    @property
    def weights_sha256(self) -> str:
        """A hash of the parameters alone, which stays when only settings or files change."""
        return sha256("".join(entry.sha256 for entry in self.manifest.tensors).encode())

    @property
    def made_from(self) -> tuple[str, ...]:
        """The hash of its weights, after those of the models that it was pruned from."""
        slimmed = self.manifest.slimmed
        return (*(slimmed.made_from if slimmed else ()), self.weights_sha256)

    def locate(self, name: str) -> Path:
        """Return the path of one of its files."""
        return self.path if self.lone else self.path / name

    def has(self, name: str) -> bool:
        """Say whether a file is both listed and there."""
        return name in self.manifest.files and self.locate(name).is_file()

    @property
    def paths(self) -> list[Path]:
        return [self.frozen_from] if self.frozen_from else list(map(self.locate, (MANIFEST, *self.manifest.files)))

    @property
    def paddle_graph(self) -> str | None:
        return next((name for name in PADDLE_GRAPHS if name in self.manifest.files), None)

    def fault(self, name: str) -> str | None:
        """Say how a file differs from its entry in the manifest."""
        path = self.locate(name)
        expected = self.manifest.files[name]
        try:
            found = FileEntry.of(path)
        except OSError as error:
            return f"{path} is missing or unreadable ({error.strerror})."
        if found == expected:
            return None
        if (kind := kind_of(path)) in PLACEHOLDERS:
            return f"{path} {NOT_CHECKPOINTS[kind]}"
        if found.bytes != expected.bytes:
            cause = "is truncated: it has" if found.bytes < expected.bytes else "has"
            return f"{path} {cause} {found.bytes:,} bytes; it was frozen with {expected.bytes:,}."
        return f"{path} has changed since it was frozen: its SHA-256 hash differs from the manifest's."

    def checked(self, name: str) -> Path:
        """Return the path of a file, once its size and hash have been checked."""
        if name not in self.manifest.files:
            raise YolotinyError(f"{self.path} has no {name}. Give the whole bundle folder, or freeze it again.")
        if fault := self.fault(name):
            raise DamagedBundleError(f"{fault} {RESTORE}")
        return self.locate(name)

    def require_sealed(self) -> "Bundle":
        """Return this bundle, unless its manifest was changed."""
        if not self.sealed:
            raise DamagedBundleError(
                f"{self.locate(MANIFEST)} was edited or damaged: its SHA-256 hash no longer matches its content. "
                "To change a setting, freeze again with that flag."
            )
        return self

    def read_parameters(self) -> Checkpoint:
        """Read the parameters from a model file whose hash is right."""
        if self.paddle_graph and not self.has(ONNX_MODEL):
            return read_frozen(self.checked(self.paddle_graph), self.checked(PADDLE_PARAMETERS))
        path = self.checked(ONNX_MODEL)
        return read_onnx(read_bytes(path, MAX_CHECKPOINT_BYTES), str(path))

    def read_any_model(self) -> AnyModel:
        """Return the model that was frozen, with or without a network."""
        checkpoint = self.require_sealed().read_parameters()
        checkpoint.require_sound()
        stored = checkpoint.arrays()
        weights = {entry.name: np.require(stored[entry.name], requirements="A") for entry in self.manifest.tensors}
        if self.manifest.network:
            return Model(self.spec, self.manifest.network, weights)
        return GraphModel(self.spec, self.checked(ONNX_MODEL).read_bytes(), weights, str(self.manifest.without_network))

    def read_model(self, purpose: str = "This command") -> Model:
        """Return the model that was frozen, or refuse one without a network."""
        model = self.read_any_model()
        if isinstance(model, GraphModel):
            raise NoNetworkError(self.name, model.obstacle, purpose)
        return model


def _with_manifest(path: Path, text: str | bytes, manifest_path: Path) -> Bundle:
    try:
        content = json.loads(text)
        check_format_version(content, manifest_path)
        if content["format"] != FORMAT:
            raise ValueError("it is not a yolotiny manifest")
    except MALFORMED as error:
        kind = kind_of(manifest_path)
        cause = NOT_CHECKPOINTS[kind] if kind in PLACEHOLDERS else f"is damaged: {gist(error)}. {RESTORE}"
        raise DamagedBundleError(f"{manifest_path} {cause}") from error
    try:
        manifest = manifest_from_plain(migrated(content, manifest_path))
        return Bundle(path, manifest, content["sha256"], content["sha256"] == seal(content))
    except (*MALFORMED, YolotinyError) as error:
        raise DamagedBundleError(f"{manifest_path} is damaged: {gist(error)}. {RESTORE}") from error


def _open_onnx(path: Path) -> Bundle:
    try:
        file = OnnxFile.of(read_bytes(path, MAX_CHECKPOINT_BYTES))
    except MALFORMED as error:
        raise DamagedBundleError(f"{onnx_problem(path, error)} {RESTORE}") from error
    if RECORD_KEY not in file.metadata:
        raise NotFrozenError(
            f"{path} carries no yolotiny manifest, so it is not a bundle. Give the bundle folder or its {ONNX_MODEL}, "
            f"or make one: yolotiny-freeze --weights {shlex.quote(str(path))} --onnx"
        )
    if not file.unchanged:
        raise DamagedBundleError(f"{path} has changed since it was frozen: its SHA-256 hash differs. {RESTORE}")
    bundle = _with_manifest(path, file.metadata[RECORD_KEY], path)
    return replace(bundle, manifest=replace(bundle.manifest, files={ONNX_MODEL: FileEntry.of(path)}), lone=True)


def _locate(source: PathLike) -> Path:
    """The built-in demo is no bundle, so a folder of its name is always meant."""
    return Path(source) if Path(source).is_dir() else locate(source)


def require_manifest(source: PathLike) -> None:
    """Refuse a bundle folder that has lost its manifest, though its `model.onnx` could still be opened alone."""
    path = _locate(source)
    if (path / REFERENCE).exists() and not (path / MANIFEST).exists():
        raise DamagedBundleError(f"{path / MANIFEST} is missing. {RESTORE}")


def _not_a_bundle(source: PathLike, path: Path) -> YolotinyError:
    if holds_model(path):
        return NotFrozenError(
            f"{source} is a checkpoint, not a bundle. "
            f'Freeze it first: yolotiny-freeze --weights "{source}" --onnx --out bundle'
        )
    detail = (
        "Check the path." if path.is_dir() else f"It {NOT_CHECKPOINTS.get(kind_of(path), 'is not a regular file.')}"
    )
    return NotABundleError(f"{source} is not a bundle: it has no {MANIFEST}. {detail}")


def is_export(path: PathLike) -> bool:
    """Say whether a folder was made by `export`, even if its record has since been damaged or lost."""
    folder = Path(path)
    if (folder / MANIFEST).is_file():
        return False
    if all((folder / name).is_file() for name in EVERY_EXPORT_HAS):
        return True
    if not (folder / EXPORT_RECORD).is_file():
        return False
    text = read_bytes(folder / EXPORT_RECORD, MAX_MANIFEST_BYTES)
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        # Beside a model, a broken record is most likely ours. Other tools use that name too.
        if any(folder.glob("model.*")):
            return True
    return f'"{EXPORT_FORMAT}"'.encode() in text


def open_bundle(source: PathLike) -> Bundle:
    """Open a bundle by its folder, its manifest, its Paddle model, or its `model.onnx` alone."""
    path = _locate(source)
    if path.name in (MANIFEST, PADDLE_PARAMETERS, *PADDLE_GRAPHS) and (path.parent / MANIFEST).is_file():
        path = path.parent
    if (path / MANIFEST).is_file():
        return _with_manifest(path, read_bytes(path / MANIFEST, MAX_MANIFEST_BYTES), path / MANIFEST)
    folder = path.parent if path.stem == "model" and path.is_file() else path
    # Frozen again, an export's model would lose the settings that its record holds.
    if is_export(folder):
        raise NotABundleError(
            f"{folder} is an export, not a bundle. To run or score it, give that folder. "
            "For anything else, give the bundle that it was exported from."
        )
    onnx = path / ONNX_MODEL if path.is_dir() else path
    if kind_of(onnx) is Kind.ONNX:
        return _open_onnx(onnx)
    require_manifest(path)
    raise _not_a_bundle(source, path)


def has_manifest(folder: Path) -> bool:
    """Say whether a folder has a manifest of ours, even a damaged one. Other tools use that file name too."""
    path = folder / MANIFEST
    return path.is_file() and f'"{FORMAT}"'.encode() in read_bytes(path, MAX_MANIFEST_BYTES)


def read_as_checkpoint(folder: Path) -> Checkpoint:
    """Read a bundle's parameters and its record, to freeze or train from."""
    checkpoint = open_bundle(folder).read_parameters()
    recorded = json.loads(read_bytes(folder / MANIFEST, MAX_MANIFEST_BYTES))
    return replace(checkpoint, format=Format.BUNDLE, recorded=recorded)

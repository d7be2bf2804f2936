"""Open a bundle, hand out its files only after checking them, and replace one safely."""

import json
import mmap
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from yolotiny.bundle.manifest import (
    ALL_FILES,
    FORMAT,
    ONNX_MODEL,
    PADDLE_GRAPHS,
    PADDLE_PARAMETERS,
    FileEntry,
    Manifest,
    seal,
)
from yolotiny.errors import DamagedBundleError, YolotinyError, gist
from yolotiny.formats.checkpoint import MALFORMED
from yolotiny.formats.damage import NOT_CHECKPOINTS
from yolotiny.formats.tensor_files import GRAPH_HASH_KEY, RECORD_KEY, onnx_parts
from yolotiny.importing.loading import check_format_version
from yolotiny.importing.scanning import MANIFEST, kind_of, locate, scan
from yolotiny.support.files import PathLike, read_bytes, replacing, sha256

RESTORE = "Copy the bundle again, or freeze it again."
_MAX_MANIFEST_BYTES = 16 << 20


@dataclass(frozen=True)
class Bundle:
    """A bundle folder, or a lone `model.onnx`, which carries its own manifest."""

    path: Path
    manifest: Manifest
    # Whether the manifest still has the hash that was written into it.
    sealed: bool = True
    lone: bool = False

    def locate(self, name: str) -> Path:
        return self.path if self.lone else self.path / name

    def has(self, name: str) -> bool:
        return name in self.manifest.files and self.locate(name).is_file()

    @property
    def paths(self) -> list[Path]:
        return [self.locate(name) for name in (MANIFEST, *self.manifest.files)]

    @property
    def paddle_graph(self) -> str | None:
        return next((name for name in PADDLE_GRAPHS.values() if name in self.manifest.files), None)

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
        if (kind := kind_of(path)) in ("lfs", "html", "empty"):
            return f"{path} {NOT_CHECKPOINTS[kind]}"
        if found.bytes != expected.bytes:
            return f"{path} has {found.bytes:,} bytes; it was frozen with {expected.bytes:,}."
        return f"{path} has changed since it was frozen: its SHA-256 hash differs from the manifest's."

    def checked(self, name: str) -> Path:
        if name not in self.manifest.files:
            raise YolotinyError(f"{self.path} has no {name}. Give the whole bundle folder, or freeze it again.")
        if fault := self.fault(name):
            raise DamagedBundleError(f"{fault} {RESTORE}")
        return self.locate(name)

    def require_sealed(self) -> "Bundle":
        if not self.sealed:
            raise DamagedBundleError(
                f"{self.locate(MANIFEST)} was edited or damaged: its SHA-256 hash no longer matches its content. "
                "To change a setting, freeze again with that flag."
            )
        return self


def _parse(text: str | bytes, path: Path) -> tuple[Manifest, bool]:
    try:
        content = json.loads(text)
        check_format_version(content, path)
        if content["format"] != FORMAT:
            raise ValueError("it is not a yolotiny manifest")
        return Manifest.from_json(content), content["sha256"] == seal(content)
    except MALFORMED as error:
        raise DamagedBundleError(f"{path} is damaged: {gist(error)}. {RESTORE}") from error


def _open_onnx(path: Path) -> Bundle:
    try:
        with path.open("rb") as file:
            graph, metadata = onnx_parts(memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)))
    except (*MALFORMED, OSError) as error:
        raise DamagedBundleError(f"{path} is a damaged ONNX model: {gist(error)}. {RESTORE}") from error
    if RECORD_KEY not in metadata:
        raise YolotinyError(
            f"{path} carries no yolotiny manifest, so its anchors and labels are unknown. "
            f"Give the bundle folder or its {ONNX_MODEL}, made by `yolotiny-freeze --onnx`."
        )
    if metadata.get(GRAPH_HASH_KEY) != sha256(graph):
        raise DamagedBundleError(f"{path} has changed since it was frozen: its SHA-256 hash differs. {RESTORE}")
    manifest, sealed = _parse(metadata[RECORD_KEY], path)
    return Bundle(path, replace(manifest, files={ONNX_MODEL: FileEntry.of(path)}), sealed, lone=True)


class NotABundleError(YolotinyError):
    pass


def open_bundle(source: PathLike) -> Bundle:
    path = locate(source)
    if path.name in (MANIFEST, PADDLE_PARAMETERS, *PADDLE_GRAPHS.values()) and (path.parent / MANIFEST).is_file():
        path = path.parent
    if (path / MANIFEST).is_file():
        return Bundle(path, *_parse(read_bytes(path / MANIFEST, _MAX_MANIFEST_BYTES), path / MANIFEST))
    if kind_of(onnx := path / ONNX_MODEL if path.is_dir() else path) == "onnx":
        return _open_onnx(onnx)
    checkpoint = scan(source)
    if checkpoint.format == "unknown":
        raise NotABundleError(f"{source} is not a bundle: it has no {MANIFEST}. {checkpoint.problems[0]}")
    raise NotABundleError(
        f"{source} is a checkpoint ({checkpoint.format}), not a bundle. "
        f'Freeze it first: yolotiny-freeze --weights "{source}" --onnx --out bundle'
    )


def _own_files(out: Path) -> set[str]:
    """The files of the bundle at `out`. Anything that is not a bundle or an empty folder is refused."""
    if not out.is_dir() or not any(out.iterdir()):
        return set()
    text = read_bytes(out / MANIFEST, _MAX_MANIFEST_BYTES) if (out / MANIFEST).is_file() else b""
    try:
        content = json.loads(text)
        if content["format"] == FORMAT:
            return {MANIFEST, *content["files"]}
    except MALFORMED:
        # Freezing again is the cure for a damaged manifest, so that must not stand in its way.
        if f'"{FORMAT}"'.encode() in text:
            return {MANIFEST, *ALL_FILES}
    raise YolotinyError(f"{out} is not empty and is not a yolotiny bundle, so it is left alone. Choose another --out.")


@contextmanager
def replacing_bundle(out: PathLike) -> Iterator[Path]:
    """Yield a folder that replaces `out` in one step. Files that the user put into an old bundle are carried over."""
    target = Path(out)
    own = _own_files(target)
    if target.resolve() in (Path.cwd(), *Path.cwd().parents):
        raise YolotinyError(f"{out} is or holds the current folder, which cannot be replaced. Choose another --out.")
    with replacing(target, folder=True) as draft:
        yield draft
        for entry in target.iterdir() if target.is_dir() else ():
            if entry.name in own:
                continue
            if (draft / entry.name).exists():
                raise YolotinyError(f"{entry} is not part of the bundle and would be overwritten. Move it away first.")
            if entry.is_dir() and not entry.is_symlink():
                shutil.copytree(entry, draft / entry.name, symlinks=True)
            else:
                shutil.copy2(entry, draft / entry.name, follow_symlinks=False)


def finish_bundle(draft: Path, manifest: Manifest) -> Bundle:
    """Record every file in `draft`, write the manifest, and open the result as any reader would."""
    files = {path.name: FileEntry.of(path) for path in draft.iterdir() if path.name != MANIFEST}
    text = json.dumps(replace(manifest, files=files).to_json(), indent=1, ensure_ascii=False) + "\n"
    (draft / MANIFEST).write_bytes(text.encode("utf-8", "backslashreplace"))
    return open_bundle(draft).require_sealed()

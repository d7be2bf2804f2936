"""Make a bundle beside its target, and put it in place in one step."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from yolotiny.bundle.bundle import MAX_MANIFEST_BYTES, Bundle, has_manifest, open_bundle
from yolotiny.bundle.manifest import FileEntry, Manifest, manifest_to_plain, seal
from yolotiny.bundle.names import ALL_FILES, MANIFEST
from yolotiny.errors import YolotinyError
from yolotiny.files.disk import PathLike, as_bytes, read_bytes
from yolotiny.files.outputs import FolderKind, Written
from yolotiny.formats.checkpoint import MALFORMED


def _written(folder: Path) -> Written | None:
    """Return the files of the bundle in a folder."""
    if not has_manifest(folder):
        return None
    try:
        text = read_bytes(folder / MANIFEST, MAX_MANIFEST_BYTES)
        content = json.loads(text)
        hashes = {name: entry["sha256"] for name, entry in content["files"].items()}
        # An edited manifest no longer has the hash that it states.
        return {MANIFEST: None if content["sha256"] == seal(content) else content["sha256"], **hashes}
    except MALFORMED:
        # Freezing again is the cure for a damaged manifest, so that must not stand in its way.
        return dict.fromkeys((MANIFEST, *ALL_FILES))


BUNDLE_FOLDER = FolderKind("a yolotiny bundle", _written, is_shared=True)


def _require_unchanged(original: Bundle) -> None:
    if not has_manifest(original.path) or open_bundle(original.path).sha256 != original.sha256:
        raise YolotinyError(
            f"{original.path} was replaced by another command while this one worked on it. "
            "The newer bundle was kept: run this command again."
        )


@contextmanager
def replacing_bundle(out: PathLike, original: Bundle | None = None, *, overwrite: bool = False) -> Iterator[Path]:
    """Yield a folder that replaces `out` in one step. Files that the user put into an old bundle are carried over.

    A command that changes a bundle gives the `original` that it read, and is refused if that is no longer there.
    """
    with BUNDLE_FOLDER.writing(out, overwrite=overwrite) as draft:
        yield draft
        if original:
            _require_unchanged(original)


def finish_bundle(draft: Path, manifest: Manifest) -> Bundle:
    """Record every file in `draft`, write the manifest, and open the result as any reader would."""
    files = {path.name: FileEntry.of(path) for path in sorted(draft.iterdir()) if path.name != MANIFEST}
    text = json.dumps(manifest_to_plain(replace(manifest, files=files)), indent=1, ensure_ascii=False) + "\n"
    (draft / MANIFEST).write_bytes(as_bytes(text))
    return open_bundle(draft).require_sealed()

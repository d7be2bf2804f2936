"""Make a bundle beside its target, and put it in place in one step."""

import json
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from yolotiny.bundle.bundle import MAX_MANIFEST_BYTES, Bundle, has_manifest, open_bundle
from yolotiny.bundle.manifest import FileEntry, Manifest, manifest_to_plain
from yolotiny.bundle.names import ALL_FILES, MANIFEST
from yolotiny.errors import YolotinyError
from yolotiny.formats.checkpoint import MALFORMED
from yolotiny.support.files import PathLike, locked, read_bytes, replacing


def _own_files(out: Path) -> set[str]:
    """Return the files of the bundle at `out`. Anything that is not a bundle or an empty folder is refused."""
    if not out.is_dir() or not any(out.iterdir()):
        return set()
    if not has_manifest(out):
        raise YolotinyError(
            f"{out} is not empty and is not a yolotiny bundle, so it is left alone. Choose another --out."
        )
    try:
        return {MANIFEST, *json.loads(read_bytes(out / MANIFEST, MAX_MANIFEST_BYTES))["files"]}
    except MALFORMED:
        # Freezing again is the cure for a damaged manifest, so that must not stand in its way.
        return {MANIFEST, *ALL_FILES}


def _carry_over(target: Path, draft: Path) -> None:
    """Copy whatever the user put into the old bundle."""
    own = _own_files(target)
    for entry in target.iterdir() if target.is_dir() else ():
        if entry.name in own:
            continue
        if (draft / entry.name).exists():
            raise YolotinyError(f"{entry} is not part of the bundle and would be overwritten. Move it away first.")
        if entry.is_dir() and not entry.is_symlink():
            shutil.copytree(entry, draft / entry.name, symlinks=True)
        else:
            shutil.copy2(entry, draft / entry.name, follow_symlinks=False)


def _require_unchanged(original: Bundle) -> None:
    if not has_manifest(original.path) or open_bundle(original.path).sha256 != original.sha256:
        raise YolotinyError(
            f"{original.path} was replaced by another command while this one worked on it. "
            "The newer bundle was kept: run this command again."
        )


def require_bundle_place(target: Path) -> None:
    """Refuse a folder that a bundle may not replace. A long job asks before it starts."""
    _own_files(target)
    if target.resolve() in (Path.cwd(), *Path.cwd().parents):
        raise YolotinyError(f"{target} is or holds the current folder, which cannot be replaced. Choose another --out.")


@contextmanager
def replacing_bundle(out: PathLike, original: Bundle | None = None) -> Iterator[Path]:
    """Yield a folder that replaces `out` in one step. Files that the user put into an old bundle are carried over.

    A command that changes a bundle gives the `original` that it read, and is refused if that is no longer there.
    """
    target = Path(out)
    require_bundle_place(target)
    # The lock is taken last and released after the move, so no other command comes between the check and the move.
    with ExitStack() as held, replacing(target, folder=True) as draft:
        yield draft
        held.enter_context(locked(target))
        if original:
            _require_unchanged(original)
        _carry_over(target, draft)


def finish_bundle(draft: Path, manifest: Manifest) -> Bundle:
    """Record every file in `draft`, write the manifest, and open the result as any reader would."""
    files = {path.name: FileEntry.of(path) for path in sorted(draft.iterdir()) if path.name != MANIFEST}
    text = json.dumps(manifest_to_plain(replace(manifest, files=files)), indent=1, ensure_ascii=False) + "\n"
    (draft / MANIFEST).write_bytes(text.encode("utf-8", "backslashreplace"))
    return open_bundle(draft).require_sealed()

"""The one rule for every `--out`, and for every other file that a flag writes.

Before the work, the place must be writable, and is locked. At the end, only files that yolotiny wrote and that nobody
has changed since are replaced. Any other stops the command by name, unless the user has said to overwrite it.
"""

import os
import re
import shutil
import tempfile
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from yolotiny.errors import YolotinyError, log, some
from yolotiny.files.disk import (
    PathLike,
    as_bytes,
    cache_folder,
    file_sha256,
    files_in,
    remove,
    replacing,
    sha256,
    write_error,
)

_LOCK_SECONDS = 120
_SIGNATURE_BYTES = 4096
# The hash that each of our files in a folder was written with, by its name there. With None, any content is ours.
Written = Mapping[str, str | None]
# The locks that are held, each with its thread.
_HELD: set[tuple[int, Path]] = set()


def protect_inputs(target: PathLike, *inputs: PathLike | None) -> None:
    """Refuse a target that is one of the inputs, or a folder that holds one."""
    if not os.path.exists(target):
        return
    for source in inputs:
        if source is not None and os.path.exists(source):
            real = Path(source).resolve()
            if any(os.path.samefile(target, place) for place in (real, *real.parents)):
                raise YolotinyError(f"Writing {target} would overwrite the input {source}. Choose another output path.")


def require_writable(target: PathLike, *, inside: bool = False) -> None:
    """Refuse a target beside which, or `inside` which, no file can be made."""
    path = Path(os.path.realpath(target))
    home = next(place for place in ((path, *path.parents) if inside else (*path.parents, path)) if place.exists())
    try:
        with tempfile.TemporaryFile(prefix=".yolotiny-", dir=home, buffering=0) as probe:
            probe.write(b"\0")
    except OSError as error:
        raise write_error(target, error) from error


def require_place(target: PathLike, *inputs: PathLike | None) -> None:
    """Refuse, before any work, a target that is an input or that cannot be written."""
    protect_inputs(target, *inputs)
    require_writable(target)


def lock_file(target: PathLike) -> Path:
    """Return a target's lock. It lies beside it, where commands of other users and other machines find it too."""
    path = Path(os.path.realpath(target))
    return path.with_name(f".{path.name[:40]}.yolotiny-lock")


@contextmanager
def locked(target: PathLike) -> Iterator[None]:
    """Keep other yolotiny commands from writing `target` during the block. One thread may lock it again."""
    from filelock import FileLock, Timeout

    key = threading.get_ident(), lock_file(target)
    if key in _HELD:
        yield
        return
    lock = FileLock(key[1])
    made = [folder for folder in key[1].parents if not folder.exists()]
    try:
        try:
            lock.acquire(timeout=0)
        except Timeout:
            log.info("Waiting for another command that is writing %s.", target)
            lock.acquire(timeout=_LOCK_SECONDS)
    except Timeout:
        raise YolotinyError(f"{target} is being written by another command. Wait for it, and try again.") from None
    except OSError as error:
        raise write_error(target, error) from error
    _HELD.add(key)
    try:
        yield
    finally:
        _HELD.remove(key)
        # Whoever waits on the removed file notices that, and locks a new one.
        remove(key[1])
        lock.release()
        # A refused command leaves no empty folder behind.
        with suppress(OSError):
            for folder in made:
                folder.rmdir()


def is_locked(target: PathLike) -> bool:
    """Say whether a running command holds a target's lock."""
    from filelock import FileLock, Timeout

    try:
        with FileLock(lock_file(target), timeout=0):
            remove(lock_file(target))
            return False
    except Timeout:
        return True


def in_the_way(place: PathLike, names: Collection[str], flag: str = "--out") -> YolotinyError:
    """Word the refusal to replace a user's files."""
    return YolotinyError(
        f"{place}: {some(sorted(names))} would be lost, and {'was' if len(names) == 1 else 'were'} added or changed "
        f"by someone else. Choose another {flag}, or add --overwrite."
    )


def not_ours(folder: PathLike, kind: str) -> YolotinyError:
    """Word the refusal of a folder that holds someone else's things."""
    return YolotinyError(f"{folder} is not empty and is not {kind}, so it is left alone. Choose another --out.")


def _receipt(digest: str) -> Path:
    """Some outputs have no place for a record of their own. So an empty file in the cache notes each one's hash."""
    return cache_folder() / "written" / digest


def _keep_receipt(digest: str) -> None:
    receipt = _receipt(digest)
    # Without a cache, the user is only asked once more than needed.
    with suppress(OSError):
        receipt.parent.mkdir(parents=True, exist_ok=True)
        receipt.touch()


def _is_replaceable(file: Path, new: Path | None = None) -> bool:
    """Say whether replacing a file loses nothing: it is empty, as we wrote it, or equal to the new one."""
    if not file.is_file() or not file.stat().st_size:
        return True
    digest = file_sha256(file)
    return _receipt(digest).exists() or (new is not None and digest == file_sha256(new))


def by_receipts(folder: Path) -> Written | None:
    """Return the files that we wrote into a folder which has no record of its own, or None if there are none."""
    # Looking through a stranger's whole tree could take hours.
    first = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names[:1])
    if not any(
        path.is_file() and _receipt(file_sha256(path)).exists() for path, _ in zip(first, range(8), strict=False)
    ):
        return None
    hashes = {name: file_sha256(path) for name, path in files_in(folder).items() if path.is_file()}
    return {name: digest for name, digest in hashes.items() if _receipt(digest).exists()}


@dataclass(frozen=True)
class OutputFile:
    """One file that a flag names."""

    path: PathLike
    overwrite: bool = False
    flag: str = "--out"
    # How a report of ours starts. It shows that one is ours where the cache does not, as on another machine.
    signature: bytes | None = None

    @property
    def _place_digest(self) -> str:
        return sha256(os.fsencode(os.path.realpath(self.path)))

    def _is_ours(self, new: Path | None = None) -> bool:
        if _is_replaceable(Path(self.path), new):
            return True
        # Where the cache knows the place and not the content, someone has changed our file.
        if self.signature is None or _receipt(self._place_digest).exists():
            return False
        with open(self.path, "rb") as file:
            return re.match(self.signature, file.read(_SIGNATURE_BYTES)) is not None

    def _require_free(self, new: Path | None = None) -> None:
        if not self.overwrite and not self._is_ours(new):
            raise in_the_way(Path(self.path).parent, [Path(self.path).name], self.flag)

    def checked(self, *inputs: PathLike | None) -> "OutputFile":
        """Return this file, or refuse it before any work. No input is replaced, nor a file in an input's folder."""
        require_place(self.path, *inputs)
        if os.path.isdir(self.path):
            raise YolotinyError(f"{self.path} is a folder. Give {self.flag} the path of a file.")
        above = Path(os.path.realpath(self.path)).parents
        folder = next((one for one in inputs if one is not None and Path(one).resolve() in above), None)
        if folder is not None and not self._is_ours():
            raise YolotinyError(f"Writing {self.path} would overwrite a part of {folder}. Choose another {self.flag}.")
        self._require_free()
        return self

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """Yield a draft that replaces the file in one step."""
        with locked(self.path), replacing(self.path) as draft:
            yield draft
            self._require_free(draft)
            _keep_receipt(file_sha256(draft))
            _keep_receipt(self._place_digest)

    def write(self, content: bytes | str) -> None:
        with self.writing() as draft:
            draft.write_bytes(as_bytes(content))


def add_files(source: Path, out: PathLike, *, overwrite: bool = False) -> None:
    """Copy a folder's files into a folder of the user's, such as a repository. If any is in the way, none is copied."""
    files = files_in(source)
    if not overwrite and (theirs := [name for name in files if not _is_replaceable(Path(out, name), files[name])]):
        raise in_the_way(out, theirs)
    for name, file in files.items():
        with OutputFile(Path(out, name), overwrite).writing() as draft:
            shutil.copyfile(file, draft)


@dataclass(frozen=True)
class FolderKind:
    """A kind of folder that a command makes whole, and how to know one."""

    # For messages, such as "a yolotiny bundle".
    title: str
    # Returns None for a folder that is not of this kind.
    read_written: Callable[[Path], Written | None] = by_receipts
    # Whether the user may keep other files in it. One that is deployed as it is should hold nothing else.
    is_shared: bool = False
    # How the names start of files that the user may keep in it even so.
    carried: tuple[str, ...] = ()

    def _users_files(self, out: Path, overwrite: bool) -> list[str]:
        """Return the files that must be carried over. Refuse the folder if it cannot be replaced."""
        if not out.is_dir() or not any(out.iterdir()):
            return []
        written = self.read_written(out)
        if written is None:
            raise not_ours(out, self.title)
        added = []
        changed = []
        for name, path in files_in(out).items():
            if name not in written:
                added.append(name)
            elif written[name] and not (path.is_file() and file_sha256(path) == written[name]):
                changed.append(name)
        unwanted = [] if self.is_shared else [name for name in added if not name.startswith(self.carried)]
        if not overwrite and (changed or unwanted):
            raise in_the_way(out, changed + unwanted)
        return added

    def require_place(self, out: PathLike, *inputs: PathLike | None, overwrite: bool = False) -> None:
        """Refuse a place that such a folder may not take. A long job asks before it starts."""
        target = Path(out)
        protect_inputs(out, *inputs)
        if target.exists() and not target.is_dir():
            raise YolotinyError(f"{out} exists and is not a folder. Choose another --out.")
        self._users_files(target, overwrite)
        if target.resolve() in (Path.cwd(), *Path.cwd().parents):
            raise YolotinyError(
                f"{out} is or holds the current folder, which cannot be replaced. Choose another --out."
            )
        require_writable(out)

    def _carry_over(self, out: Path, draft: Path, overwrite: bool) -> None:
        added = self._users_files(out, overwrite)
        clashing = {name for name in added if os.path.lexists(draft / name)}
        if clashing and not overwrite:
            raise in_the_way(out, clashing)
        for folder in out.rglob("*"):
            if folder.is_dir() and not folder.is_symlink() and not any(folder.iterdir()):
                (draft / folder.relative_to(out)).mkdir(parents=True, exist_ok=True)
        for name in set(added) - clashing:
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(out / name, draft / name, follow_symlinks=False)

    @contextmanager
    def writing(self, out: PathLike, *, overwrite: bool = False) -> Iterator[Path]:
        """Yield a draft that replaces the folder `out` in one step."""
        self.require_place(out, overwrite=overwrite)
        with locked(out), replacing(out, folder=True) as draft:
            yield draft
            if self.read_written is by_receipts:
                for file in files_in(draft).values():
                    _keep_receipt(file_sha256(file))
            self._carry_over(Path(out), draft, overwrite)

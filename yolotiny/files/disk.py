"""Read within limits; write beside the target, then move into place."""

import ctypes
import glob
import hashlib
import os
import re
import secrets
import shutil
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from yolotiny.errors import YolotinyError

PathLike = str | os.PathLike[str]
Buffer = bytes | memoryview

MODELS = "yolotiny.models"
_DRAFT = ".yolotiny-draft-"


def packaged(name: str, package: str = MODELS) -> Path:
    """Return the path of a data file that ships with yolotiny."""
    from importlib.resources import files

    return Path(str(files(package))) / name


def read_bytes(path: PathLike, limit: int) -> bytes:
    """Read a regular file of at most `limit` bytes, or refuse it with the cause."""
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            kind = "a folder" if stat.S_ISDIR(status.st_mode) else "not a regular file"
            raise YolotinyError(f"{path} is {kind}. Give the path of a file.")
        if status.st_size > limit:
            raise YolotinyError(
                f"{path} has {status.st_size:,} bytes; the limit for such a file is {limit:,}. Check the path."
            )
        with open(path, "rb", buffering=0) as file:
            return file.readall()
    except FileNotFoundError:
        raise YolotinyError(f"{path} does not exist. Check the path.") from None
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise YolotinyError(f"{path} cannot be read: {cause}. Check the path and its permissions.") from error


def sha256(data: Buffer) -> str:
    return hashlib.sha256(data).hexdigest()


def file_sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def files_in(folder: Path) -> dict[str, Path]:
    """Return all but the folders at any depth, by their names within `folder`, with forward slashes."""
    paths = (path for path in sorted(folder.rglob("*")) if path.is_symlink() or not path.is_dir())
    return {path.relative_to(folder).as_posix(): path for path in paths}


def remove(path: Path) -> None:
    """Remove a file or a folder, if it is there and can be."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        with suppress(OSError):
            path.unlink()


def _is_running(process_id: int) -> bool:
    if sys.platform == "win32":
        # There, os.kill would end the process.
        query_only = 0x1000
        access_denied = 5
        kernel = ctypes.WinDLL("kernel32", use_last_error=True)
        handle = kernel.OpenProcess(query_only, False, process_id)
        return bool(kernel.CloseHandle(handle)) if handle else ctypes.get_last_error() == access_denied
    try:
        os.kill(process_id, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        pass
    return True


def _remove_abandoned(drafts: Iterator[Path]) -> None:
    """Remove what killed runs left."""
    for draft in drafts:
        owner = re.search(rf"{_DRAFT}(\d{{1,9}})-", draft.name)
        if owner and not _is_running(int(owner[1])):
            remove(draft)


def sweep_all_drafts(folder: Path) -> None:
    """Remove what killed runs left anywhere in a folder."""
    _remove_abandoned(folder.rglob(f".*{_DRAFT}*"))


def _draft_prefix(target: Path) -> str:
    return f".{target.name[:40]}{_DRAFT}"


def _sync(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one step. Returns False where the system cannot."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    current_folder = -100
    exchange = 2
    return bool(
        rename and not rename(current_folder, os.fsencode(first), current_folder, os.fsencode(second), exchange)
    )


def _move_folder(draft: Path, target: Path) -> None:
    if not target.exists():
        draft.rename(target)
    elif not _exchange(draft, target):
        previous = target.rename(target.with_name(f"{target.name}.previous-{secrets.token_hex(4)}"))
        try:
            draft.rename(target)
        except BaseException:
            previous.rename(target)
            raise
        remove(previous)


@contextmanager
def replacing(path: PathLike, *, folder: bool = False, sweep: bool = True) -> Iterator[Path]:
    """Yield a draft beside `path`, which takes its place only if the block ends without an error."""
    target = Path(os.path.realpath(path))
    if target.exists() and not (target.is_dir() if folder else target.is_file()):
        raise YolotinyError(f"{path} exists and is not a {'folder' if folder else 'file'}. Choose another output path.")
    draft = target.parent / f"{_draft_prefix(target)}{os.getpid()}-{secrets.token_hex(4)}{target.suffix[:16]}"
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        if sweep:
            _remove_abandoned(target.parent.glob(glob.escape(_draft_prefix(target)) + "*"))
        if folder:
            draft.mkdir()
        yield draft
        if folder:
            for file in draft.rglob("*"):
                if file.is_file() and os.access(file, os.W_OK):
                    _sync(file)
            _move_folder(draft, target)
        else:
            _sync(draft)
            draft.replace(target)
    except OSError as error:
        raise write_error(path, error) from error
    finally:
        remove(draft)


def write_error(path: PathLike, error: OSError) -> YolotinyError:
    """Word a failed write."""
    return YolotinyError(
        f"{path} could not be written: {error.strerror or error}. Any earlier version of it is still whole. "
        "Check the free space, the file-size limit and the permissions"
        + (", and close any program that has it open." if sys.platform == "win32" else ".")
    )


def as_bytes(content: bytes | str) -> bytes:
    """Return what a file with this content holds. Text is UTF-8, with escapes for what that cannot spell."""
    return content.encode("utf-8", "backslashreplace") if isinstance(content, str) else content


def write_file(path: PathLike, content: bytes | str) -> None:
    """Write a whole file, which appears under its name only when it is complete."""
    data = as_bytes(content)
    # Sweeping lists the folder, which is too slow for each of thousands of small results.
    with replacing(path, sweep=len(data) > 1 << 22) as draft:
        draft.write_bytes(data)


def portable_name(text: str) -> str:
    """Turn a user's text into a file name that every system allows, and that cannot lead out of its folder."""
    name = re.sub(r'[<>:"/\\|?*\x00-\x1f]', "_", text)[:60].strip(". ") or "_"
    reserved_on_windows = re.fullmatch(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", name, re.IGNORECASE)
    return f"_{name}" if reserved_on_windows else name


def cache_folder() -> Path:
    """Return the folder for what can be made again, such as TensorRT's engines."""
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "yolotiny"

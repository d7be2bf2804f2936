"""Read within limits; write beside the target, then move into place."""

import ctypes
import glob
import hashlib
import os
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


def packaged(name: str, package: str = MODELS) -> Path:
    from importlib.resources import files

    return Path(str(files(package))) / name


def read_bytes(path: PathLike, limit: int) -> bytes:
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            kind = "a folder" if stat.S_ISDIR(status.st_mode) else "not a regular file"
            raise YolotinyError(f"{path} is {kind}. Give the path of a file.")
        if status.st_size > limit:
            raise YolotinyError(
                f"{path} has {status.st_size:,} bytes; the limit for such a file is {limit:,}. Check the path."
            )
        return Path(path).read_bytes()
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


def protect_inputs(target: PathLike, *inputs: PathLike | None) -> None:
    """Refuse a target that is one of the inputs, or a folder that holds one."""
    if not os.path.exists(target):
        return
    for source in inputs:
        if source is not None and os.path.exists(source):
            real = Path(source).resolve()
            if any(os.path.samefile(target, place) for place in (real, *real.parents)):
                raise YolotinyError(f"Writing {target} would overwrite the input {source}. Choose another output path.")


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        with suppress(OSError):
            path.unlink()


def _sweep_drafts(target: Path) -> None:
    """Remove what killed runs left beside `target`."""
    if os.name != "posix":
        return
    for draft in target.parent.glob(glob.escape(_draft_prefix(target)) + "*"):
        try:
            os.kill(int(draft.name[len(_draft_prefix(target)) :].partition("-")[0]), 0)
        except ProcessLookupError:
            _remove(draft)
        except (OSError, ValueError, OverflowError):
            continue


def _draft_prefix(target: Path) -> str:
    return f".{target.name[:40]}.yolotiny-draft-"


def _sync(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one step, where the system can."""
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
        _remove(previous)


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
            _sweep_drafts(target)
        if folder:
            draft.mkdir()
        yield draft
        if folder:
            for file in draft.iterdir():
                if file.is_file() and os.access(file, os.W_OK):
                    _sync(file)
            _move_folder(draft, target)
        else:
            _sync(draft)
            draft.replace(target)
    except OSError as error:
        raise write_error(path, error) from error
    finally:
        _remove(draft)


def write_error(path: PathLike, error: OSError) -> YolotinyError:
    return YolotinyError(
        f"{path} could not be written: {error.strerror or error}. Nothing was replaced. "
        "Check the free space, the file-size limit and the permissions."
    )


def write_file(path: PathLike, content: bytes | str) -> None:
    data = content.encode("utf-8", "backslashreplace") if isinstance(content, str) else content
    # Sweeping lists the folder, which is too slow for each of thousands of small results.
    with replacing(path, sweep=len(data) > 1 << 22) as draft:
        draft.write_bytes(data)


def require_empty(folder: PathLike) -> None:
    path = Path(folder)
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise YolotinyError(f"{folder} already exists and is not an empty folder. Remove it, or choose another --out.")

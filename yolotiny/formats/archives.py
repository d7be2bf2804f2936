"""Unpack zip and tar archives within limits: no links, no paths that lead outside, no huge expansion."""

import gzip
import io
import re
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from yolotiny.errors import YolotinyError, gist
from yolotiny.formats.checkpoint import COPY_AGAIN, MALFORMED, MAX_CHECKPOINT_BYTES

MAX_MEMBERS = 5_000
# Trained weights hardly compress; untouched optimizer state adds a few times their size in zeros.
MAX_EXPANSION = 20
EXPANSION_ALLOWANCE = 32 << 20
_ZIP_END = b"PK\x05\x06"
_ZIP_END_BYTES = 22
_FAILURES = (*MALFORMED, OSError, EOFError, RuntimeError, zlib.error, zipfile.BadZipFile, tarfile.TarError)


class _Limits:
    """Counts an archive's members and bytes against what its own size allows."""

    def __init__(self, path: str, size: int) -> None:
        self.path = path
        self.members = 0
        self.total = 0
        self.most = min(MAX_CHECKPOINT_BYTES, MAX_EXPANSION * size + EXPANSION_ALLOWANCE)

    def refusal(self, cause: str) -> YolotinyError:
        return YolotinyError(
            f"{self.path} {cause}. If you trust it, unpack it yourself and give the checkpoint inside."
        )

    def spend(self, size: int) -> None:
        self.total += max(size, 0)
        if self.total > self.most:
            raise self.refusal(f"expands to {self.total:,} bytes or more; the limit for its size is {self.most:,}")

    def admit(self, name: str, size: int, *, link: bool) -> Path:
        """Count one member, and return its path inside the archive."""
        parts = [part for part in re.split(r"[/\\]", name) if part not in ("", ".")]
        if ".." in parts or re.match(r"[/\\]|\w:", name) or link:
            raise self.refusal(f"holds {name[:100]!r}, a link or a path that points outside the archive")
        self.members += 1
        if self.members > MAX_MEMBERS:
            raise self.refusal(f"holds more than {MAX_MEMBERS:,} files")
        self.spend(size)
        return Path(*parts)


class _MeteredStream(io.RawIOBase):
    """A stream that counts what is read from it.

    Tar reads extended headers whole, before a member can be looked at, so the stream itself must be limited.
    """

    def __init__(self, stream: Any, limits: _Limits) -> None:
        self.stream = stream
        self.limits = limits
        self.ran_out = False

    def read(self, size: int = -1) -> bytes:
        data = self.stream.read(size)
        self.limits.spend(len(data))
        self.ran_out = not data
        return data


class CutArchiveError(YolotinyError):
    """An archive ends early."""


def _cut_short(path: str) -> CutArchiveError:
    return CutArchiveError(f"{path} is truncated: the end of the archive is missing. {COPY_AGAIN}")


@contextmanager
def _worded(path: str, ran_out: Callable[[], bool] = lambda: False) -> Iterator[None]:
    try:
        yield
    except _FAILURES as error:
        if isinstance(error, EOFError) or (isinstance(error, tarfile.ReadError) and ran_out()):
            raise _cut_short(path) from error
        raise YolotinyError(f"{path} is a damaged archive ({gist(error)}). {COPY_AGAIN}") from error


@contextmanager
def open_zip(data: bytes, path: str) -> Iterator[zipfile.ZipFile]:
    """Open a zip file, once its list of members has been checked against the limits."""
    if not 0 <= data.rfind(_ZIP_END) <= len(data) - _ZIP_END_BYTES:
        raise _cut_short(path)
    limits = _Limits(path, len(data))
    with _worded(path), zipfile.ZipFile(io.BytesIO(data)) as archive:
        for member in archive.infolist():
            limits.admit(member.filename, member.file_size, link=member.external_attr >> 28 == 0o12)
            # The other methods are decompressed without a bound, whatever size the entry declares.
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise limits.refusal("uses a compression other than deflate")
        end = data.rfind(_ZIP_END) + _ZIP_END_BYTES + len(archive.comment)
        if end < len(data):
            raise YolotinyError(f"{path} has {len(data) - end:,} trailing bytes after its end. {COPY_AGAIN}")
        yield archive


def _copy(source: IO[bytes], target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with target.open("xb") as file:
        shutil.copyfileobj(source, file)


def unpack_zip(archive: zipfile.ZipFile, path: str, folder: Path) -> None:
    """Write the members of a zip that `open_zip` has checked into `folder`."""
    limits = _Limits(path, 0)
    for member in archive.infolist():
        if not member.filename.endswith(("/", "\\")):
            with archive.open(member) as source:
                _copy(source, folder / limits.admit(member.filename, 0, link=False))


def unpack_tar(data: bytes, path: str, folder: Path, *, compressed: bool) -> None:
    """Write the members of a tar file into `folder`, checking each as it comes."""
    limits = _Limits(path, len(data))
    source = gzip.GzipFile(fileobj=io.BytesIO(data)) if compressed else io.BytesIO(data)
    stream = _MeteredStream(source, _Limits(path, len(data)))
    with _worded(path, lambda: stream.ran_out):
        with tarfile.open(fileobj=stream, mode="r|", bufsize=1 << 20) as archive:
            for member in archive:
                target = folder / limits.admit(member.name, member.size, link=not (member.isfile() or member.isdir()))
                if (content := archive.extractfile(member)) is not None:
                    _copy(content, target)
        # Gzip checks its CRC only at the very end.
        while stream.read(1 << 20):
            pass

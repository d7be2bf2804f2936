"""Serve libraries that can open only ASCII paths on Windows, as Paddle and ncnn can."""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from yolotiny.errors import YolotinyError


def needs_ascii_copy(path: Path) -> bool:
    """Say whether such a library would fail on this path."""
    return sys.platform == "win32" and not str(path.absolute()).isascii()


def _ascii_scratch() -> tempfile.TemporaryDirectory[str]:
    """The usual temporary folder lies under the user's name, which need not be ASCII either."""
    for parent in (tempfile.gettempdir(), os.environ.get("PUBLIC")):
        if parent and parent.isascii():
            return tempfile.TemporaryDirectory(prefix="yolotiny-", dir=parent)
    raise YolotinyError(f"{tempfile.gettempdir()} has letters that Paddle cannot open. Set TEMP to an ASCII path.")


@contextmanager
def ascii_target(path: Path) -> Iterator[Path]:
    """Yield a path to write in place of `path`. Files that differ from it only in their suffix arrive beside it."""
    if not needs_ascii_copy(path):
        yield path
        return
    with _ascii_scratch() as scratch:
        yield Path(scratch, "model" + path.suffix)
        for written in Path(scratch).iterdir():
            shutil.copyfile(written, path.with_suffix(written.suffix))


@contextmanager
def ascii_source(path: Path, companion_suffix: str) -> Iterator[Path]:
    """Yield a path to read in place of `path`, with the file of the other suffix beside it."""
    if not needs_ascii_copy(path):
        yield path
        return
    with _ascii_scratch() as scratch:
        for suffix in (path.suffix, companion_suffix):
            shutil.copyfile(path.with_suffix(suffix), Path(scratch, "model" + suffix))
        yield Path(scratch, "model" + path.suffix)

"""Keep what is slow to work out in the user's cache. Without one, or with a damaged one, it is worked out again."""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from yolotiny.errors import YolotinyError
from yolotiny.files.disk import cache_folder, write_file

_MOST_BYTES = 256 << 20
_MOST_ENTRIES = 4000
_DIGEST_BYTES = 32


def _file(key: str) -> Path:
    return cache_folder() / "compiled" / hashlib.sha256(key.encode()).hexdigest()


def recall(key: str, allocate: Callable[[int], Any] = bytearray) -> Any:
    """Read what was stored into a buffer from `allocate`, or return None. The key names all that it depends on."""
    with suppress(OSError), _file(key).open("rb") as file:
        digest = file.read(_DIGEST_BYTES)
        content = allocate(os.fstat(file.fileno()).st_size - len(digest))
        file.readinto(content)
        if hashlib.sha256(content).digest() == digest:
            return content
    return None


def remember(key: str, content: bytes) -> None:
    """Store something, and drop the oldest entries beyond the limit."""
    file = _file(key)
    with suppress(OSError, YolotinyError):
        # A compiled model holds the user's weights.
        file.parent.mkdir(0o700, parents=True, exist_ok=True)
        write_file(file, hashlib.sha256(content).digest() + content)
        total = 0
        for entry in sorted(os.scandir(file.parent), key=lambda one: -one.stat().st_mtime):
            total += max(entry.stat().st_size, _MOST_BYTES // _MOST_ENTRIES)
            if total > _MOST_BYTES:
                os.unlink(entry)

"""Keep what is slow to work out in the user's cache. Without one, or with a damaged one, it is worked out again."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from yolotiny.errors import YolotinyError
from yolotiny.files.disk import cache_folder, write_file

_MOST_BYTES = 256 << 20
_DIGEST_BYTES = 32


def _file(key: str) -> Path:
    return cache_folder() / "compiled" / hashlib.sha256(key.encode()).hexdigest()


def recall(key: str) -> memoryview | None:
    """Return what was stored under a key, which must name all that it depends on."""
    with suppress(OSError):
        stored = memoryview(_file(key).read_bytes())
        if hashlib.sha256(stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
            return stored[_DIGEST_BYTES:]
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
            total += entry.stat().st_size
            if total > _MOST_BYTES:
                os.unlink(entry)

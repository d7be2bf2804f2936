"""The record of which files in a results folder `predict` wrote, so that a later run replaces only those.

Each run, and each shard of one, has a ledger of its own. A file's hash goes into it before the file is put in place, so
after a kill at any point both the old and the new content are known.
"""

import json
import re
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from yolotiny.support.files import file_sha256, remove, replacing, write_error, write_file
from yolotiny.support.outputs import in_the_way, is_locked

_PREFIX = ".yolotiny-written-"
# Lines that name no file: a run has started afresh, has gone on, or has ended.
_STARTED = "started"
_RESUMED = "resumed"
_ENDED = "ended"
# In place of a hash: the file is being appended to, so any content is ours.
_GROWING = "growing"


@dataclass
class _Entries:
    """What one ledger says."""

    hashes: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    # The files of its latest run.
    current: set[str] = field(default_factory=set)
    has_ended: bool = False

    def add(self, entry: str | list[str]) -> None:
        if isinstance(entry, str):
            self.has_ended = entry == _ENDED
            if entry == _STARTED:
                self.current.clear()
            return
        name, digest = entry
        # A damaged ledger must not lead to files outside the folder.
        if not Path(name).anchor and ".." not in Path(name).parts:
            self.hashes[name] = [*(one for one in self.hashes[name] if one != _GROWING), digest]
            self.current.add(name)

    @classmethod
    def read(cls, path: Path) -> "_Entries":
        entries = cls()
        with suppress(FileNotFoundError), path.open("rb") as file:
            for line in file:
                # A killed run may have left half a line.
                with suppress(ValueError, TypeError):
                    entries.add(json.loads(line))
        return entries


def _shard_count(stem: str) -> str:
    return "".join(re.findall(r"-of-\d+$", stem))


def has_ledger(folder: Path) -> bool:
    return any(folder.glob(f"{_PREFIX}*"))


def write_ledger(folder: Path, stem: str, hashes: dict[str, str]) -> None:
    """Write the ledger of a run that has ended with these files."""
    write_file(folder / f"{_PREFIX}{stem}", "".join(json.dumps(entry) + "\n" for entry in [*hashes.items(), _ENDED]))


class Ledger:
    """One run's way to write into the folder. Its methods may be called from several threads."""

    def __init__(self, folder: Path, stem: str, *, overwrite: bool) -> None:
        self._folder = folder
        self._stem = stem
        self._overwrite = overwrite
        self._lock = threading.Lock()
        self._ledgers = self._read_all()
        self._own = self._ledgers.setdefault(stem, _Entries())
        # Recorded, but perhaps not yet in place.
        self._pending: set[str] = set()

    def _read_all(self) -> dict[str, _Entries]:
        return {path.name.removeprefix(_PREFIX): _Entries.read(path) for path in self._folder.glob(f"{_PREFIX}*")}

    def _is_sibling(self, stem: str) -> bool:
        """Say whether a ledger is of another shard of this job. Any other is of a run that this one replaces."""
        return stem != self._stem and _shard_count(stem) == _shard_count(self._stem)

    def _is_users(self, name: str) -> bool:
        path = self._folder / name
        if self._overwrite or not path.is_file():
            return False
        known = {digest for entries in self._ledgers.values() for digest in entries.hashes.get(name, ())}
        return _GROWING not in known and file_sha256(path) not in known

    def _append(self, entry: str | list[str]) -> None:
        path = self._folder / f"{_PREFIX}{self._stem}"
        try:
            with self._lock, path.open("a", encoding="ascii") as file:
                # The line break comes first, to end any half line.
                file.write("\n" + json.dumps(entry))
                self._own.add(entry)
        except OSError as error:
            raise write_error(self._folder, error) from error

    def require_unchanged(self) -> None:
        """Refuse to start afresh if the user has changed a result that this run would replace or remove."""
        names = {name for stem, one in self._ledgers.items() if not self._is_sibling(stem) for name in one.hashes}
        if changed := list(filter(self._is_users, names)):
            raise in_the_way(self._folder, changed)

    def require_free(self, name: str) -> None:
        if self._is_users(name):
            raise in_the_way(self._folder, [name])

    def start(self, *, resume: bool) -> None:
        self._append(_RESUMED if resume else _STARTED)

    def is_current(self, name: str) -> bool:
        return name in self._own.current

    def note(self, name: str, content: Path | None) -> None:
        """Record a file's content, or with None that it is being appended to."""
        self._append([name, _GROWING if content is None else file_sha256(content)])

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """Yield a draft that becomes the file `name`."""
        path = self._folder / name
        # Sweeping lists the folder, which is too slow for each of thousands of results.
        with replacing(path, sweep=False) as draft:
            yield draft
            if self._is_users(name) and file_sha256(path) != file_sha256(draft):
                raise in_the_way(self._folder, [name])
            self._pending.add(name)
            self.note(name, draft)
        self._pending.discard(name)

    def write(self, name: str, content: bytes | str) -> None:
        with self.writing(name) as draft:
            draft.write_bytes(content.encode("utf-8", "backslashreplace") if isinstance(content, str) else content)

    def _is_in_place(self, name: str) -> bool:
        path = self._folder / name
        return path.is_file() and file_sha256(path) in self._own.hashes[name][-1:]

    def end(self) -> None:
        """Remove the results of earlier runs that this one has not replaced.

        While another run is at work in the folder, it may still need them, and so the last to end does this.
        """
        self._append(_ENDED)
        self._ledgers = ledgers = self._read_all()
        others = {stem: entries for stem, entries in ledgers.items() if stem != self._stem}
        if any(not one.has_ended and is_locked(self._folder / stem) for stem, one in others.items()):
            return
        staying = {stem: one for stem, one in ledgers.items() if stem == self._stem or self._is_sibling(stem)}
        own = ledgers[self._stem]
        # Where Ctrl-C came between the record and the move, the file is still an earlier run's.
        own.current -= {name for name in self._pending if not self._is_in_place(name)}
        current = {name for entries in staying.values() for name in entries.current}
        for name in {name for entries in ledgers.values() for name in entries.hashes} - current:
            if not self._is_users(name):
                self._remove(name)
        for stem in ledgers.keys() - staying.keys():
            remove(self._folder / f"{_PREFIX}{stem}")
        write_ledger(self._folder, self._stem, {name: own.hashes[name][-1] for name in sorted(own.current)})

    def _remove(self, name: str) -> None:
        """Remove a file, and the folders that it leaves empty."""
        with suppress(OSError):
            (self._folder / name).unlink()
            for parent in Path(name).parents[:-1]:
                (self._folder / parent).rmdir()

"""The record of which files in a results folder `predict` wrote, so that a later run replaces only those.

Each run, and each shard of one, has a ledger of its own. A file's hash goes into it before the file is put in place, so
after a kill at any point both the old and the new content are known.
"""

import json
import re
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from yolotiny.files.disk import as_bytes, file_sha256, remove, replacing, write_error, write_file
from yolotiny.files.outputs import in_the_way, is_locked

_PREFIX = ".yolotiny-written-"
# Lines that name no file: a run has started, or has ended.
_STARTED = "started"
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


def _shard_count(stem: str) -> int:
    return max(map(int, re.findall(r"-of-(\d+)$", stem)), default=0)


def has_ledger(folder: Path) -> bool:
    return any(folder.glob(f"{_PREFIX}*"))


def write_ledger(folder: Path, stem: str, hashes: Mapping[str, str]) -> None:
    """Write the ledger of a run that has ended with these files."""
    write_file(folder / f"{_PREFIX}{stem}", "".join(json.dumps(entry) + "\n" for entry in [*hashes.items(), _ENDED]))


class Ledger:
    """One run's way to write into a folder. Its methods may be called from several threads."""

    def __init__(self, folder: Path, stem: str, *, overwrite: bool) -> None:
        self.folder = folder
        self._stem = stem
        self._overwrite = overwrite
        self._lock = threading.Lock()
        self._read_all()

    def _read_all(self) -> None:
        paths = self.folder.glob(f"{_PREFIX}*")
        self._ledgers = {path.name.removeprefix(_PREFIX): _Entries.read(path) for path in paths}
        self._own = self._ledgers.setdefault(self._stem, _Entries())

    def _is_sibling(self, stem: str) -> bool:
        """Say whether a ledger is of another shard of this job. Any other is of a run that this one replaces."""
        return stem != self._stem and _shard_count(stem) == _shard_count(self._stem)

    def _is_users(self, name: str) -> bool:
        path = self.folder / name
        if self._overwrite or not path.is_file():
            return False
        known = {digest for entries in self._ledgers.values() for digest in entries.hashes.get(name, ())}
        return _GROWING not in known and file_sha256(path) not in known

    def _append(self, *entries: str | list[str]) -> None:
        try:
            with self._lock, (self.folder / f"{_PREFIX}{self._stem}").open("a", encoding="ascii") as file:
                for entry in entries:
                    # The line break comes first, to end any half line.
                    file.write("\n" + json.dumps(entry))
                    self._own.add(entry)
        except OSError as error:
            raise write_error(self.folder, error) from error

    @property
    def replaceable(self) -> set[str]:
        """The files that a run which starts afresh would replace or remove."""
        return {name for stem, one in self._ledgers.items() if not self._is_sibling(stem) for name in one.hashes}

    @property
    def current(self) -> dict[str, str]:
        """The hash of each file of the latest run."""
        return {name: self._own.hashes[name][-1] for name in sorted(self._own.current)}

    def is_current(self, name: str) -> bool:
        return name in self._own.current

    def require_unchanged(self) -> None:
        """Refuse to start afresh if the user has changed a result that this run would replace or remove."""
        if changed := list(filter(self._is_users, self.replaceable)):
            raise in_the_way(self.folder, changed)

    def require_free(self, drafts: Mapping[str, Path]) -> None:
        """Refuse to put drafts in the places of these names, if that would lose anything of the user's."""
        theirs = filter(self._is_users, drafts)
        if lost := [name for name in theirs if file_sha256(self.folder / name) != file_sha256(drafts[name])]:
            raise in_the_way(self.folder, lost)

    def start(self, hashes: Mapping[str, str]) -> None:
        """Begin a run that has these files so far."""
        self._append(_STARTED, *map(list, hashes.items()))

    def note(self, name: str, content: Path | None) -> None:
        """Record a file's content, or with None that it is being appended to."""
        self._append([name, _GROWING if content is None else file_sha256(content)])

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """Yield a draft that becomes the file `name`."""
        # Sweeping lists the folder, which is too slow for each of thousands of results.
        with replacing(self.folder / name, sweep=False) as draft:
            yield draft
            self.require_free({name: draft})
            self.note(name, draft)

    def write(self, name: str, content: bytes | str) -> None:
        with self.writing(name) as draft:
            draft.write_bytes(as_bytes(content))

    def end(self) -> None:
        """Remove the results of earlier runs that this one has not replaced.

        While another run is at work in the folder, it may still need them, and so the last to end does this.
        """
        self._append(_ENDED)
        self._read_all()
        others = {stem: entries for stem, entries in self._ledgers.items() if stem != self._stem}
        if any(not one.has_ended and is_locked(self.folder / stem) for stem, one in others.items()):
            return
        staying = set(filter(self._is_sibling, others))
        # Results that were divided otherwise are whole, and give way only to all of the shards.
        if len(staying) + 1 < _shard_count(self._stem):
            staying = set(others)
        self.remove_all_but(self._own.current.union(*(others[stem].current for stem in staying)))
        for stem in others.keys() - staying:
            remove(self.folder / f"{_PREFIX}{stem}")
        write_ledger(self.folder, self._stem, self.current)

    def remove_all_but(self, kept: set[str]) -> None:
        """Remove our files, and the folders that they leave empty."""
        for name in {name for entries in self._ledgers.values() for name in entries.hashes} - kept:
            if not self._is_users(name):
                with suppress(OSError):
                    # A folder of this name is the user's, and `unlink` leaves it.
                    (self.folder / name).unlink(missing_ok=True)
                    for parent in Path(name).parents[:-1]:
                        (self.folder / parent).rmdir()

    def forget(self) -> None:
        """Remove our files and this ledger."""
        self.remove_all_but(set())
        remove(self.folder / f"{_PREFIX}{self._stem}")
        self._read_all()

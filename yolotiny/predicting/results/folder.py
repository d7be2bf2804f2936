"""The folder that `predict --out` fills, and going on where an earlier run stopped."""

import itertools
import json
import os
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from yolotiny.bundle.records import settings_from_plain
from yolotiny.bundle.versions import migrated, settings_record
from yolotiny.datasets.prediction_folders import MARKER
from yolotiny.errors import YolotinyError
from yolotiny.formats.checkpoint import MALFORMED
from yolotiny.predicting.opening import Runnable, weight_hashes
from yolotiny.predicting.query import Query
from yolotiny.predicting.results.files import ResultFiles
from yolotiny.predicting.results.formats import ResultFormat, Row, read_rows
from yolotiny.predicting.results.ledger import Ledger, has_ledger
from yolotiny.predicting.results.older_folders import adopt
from yolotiny.predicting.sources import InputSource
from yolotiny.support.files import sweep_all_drafts, write_error, write_file
from yolotiny.support.outputs import locked, not_ours, require_writable
from yolotiny.support.signals import uninterrupted

Rows = Generator[Row, None, None]


@dataclass
class Earlier:
    """What an earlier run wrote. Sources are known by their absolute paths."""

    done: set[str] = field(default_factory=set)
    # For each video, the number after its last frame.
    frames: dict[str, int] = field(default_factory=dict)
    failures: int = 0


def _marks(model: Runnable, query: Query) -> list[object]:
    """Return what, beside the settings, decides the results."""
    rules = query.rules
    tensors = [one[:8] for one in weight_hashes(model)]
    if rules.floors is None and not rules.agnostic and not query.tile:
        return [tensors]
    return [tensors, None if rules.floors is None else str(rules.floors.tolist()), rules.agnostic, query.tile]


def _require_ours(path: Path) -> None:
    """Refuse a folder that `predict` did not make."""
    is_taken = path.exists() and (not path.is_dir() or any(not name.startswith(".") for name in os.listdir(path)))
    # The marker is looked for last, as another shard writes it before its first result.
    if is_taken and not (path / MARKER).is_file():
        raise not_ours(path, "a folder that `predict` made")


class ResultFolder:
    """A locked folder, and the lines of one run in it."""

    def __init__(self, files: ResultFiles, model: Runnable, query: Query, *, resume: bool) -> None:
        self.files = files
        self.path = files.folder
        self._model = model
        self._query = query
        self._resume = resume
        self._lines = self.path / f"{files.stem}.jsonl"
        # An earlier run's lines stay until this one's are complete, which meanwhile go here.
        self._partial = self.path / f"{files.stem}.jsonl.partial"

    @classmethod
    @contextmanager
    def opened(
        cls,
        path: Path,
        stem: str,
        formats: frozenset[ResultFormat],
        sources: Sequence[InputSource],
        model: Runnable,
        query: Query,
        *,
        resume: bool,
        overwrite: bool,
    ) -> Iterator["ResultFolder"]:
        """Check a folder and lock it. `stem` names the files that hold the whole run, so each shard has its own."""
        _require_ours(path)
        require_writable(path, inside=True)
        with locked(path / stem):
            if not has_ledger(path):
                adopt(path)
            ledger = Ledger(path, stem, overwrite=overwrite)
            if not resume:
                ledger.require_unchanged()
            files = ResultFiles(path, stem, formats, query.settings.labels, ledger, sources)
            yield cls(files, model, query, resume=resume)

    def _was_filled_alike(self) -> bool:
        try:
            record, *marks = json.loads((self.path / MARKER).read_bytes())
            # The first release recorded neither a version nor the origins.
            settings = settings_from_plain(migrated({"format_version": 1, **record, "origins": {}}, self.path))
        except MALFORMED:
            return False
        return settings == self._query.settings and marks == _marks(self._model, self._query)

    def _growing_file(self) -> Path:
        """Return the file that this run appends its lines to."""
        goes_beside = self._partial.exists() or (self._lines.exists() and not self._resume)
        return self._partial if goes_beside else self._lines

    def earlier(self) -> Earlier:
        """Read what an earlier run with the same model and thresholds wrote."""
        found = Earlier()
        lines = self._growing_file()
        if not lines.exists():
            return found
        if not self._was_filled_alike():
            raise YolotinyError(
                f"{self.path} holds results of another model or other thresholds. Leave out --resume to replace them."
            )
        # A killed run may have left half a line.
        with lines.open("rb+") as file:
            file.truncate(sum(len(line) for line in file if line.endswith(b"\n")))
        for row in read_rows(lines):
            found.failures += "error" in row
            if "frame" in row:
                found.frames[os.path.abspath(row["source"])] = row["frame"] + 1
            else:
                found.done.add(os.path.abspath(row["source"]))
        return found

    def _append(self, file: BinaryIO, row: Row) -> None:
        line = json.dumps(row).encode() + b"\n"
        start = file.tell()
        try:
            while line:
                line = line[file.write(line) :]
        except OSError as error:
            file.truncate(start)
            raise write_error(file.name, error) from error

    def _finish(self, lines: Path) -> None:
        """Write the formats that hold the whole run, put the lines in place, and clear away what is stale."""
        ledger = self.files.ledger
        # Stopping here would leave new tables beside old ones.
        with uninterrupted():
            self.files.save_tables(lines)
            if lines == self._partial:
                ledger.require_free(self._lines.name)
            ledger.note(self._lines.name, lines)
            lines.replace(self._lines)
            ledger.end()
            sweep_all_drafts(self.path)

    def _save(self, file: BinaryIO, row: Row) -> None:
        self.files.save_labels(row)
        self._append(file, row)

    def _begin(self, file: BinaryIO, first: Sequence[Row]) -> None:
        """Record what decides this run's results, and write the first of them."""
        marks = _marks(self._model, self._query)
        write_file(self.path / MARKER, json.dumps([settings_record(self._query.settings), *marks]))
        self.files.save_classes()
        for row in first:
            self._save(file, row)

    def record(self, rows: Rows) -> Rows:
        """Pass the rows on, writing each as it comes. The whole-run formats follow at the end, or at Ctrl-C."""
        if not (self.path / MARKER).exists():
            write_file(self.path / MARKER, "")
        lines = self._growing_file()
        self.files.ledger.start(resume=self._resume)
        file = None
        with closing(rows):
            # Earlier results stay until this run has shown that it can start.
            first = list(itertools.islice(rows, 1))
            if lines == self._lines:
                self.files.ledger.note(lines.name, None)
            try:
                with ExitStack() as stack:
                    # A stop before the first row is written would put nothing in place of the earlier results.
                    with uninterrupted():
                        file = stack.enter_context(lines.open("ab" if self._resume else "wb", buffering=0))
                        self._begin(file, first)
                    yield from first
                    for row in rows:
                        self._save(file, row)
                        yield row
            except (KeyboardInterrupt, GeneratorExit):
                # This ends the workers and any recording, whose files must be known before the stale ones go.
                rows.close()
                if file is not None:
                    self._finish(lines)
                raise
            except YolotinyError as error:
                raise YolotinyError(
                    f"{error} The results so far are in {lines}; --resume goes on from there."
                ) from error
        self._finish(lines)

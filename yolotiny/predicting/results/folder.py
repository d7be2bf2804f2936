"""The folder that `predict --out` fills, and going on where an earlier run stopped.

A run's results are *partial* until it ends, and lie under names that say so. Only then do they replace earlier ones.
"""

import json
import os
import shutil
import threading
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO

from yolotiny.bundle.records import settings_from_plain
from yolotiny.bundle.versions import migrated, settings_record
from yolotiny.concurrency.signals import uninterrupted
from yolotiny.datasets.prediction_folders import MARKER, PARTIAL, result_files
from yolotiny.errors import YolotinyError, log, some
from yolotiny.files.disk import remove, replacing, sweep_all_drafts, write_error, write_file
from yolotiny.files.outputs import locked, not_ours, require_writable
from yolotiny.files.private_paths import anchored_path, stored_path, without_private_folders
from yolotiny.formats.checkpoint import MALFORMED
from yolotiny.images.finding import UNFINISHED
from yolotiny.predicting.opening import Runnable, weight_hashes
from yolotiny.predicting.query import Query
from yolotiny.predicting.results.formats import PER_IMAGE_FORMATS, ResultFormat, Row, read_rows
from yolotiny.predicting.results.ledger import Ledger, has_ledger
from yolotiny.predicting.results.older_folders import adopt
from yolotiny.predicting.results.result_files import ResultFiles
from yolotiny.predicting.sources import InputSource, source_key

Rows = Generator[Row, None, None]


@dataclass
class Earlier:
    """What an earlier run wrote. Sources are known by `source_key`."""

    done: set[str] = field(default_factory=set)
    # For each video, the number after its last frame.
    frames: dict[str, int] = field(default_factory=dict)
    failed: set[str] = field(default_factory=set)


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


def _sources_by_outcome(files: Sequence[Path]) -> tuple[set[str], set[str]]:
    """Return the sources in some results that were read whole, and those that failed."""
    outcomes = {(row["source"], "error" in row) for file in files for row in read_rows(file, whole_lines_only=True)}
    failed = {source_key(source) for source, has_failed in outcomes if has_failed}
    return {source_key(source) for source, _ in outcomes} - failed, failed


class ResultFolder:
    """One run's way into a locked folder. `stem` names the files of the whole run, so each shard has its own."""

    def __init__(
        self,
        path: Path,
        stem: str,
        formats: frozenset[ResultFormat],
        sources: Sequence[InputSource],
        model: Runnable,
        query: Query,
        *,
        resume: bool,
        overwrite: bool,
    ) -> None:
        self.path = path
        self._model = model
        self._query = query
        self._resume = resume
        self._overwrite = overwrite
        self._ledger = Ledger(path, stem, overwrite=overwrite)
        self._partial = Ledger(path / f"{stem}{PARTIAL}", stem, overwrite=overwrite)
        self._lines = path / f"{stem}.jsonl"
        self._partial_lines = path / f"{stem}.jsonl{PARTIAL}"
        self._extends = resume and self._lines.exists() and not self._partial_lines.exists()
        # Where this run writes: the partial places at first, and the final ones once it reads only live sources.
        self._writes_to: Ledger | None = None
        self._file: BinaryIO | None = None
        self._beginning = threading.Lock()
        self._has_failures = False
        self._asked_formats = formats
        chosen = formats or frozenset([ResultFormat.IMAGES])
        self.files = ResultFiles(path, stem, chosen, query.spec.labels, self._begun, sources)

    def _earlier_record(self) -> dict[str, Any]:
        """Return the marker's record of the run to go on with. Refuse one of another model or other thresholds."""
        own = self._partial.folder / MARKER
        marker = own if own.exists() and self._partial_lines.exists() else self.path / MARKER
        with suppress(*MALFORMED):
            record, *marks = json.loads(marker.read_bytes())
            spec, _ = settings_from_plain(migrated({**record, "origins": {}}, self.path))
            # The hashes among the marks cover how a graph decodes.
            spec = spec if self._query.spec.heads else replace(spec, layout=self._query.spec.layout)
            if spec == self._query.spec and marks == _marks(self._model, self._query):
                return record
        raise YolotinyError(
            f"{self.path} holds results of another model or other thresholds. Leave out --resume to replace them."
        )

    def _take_formats(self, earlier: frozenset[ResultFormat]) -> None:
        """Go on with the earlier run's formats too, or each would be there for only some of the images."""
        if added := (self._asked_formats & PER_IMAGE_FORMATS) - earlier:
            raise YolotinyError(
                f"{self.path} was begun without --format {','.join(sorted(added))}, so its images so far would lack "
                "that. Leave out that format, or --resume."
            )
        self.files.formats = self._asked_formats | earlier

    def require_unchanged(self) -> None:
        """Refuse to start afresh if the user has changed a result that this run would replace or remove."""
        self._ledger.require_unchanged()
        self._partial.require_unchanged()

    def earlier(self) -> Earlier:
        """Read what an earlier run with the same model and thresholds wrote."""
        found = Earlier()
        lines = self._lines if self._extends else self._partial_lines
        if not lines.exists():
            return found
        record = self._earlier_record()
        if "formats" in record:
            self._take_formats(frozenset(map(ResultFormat, record["formats"])))
        working_folder = stored_path(record.get("working_folder", "."))
        has_moved = os.path.isdir(working_folder) and not os.path.samefile(working_folder, ".")
        for row in read_rows(lines, whole_lines_only=True):
            name = stored_path(row["source"])
            if has_moved and not os.path.exists(name) and os.path.exists(os.path.join(working_folder, name)):
                raise YolotinyError(f"{self.path} names its sources as seen from {working_folder}. Resume from there.")
            if "frame" in row:
                found.frames[source_key(row["source"])] = row["frame"] + 1
            else:
                (found.failed if "error" in row else found.done).add(source_key(row["source"]))
        self._has_failures = bool(found.failed)
        return found

    def _mark(self, folder: Path) -> None:
        """Record what decides this run's results."""
        run = {"formats": sorted(self.files.formats), "working_folder": anchored_path(".")}
        record = {**settings_record(self._query.spec), **run}
        write_file(folder / MARKER, json.dumps([record, *_marks(self._model, self._query)]))

    def _begin(self) -> None:
        """Make the partial places ready: empty, or with --resume holding the results so far."""
        if not (self.path / MARKER).exists():
            write_file(self.path / MARKER, "")
        if not (self._resume and self._partial_lines.exists()):
            remove(self._partial_lines)
            self._partial.forget()
        write_file(self._partial.folder / UNFINISHED, "")
        if not has_ledger(self._partial.folder):
            goes_on = self._extends or self._partial_lines.exists()
            self._partial.start(self._ledger.current if goes_on else {})
        self._mark(self._partial.folder)
        if self._extends:
            # Whatever the user has made of these lines is carried over, so replacing them loses nothing.
            self._ledger.note(self._lines.name, self._lines)
            with replacing(self._partial_lines) as draft:
                shutil.copyfile(self._lines, draft)
        with self._partial_lines.open("ab+") as file:
            # A killed run may have left half a line.
            file.seek(0)
            file.truncate(sum(len(line) for line in file if line.endswith(b"\n")))

    def _begun(self) -> Ledger:
        """Return the ledger to write through. Nothing is touched before there is a first result to write."""
        with self._beginning:
            if self._writes_to is None:
                self._begin()
                self._writes_to = self._partial
            return self._writes_to

    def _save(self, row: Row) -> None:
        stored = self.files.as_stored(row)
        if "error" in row:
            self._has_failures = True
            stored["error"] = without_private_folders(row["error"])
        self.files.save_labels(stored)
        lines = self._partial_lines if self._begun() is self._partial else self._lines
        self._file = file = self._file or lines.open("ab", buffering=0)
        line = json.dumps(stored).encode() + b"\n"
        start = file.tell()
        try:
            while line:
                line = line[file.write(line) :]
        except OSError as error:
            file.truncate(start)
            raise write_error(lines, error) from error

    def _close_lines(self) -> None:
        if self._file:
            self._file.close()
        self._file = None

    def _obstacle(self) -> str | None:
        """Say why a run that has ended is still less than the results that it would replace."""
        if not self._has_failures or self._overwrite or self._extends:
            return None
        replaceable = self._ledger.replaceable
        before, _ = _sources_by_outcome([file for file in result_files(self.path) if file.name in replaceable])
        read, failed = _sources_by_outcome([self._partial_lines])
        if lost := before & failed:
            return f"they have {some(sorted(map(os.path.basename, lost)), 3)}, which this run could not read"
        return "this run could read none of its sources" if before and not read else None

    def _put_in_place(self) -> None:
        """Move the partial results to their final names. If a kill cuts this short, --resume does it again."""
        partial = self._partial
        hashes = partial.current
        drafts = {name: draft for name in hashes if (draft := partial.folder / name).is_file()}
        drafts[self._lines.name] = self._partial_lines
        self._close_lines()
        self._ledger.require_free(drafts)
        self._ledger.start(hashes)
        self._ledger.note(self._lines.name, None)
        self._mark(self.path)
        for name, draft in drafts.items():
            try:
                (self.path / name).parent.mkdir(parents=True, exist_ok=True)
                draft.replace(self.path / name)
            except OSError as error:
                raise write_error(self.path / name, error) from error
        self._writes_to = self._ledger
        partial.forget()
        sweep_all_drafts(partial.folder)
        for name in (MARKER, UNFINISHED):
            remove(partial.folder / name)
        # Any file that the user has put there stays.
        with suppress(OSError):
            partial.folder.rmdir()

    def go_live(self) -> None:
        """Hear that only live sources are left, for which a stop is the usual end.

        So from here on nothing is partial, and a program can follow the lines. But the first frames of a camera are no
        match for earlier results: unless the user has said to overwrite those, they stay until the run ends by itself.
        """
        if self._overwrite or self._extends or not self._ledger.replaceable:
            with uninterrupted():
                self._begun()
                self.files.save_classes()
                self._put_in_place()

    def _end(self) -> None:
        """Write the formats that hold the whole run, put all in place, and clear away what is stale."""
        is_partial = self._begun() is self._partial
        self.files.save_classes()
        self.files.save_tables(self._partial_lines if is_partial else self._lines)
        if is_partial and (obstacle := self._obstacle()):
            raise YolotinyError(
                f"The earlier results in {self.path} were kept: {obstacle}. Add --overwrite to lose them."
            )
        if is_partial:
            self._put_in_place()
        self._ledger.note(self._lines.name, self._lines)
        self._ledger.end()
        sweep_all_drafts(self.path)

    @property
    def _so_far(self) -> str:
        if self._writes_to is not self._partial:
            return f"The results so far are in {self._lines}."
        places = f"{self._partial_lines} and {self._partial.folder}"
        return f"This run's results so far are in {places}; --resume goes on from there."

    def _stop(self) -> None:
        if self._writes_to is self._ledger:
            self._end()
        elif self._writes_to is self._partial and self._partial_lines.stat().st_size:
            self.files.save_classes()
            self.files.save_tables(self._partial_lines)
            log.info("%s", self._so_far)

    def record(self, rows: Rows) -> Rows:
        """Pass the rows on, writing each as it comes. The whole-run formats follow at the end, or at Ctrl-C."""
        try:
            try:
                # Closing ends the workers and any recording, whose files must be known before the run ends.
                with closing(rows):
                    for row in rows:
                        self._save(row)
                        yield row
            except (KeyboardInterrupt, GeneratorExit):
                with uninterrupted():
                    self._stop()
                raise
            # Stopping here would leave new tables beside old ones.
            with uninterrupted():
                self._end()
        except YolotinyError as error:
            if self._writes_to is None:
                raise
            raise YolotinyError(f"{error} {self._so_far}") from error
        finally:
            self._close_lines()


@contextmanager
def taking(path: Path, stem: str) -> Iterator[None]:
    """Check that a folder may be filled, and lock one run's part of it."""
    _require_ours(path)
    require_writable(path, inside=True)
    with locked(path / stem):
        if not has_ledger(path):
            adopt(path)
        yield

"""The folder that `predict --out` fills, and going on where an earlier run stopped."""

import itertools
import json
import os
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from yolotiny.bundle.records import settings_from_plain
from yolotiny.bundle.versions import migrated, settings_record
from yolotiny.datasets.prediction_folders import FRAMES, MARKER
from yolotiny.errors import YolotinyError
from yolotiny.formats.checkpoint import MALFORMED
from yolotiny.predicting.detections import Detections
from yolotiny.predicting.opening import Runnable, weight_hashes
from yolotiny.predicting.query import Query
from yolotiny.predicting.results import (
    ResultFormat,
    Row,
    read_rows,
    voc_text,
    write_coco,
    write_csv,
    write_parquet,
    yolo_text,
)
from yolotiny.predicting.sources import InputSource
from yolotiny.support.files import portable_name, write_error, write_file
from yolotiny.support.images import ImageLike, load_image, save_image
from yolotiny.support.labels import labels_text

Rows = Generator[Row, None, None]


@dataclass
class Earlier:
    """What an earlier run wrote. Sources are known by their absolute paths."""

    done: set[str] = field(default_factory=set)
    # For each video, the number after its last frame.
    frames: dict[str, int] = field(default_factory=dict)
    failures: int = 0


def _frame_name(name: str, frame: int | None) -> str:
    return name if frame is None else f"{name}-{frame:06}"


@dataclass(frozen=True)
class ResultFolder:
    """Writes each format that was asked for."""

    path: Path
    formats: frozenset[ResultFormat]
    # The name of the files that hold a whole run, without a suffix.
    stem: str
    model: Runnable
    query: Query

    @property
    def lines(self) -> Path:
        return self.path / f"{self.stem}.jsonl"

    def _marks(self) -> list[object]:
        """Return what, beside the settings, decides the results."""
        rules = self.query.rules
        tensors = [one[:8] for one in weight_hashes(self.model)]
        if rules.floors is None and not rules.agnostic and not self.query.tile:
            return [tensors]
        return [tensors, None if rules.floors is None else str(rules.floors.tolist()), rules.agnostic, self.query.tile]

    def _was_filled_alike(self) -> bool:
        try:
            record, *marks = json.loads((self.path / MARKER).read_bytes())
            # The first release recorded neither a version nor the origins.
            settings = settings_from_plain(migrated({"format_version": 1, **record, "origins": {}}, self.path))
        except MALFORMED:
            return False
        return settings == self.query.settings and marks == self._marks()

    def require_ours(self) -> None:
        """Refuse a folder that holds anything which `predict` did not put there."""
        path = self.path
        if (path / MARKER).is_file() or not path.exists():
            return
        if not path.is_dir() or any(not name.startswith(".") for name in os.listdir(path)):
            raise YolotinyError(
                f"{path} is not empty and was not made by `predict`, so it is left alone. Choose another --out."
            )

    def earlier(self) -> Earlier:
        """Read what an earlier run with the same model and thresholds wrote."""
        found = Earlier()
        if not self.lines.exists():
            return found
        if not self._was_filled_alike():
            raise YolotinyError(
                f"{self.path} holds results of another model or other thresholds. Leave out --resume to replace them."
            )
        # A killed run may have left half a line.
        with self.lines.open("rb+") as file:
            file.truncate(sum(len(line) for line in file if line.endswith(b"\n")))
        for row in read_rows(self.lines):
            found.failures += "error" in row
            if "frame" in row:
                found.frames[os.path.abspath(row["source"])] = row["frame"] + 1
            else:
                found.done.add(os.path.abspath(row["source"]))
        return found

    def save_pixels(self, source: InputSource, found: Detections, image: ImageLike) -> None:
        """Write the formats that need a picture's pixels. A video's drawn frames go into a recording instead."""
        name = _frame_name(source.name, found.frame)
        if ResultFormat.PICTURES in self.formats and source.is_image:
            suffix = ".png" if source.label.lower().endswith(".png") else ".jpg"
            save_image(self.path / f"{name}{suffix}", found.plot(image))
        if ResultFormat.VOC in self.formats and not source.is_image:
            save_image(self._voc_frame(name), load_image(image))
        if ResultFormat.CROPS in self.formats:
            for number, (label, crop) in enumerate(zip(found.labels, found.crops(image), strict=True)):
                save_image(self.path / "crops" / portable_name(label) / f"{name}-{number}.jpg", crop)

    def _voc_frame(self, name: str) -> Path:
        return self.path / FRAMES / f"{name}.jpg"

    def _save_labels(self, source: InputSource, row: Row) -> None:
        name = _frame_name(source.name, row.get("frame"))
        if ResultFormat.YOLO in self.formats:
            write_file(self.path / "labels" / f"{name}.txt", yolo_text(row))
        if ResultFormat.VOC in self.formats:
            picture = Path(source.label) if source.is_image else self._voc_frame(name)
            write_file(self.path / "Annotations" / f"{name}.xml", voc_text(row, picture))

    def _append(self, file: BinaryIO, row: Row) -> None:
        line = json.dumps(row).encode() + b"\n"
        try:
            while line:
                line = line[file.write(line) :]
        except OSError as error:
            raise write_error(self.lines, error) from error

    def _finish(self) -> None:
        """Write the formats that hold the whole run."""
        if ResultFormat.COCO in self.formats:
            write_coco(read_rows(self.lines), self.path / f"{self.stem}.coco.json", self.query.settings.labels)
        if ResultFormat.PARQUET in self.formats:
            write_parquet(read_rows(self.lines), self.path / f"{self.stem}.parquet")
        if ResultFormat.CSV in self.formats:
            write_csv(read_rows(self.lines), self.path / f"{self.stem}.csv")

    def record(self, rows: Rows, sources: Sequence[InputSource], *, resume: bool) -> Rows:
        """Pass the rows on, writing each as it comes. The whole-run formats follow at the end, or at Ctrl-C."""
        by_label = {source.label: source for source in sources}
        if not (self.path / MARKER).exists():
            write_file(self.path / MARKER, "")
        with closing(rows):
            # Earlier results stay until this run has proved that it can start.
            first = list(itertools.islice(rows, 1))
            write_file(self.path / MARKER, json.dumps([settings_record(self.query.settings), *self._marks()]))
            if self.formats & {ResultFormat.YOLO, ResultFormat.VOC}:
                write_file(self.path / "classes.txt", labels_text(self.query.settings.labels))
            try:
                with self.lines.open("ab" if resume else "wb", buffering=0) as file:
                    for row in itertools.chain(first, rows):
                        if "error" not in row:
                            self._save_labels(by_label[row["source"]], row)
                        self._append(file, row)
                        yield row
            except (KeyboardInterrupt, GeneratorExit):
                self._finish()
                raise
        self._finish()

"""One run of `predict`: which sources are due, a row for each, and where the rows go."""

import itertools
import json
import os
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from yolotiny.bundle.bundle import Bundle
from yolotiny.errors import YolotinyError, choose, log
from yolotiny.model.settings import Settings
from yolotiny.predicting.drawing import draw_detections
from yolotiny.predicting.engine import Engine, EngineChoices
from yolotiny.predicting.results import (
    FORMATS,
    Row,
    error_row,
    read_rows,
    video_file,
    write_coco,
    write_parquet,
    yolo_text,
)
from yolotiny.predicting.sources import Source, Video, find_sources, parse_shard, shard_of
from yolotiny.support.extras import require
from yolotiny.support.files import write_error, write_file
from yolotiny.support.images import save_image
from yolotiny.support.overlap import ordered_map
from yolotiny.support.progress import track

Rows = Generator[Row, None, None]

# Marks a folder as ours, and says which model and thresholds filled it.
_MARKER = ".yolotiny-predictions"


@dataclass
class Job:
    bundle: Bundle
    settings: Settings
    sources: list[Source]
    out: Path | None
    formats: frozenset[str]
    stem: str = "detections"
    resume: bool = False
    # The frames of each video that an earlier run wrote.
    frames_done: dict[str, int] = field(default_factory=dict)
    failures: int = 0

    @classmethod
    def plan(
        cls,
        bundle: Bundle,
        settings: Settings,
        given: Sequence[str],
        out: str | None,
        formats: Sequence[str],
        shard: str | None,
        resume: bool,
    ) -> "Job":
        if out is None and (formats or resume):
            raise YolotinyError("--format and --resume need a folder for the results. Add --out DIR.")
        chosen = frozenset(choose("--format", name, FORMATS) for entry in formats for name in entry.split(","))
        if "parquet" in chosen:
            require("pyarrow", "Parquet")
        job = cls(bundle, settings, find_sources(given, out), Path(out) if out else None, chosen, resume=resume)
        job.formats = chosen or frozenset(["pictures"] if out else [])
        if shard is not None:
            index, count = parse_shard(shard)
            job.sources = [source for source in job.sources if shard_of(source, count) == index]
            job.stem = f"detections-{index}-of-{count}"
        if job.out:
            job._check_folder(job.out)
        return job

    def path(self, name: str) -> Path:
        assert self.out is not None
        return self.out / name

    def _signature(self) -> str:
        tensors = [entry.sha256[:8] for entry in self.bundle.manifest.tensors]
        return json.dumps([{**self.settings.to_json(), "origins": None}, tensors])

    def _check_folder(self, out: Path) -> None:
        if not (out / _MARKER).is_file():
            if out.exists() and (not out.is_dir() or any(not name.startswith(".") for name in os.listdir(out))):
                raise YolotinyError(
                    f"{out} is not empty and was not made by `predict`, so it is left alone. Choose another --out."
                )
        elif self.resume and (lines := self.path(f"{self.stem}.jsonl")).exists():
            if (out / _MARKER).read_text() != self._signature():
                raise YolotinyError(
                    f"{out} holds results of another model or other thresholds. Leave out --resume to replace them."
                )
            self._skip_written(lines)

    def _skip_written(self, lines: Path) -> None:
        # A killed run may have left half a line.
        with lines.open("rb+") as file:
            file.truncate(sum(len(line) for line in file if line.endswith(b"\n")))
        done = set()
        for row in read_rows(lines):
            self.failures += "error" in row
            if "frame" in row:
                self.frames_done[os.path.abspath(row["source"])] = row["frame"] + 1
            else:
                done.add(os.path.abspath(row["source"]))
        self.sources = [source for source in self.sources if os.path.abspath(source.label) not in done]
        log.info("Resuming: %d sources are already in %s, and %d are left.", len(done), lines, len(self.sources))

    def record(self, rows: Rows) -> Iterator[Row]:
        """Pass the rows on, writing each as it comes, and the whole-run formats at the end."""
        names = {source.label: source.name for source in self.sources}
        lines = None
        total = len(self.sources) if all(source.is_image for source in self.sources) else None
        with closing(rows), ExitStack() as stack:
            if self.out and not (self.out / _MARKER).exists():
                write_file(self.out / _MARKER, "")
            # Earlier results stay until this run has proved that it can start.
            first = list(itertools.islice(rows, 1))
            if self.out:
                write_file(self.out / _MARKER, self._signature())
                lines = stack.enter_context(
                    self.path(f"{self.stem}.jsonl").open("ab" if self.resume else "wb", buffering=0)
                )
            for row in track(itertools.chain(first, rows), "Predicting", total):
                self.failures += "error" in row
                if "yolo" in self.formats and "error" not in row:
                    frame = f"-{row['frame']:06}" if "frame" in row else ""
                    write_file(self.path(f"labels/{names[row['source']]}{frame}.txt"), yolo_text(row))
                if lines:
                    try:
                        line = json.dumps(row).encode() + b"\n"
                        while line:
                            line = line[lines.write(line) :]
                    except OSError as error:
                        raise write_error(lines.name, error) from error
                yield row
        if "coco" in self.formats:
            write_coco(
                read_rows(self.path(f"{self.stem}.jsonl")), self.path(f"{self.stem}.coco.json"), self.settings.labels
            )
        if "parquet" in self.formats:
            write_parquet(read_rows(self.path(f"{self.stem}.jsonl")), self.path(f"{self.stem}.parquet"))


def image_row(
    engine: Engine, settings: Settings, label: str, path: str, drawing: Path | None = None, *, streaming: bool
) -> Row:
    try:
        picture = engine.load(path)
    except YolotinyError as error:
        return error_row(label, str(error).replace(path, label))
    found = engine.detect(picture, settings, streaming=streaming)
    if drawing:
        save_image(drawing, draw_detections(picture.pixels, found))
    return {"source": label, **found.to_json()}


def _video_rows(job: Job, engine: Engine, source: Source, most: int | None) -> Rows:
    start = job.frames_done.get(os.path.abspath(source.label), 0)
    drawn = "pictures" in job.formats

    def work(entry: tuple[int, np.ndarray]) -> tuple[Row, np.ndarray | None]:
        number, frame = entry
        found = engine.detect(engine.load(frame), job.settings, streaming=True)
        return {"source": source.label, "frame": number, **found.to_json()}, draw_detections(
            frame, found
        ) if drawn else None

    def frames(video: Video) -> Iterator[tuple[int, np.ndarray]]:
        try:
            if source.camera is not None:
                yield from enumerate(video.frames(most), start)
            else:
                # A video file cannot be appended to, so drawing starts over; only the rows are skipped.
                yield from itertools.islice(enumerate(video.frames(most)), 0 if drawn else start, None)
        except YolotinyError as error:
            problems.append(str(error))

    problems: list[str] = []
    try:
        video = Video(source)
    except YolotinyError as error:
        yield error_row(source.label, str(error))
        return
    target = (job.out or Path()) / f"{source.name}.mp4"
    with (
        video_file(target, video.frame_rate) as file,
        closing(ordered_map(work, frames(video), engine.workers)) as results,
    ):
        for row, picture in results:
            if picture is not None:
                file.add(picture)
            if row["frame"] >= start:
                yield row
    yield from (error_row(source.label, problem) for problem in problems)


def local_rows(job: Job, choices: EngineChoices, most_frames: int | None) -> Rows:
    engine = Engine(job.bundle, choices)
    log.info("Using %s on %s in %s.", engine.plan.backend, engine.plan.device, engine.plan.precision)

    def work(source: Source) -> Row:
        suffix = ".png" if source.label.lower().endswith(".png") else ".jpg"
        drawing = job.path(source.name + suffix) if "pictures" in job.formats else None
        return image_row(engine, job.settings, source.label, source.label, drawing, streaming=len(job.sources) > 1)

    for is_image, group in itertools.groupby(job.sources, lambda source: source.is_image):
        if is_image:
            yield from ordered_map(work, group, engine.workers)
        else:
            for source in group:
                yield from _video_rows(job, engine, source, most_frames)

"""One run of `predict`: which sources are due, and a row for each picture or frame."""

import itertools
import os
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path

from yolotiny.errors import YolotinyError, log
from yolotiny.predicting.box_engine import BoxEngine
from yolotiny.predicting.engine import EngineChoices
from yolotiny.predicting.opening import Runnable, built_in_score, load_engine
from yolotiny.predicting.query import Query
from yolotiny.predicting.result_folder import Earlier, ResultFolder, Rows
from yolotiny.predicting.results import ResultFormat, Row, error_row
from yolotiny.predicting.sources import InputSource, find_sources, parse_shard, shard_of
from yolotiny.predicting.video import Frame, detect_frames, open_video
from yolotiny.predicting.video_writing import recording
from yolotiny.support.extras import require
from yolotiny.support.overlap import ordered_map
from yolotiny.support.progress import track

# Thresholds for each class are float32.
_ROUNDING = 1e-6


@dataclass
class Job:
    """What to detect in, and where the results go."""

    model: Runnable
    query: Query
    sources: list[InputSource]
    folder: ResultFolder | None = None
    resume: bool = False
    earlier: Earlier = field(default_factory=Earlier)
    failures: int = 0

    @classmethod
    def plan(
        cls,
        model: Runnable,
        query: Query,
        given: Sequence[str],
        out: str | None,
        formats: Sequence[str],
        shard: str | None,
        resume: bool,
    ) -> "Job":
        """Find the sources, and leave out those of other shards and those that are done."""
        if out is None and (formats or resume):
            raise YolotinyError("--format and --resume need a folder for the results. Add --out DIR.")
        chosen = frozenset(ResultFormat.parse_all("--format", formats))
        if ResultFormat.PARQUET in chosen:
            require("pyarrow", "Parquet")
        if query.rules.lowest_score(query.settings) < (built_in := built_in_score(model)) - _ROUNDING:
            log.warning("%s drops boxes at or below %g in its graph, so none that low is shown.", model.path, built_in)
        job = cls(model, query, find_sources(given, out), resume=resume)
        stem = "detections"
        if shard is not None:
            index, count = parse_shard(shard)
            job.sources = [source for source in job.sources if shard_of(source, count) == index]
            stem = f"detections-{index}-of-{count}"
        if out:
            job.folder = ResultFolder(Path(out), chosen or frozenset([ResultFormat.PICTURES]), stem, model, query)
            job.folder.require_ours()
        if job.folder and resume:
            job.earlier = job.folder.earlier()
            job.failures = job.earlier.failures
            job.sources = [source for source in job.sources if os.path.abspath(source.label) not in job.earlier.done]
            log.info("Resuming: %d sources are done, and %d are left.", len(job.earlier.done), len(job.sources))
        return job

    @property
    def formats(self) -> frozenset[ResultFormat]:
        return self.folder.formats if self.folder else frozenset()

    def record(self, rows: Rows) -> Rows:
        """Pass the rows on, counting the failures and writing the results."""
        total = len(self.sources) if all(source.is_image for source in self.sources) else None
        recorded = self.folder.record(rows, self.sources, resume=self.resume) if self.folder else rows
        with closing(recorded):
            for row in track(recorded, "Predicting", total):
                self.failures += "error" in row
                yield row


def image_row(
    engine: BoxEngine,
    query: Query,
    source: InputSource,
    path: str,
    folder: ResultFolder | None = None,
    *,
    streaming: bool,
) -> Row:
    """Detect in the picture at `path`. One that cannot be read gives a row with the error."""
    try:
        picture = query.load(engine, path)
    except YolotinyError as error:
        return error_row(source.label, str(error).replace(path, source.label))
    found = query.detect(engine, picture, streaming=streaming)
    if folder:
        # `auto` may have chosen to decode at a fraction, but what is saved keeps its size unless the user asked.
        folder.save_pixels(source, found, path if engine.runs_on.precision.reduced else picture.pixels)
    return {"source": source.label, **found.to_json()}


def _video_rows(job: Job, engine: BoxEngine, source: InputSource, most: int | None, every: int) -> Rows:
    start = job.earlier.frames.get(os.path.abspath(source.label), 0)
    drawn = ResultFormat.PICTURES in job.formats
    try:
        video = open_video(source.label if source.live is None else source.live)
    except YolotinyError as error:
        yield error_row(source.label, str(error))
        return
    problems: list[str] = []

    def due_frames() -> Iterator[Frame]:
        try:
            for frame in itertools.islice(frames, most):
                if source.live is not None:
                    yield replace(frame, number=start + frame.number)
                # A video file cannot be appended to, so drawing starts over; only the rows are skipped.
                elif drawn or frame.number >= start:
                    yield frame
        except YolotinyError as error:
            problems.append(str(error))

    target = (job.folder.path if job.folder else Path()) / f"{source.name}.mp4"
    with (
        closing(video.frames(every)) as frames,
        recording(target, video.frame_rate / every) as file,
        closing(detect_frames(engine, job.query, video, due_frames())) as results,
    ):
        for found in results:
            assert found.image is not None and found.frame is not None and found.time is not None
            if drawn:
                file.add(found.plot(found.image), found.time)
            if job.folder:
                job.folder.save_pixels(source, found, found.image)
            if found.frame >= start:
                yield {"source": source.label, **found.to_json()}
    yield from (error_row(source.label, problem) for problem in problems)


def local_rows(job: Job, choices: EngineChoices, most_frames: int | None, every: int) -> Rows:
    """Yield a row for each picture and frame, computed on this machine."""
    engine = load_engine(job.model, choices)
    log.info("Using %s on %s in %s.", engine.runs_on.backend, engine.runs_on.device, engine.runs_on.precision)

    def work(source: InputSource) -> Row:
        return image_row(engine, job.query, source, source.label, job.folder, streaming=len(job.sources) > 1)

    for is_image, group in itertools.groupby(job.sources, lambda source: source.is_image):
        if is_image:
            yield from ordered_map(work, group, job.query.workers(engine))
        else:
            for source in group:
                yield from _video_rows(job, engine, source, most_frames, every)

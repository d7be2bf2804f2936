"""One run of `predict`: which sources are due, and a row for each image or frame."""

import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from yolotiny.errors import YolotinyError, log
from yolotiny.predicting.box_engine import BoxEngine, Task
from yolotiny.predicting.detections import Detections
from yolotiny.predicting.engine import EngineChoices
from yolotiny.predicting.opening import Runnable, built_in_score, load_engine
from yolotiny.predicting.query import Query
from yolotiny.predicting.results.files import ResultFiles
from yolotiny.predicting.results.folder import Earlier, ResultFolder, Rows
from yolotiny.predicting.results.formats import ResultFormat, Row, error_row
from yolotiny.predicting.sources import InputSource, find_sources, parse_shard, shard_of
from yolotiny.predicting.tally import Tally
from yolotiny.predicting.video.frames import DamagedFramesError, Frame
from yolotiny.predicting.video.live import LiveVideo
from yolotiny.predicting.video.opening import StillImage, Video, detect_frames, open_video
from yolotiny.predicting.video.writing import recording
from yolotiny.support.extras import require
from yolotiny.support.images import LoadedImage
from yolotiny.support.overlap import batches
from yolotiny.support.progress import track

# Thresholds for each class are float32.
_ROUNDING = 1e-6
# A task takes a kilobyte, and a job may have millions of images.
_TASKS_AT_ONCE = 5000


@dataclass
class Job:
    """What to detect in, and where the results go."""

    model: Runnable
    query: Query
    sources: list[InputSource]
    tally: Tally
    folder: ResultFolder | None = None
    earlier: Earlier = field(default_factory=Earlier)
    failures: int = 0

    @classmethod
    @contextmanager
    def planned(
        cls,
        model: Runnable,
        query: Query,
        given: Sequence[str],
        out: str | None,
        formats: Sequence[str],
        shard: str | None,
        *,
        resume: bool,
        overwrite: bool,
    ) -> Iterator["Job"]:
        """Find the sources, lock the folder, and leave out the sources of other shards and those that are done."""
        if out is None and (formats or resume):
            raise YolotinyError("--format and --resume need a folder for the results. Add --out DIR.")
        chosen = frozenset(ResultFormat.parse_all("--format", formats) or [ResultFormat.IMAGES])
        if ResultFormat.PARQUET in chosen:
            require("pyarrow", "Parquet")
        if query.rules.lowest_score(query.settings) < (built_in := built_in_score(model)) - _ROUNDING:
            log.warning("%s drops boxes at or below %g in its graph, so none that low is shown.", model.path, built_in)
        tally = Tally()
        job = cls(model, query, find_sources(given, out, tally), tally)
        stem = "detections"
        if shard is not None:
            index, count = parse_shard(shard)
            job._keep(lambda source: shard_of(source, count) == index, "of other shards")
            stem = f"detections-{index}-of-{count}"
        if not out:
            yield job
            return
        opened = ResultFolder.opened(
            Path(out), stem, chosen, job.sources, model, query, resume=resume, overwrite=overwrite
        )
        with opened as job.folder:
            if resume:
                job.earlier = job.folder.earlier()
                job.failures = job.earlier.failures
                job._keep(lambda source: os.path.abspath(source.label) not in job.earlier.done, "done before --resume")
                log.info("Resuming: %d sources are done, and %d are left.", len(job.earlier.done), len(job.sources))
            yield job

    def _keep(self, is_wanted: Callable[[InputSource], bool], why_not: str) -> None:
        wanted = list(filter(is_wanted, self.sources))
        self.tally.skip("source", why_not, len(self.sources) - len(wanted))
        self.sources = wanted

    @property
    def files(self) -> ResultFiles | None:
        return self.folder.files if self.folder else None

    @property
    def formats(self) -> frozenset[ResultFormat]:
        return self.files.formats if self.files else frozenset()

    def record(self, rows: Rows) -> Rows:
        """Pass the rows on, counting them and writing the results."""
        total = len(self.sources) if all(source.is_image for source in self.sources) else None
        recorded = self.folder.record(rows) if self.folder else rows
        with closing(recorded):
            for row in track(recorded, "Predicting", total):
                if "error" in row:
                    self.failures += 1
                    self.tally.skip("source", "that could not be read in full", example=row["source"])
                elif "frame" in row:
                    self.tally.frames += 1
                else:
                    self.tally.images += 1
                yield row


def row_task(
    engine: BoxEngine, source: InputSource, path: str, files: ResultFiles | None = None
) -> Task[Detections, Row]:
    """Return the task that makes a row of the image at `path`. One that cannot be read gives a row with the error."""

    def done(image: LoadedImage, found: Detections) -> Row:
        if files:
            # `auto` may have chosen to decode at a fraction, but what is saved keeps its size unless the user asked.
            files.save_pixels(source, found, path if engine.runs_on.precision.reduced else image.pixels)
        return {"source": source.label, **found.to_json()}

    return Task(path, done, lambda error: error_row(source.label, str(error).replace(path, source.label)))


def _frame_rows(job: Job, engine: BoxEngine, source: InputSource, video: Video, most: int | None, every: int) -> Rows:
    start = job.earlier.frames.get(os.path.abspath(source.label), 0)
    is_live = isinstance(video, LiveVideo)
    drawn = ResultFormat.IMAGES in job.formats
    problems: list[YolotinyError] = []

    def due_frames() -> Iterator[Frame]:
        expected = 0
        try:
            for frame in itertools.islice(frames, most):
                job.tally.skip("frame", f"for --every {every}", frame.number and every - 1)
                job.tally.skip("frame", "that came while the model was busy", frame.number - expected)
                expected = frame.number + every
                if is_live:
                    yield replace(frame, number=start + frame.number)
                    continue
                job.tally.skip("frame", "done before --resume", frame.number < start)
                # A video file cannot be appended to, so drawing starts over; only the rows are skipped.
                if drawn or frame.number >= start:
                    yield frame
        except YolotinyError as error:
            job.tally.skip(
                "frame", "that could not be decoded", error.count if isinstance(error, DamagedFramesError) else 0
            )
            problems.append(error)

    def writing() -> AbstractContextManager[Path]:
        assert job.files is not None
        # A camera cannot be read again, so the recording from before --resume stays.
        return job.files.ledger.writing(
            f"{source.name}-from-{start:06}.mp4" if is_live and start else f"{source.name}.mp4"
        )

    with (
        closing(video.frames(every)) as frames,
        recording(writing, video.frame_rate / every) as file,
        closing(detect_frames(engine, job.query, video, due_frames())) as results,
    ):
        for found in results:
            assert found.image is not None and found.frame is not None and found.time is not None
            if drawn:
                file.add(found.plot(found.image), found.time)
            if found.frame >= start:
                if job.files:
                    job.files.save_pixels(source, found, found.image)
                yield {"source": source.label, **found.to_json()}
    yield from (error_row(source.label, str(problem)) for problem in problems)


def _video_rows(job: Job, engine: BoxEngine, source: InputSource, most: int | None, every: int) -> Rows:
    """Yield the rows of a video, or of whatever is at a URL."""
    with ExitStack() as stack:
        try:
            video = stack.enter_context(open_video(source.label if source.live is None else source.live))
        except YolotinyError as error:
            yield error_row(source.label, str(error))
            return
        if isinstance(video, StillImage):
            found = job.query.detect(engine, LoadedImage.of(video.pixels))
            if job.files:
                job.files.save_pixels(source, found, video.pixels)
            yield {"source": source.label, **found.to_json()}
        else:
            yield from _frame_rows(job, engine, source, video, most, every)


def local_rows(job: Job, choices: EngineChoices, most_frames: int | None, every: int) -> Rows:
    """Yield a row for each image and frame, computed on this machine."""
    engine = load_engine(job.model, choices)
    log.info("Using %s on %s in %s.", engine.runs_on.backend, engine.runs_on.device, engine.runs_on.precision)
    for is_image, group in itertools.groupby(job.sources, lambda source: source.is_image):
        if is_image:
            for part in batches(group, _TASKS_AT_ONCE):
                tasks = [row_task(engine, source, source.label, job.files) for source in part]
                yield from job.query.work_through(engine, tasks)
        else:
            for source in group:
                yield from _video_rows(job, engine, source, most_frames, every)

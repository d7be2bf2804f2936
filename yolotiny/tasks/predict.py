"""Compute a row for each image and frame of a `predict` job."""

import itertools

from yolotiny.concurrency.overlap import batches
from yolotiny.errors import log
from yolotiny.images.loading import LoadedImage
from yolotiny.predicting.detections import Detections
from yolotiny.predicting.engine import Engine
from yolotiny.predicting.job import Job
from yolotiny.predicting.opening import EngineChoices, open_engine
from yolotiny.predicting.results.folder import Rows
from yolotiny.predicting.results.formats import Row, error_row
from yolotiny.predicting.results.result_files import ResultFiles
from yolotiny.predicting.sources import InputSource
from yolotiny.predicting.video.rows import VideoRows
from yolotiny.predicting.work import Task

# A task takes a kilobyte, and a job may have millions of images.
_TASKS_AT_ONCE = 5000


def row_task(engine: Engine, source: InputSource, path: str, files: ResultFiles | None = None) -> Task[Detections, Row]:
    """Return the task that makes a row of the image at `path`. One that cannot be read gives a row with the error."""

    def done(image: LoadedImage, found: Detections) -> Row:
        if files:
            # `auto` may have chosen to decode at a fraction, but what is saved keeps its size unless the user asked.
            files.save_pixels(source, found, path if engine.plan.precision.reduced else image.pixels)
        return {"source": source.label, **found.to_json()}

    return Task(path, done, lambda error: error_row(source.label, str(error).replace(path, source.label)))


def local_rows(job: Job, choices: EngineChoices, most_frames: int | None, every: int) -> Rows:
    """Yield a row for each image and frame, computed on this machine. Live sources come last, as they have no end."""
    engine = open_engine(job.model, choices)
    log.info("Using %s on %s in %s.", engine.plan.backend, engine.plan.device, engine.plan.precision)
    videos = VideoRows(job, engine, most_frames, every)
    for is_image, group in itertools.groupby(job.sources, lambda source: source.is_image):
        if is_image:
            for part in batches(group, _TASKS_AT_ONCE):
                tasks = [row_task(engine, source, source.label, job.files) for source in part]
                yield from job.query.work_through(engine, tasks)
        else:
            for source in group:
                yield from videos.unless_live(source)
    yield from videos.of_live_sources()

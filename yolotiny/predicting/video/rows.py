"""The rows of a `predict` job's videos: each file in its turn, and then all live sources together."""

import itertools
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path

from yolotiny.errors import YolotinyError
from yolotiny.images.loading import LoadedImage
from yolotiny.predicting.detections import Detections
from yolotiny.predicting.engine import Engine
from yolotiny.predicting.job import Job
from yolotiny.predicting.results.folder import Rows
from yolotiny.predicting.results.formats import ResultFormat, Row, error_row
from yolotiny.predicting.sources import InputSource, source_key
from yolotiny.predicting.video.frames import DamagedFramesError, Frame
from yolotiny.predicting.video.live import LiveVideo, newest_frames
from yolotiny.predicting.video.opening import StillImage, detect_frames, frame_task, open_video
from yolotiny.predicting.video.video_file import VideoFile
from yolotiny.predicting.video.writing import recording


class _Clip:
    """One source's frames: their count, their files, and their recording, which ends with `stack`."""

    def __init__(
        self, job: Job, source: InputSource, video: VideoFile | LiveVideo, every: int, stack: ExitStack
    ) -> None:
        self._job = job
        self._source = source
        self._every = every
        self._expected = 0
        self.is_drawn = ResultFormat.IMAGES in job.formats
        # The first frame that --resume has no row for.
        self.start = job.earlier.frames.get(source_key(source.label), 0)
        # A camera cannot be read again, so the recording from before --resume stays.
        is_continued = isinstance(video, LiveVideo) and self.start
        self._name = f"{source.name}-from-{self.start:06}.mp4" if is_continued else f"{source.name}.mp4"
        self._recording = stack.enter_context(recording(self._writing, video.frame_rate / every))

    def _writing(self) -> AbstractContextManager[Path]:
        assert self._job.files is not None
        return self._job.files.ledger.writing(self._name)

    def count_skipped_before(self, frame: Frame) -> None:
        tally = self._job.tally
        tally.skip("frame", f"for --every {self._every}", frame.number and self._every - 1)
        tally.skip("frame", "that came while the model was busy", frame.number - self._expected)
        self._expected = frame.number + self._every

    def rows(self, found: Detections) -> Iterator[Row]:
        """Save a frame's results, and yield its row unless it has one from before --resume."""
        assert found.image is not None and found.frame is not None and found.time is not None
        if self.is_drawn:
            self._recording.add(found.plot(found.image), found.time)
        if found.frame >= self.start:
            if self._job.files:
                self._job.files.save_pixels(self._source, found, found.image)
            yield {"source": self._source.label, **found.to_json()}


@dataclass
class VideoRows:
    """Detects in every Nth frame of each video, and in `most` at the most."""

    job: Job
    engine: Engine
    most: int | None
    every: int
    _live: dict[LiveVideo, InputSource] = field(default_factory=dict)

    def _of_file(self, source: InputSource, video: VideoFile) -> Rows:
        tally = self.job.tally
        problems: list[YolotinyError] = []

        def due_frames() -> Iterator[Frame]:
            try:
                for frame in itertools.islice(frames, self.most):
                    clip.count_skipped_before(frame)
                    tally.skip("frame", "done before --resume", frame.number < clip.start)
                    # A video file cannot be appended to, so drawing starts over; only the rows are skipped.
                    if clip.is_drawn or frame.number >= clip.start:
                        yield frame
            except YolotinyError as error:
                lost = error.count if isinstance(error, DamagedFramesError) else 0
                tally.skip("frame", "that could not be decoded", lost)
                problems.append(error)

        with closing(video.frames(self.every)) as frames, ExitStack() as stack:
            clip = _Clip(self.job, source, video, self.every, stack)
            for found in stack.enter_context(closing(detect_frames(self.engine, self.job.query, video, due_frames()))):
                yield from clip.rows(found)
        yield from (error_row(source.label, str(problem)) for problem in problems)

    def _of_still(self, source: InputSource, image: StillImage) -> Row:
        found = self.job.query.detect(self.engine, LoadedImage.of(image.pixels))
        if self.job.files:
            self.job.files.save_pixels(source, found, image.pixels)
        return {"source": source.label, **found.to_json()}

    def unless_live(self, source: InputSource) -> Rows:
        """Yield the rows of a video, or of whatever is at a URL. A live source is kept for `of_live_sources`."""
        with ExitStack() as stack:
            try:
                video = stack.enter_context(
                    open_video(source.label if source.live is None else source.live, source.label)
                )
            except YolotinyError as error:
                yield error_row(source.label, str(error))
                return
            if isinstance(video, LiveVideo):
                self._live[video] = source
            elif isinstance(video, StillImage):
                yield self._of_still(source, video)
            else:
                yield from self._of_file(source, video)

    def of_live_sources(self) -> Rows:
        """Yield the rows of all live sources, which take turns. One that ends gets an error row, and the rest go on."""
        clips: dict[LiveVideo, _Clip] = {}
        # The recordings are finished before the readers are waited for, which may be stalled.
        with closing(newest_frames(list(self._live), self.every, self.most)) as turns, ExitStack() as stack:
            for video, frame in turns:
                source = self._live[video]
                if isinstance(frame, YolotinyError):
                    yield error_row(source.label, str(frame))
                    continue
                if not clips and self.job.folder:
                    self.job.folder.go_live()
                if video not in clips:
                    clips[video] = _Clip(self.job, source, video, self.every, stack)
                clip = clips[video]
                clip.count_skipped_before(frame)
                numbered = frame._replace(number=clip.start + frame.number)
                (found,) = self.job.query.one_by_one(self.engine, [frame_task(numbered)])
                yield from clip.rows(found)

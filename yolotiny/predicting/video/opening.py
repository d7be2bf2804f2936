"""Open any source of video, and detect in its frames."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from yolotiny.errors import YolotinyError
from yolotiny.files.disk import PathLike
from yolotiny.images.loading import LoadedImage, load_image
from yolotiny.predicting.detections import Detections
from yolotiny.predicting.engine import Engine
from yolotiny.predicting.query import Query
from yolotiny.predicting.video.containers import is_video_file
from yolotiny.predicting.video.frames import Frame
from yolotiny.predicting.video.live import LiveVideo, live_address, live_label
from yolotiny.predicting.video.video_file import VideoFile
from yolotiny.predicting.work import Task


class StillImage:
    """An image that was at a URL, as a video of one frame."""

    frame_rate = 1.0

    def __init__(self, path: Path, label: str) -> None:
        try:
            self.pixels = load_image(path)
        except YolotinyError as error:
            raise YolotinyError(str(error).replace(str(path), label)) from None

    def frames(self, every: int) -> Generator[Frame, None, None]:
        yield Frame(0, 0.0, self.pixels)


Video = VideoFile | LiveVideo | StillImage


@contextmanager
def open_video(source: PathLike | int, label: str | None = None) -> Iterator[Video]:
    """Open a video file, a camera by its number, as `camera:N` or as `/dev/videoN`, or whatever is at a URL.

    A live source is not connected to yet.
    """
    address = live_address(source)
    if address is None:
        assert not isinstance(source, int)
        yield VideoFile(source)
        return
    # Importing urllib would delay every other run.
    from yolotiny.predicting.video.downloading import downloaded

    label = label or live_label(address)
    with downloaded(address) as path:
        if path is None:
            yield LiveVideo(address, label)
        else:
            yield (VideoFile if is_video_file(path) else StillImage)(path, label)


def frame_task(frame: Frame) -> Task[Detections, Detections]:
    def stamped(_: LoadedImage, found: Detections) -> Detections:
        return replace(found, frame=frame.number, time=frame.time, image=frame.pixels)

    return Task(frame.pixels, stamped)


def detect_frames(
    engine: Engine, query: Query, video: Video, frames: Iterable[Frame]
) -> Generator[Detections, None, None]:
    """Detect in a video's frames. Those of a live one go one at a time, since reading ahead would mean lagging."""
    run = query.work_through if isinstance(video, VideoFile) else query.one_by_one
    return run(engine, map(frame_task, frames))

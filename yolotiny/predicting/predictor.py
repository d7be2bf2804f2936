"""The Predictor."""

import os
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace

import numpy as np
from typing_extensions import Self

from yolotiny.arguments import checks_arguments
from yolotiny.errors import YolotinyError, at_least, log
from yolotiny.files.disk import PathLike
from yolotiny.images.loading import ImageLike, rgb_as_bgr
from yolotiny.predicting.detections import Detections
from yolotiny.predicting.engine import Engine
from yolotiny.predicting.opening import EngineChoices, Runnable, open_engine, open_runnable
from yolotiny.predicting.query import Query
from yolotiny.predicting.sources import find_sources
from yolotiny.predicting.tally import Tally
from yolotiny.predicting.video.live import LiveVideo
from yolotiny.predicting.video.opening import detect_frames, open_video
from yolotiny.predicting.work import Task
from yolotiny.runtimes.session import joined_batch
from yolotiny.spec.class_names import ClassesLike, ClassScoresLike
from yolotiny.spec.preprocessing import Channels

# The processes in which a model has been opened. A runtime's threads and locks do not survive a fork.
_OPENED_IN: set[int] = set()


def _images_in(folder: PathLike) -> list[ImageLike]:
    """List a folder's images as `predict` does, and warn of what is left out."""
    tally = Tally()
    # With its separator, a folder named `demo` is not taken for the built-in one.
    sources = find_sources([os.path.join(folder, "")], None, tally)
    if tally.skipped:
        log.warning("In %s, skipped %s.", folder, tally.skipped)
    return [source.label for source in sources]


def _many(images: Iterable[ImageLike] | PathLike) -> Iterable[ImageLike]:
    if isinstance(images, str | os.PathLike):
        if os.path.isdir(images):
            return _images_in(images)
        raise YolotinyError(
            f"{images} is not a folder. Give a folder, or a list or an iterator of images. "
            "For one image, call the predictor itself."
        )
    is_single = isinstance(images, bytes) or (isinstance(images, np.ndarray) and images.ndim < 4)
    if is_single or not isinstance(images, Iterable):
        raise YolotinyError(
            "A folder, or a list or an iterator of images is expected. For one image, call the predictor itself."
        )
    return images


def _with_source(image: ImageLike, found: Detections) -> Detections:
    return replace(found, source=os.fspath(image)) if isinstance(image, str | os.PathLike) else found


def _refuse_after_fork() -> None:
    if _OPENED_IN - {os.getpid()}:
        raise YolotinyError(
            "This process was forked from one that had already opened a Predictor, and inference runtimes can hang "
            'after a fork. Start workers with multiprocessing.get_context("spawn"), or for a data loader with '
            'multiprocessing_context="spawn"; a Predictor can be pickled and passed to them.'
        )


class Predictor:
    """Detect objects with a bundle, its `model.onnx` alone, or an export folder. Threads may share a Predictor.

    An image is a path, encoded bytes, a PIL image or a uint8 array. Arrays are BGR, as OpenCV's are. With
    `channels="rgb"` they are RGB, as those of PIL, scikit-image and PyAV are. Thresholds default to the bundle's.
    With `reduced_decode`, a JPEG of about twice the input size or more is decoded at a fraction of its own: faster,
    with slightly different pixels.

    Every way of detecting takes these too:
    - `classes`: report only these, by name or number.
    - `class_score`: a confidence threshold of its own for some classes, such as {"person": 0.6}.
    - `agnostic`: let boxes of different classes suppress each other.
    - `tile`: cut the image into overlapping tiles of this many pixels, to find small objects in it.
    """

    @checks_arguments
    def __init__(
        self,
        bundle: PathLike,
        backend: str = "auto",
        device: str | int = "auto",
        precision: str = "auto",
        threads: int | None = None,
        *,
        reduced_decode: bool = False,
        channels: str = "bgr",
    ) -> None:
        self._takes_rgb = Channels.parse("channels", channels) is Channels.RGB
        self._choices = EngineChoices(backend, device, precision, threads, reduced_decode)
        self._model = open_runnable(bundle)
        self._path = self._model.path.absolute()
        self._opened: Engine | None = self._open(self._model)
        self._plan = self._opened.plan
        self._closed = False

    def _open(self, model: Runnable) -> Engine:
        _refuse_after_fork()
        _OPENED_IN.add(os.getpid())
        return open_engine(replace(model, path=self._path), self._choices, expects_many=True)

    @property
    def _engine(self) -> Engine:
        _refuse_after_fork()
        if self._closed:
            raise YolotinyError("This Predictor is closed. Make a new one.")
        if self._opened is None:
            model = open_runnable(self._path)
            if model.sha256 != self._model.sha256:
                raise YolotinyError(f"{self._path} has changed since this Predictor was pickled. Make a new one.")
            self._opened = self._open(model)
            self._plan = self._opened.plan
        return self._opened

    def _as_bgr(self, image: ImageLike) -> ImageLike:
        return rgb_as_bgr(image) if self._takes_rgb and isinstance(image, np.ndarray) else image

    def _task(self, image: ImageLike) -> Task[Detections, Detections]:
        return Task(self._as_bgr(image), lambda _, found: _with_source(image, found))

    def _tasks(self, images: Iterable[ImageLike] | PathLike) -> Iterable[Task[Detections, Detections]]:
        """Return a list of tasks for a list, which an engine may read ahead in, and else a lazy iterator."""
        images = _many(images)
        if isinstance(images, list | tuple):
            # RGB arrays are converted one at a time, or all would be held twice.
            return map(self._task, images) if self._takes_rgb else list(map(self._task, images))
        # The source may refill an array as soon as it is asked for the next one.
        return (self._task(image.copy() if isinstance(image, np.ndarray) else image) for image in images)

    def close(self) -> None:
        """Let go of the model and its memory. Closing twice does no harm."""
        self._closed = True
        self._opened = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, object]:
        # The copy opens the bundle again at its first use. A pool would hang on an error raised while unpickling.
        return {**vars(self), "_opened": None}

    @property
    def backend(self) -> str:
        """The library that runs the network."""
        return self._plan.backend.value

    @property
    def device(self) -> str:
        """The CPU or the GPU that it runs on."""
        return str(self._plan.device)

    @property
    def precision(self) -> str:
        """The number format that it runs in, such as fp32 or int8."""
        return str(self._plan.precision)

    @property
    def labels(self) -> tuple[str, ...]:
        """The names of the classes, by class id."""
        return self._model.spec.labels

    @property
    def size(self) -> tuple[int, int]:
        """The network's input width and height."""
        return self._model.spec.size

    def __repr__(self) -> str:
        choices = f"backend={self.backend!r}, device={self.device!r}, precision={self.precision!r}"
        return f"Predictor({str(self._model.path)!r}, {choices})"

    @checks_arguments
    def __call__(
        self,
        image: ImageLike,
        score: float | None = None,
        nms: float | None = None,
        max_boxes: int | None = None,
        *,
        classes: ClassesLike | None = None,
        class_score: ClassScoresLike | None = None,
        agnostic: bool = False,
        tile: int | None = None,
    ) -> Detections:
        """Return the detections of one image."""
        engine = self._engine
        query = Query.of(engine.spec, score, nms, max_boxes, classes, class_score, agnostic, tile)
        return _with_source(image, query.detect(engine, query.load(engine, self._as_bgr(image))))

    @checks_arguments
    def batch(
        self,
        images: Iterable[ImageLike] | PathLike,
        score: float | None = None,
        nms: float | None = None,
        max_boxes: int | None = None,
        *,
        classes: ClassesLike | None = None,
        class_score: ClassScoresLike | None = None,
        agnostic: bool = False,
        tile: int | None = None,
    ) -> list[Detections]:
        """Return the detections of each image of a list or a folder, in order."""
        engine = self._engine
        query = Query.of(engine.spec, score, nms, max_boxes, classes, class_score, agnostic, tile)
        return list(query.work_through(engine, list(self._tasks(images))))

    @checks_arguments
    def stream(
        self,
        images: Iterable[ImageLike] | PathLike,
        score: float | None = None,
        nms: float | None = None,
        max_boxes: int | None = None,
        *,
        classes: ClassesLike | None = None,
        class_score: ClassScoresLike | None = None,
        agnostic: bool = False,
        tile: int | None = None,
    ) -> Iterator[Detections]:
        """Yield the detections of each image of a list, an iterator or a folder: in order, with every core busy.

        A folder is read at any depth, sorted by path. A bad image raises in its turn.
        """
        engine = self._engine
        query = Query.of(engine.spec, score, nms, max_boxes, classes, class_score, agnostic, tile)
        return query.work_through(engine, self._tasks(images))

    @checks_arguments
    def video(
        self,
        source: PathLike | int,
        every: int = 1,
        *,
        score: float | None = None,
        nms: float | None = None,
        max_boxes: int | None = None,
        classes: ClassesLike | None = None,
        class_score: ClassScoresLike | None = None,
        agnostic: bool = False,
        tile: int | None = None,
    ) -> Generator[Detections, None, None]:
        """Yield the detections of every Nth frame, each with its `frame` number, its `time` and its `image`.

        `source` is a file, a camera's number, or a URL. A camera or a stream is read live: frames that
        arrive while you are busy are dropped, and a break is bridged by reconnecting.
        """
        engine = self._engine
        query = Query.of(engine.spec, score, nms, max_boxes, classes, class_score, agnostic, tile)
        at_least("every", every, 1)
        # A source that cannot be opened raises now, and not at the first frame.
        opened = ExitStack()
        video = opened.enter_context(open_video(source))
        if isinstance(video, LiveVideo):
            video.connect()

        def results() -> Generator[Detections, None, None]:
            with (
                opened,
                closing(video.frames(every)) as frames,
                closing(detect_frames(engine, query, video, frames)) as found,
            ):
                for one in found:
                    assert one.image is not None
                    yield replace(one, image=rgb_as_bgr(one.image), channels="rgb") if self._takes_rgb else one

        return results()

    def raw(self, nchw: np.ndarray) -> list[np.ndarray]:
        """Return the raw heads, coarsest first, for normalised float input of shape [N, C, H, W].

        A model that decodes in its graph gives its own outputs, such as `boxes` and `scores`.
        """
        spec = self._engine.spec
        planes = spec.preprocessing.planes
        try:
            array = np.asarray(nchw)
        except ValueError:
            array = np.asarray(nchw, object)
        if array.dtype.kind != "f" or array.ndim != 4 or array.shape[1] != planes or not len(array):
            raise YolotinyError(
                f"raw() got {array.dtype} {list(array.shape)}. Give normalised floats of shape [N, {planes}, H, W]."
            )
        spec.check_size(array.shape[3], array.shape[2])
        runs = self._engine.next_session().run_each(np.ascontiguousarray(array, np.float32))
        if len({tuple(map(np.shape, run.values())) for run in runs}) > 1:
            raise YolotinyError("This model puts out other shapes for each image. Give raw() one image at a time.")
        outputs = runs[0] if len(runs) == 1 else joined_batch(runs)
        return spec.heads.raw(outputs) if spec.heads else list(outputs.values())


def loaded_by(predictor: Predictor) -> tuple[Runnable, Engine]:
    """Return a Predictor's model and its engine, which are no part of its public surface."""
    return replace(predictor._model, path=predictor._path), predictor._engine

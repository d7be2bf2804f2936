"""The Predictor."""

import os
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import replace

import numpy as np
from typing_extensions import Self

from yolotiny.bundle.bundle import Bundle, open_bundle
from yolotiny.errors import YolotinyError, at_least
from yolotiny.model.class_names import ClassesLike, ClassScoresLike
from yolotiny.predicting.detections import Detections
from yolotiny.predicting.engine import Engine, EngineChoices
from yolotiny.predicting.query import Query
from yolotiny.predicting.video import detect_frames, open_video
from yolotiny.support.files import PathLike
from yolotiny.support.images import ImageLike

# The processes in which a model has been opened. A runtime's threads and locks do not survive a fork.
_OPENED_IN: set[int] = set()


def _many(images: Iterable[ImageLike]) -> Iterable[ImageLike]:
    single = isinstance(images, str | bytes | os.PathLike) or (isinstance(images, np.ndarray) and images.ndim < 4)
    if single or not isinstance(images, Iterable):
        raise YolotinyError("A list or an iterator of images is expected. For one image, call the predictor itself.")
    return images


def _refuse_after_fork() -> None:
    if _OPENED_IN - {os.getpid()}:
        raise YolotinyError(
            "This process was forked from one that had already opened a Predictor, and inference runtimes can hang "
            'after a fork. Start workers with multiprocessing.get_context("spawn"), or for a data loader with '
            'multiprocessing_context="spawn"; a Predictor can be pickled and passed to them.'
        )


class Predictor:
    """Detect objects with a bundle, or with its `model.onnx` alone. One Predictor may be shared between threads.

    An image is a path, encoded bytes, a PIL image or a BGR uint8 array. Thresholds default to the bundle's.
    With `reduced_decode`, a JPEG of about twice the input size or more is decoded at a fraction of its own: faster,
    with slightly different pixels.

    Every way of detecting takes these too:
    - `classes`: report only these, by name or number.
    - `class_score`: a score of its own for some classes, such as {"person": 0.6}.
    - `agnostic`: let boxes of different classes suppress each other.
    - `tile`: cut the picture into overlapping tiles of this many pixels, to find small objects in it.
    """

    def __init__(
        self,
        bundle: PathLike,
        backend: str = "auto",
        device: str | int = "auto",
        precision: str = "auto",
        threads: int | None = None,
        *,
        reduced_decode: bool = False,
    ) -> None:
        self._choices = EngineChoices(backend, device, precision, threads, reduced_decode)
        self._bundle = open_bundle(bundle)
        self._path = self._bundle.path.absolute()
        self._opened: Engine | None = self._open(self._bundle)
        self._plan = self._opened.plan
        self._closed = False

    def _open(self, bundle: Bundle) -> Engine:
        _refuse_after_fork()
        _OPENED_IN.add(os.getpid())
        return Engine(replace(bundle, path=self._path), self._choices, expects_many=True)

    @property
    def _engine(self) -> Engine:
        _refuse_after_fork()
        if self._closed:
            raise YolotinyError("This Predictor is closed. Make a new one.")
        if self._opened is None:
            bundle = open_bundle(self._path)
            if bundle.sha256 != self._bundle.sha256:
                raise YolotinyError(f"{self._path} has changed since this Predictor was pickled. Make a new one.")
            self._opened = self._open(bundle)
            self._plan = self._opened.plan
        return self._opened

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
        return self._plan.backend.value

    @property
    def device(self) -> str:
        return str(self._plan.device)

    @property
    def precision(self) -> str:
        return str(self._plan.precision)

    @property
    def labels(self) -> tuple[str, ...]:
        return self._bundle.settings.labels

    @property
    def size(self) -> tuple[int, int]:
        """The network's input width and height."""
        return self._bundle.settings.size

    def __repr__(self) -> str:
        choices = f"backend={self.backend!r}, device={self.device!r}, precision={self.precision!r}"
        return f"Predictor({str(self._bundle.path)!r}, {choices})"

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
        query = Query.of(engine.settings, score, nms, max_boxes, classes, class_score, agnostic, tile)
        return query.detect(engine, query.load(engine, image))

    def batch(
        self,
        images: Iterable[ImageLike],
        score: float | None = None,
        nms: float | None = None,
        max_boxes: int | None = None,
        *,
        classes: ClassesLike | None = None,
        class_score: ClassScoresLike | None = None,
        agnostic: bool = False,
        tile: int | None = None,
    ) -> list[Detections]:
        """Return the detections of each image, in order."""
        engine = self._engine
        query = Query.of(engine.settings, score, nms, max_boxes, classes, class_score, agnostic, tile)
        listed = list(_many(images))
        if len(listed) == 1:
            return [query.detect(engine, query.load(engine, listed[0]))]
        return list(self._stream(listed, query))

    def _stream(self, images: Iterable[ImageLike], query: Query) -> Iterator[Detections]:
        engine = self._engine
        if query.tile:
            return (query.detect(engine, query.load(engine, image)) for image in images)
        return engine.stream(images, query.settings, query.rules)

    def stream(
        self,
        images: Iterable[ImageLike],
        score: float | None = None,
        nms: float | None = None,
        max_boxes: int | None = None,
        *,
        classes: ClassesLike | None = None,
        class_score: ClassScoresLike | None = None,
        agnostic: bool = False,
        tile: int | None = None,
    ) -> Iterator[Detections]:
        """Yield detections lazily and in order, with every core busy. A bad image raises in its turn."""
        query = Query.of(self._engine.settings, score, nms, max_boxes, classes, class_score, agnostic, tile)
        if isinstance(images, list | tuple):
            return self._stream(images, query)
        # The source may refill an array as soon as it is asked for the next one.
        owned = (image.copy() if isinstance(image, np.ndarray) else image for image in _many(images))
        return self._stream(owned, query)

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

        `source` is a file, a camera's number, or a stream's URL. A camera or a stream is read live: frames that
        arrive while you are busy are dropped, and a break is bridged by reconnecting.
        """
        engine = self._engine
        query = Query.of(engine.settings, score, nms, max_boxes, classes, class_score, agnostic, tile)
        at_least("every", every, 1)
        video = open_video(source)

        def results() -> Generator[Detections, None, None]:
            with closing(video.frames(every)) as frames, closing(detect_frames(engine, query, video, frames)) as found:
                yield from found

        return results()

    def raw(self, nchw: np.ndarray) -> list[np.ndarray]:
        """Return the raw heads, coarsest first, for normalised float input of shape [N, C, H, W]."""
        network = self._engine.settings.network
        array = np.asarray(nchw)
        if array.dtype.kind != "f" or array.ndim != 4 or array.shape[1] != network.planes or not len(array):
            raise YolotinyError(
                f"raw() got {array.dtype} {list(array.shape)}. "
                f"Give normalised floats of shape [N, {network.planes}, H, W]."
            )
        network.check_size(array.shape[3], array.shape[2])
        return self._engine.next_backend().raw(np.ascontiguousarray(array, np.float32))

"""The Predictor."""

import os
from collections.abc import Iterable, Iterator

import numpy as np

from yolotiny.bundle.bundle import open_bundle
from yolotiny.errors import YolotinyError
from yolotiny.predicting.detections import Detections
from yolotiny.predicting.engine import Engine, EngineChoices
from yolotiny.support.files import PathLike
from yolotiny.support.images import ImageLike


def _many(images: Iterable[ImageLike]) -> Iterable[ImageLike]:
    single = isinstance(images, str | bytes | os.PathLike) or (isinstance(images, np.ndarray) and images.ndim < 4)
    if single or not isinstance(images, Iterable):
        raise YolotinyError("A list or an iterator of images is expected. For one image, call the predictor itself.")
    return images


class Predictor:
    """Detect objects with a bundle, or with its `model.onnx` alone. One Predictor may be shared between threads.

    An image is a path, encoded bytes, a PIL image or a BGR uint8 array. Thresholds default to the bundle's.
    With `reduced_decode`, a JPEG at least twice the input size is decoded at a fraction of its own: faster,
    with slightly different pixels.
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
        self._engine = Engine(open_bundle(bundle), EngineChoices(backend, device, precision, threads, reduced_decode))

    @property
    def backend(self) -> str:
        return self._engine.plan.backend

    @property
    def device(self) -> str:
        return self._engine.plan.device

    @property
    def precision(self) -> str:
        return self._engine.plan.precision

    @property
    def labels(self) -> tuple[str, ...]:
        return self._engine.settings.labels

    @property
    def size(self) -> tuple[int, int]:
        """The network's input width and height."""
        return self._engine.settings.size

    def __repr__(self) -> str:
        choices = f"backend={self.backend!r}, device={self.device!r}, precision={self.precision!r}"
        return f"Predictor({str(self._engine.bundle.path)!r}, {choices})"

    def __call__(
        self, image: ImageLike, score: float | None = None, nms: float | None = None, max_boxes: int | None = None
    ) -> Detections:
        engine = self._engine
        return engine.detect(engine.load(image), engine.settings.with_thresholds(score, nms, max_boxes))

    def batch(
        self,
        images: Iterable[ImageLike],
        score: float | None = None,
        nms: float | None = None,
        max_boxes: int | None = None,
    ) -> list[Detections]:
        """Return the detections of each image, in order."""
        engine = self._engine
        images = list(_many(images))
        if engine.plan.gpus or len(images) == 1:
            return engine.detect_stacked(images, engine.settings.with_thresholds(score, nms, max_boxes))
        # On a CPU, an image for each core is faster than a stacked tensor.
        return list(self.stream(images, score, nms, max_boxes))

    def stream(
        self,
        images: Iterable[ImageLike],
        score: float | None = None,
        nms: float | None = None,
        max_boxes: int | None = None,
    ) -> Iterator[Detections]:
        """Yield detections lazily and in order, with every core busy. A bad image raises in its turn."""
        settings = self._engine.settings.with_thresholds(score, nms, max_boxes)
        # The source may refill an array as soon as it is asked for the next one.
        owned = (image.copy() if isinstance(image, np.ndarray) else image for image in _many(images))
        return self._engine.stream(owned, settings)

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

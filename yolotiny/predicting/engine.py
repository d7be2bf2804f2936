"""A loaded model and the steps from a picture to its detections, which the Predictor and the commands share."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from yolotiny.backends.backend import Backend
from yolotiny.backends.selection import TRIM, model_file, select
from yolotiny.bundle.bundle import Bundle
from yolotiny.bundle.manifest import ONNX_MODEL, PADDLE_PARAMETERS
from yolotiny.errors import at_least
from yolotiny.model.preprocessing import Placement
from yolotiny.model.settings import Settings
from yolotiny.predicting.decoding import detect
from yolotiny.predicting.detections import Detections
from yolotiny.support.images import ImageLike, Picture, load_picture
from yolotiny.support.machine import usable_cores
from yolotiny.support.overlap import ordered_map

_GPU_BATCH = 16


@dataclass(frozen=True)
class EngineChoices:
    backend: str = "auto"
    device: str | int = "auto"
    precision: str = "auto"
    threads: int | None = None
    reduced_decode: bool = False


class Engine:
    def __init__(self, bundle: Bundle, choices: EngineChoices) -> None:
        self.bundle = bundle.require_sealed()
        self.settings = bundle.manifest.settings
        self.threads = usable_cores() if choices.threads is None else at_least("threads", choices.threads, 1)
        self.plan, self.backends = select(bundle, choices.backend, choices.device, choices.precision, self.threads)
        # The backend has checked its own file. Damage to another shows that this copy cannot be trusted either.
        for name in {ONNX_MODEL, PADDLE_PARAMETERS, bundle.paddle_graph or ""}:
            if bundle.has(name) and name != model_file(bundle, self.plan.backend, self.plan.arithmetic):
                bundle.checked(name)
        self._turns = itertools.cycle(self.backends)
        self._trim_to = self.settings.network.size_step if self.plan.precision.endswith(TRIM) else 0
        self._enough = self.settings.size if choices.reduced_decode else None

    @property
    def workers(self) -> int:
        """A spare worker fills the gaps while others wait for Python's lock. A card needs two to stay busy."""
        return max(self.threads + (self.threads > 1), 2 * len(self.plan.gpus))

    def next_backend(self) -> Backend:
        return next(self._turns)

    def load(self, image: ImageLike) -> Picture:
        return load_picture(image, self._enough)

    def fit(self, picture: Picture) -> tuple[np.ndarray, Placement]:
        return self.settings.preprocessing.fit(picture.pixels, self._trim_to)

    def detect(self, picture: Picture, settings: Settings, *, streaming: bool = False) -> Detections:
        canvas, placement = self.fit(picture)
        with self.next_backend().borrow_heads(canvas[None], streaming=streaming) as heads:
            return detect([head[0] for head in heads], settings, placement, picture.width, picture.height)

    def stream(self, images: Iterable[ImageLike], settings: Settings) -> Iterator[Detections]:
        return ordered_map(lambda image: self.detect(self.load(image), settings, streaming=True), images, self.workers)

    def detect_stacked(self, images: Sequence[ImageLike], settings: Settings) -> list[Detections]:
        """Run images of one canvas size together, which pays on a GPU."""
        found: dict[int, Detections] = {}
        for start in range(0, len(images), _GPU_BATCH):
            groups: dict[tuple[int, ...], list[tuple[int, Picture, np.ndarray, Placement]]] = {}
            for number, picture in enumerate(map(self.load, images[start : start + _GPU_BATCH]), start):
                canvas, placement = self.fit(picture)
                groups.setdefault(canvas.shape, []).append((number, picture, canvas, placement))
            for group in groups.values():
                with self.next_backend().borrow_heads(np.stack([entry[2] for entry in group])) as heads:
                    for row, (number, picture, _, placement) in enumerate(group):
                        outputs = [head[row] for head in heads]
                        found[number] = detect(outputs, settings, placement, picture.width, picture.height)
        return [found[number] for number in range(len(images))]

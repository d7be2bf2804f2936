"""A loaded model and the steps from a picture to its detections, which the Predictor and the commands share."""

import itertools
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from yolotiny.backends.backend import GPU_BATCH, Backend
from yolotiny.backends.plans import model_files
from yolotiny.backends.selection import select
from yolotiny.bundle.bundle import Bundle
from yolotiny.errors import at_least
from yolotiny.exporting.model_formats import formats_of
from yolotiny.model.cells import objectness_floor
from yolotiny.model.preprocessing import Placement
from yolotiny.model.settings import Settings
from yolotiny.predicting.card_decoding import card_decoder
from yolotiny.predicting.class_rules import ANY_CLASS, ClassRules
from yolotiny.predicting.decoding import decode_cells, placed
from yolotiny.predicting.detections import Detections
from yolotiny.support.images import ImageLike, Picture, load_picture
from yolotiny.support.machine import usable_cores
from yolotiny.support.overlap import batches, ordered_map


@dataclass(frozen=True)
class EngineChoices:
    """How the user asks for a model to be run, still unparsed."""

    backend: str = "auto"
    device: str | int = "auto"
    precision: str = "auto"
    threads: int | None = None
    reduced_decode: bool = False


class Engine:
    """A bundle, opened on its backends."""

    def __init__(self, bundle: Bundle, choices: EngineChoices) -> None:
        self.bundle = bundle.require_sealed()
        self.choices = choices
        self.settings = bundle.settings
        self.threads = usable_cores() if choices.threads is None else at_least("threads", choices.threads, 1)
        opened = select(bundle, choices.backend, choices.device, choices.precision, self.threads)
        self.plan = opened.plan
        self.backends = opened.backends
        # The backend has checked its own files. Damage to another shows that this copy cannot be trusted either.
        others = {name for one in formats_of(bundle) if not one.end_to_end for name in one.files}
        for name in filter(bundle.has, others - set(model_files(bundle, self.plan))):
            bundle.checked(name)
        self._turns = itertools.cycle(self.backends)
        self._trim_to = self.settings.network.size_step if self.plan.precision.trim else 0
        self._enough = self.settings.size if choices.reduced_decode else None

    @property
    def workers(self) -> int:
        """How many threads to work with. A spare one fills the gaps while others wait for Python's lock."""
        return max(self.threads + (self.threads > 1), 2 * len(self.plan.gpus))

    def next_backend(self) -> Backend:
        """Return the backend whose turn it is, which spreads the work over several cards."""
        return next(self._turns)

    def load(self, image: ImageLike) -> Picture:
        return load_picture(image, self._enough)

    def fit(self, picture: Picture) -> tuple[np.ndarray, Placement]:
        return self.settings.preprocessing.fit(picture.pixels, self._trim_to)

    def detect_together(
        self, pictures: Sequence[Picture], settings: Settings, rules: ClassRules = ANY_CLASS, *, streaming: bool = False
    ) -> list[Detections]:
        """Detect in several pictures. Those with a canvas of the same size go through the network as one batch."""
        fitted = [self.fit(picture) for picture in pictures]
        floor = objectness_floor(rules.lowest_score(settings))
        found: dict[int, Detections] = {}
        for shape in {canvas.shape for canvas, _ in fitted}:
            places = [place for place, (canvas, _) in enumerate(fitted) if canvas.shape == shape]
            canvases = (
                np.stack([fitted[place][0] for place in places]) if len(places) > 1 else fitted[places[0]][0][None]
            )
            all_cells = self.next_backend().likely_cells(canvases, floor, streaming=streaming)
            for place, cells in zip(places, all_cells, strict=True):
                picture = pictures[place]
                candidates = decode_cells(cells, settings, rules)
                found[place] = placed(candidates, settings, fitted[place][1], picture.width, picture.height)
        return [found[place] for place in range(len(pictures))]

    def detect(
        self, picture: Picture, settings: Settings, rules: ClassRules = ANY_CLASS, *, streaming: bool = False
    ) -> Detections:
        """Detect in one picture. With `streaming`, other threads are doing the same, and this one keeps to a core."""
        return self.detect_together([picture], settings, rules, streaming=streaming)[0]

    def stream(
        self, images: Iterable[ImageLike], settings: Settings, rules: ClassRules = ANY_CLASS
    ) -> Generator[Detections, None, None]:
        """Yield the detections of each image in order, with every core busy. A bad image raises in its turn."""
        if self.plan.gpus:
            return self._stream_in_batches(images, settings, rules)

        def work(image: ImageLike) -> Detections:
            return self.detect(self.load(image), settings, rules, streaming=True)

        return ordered_map(work, images, self.workers)

    def _stream_in_batches(
        self, images: Iterable[ImageLike], settings: Settings, rules: ClassRules
    ) -> Generator[Detections, None, None]:
        """Decode on all cores, or on the card, and give the card whole batches, which pays there."""
        decoder = card_decoder(self.plan.gpus[0])
        pictures = ordered_map(lambda image: load_picture(image, self._enough, decoder), images, self.workers)

        def work(batch: list[Picture]) -> list[Detections]:
            return self.detect_together(batch, settings, rules, streaming=True)

        with closing(pictures), closing(ordered_map(work, batches(pictures, GPU_BATCH), 4, ahead=4)) as results:
            for found in results:
                yield from found

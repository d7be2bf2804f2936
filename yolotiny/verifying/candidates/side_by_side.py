"""A model file and the reference, side by side on the same images."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from yolotiny.arrays import evenly_spaced
from yolotiny.bundle.reference import Case
from yolotiny.datasets.dataset import Sample
from yolotiny.exporting.onnx_writer import build_onnx
from yolotiny.exporting.targets.target import Runtime
from yolotiny.extras import installed
from yolotiny.files.disk import packaged
from yolotiny.images.drawn import drawn_scenes, seeded_images
from yolotiny.images.finding import list_images
from yolotiny.images.loading import load_image
from yolotiny.network.numpy_ops import forward
from yolotiny.predicting.file_engine import Feed
from yolotiny.runtimes.edge import Named, open_model_file
from yolotiny.runtimes.machine import usable_cores
from yolotiny.runtimes.onnxruntime_session import open_session
from yolotiny.runtimes.session import Heads
from yolotiny.spec.preprocessing import Preprocessing
from yolotiny.spec.spec import INPUT_NAME, Model, Spec
from yolotiny.verifying.candidates.feeding import input_geometry

# So many images are enough to compare channels on.
ENOUGH_IMAGES = 6
_MOST_IMAGES = 10


@dataclass(frozen=True)
class Question:
    """The model that a file should be, and what to compare the two on."""

    model: Model
    # Without images, drawn scenes are used.
    images: Sequence[Path] = ()
    # The file is also scored on these.
    samples: Sequence[Sample] = ()
    # What an export is known to take. Another file's batch is read from it, and its input is taken to be the model's.
    batch: int | None = None
    fed: Preprocessing | None = None


class SideBySide:
    """A loaded file, the model at that file's size, and the canvases to compare them on."""

    def __init__(self, runtime: Runtime, path: Path, question: Question) -> None:
        self.path = path
        file = open_model_file(runtime, path)
        layout, own_batch, size = input_geometry(file.input, question.model.spec)
        self.feed = Feed(runtime, file, layout, question.batch or own_batch)
        self.model = question.model.at_size(size)
        self.own = self.model.spec.preprocessing
        # How the file is fed, which may turn out to be with plain pixel values.
        self.fed = question.fed or self.own
        self._images = evenly_spaced(question.images, _MOST_IMAGES)

    def _fitted(self, paths: Sequence[Path]) -> list[np.ndarray]:
        return [self.own.fit(load_image(path))[0] for path in paths]

    def _case(self, canvas: np.ndarray) -> Case:
        image = self.own.to_input(canvas[None])
        return Case(image, forward(self.model.network, self.model.weights, image))

    @cached_property
    def seeded_canvas(self) -> np.ndarray:
        return seeded_images(1, *self.model.spec.size)[0]

    @cached_property
    def seeded(self) -> Case:
        return self._case(self.seeded_canvas)

    @cached_property
    def first_canvas(self) -> np.ndarray:
        return self._fitted(self._images[:1])[0] if self._images else self.seeded_canvas

    @cached_property
    def first(self) -> Case:
        """The NumPy forward pass on the first canvas."""
        return self._case(self.first_canvas) if self._images else self.seeded

    @cached_property
    def canvases(self) -> list[np.ndarray]:
        """The user's images. Where those are too few, also drawn scenes and the demo's."""
        canvases = [self.first_canvas, *self._fitted(self._images[1:])]
        if len(canvases) < ENOUGH_IMAGES:
            canvases += [*drawn_scenes(*self.model.spec.size), *self._fitted(list_images(packaged("demo")))]
        return canvases

    @cached_property
    def _run_reference(self) -> Callable[[np.ndarray], Heads]:
        """ONNX Runtime is many times faster than NumPy, and as good a reference for a lower precision."""
        model = self.model
        if not installed("onnxruntime"):
            return lambda image: forward(model.network, model.weights, image)
        session = open_session(build_onnx(model.folded()).SerializeToString(), usable_cores())
        return lambda image: session.run(None, {INPUT_NAME: image})

    def ours(self, canvas: np.ndarray, steps: Preprocessing | None = None) -> Heads:
        return self._run_reference((steps or self.own).to_input(canvas[None]))

    def theirs(self, canvas: np.ndarray, steps: Preprocessing | None = None) -> Named:
        return self.feed.run((steps or self.fed).to_input(canvas[None]))

    @property
    def fed_spec(self) -> Spec:
        return replace(self.model.spec, preprocessing=self.fed)

    def __str__(self) -> str:
        steps = self.fed
        name = steps.normalize.name
        scale = "pixel values" if name == "none" else f"the {name} normalisation"
        kind = f"{self.feed.file.input.dtype} {self.feed.layout}"
        return f"it takes {kind} at {steps.width}x{steps.height}, in {steps.channels} with {scale}"

"""A model file and the reference, side by side on the same images."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from yolotiny.arrays import evenly_spaced
from yolotiny.bundle.reference import Case, case_of, seeded_case
from yolotiny.datasets.dataset import Sample
from yolotiny.errors import CheckFailedError
from yolotiny.exporting.targets import ultralytics_layout
from yolotiny.extras import installed
from yolotiny.files.disk import packaged
from yolotiny.images.drawn import drawn_scenes, seeded_images
from yolotiny.images.finding import list_images
from yolotiny.images.loading import load_image
from yolotiny.network.model import AnyModel
from yolotiny.predicting.opening import unsaved_session
from yolotiny.runtimes.artifact import Artifact
from yolotiny.runtimes.choices import Runtime
from yolotiny.runtimes.table import open_session
from yolotiny.spec.heads.head import PlacedHead
from yolotiny.spec.layout import Named
from yolotiny.spec.preprocessing import Preprocessing
from yolotiny.spec.raw_heads import Heads
from yolotiny.spec.spec import Spec
from yolotiny.spec.split_heads import SplitLayout
from yolotiny.spec.tables import ULTRALYTICS_OUTPUT
from yolotiny.verifying.candidates.feeding import input_size

# So many images are enough to compare channels on.
ENOUGH_IMAGES = 6
_MOST_IMAGES = 10


@dataclass(frozen=True)
class Question:
    """The model that a file should be, and what to compare the two on."""

    model: AnyModel
    # Without images, drawn scenes are used.
    images: Sequence[Path] = ()
    # The file is also scored on these.
    samples: Sequence[Sample] = ()
    # What an export is known to take. Another file's input is taken to be the model's.
    batch: int = 1
    described: Spec | None = None
    reduced: bool = False


class SideBySide:
    """A loaded file, the model at that file's size, and the canvases to compare them on."""

    def __init__(self, runtime: Runtime, path: Path, question: Question) -> None:
        # The two are compared at the full size.
        spec = question.model.spec.with_preprocessing(canvases=())
        self.session = open_session(Artifact(path, runtime, spec, batch=question.batch))
        self.number_format = self.session.stored_as.number_format
        described = question.described or spec
        size = input_size(self.session.input, replace(spec, preprocessing=described.preprocessing))
        if size != spec.size and not spec.size_step:
            raise CheckFailedError(
                f"its input is {size[0]}x{size[1]}, and the model's is {spec.size[0]}x{spec.size[1]}."
            )
        self.spec = spec.at_size(size)
        self.model = replace(question.model, spec=self.spec)
        self.own = self.spec.preprocessing
        # How the file is fed, which may turn out to be with plain pixel values.
        self.fed = replace(described.preprocessing, canvases=()) if question.described else self.own
        self.described = question.described
        self.split = described.layout if isinstance(described.layout, SplitLayout) else None
        self._images = evenly_spaced(question.images, _MOST_IMAGES)
        self.has_images = bool(question.images)

    @property
    def heads(self) -> tuple[PlacedHead, ...]:
        """The model's heads. One without a network has none."""
        return self.spec.heads.heads if self.spec.heads else ()

    @cached_property
    def as_for_ultralytics(self) -> Preprocessing | None:
        """How code for Ultralytics' layout would feed a file that has it, where the model takes another input."""
        steps = ultralytics_layout.as_fed(self.own)
        has_layout = self.theirs(self.first_canvas).keys() == {ULTRALYTICS_OUTPUT}
        return steps if has_layout and steps != self.own and steps.planes == self.fed.planes else None

    def _fitted(self, paths: Sequence[Path]) -> list[np.ndarray]:
        return [self.own.fit(load_image(path))[0] for path in paths]

    @cached_property
    def seeded(self) -> Case:
        return seeded_case(self.model)

    @cached_property
    def first_canvas(self) -> np.ndarray:
        return self._fitted(self._images[:1])[0] if self._images else seeded_images(1, *self.spec.size)[0]

    @cached_property
    def first(self) -> Case:
        """The NumPy forward pass on the first canvas."""
        return case_of(self.model, self.own.to_input(self.first_canvas[None])) if self._images else self.seeded

    @cached_property
    def canvases(self) -> list[np.ndarray]:
        """The user's images. Where those are too few, also drawn scenes and the demo's."""
        canvases = [self.first_canvas, *self._fitted(self._images[1:])]
        if len(canvases) < ENOUGH_IMAGES:
            canvases += [*drawn_scenes(*self.spec.size), *self._fitted(list_images(packaged("demo")))]
        return canvases

    @cached_property
    def _run_reference(self) -> Callable[[np.ndarray], Named]:
        """ONNX Runtime is many times faster than NumPy, and as good a reference for a narrower number format."""
        if installed("onnxruntime"):
            return unsaved_session(self.model).run
        return lambda image: case_of(self.model, image).named(self.spec)

    def our_outputs(self, canvas: np.ndarray, steps: Preprocessing | None = None) -> Named:
        return self._run_reference((steps or self.own).to_input(canvas[None]))

    def ours(self, canvas: np.ndarray, steps: Preprocessing | None = None) -> Heads:
        return list(self.our_outputs(canvas, steps).values())

    def theirs(self, canvas: np.ndarray, steps: Preprocessing | None = None) -> Named:
        if self.fed.planes > self.own.planes:
            # The file mixes colours to a grey without rounding it, as the reference does.
            canvas = self.own.in_channel_order(canvas[None])[0].repeat(3, -1)
        outputs = self.session.run_one((steps or self.fed).to_input(canvas[None]))
        return self.split.decoded(outputs) if self.split else outputs

    def __str__(self) -> str:
        steps = self.fed
        name = steps.normalize.name
        scale = "pixel values" if name == "none" else f"the {name} normalisation"
        port = self.session.input
        return f"it takes {port.dtype} {port.axes} at {steps.width}x{steps.height}, in {steps.channels} with {scale}"

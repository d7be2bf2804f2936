"""The one way from an image to its detections: fit it to the canvas, run a network, and decode."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from yolotiny.images.loading import ImageLike, LoadedImage, load_with_size
from yolotiny.predicting.class_rules import ANY_CLASS, ClassRules
from yolotiny.predicting.decoding import decode_cells, labelled
from yolotiny.predicting.detections import Detections
from yolotiny.spec.heads.cells import Cells, ScoredBoxes
from yolotiny.spec.preprocessing import Placement, Preprocessing
from yolotiny.spec.spec import Spec

# From normalised input, [1, C, H, W], to the raw heads.
RunNetwork = Callable[[np.ndarray], Sequence[np.ndarray]]


@dataclass(frozen=True)
class Framing:
    """Where an image lay on the network's canvas, and its own size."""

    placement: Placement
    width: int
    height: int

    def detections(self, cells: Sequence[Cells], spec: Spec, rules: ClassRules = ANY_CLASS) -> Detections:
        """Turn the network's answer for that canvas into boxes on the image."""
        return self.on_image(decode_cells(cells, spec, self.placement, rules), spec)

    def on_image(self, found: ScoredBoxes, spec: Spec) -> Detections:
        """Move final boxes from the canvas onto the image."""
        boxes, scores, class_ids = found
        moved = self.placement.to_source(boxes, self.width, self.height)
        return labelled((moved, scores, class_ids), spec, self.width, self.height)


def fit_image(image: LoadedImage, steps: Preprocessing, trim_to: int = 0) -> tuple[np.ndarray, Framing]:
    """Return the canvas for an image, and how the image lies on it."""
    canvas, placement = steps.fit(image.pixels, trim_to)
    return canvas, Framing(placement, image.width, image.height)


@dataclass(frozen=True)
class RawResult:
    """One image's raw heads, which can be decoded under any settings."""

    # Each [C, H, W].
    heads: Sequence[np.ndarray]
    framing: Framing

    @classmethod
    def of(cls, image: ImageLike, steps: Preprocessing, run: RunNetwork) -> "RawResult":
        canvas, framing = fit_image(load_with_size(image), steps)
        return cls([head[0] for head in run(steps.to_input(canvas[None]))], framing)

    def detections(self, spec: Spec) -> Detections:
        return self.framing.detections(spec.network.decoder.cells(self.heads, spec.lowest_score), spec)


def detect_with(run: RunNetwork, image: ImageLike, spec: Spec) -> Detections:
    """Detect with a network that no `Engine` holds, such as one in training or a converted file."""
    return RawResult.of(image, spec.preprocessing, run).detections(spec)

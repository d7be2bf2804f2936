"""Fit an image to the canvas, and bring the network's answer back onto the image."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from yolotiny.images.loading import ImageLike, LoadedImage, load_with_size
from yolotiny.predicting.class_rules import ANY_CLASS, ClassRules
from yolotiny.predicting.decoding import labelled, suppress_overlaps
from yolotiny.predicting.detections import Detections
from yolotiny.spec.layout import Likely, Named, ScoredBoxes
from yolotiny.spec.preprocessing import Placement, Preprocessing
from yolotiny.spec.spec import Spec


@dataclass(frozen=True)
class Framing:
    """Where an image lay on the network's canvas, and its own size."""

    placement: Placement
    width: int
    height: int

    def detections(self, likely: Likely, spec: Spec, rules: ClassRules = ANY_CLASS) -> Detections:
        """Turn the network's answer for that canvas into boxes on the image."""
        found = spec.layout.boxes(likely, rules.lowest_score(spec), multilabel=spec.multilabel)
        return self.on_image(suppress_overlaps(found, spec, self.placement, rules), spec)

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
    """All of one image's outputs, which can be decoded under any spec."""

    outputs: Named
    framing: Framing

    @classmethod
    def of(cls, image: ImageLike, steps: Preprocessing, run: Callable[[np.ndarray], Named]) -> "RawResult":
        """`run` takes normalised input, [1, C, H, W]. It need not be a session: a network in training is none."""
        canvas, framing = fit_image(load_with_size(image), steps)
        return cls(run(steps.to_input(canvas[None])), framing)

    def detections(self, spec: Spec) -> Detections:
        return self.framing.detections(spec.layout.likely(self.outputs, spec.lowest_score), spec)

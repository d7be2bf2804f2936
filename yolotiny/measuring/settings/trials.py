"""Detect in a few images under any spec, running the network only once for each kind of input."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import cv2
import numpy as np

from yolotiny.concurrency.overlap import ordered_map
from yolotiny.images.loading import LoadedImage, load_with_size
from yolotiny.measuring.scoring import EVAL_SCORE
from yolotiny.network.model import AnyModel
from yolotiny.predicting.decoding import suppress_overlaps
from yolotiny.predicting.detections import Detections
from yolotiny.predicting.opening import unsaved_session
from yolotiny.predicting.pipeline import Framing, fit_image
from yolotiny.spec.layout import Likely, part_of
from yolotiny.spec.preprocessing import Preprocessing
from yolotiny.spec.spec import Spec

# Every image is kept in memory, so one that is larger than any usual input is shrunk.
_LONGEST_SIDE = 1600
# A wrong input may light up every cell, and NMS would take long over them all.
_MOST_CANDIDATES = 1000
# The mirrored copy also loses this share of its width and height, which shifts it against the network's grid.
_SHIFT = 0.04

# How an image lay on the canvas, and the rows that may hold an object.
Run = tuple[Framing, Likely]


def _load(path: Path) -> LoadedImage:
    image = load_with_size(path)
    scale = _LONGEST_SIDE / max(image.pixels.shape[:2])
    if scale >= 1:
        return image
    size = [max(round(side * scale), 1) for side in image.pixels.shape[1::-1]]
    return replace(image, pixels=cv2.resize(image.pixels, size, interpolation=cv2.INTER_AREA))


def _mirrored(image: LoadedImage) -> LoadedImage:
    """Flip an image, and cut a strip off its right and its bottom."""
    rows, columns = image.pixels.shape[:2]
    pixels = cv2.flip(image.pixels, 1)[: rows - int(rows * _SHIFT), : columns - int(columns * _SHIFT)]
    width = round(image.width * pixels.shape[1] / columns)
    return replace(image, pixels=pixels, width=width, height=round(image.height * len(pixels) / rows))


class Trials:
    """A model and some images. A `count` takes the first so many of them."""

    def __init__(self, model: AnyModel, paths: Sequence[Path]) -> None:
        self.paths = paths
        self._layout = model.spec.layout
        self._session = unsaved_session(model)
        self._image: Callable[[Path], LoadedImage] = cache(_load)
        self._runs: dict[tuple[Preprocessing, bool], list[Run]] = {}

    def runs(self, steps: Preprocessing, count: int, *, mirrored: bool = False) -> list[Run]:
        """Return the network's answers. Anchors, formulas and labels change only how those are decoded."""

        def run(path: Path) -> Run:
            image = self._image(path)
            canvas, framing = fit_image(_mirrored(image) if mirrored else image, steps)
            outputs = self._session.run_one(steps.to_input(canvas[None]), streaming=True)
            return framing, self._layout.likely(outputs, EVAL_SCORE)

        known = self._runs.setdefault((steps, mirrored), [])
        known += ordered_map(run, self.paths[len(known) : count], self._session.options.threads)
        return known[:count]

    def detections(self, spec: Spec, count: int, *, mirrored: bool = False) -> list[Detections]:
        """Return each image's detections. Those in a mirrored copy are brought back onto the image."""
        results = []
        for path, (framing, likely) in zip(
            self.paths, self.runs(spec.preprocessing, count, mirrored=mirrored), strict=False
        ):
            # A wrong input may overflow.
            with np.errstate(all="ignore"):
                found = spec.layout.boxes(likely, spec.lowest_score, multilabel=spec.multilabel)
            found = part_of(found, np.argsort(-found[1], kind="stable")[:_MOST_CANDIDATES])
            one = framing.on_image(suppress_overlaps(found, spec, framing.placement), spec)
            if mirrored:
                width = self._image(path).width
                one = replace(one, boxes=one.boxes[:, [2, 1, 0, 3]] * [-1, 1, -1, 1] + [width, 0, width, 0])
            results.append(one)
        return results

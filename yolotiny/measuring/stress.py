"""Copies of images as another day might show them, for `eval --stress` and for the gate alike."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from functools import partial

import numpy as np

from yolotiny.concurrency.overlap import ordered_map
from yolotiny.datasets.dataset import Sample
from yolotiny.images.loading import encode_image, load_image
from yolotiny.images.spoiling import SPOILERS, Spoiler
from yolotiny.measuring.accuracy import Accuracy
from yolotiny.predicting.engine import Engine
from yolotiny.spec.spec import Spec

# Makes a copy of an image, and says where its boxes then are.
Alteration = Callable[[np.ndarray, Sample, np.random.Generator], tuple[np.ndarray, Sample]]


def _spoiled(spoil: Spoiler, pixels: np.ndarray, sample: Sample, rng: np.random.Generator) -> tuple[np.ndarray, Sample]:
    return spoil(pixels, 1, rng), sample


# The changes that leave the boxes where they are.
BAD_DAYS: Mapping[str, Alteration] = {name: partial(_spoiled, spoil) for name, spoil in SPOILERS.items()}


def changed_copy(change: Alteration, pixels: np.ndarray, sample: Sample, seed: int) -> tuple[bytes, Sample]:
    """Return a changed image as a JPEG, with its labels."""
    changed, copy = change(pixels, sample, np.random.default_rng(seed))
    return encode_image(changed, ".jpg"), copy


def ap50_on_bad_days(engine: Engine, samples: Sequence[Sample], scored_with: Spec | None) -> dict[str, float]:
    """Score a model on each kind of copy of all the images. The copies are never stored."""

    def copy(change: Alteration, number: int) -> bytes:
        return changed_copy(change, load_image(samples[number].path), samples[number], number)[0]

    figures = {}
    for name, change in BAD_DAYS.items():
        with closing(ordered_map(partial(copy, change), range(len(samples)), engine.threads)) as copies:
            figures[name] = Accuracy.measure(engine, samples, scored_with, copies).scores.ap50
    return figures

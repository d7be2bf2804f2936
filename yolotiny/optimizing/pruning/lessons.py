"""The images that a student learns on: the user's, changed so that it cannot learn them by heart."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import cv2
import numpy as np
from numpy.random import Generator

from yolotiny.boxes import iou
from yolotiny.datasets.dataset import Sample
from yolotiny.images import spoiling
from yolotiny.images.loading import load_with_size
from yolotiny.spec.preprocessing import Preprocessing
from yolotiny.training import augment
from yolotiny.training.augment import BoxedImage

_ZOOM = 0.15
_SKEW = 0.1
_HUE = 0.02
_GAIN = 1.2
# The share of the lessons that is placed as prediction does it, and those that get each further change.
_AS_PREDICTED = 0.25
_WITH_MOVED_OBJECTS = 0.25
_REPAINTED = 0.5
_DARKER = 0.25
_BRIGHTER = 0.15
_SPOILED = 0.1
# Light in which the original itself fails is taught this much as often. More would cost accuracy in the usual light.
_BEYOND_THE_ORIGINAL = 0.25
# A little past what the gate tests.
_STRONGEST = 1.2
# The rest are decoded in full, whose resizing skips pixels and so looks sharper. An export may do either.
_REDUCED_SHARE = 0.8
_MOST_MOVED = 3
_MOST_COVERED = 0.1
# Of a moved object's sides, so much of its surroundings goes with it, and fades into the new place.
_MARGIN = 0.1


@dataclass(frozen=True)
class Freedoms:
    """The changes that keep an object's class. A mirror turns a left arrow into a right one, and a hue a red light."""

    mirrored: bool = False
    upside_down: bool = False
    recoloured: bool = False
    repainted: bool = False
    darker: bool = False
    brighter: bool = False


class Lesson(NamedTuple):
    """The student sees the spoiled `pixels`, and is to find what the tutor does in the `clean` image."""

    clean: BoxedImage
    pixels: np.ndarray


@dataclass(frozen=True)
class Lessons:
    """Images with their objects. `certainties` has an array for each sample, with a number for each box."""

    samples: Sequence[Sample]
    certainties: Sequence[np.ndarray]
    freedoms: Freedoms = Freedoms()
    seed: int = 0

    def _scene(self, steps: Preprocessing, rng: Generator) -> BoxedImage:
        """Load one of the images, with no more pixels than the input needs."""
        place = int(rng.integers(len(self.samples)))
        sample = self.samples[place]
        image = load_with_size(sample.path, steps.scaled_size if rng.uniform() < _REDUCED_SHARE else None)
        size = image.pixels.shape[1::-1]
        boxes = sample.boxes * np.tile(np.divide(size, (image.width, image.height)), 2)
        return BoxedImage(image.pixels, boxes, sample.class_ids, self.certainties[place])

    def _varied(self, scene: BoxedImage, rng: Generator) -> BoxedImage:
        """Flip and recolour, as far as that keeps the classes."""
        free = self.freedoms
        if free.recoloured and free.repainted and len(scene.boxes) and rng.uniform() < _REPAINTED:
            scene = replace(scene, pixels=spoiling.repainted(scene.pixels, rng.choice(scene.boxes), rng))
        hue = 0.5 if free.recoloured and rng.uniform() < 0.5 else _HUE
        scene = replace(scene, pixels=augment.hsv_jitter(scene.pixels, rng, hue, _GAIN))
        scene = augment.flip(scene, rng, free.mirrored / 2)
        return augment.flip(scene, rng, free.upside_down / 2, vertical=True)

    def _placed(self, steps: Preprocessing, rng: Generator) -> BoxedImage:
        scene = self._scene(steps, rng)
        if rng.uniform() < _AS_PREDICTED:
            return augment.letterbox(scene, steps)
        return augment.jitter(scene, steps, rng, _ZOOM, _SKEW)

    def make(self, steps: Preprocessing, number: int) -> Lesson:
        """Return a lesson at the input's size. Its number and the seed decide all of it."""
        rng = np.random.default_rng([self.seed, number])
        scene = self._varied(self._placed(steps, rng), rng)
        if rng.uniform() < _WITH_MOVED_OBJECTS:
            scene = with_moved_objects(scene, self._varied(self._placed(steps, rng), rng), rng)
        pixels = scene.pixels
        darker = _DARKER * (1 if self.freedoms.darker else _BEYOND_THE_ORIGINAL)
        brighter = _BRIGHTER * (1 if self.freedoms.brighter else _BEYOND_THE_ORIGINAL)
        if (draw := rng.uniform()) < darker + brighter:
            light = spoiling.darker if draw < darker else spoiling.brighter
            pixels = light(pixels, rng.uniform(0, _STRONGEST), rng)
        for spoil in (spoiling.blurred, spoiling.noisy, spoiling.compressed):
            if rng.uniform() < _SPOILED:
                pixels = spoil(pixels, rng.uniform(0, _STRONGEST), rng)
        return Lesson(scene, pixels)


def _covered_share(boxes: np.ndarray, window: np.ndarray) -> np.ndarray:
    """Return how much of each box lies within a window."""
    return iou(boxes, boxes.clip(np.tile(window[:2], 2), np.tile(window[2:], 2)))


def _fading(width: int, height: int) -> np.ndarray:
    """Return weights that fall to nothing over the margin."""
    across, down = (np.minimum(np.arange(side), np.arange(side)[::-1]) + 0.5 for side in (width, height))
    ramps = np.minimum.outer(down / height, across / width) * (1 + 2 * _MARGIN) / _MARGIN
    return ramps.clip(0, 1).astype(np.float32)


def with_moved_objects(scene: BoxedImage, donor: BoxedImage, rng: Generator) -> BoxedImage:
    """Copy a few of another image's objects to free places. Both images have the same size.

    Some copies are of bare background, or else the edge of a copy would be a sign of an object.
    """
    pixels = scene.pixels.copy()
    for chosen in rng.permutation(len(donor.boxes))[:_MOST_MOVED]:
        box = donor.boxes[chosen]
        margin = _MARGIN * (box[2:] - box[:2])
        source = np.rint(box + np.concatenate([-margin, margin])).clip(0, scene.size * 2).astype(int)
        sides = source[2:] - source[:2]
        corners = rng.integers(scene.size - sides + 1, size=(2, 2))
        elsewhere, target = np.hstack([corners, corners + sides])
        source = elsewhere if rng.uniform() < 1 / 3 else source
        shares = _covered_share(donor.boxes, source)
        comes_along = shares > 1 - _MOST_COVERED
        has_pieces = (shares[~comes_along] > _MOST_COVERED).any()
        if sides.min() < 1 or has_pieces or (_covered_share(scene.boxes, target) > _MOST_COVERED).any():
            continue
        patch = donor.pixels[source[1] : source[3], source[0] : source[2]]
        place = pixels[target[1] : target[3], target[0] : target[2]]
        weights = _fading(*sides)
        place[...] = cv2.blendLinear(patch, place, weights, 1 - weights)
        copies = donor.only(comes_along)
        scene = augment.joined(pixels, [scene, replace(copies, boxes=copies.boxes + target - source)])
    return replace(scene, pixels=pixels)

"""An image with its hits, misses and false boxes, which the page draws over it."""

import base64
from collections.abc import Iterator
from dataclasses import dataclass

import cv2
import numpy as np

from yolotiny.datasets.dataset import Sample
from yolotiny.images.loading import encode_image, load_image
from yolotiny.measuring.matching import NO_BOX
from yolotiny.measuring.outcomes import Outcomes
from yolotiny.measuring.suspects import Suspect

_LONGEST_SIDE = 520
_CLOSE_UP_SIDE = 300
# A close-up shows this many times a box's longer side.
_CLOSE_UP_REACH = 2.5
_WORST_OF_ALL = 12
_WORST_OF_A_CLASS = 2
_MOST_SCENES = 60


@dataclass(frozen=True)
class Shape:
    """A box to draw. Its `style` is a class of the page's style sheet."""

    style: str
    class_id: int
    corners: list[float]
    caption: str


@dataclass(frozen=True)
class Scene:
    """A part of an image, from `left` and `top`, with shapes in the image's pixels."""

    name: str
    # Empty where the image is not at hand, as with stored detections.
    jpeg: str
    left: int
    top: int
    width: int
    height: int
    shapes: list[Shape]

    @property
    def class_ids(self) -> list[int]:
        return sorted({shape.class_id for shape in self.shapes})

    def count(self, style: str) -> int:
        return sum(shape.style == style for shape in self.shapes)


def _scene(sample: Sample, shapes: list[Shape], around: np.ndarray | None = None) -> Scene:
    pixels = load_image(sample.path) if sample.path.is_file() else None
    reach = np.reshape([shape.corners[2:] for shape in shapes], (-1, 2)).max(0, initial=1)
    size = np.array(pixels.shape[1::-1] if pixels is not None else sample.size or reach).astype(int)
    low, high = np.zeros(2, int), size
    if around is not None:
        sides = np.minimum(max(_CLOSE_UP_REACH * (around[2:] - around[:2]).max(), 32), size).astype(int)
        low = ((around[:2] + around[2:] - sides) / 2).clip(0, size - sides).astype(int)
        high = low + sides
    jpeg = ""
    if pixels is not None:
        scale = min(1.0, (_LONGEST_SIDE if around is None else _CLOSE_UP_SIDE) / (high - low).max())
        shown = [max(1, round(side * scale)) for side in (high - low).tolist()]
        small = cv2.resize(pixels[low[1] : high[1], low[0] : high[0]], shown, interpolation=cv2.INTER_AREA)
        jpeg = base64.b64encode(encode_image(small, ".jpg")).decode()
    left, top = low.tolist()
    width, height = (high - low).tolist()
    return Scene(sample.path.name, jpeg, left, top, width, height, shapes)


def _true_shape(outcomes: Outcomes, row: int, style: str) -> Shape:
    class_id = int(outcomes.truth.class_ids[row])
    return Shape(style, class_id, outcomes.truth.boxes[row].tolist(), outcomes.labels[class_id])


def _found_shape(outcomes: Outcomes, row: int, style: str) -> Shape:
    found = outcomes.found
    class_id = int(found.class_ids[row])
    return Shape(style, class_id, found.boxes[row].tolist(), f"{outcomes.labels[class_id]} {found.scores[row]:.2f}")


def _shapes(outcomes: Outcomes, image: int) -> Iterator[Shape]:
    found_rows = range(len(outcomes.found))[outcomes.found.rows_of(image)]
    true_rows = range(len(outcomes.truth))[outcomes.truth.rows_of(image)]
    yield from (_found_shape(outcomes, row, "hit") for row in found_rows if outcomes.is_hit[row])
    yield from (_found_shape(outcomes, row, "false") for row in found_rows if outcomes.is_false[row])
    yield from (_true_shape(outcomes, row, "miss") for row in true_rows if outcomes.is_missed[row])


def scene_of(outcomes: Outcomes, image: int) -> Scene:
    """Show a whole image with its outcomes."""
    return _scene(outcomes.samples[image], list(_shapes(outcomes, image)))


def close_up(outcomes: Outcomes, suspect: Suspect) -> Scene:
    """Show a suspect label, the detection that contradicts it, and the other labels around."""
    others = range(len(outcomes.truth))[outcomes.truth.rows_of(suspect.image)]
    shapes = [_true_shape(outcomes, row, "other") for row in others if row != suspect.true_row]
    if suspect.row != NO_BOX:
        shapes.append(_found_shape(outcomes, suspect.row, "seen"))
    if suspect.true_row != NO_BOX:
        shapes.append(_true_shape(outcomes, suspect.true_row, "suspect"))
    return _scene(outcomes.samples[suspect.image], shapes, np.array(shapes[-1].corners))


def worst_images(outcomes: Outcomes) -> list[int]:
    """Choose the images with the most mistakes, and add some for each class so that its filter shows something."""
    truth = outcomes.truth
    found = outcomes.found
    images = np.concatenate([truth.images[outcomes.is_missed], found.images[outcomes.is_false]])
    class_ids = np.concatenate([truth.class_ids[outcomes.is_missed], found.class_ids[outcomes.is_false]])
    mistakes = np.bincount(images, minlength=len(outcomes.samples))
    chosen = np.argsort(-mistakes, kind="stable")[:_WORST_OF_ALL].tolist()
    for class_id in np.argsort(-outcomes.box_counts, kind="stable")[:_MOST_SCENES]:
        own = np.bincount(images[class_ids == class_id], minlength=len(outcomes.samples)).astype(float)
        own[truth.images[truth.class_ids == class_id]] += 0.5
        chosen += [image for image in np.argsort(-own, kind="stable")[:_WORST_OF_A_CLASS].tolist() if own[image]]
    return sorted(list(dict.fromkeys(chosen))[:_MOST_SCENES], key=lambda image: -mistakes[image])

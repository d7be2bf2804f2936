"""Parts of images with their hits, misses and false boxes, which the page draws over them."""

import base64
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np

from yolotiny.boxes import overlaps_any
from yolotiny.datasets.dataset import Sample
from yolotiny.images.loading import load_image
from yolotiny.measuring.matching import NO_BOX
from yolotiny.measuring.outcomes import Outcomes
from yolotiny.measuring.suspects import Suspect
from yolotiny.reporting.provenance import short_name

_LONGEST_SIDE = 560
_QUALITY = 70
# The frame that the page gives each scene.
_ASPECT = np.array([4, 3])
# A scene shows this many times the extent of its mistakes, and at least this share of the image.
_REACH = 2
_LEAST_SHARE = 0.3
_MOST_SHAPES = 300
# A frame is this many captions high, by how large the page shows it.
_LINES_IN_A_CLOSE_UP = 13
_LINES_IN_A_TILE = 20
_LINES_IN_A_PAIR = 30
_LETTER_WIDTH = 0.58
_LONGEST_LABEL = 16
_UNREMARKABLE = ("hit", "other")


@dataclass(frozen=True)
class Shape:
    """A box to draw. Its `style` is a class of the page's style sheet."""

    style: str
    class_id: int
    corners: list[float]
    label: str
    score: str = ""
    # Among boxes of one class, the name would only hide the objects.
    is_named: bool = True
    # Where its caption stands, as a box, if there is room for one.
    place: list[float] | None = None

    @property
    def caption(self) -> str:
        if not self.is_named:
            return self.score or "missed"
        label = self.label if len(self.label) <= _LONGEST_LABEL else f"{self.label[: _LONGEST_LABEL - 1]}…"
        return f"{label} {self.score}".strip()


@dataclass(frozen=True)
class Scene:
    """A part of an image, with shapes in the image's pixels."""

    name: str
    # Empty where the image is not at hand, as with stored detections.
    jpeg: str
    # Left, top, width and height.
    view: list[int]
    letters: float
    shapes: list[Shape]
    # Of each style, whether or not all are drawn.
    counts: Counter[str]
    # The mean IoU of its hits.
    fit: float | None = None


def _view(shapes: Sequence[Shape], size: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the corner and the sides of a frame around the shapes that matter, within the image."""
    corners = np.reshape([shape.corners for shape in shapes if shape.style not in _UNREMARKABLE], (-1, 2))
    if not len(corners):
        return np.zeros(2, int), size
    low, high = corners.min(0), corners.max(0)
    extent = np.maximum(_REACH * (high - low), _LEAST_SHARE * size)
    sides = np.ceil(np.minimum((extent / _ASPECT).max() * _ASPECT, size)).astype(int)
    return ((low + high - sides) / 2).clip(0, size - sides).astype(int), sides


def _with_captions(shapes: Sequence[Shape], low: np.ndarray, sides: np.ndarray, letters: float) -> list[Shape]:
    """Put each caption above its box, or else below it, but never over another."""
    taken: list[list[float]] = []
    result = []
    for shape in shapes:
        left, top, _, bottom = shape.corners
        size = np.array([_LETTER_WIDTH * len(shape.caption), 1.1]) * letters
        starts = (np.maximum(np.minimum([left, y], low + sides - size), low) for y in (top - size[1], bottom))
        places = () if shape.style in _UNREMARKABLE else ([*start, *(start + size)] for start in starts)
        place = next((one for one in places if not overlaps_any(one, taken, 0)), None)
        taken += [place] if place else []
        result.append(replace(shape, place=place))
    return result


def _true_shape(outcomes: Outcomes, row: int, style: str) -> Shape:
    class_id = int(outcomes.truth.class_ids[row])
    return Shape(style, class_id, outcomes.truth.boxes[row].tolist(), outcomes.labels[class_id])


def _found_shape(outcomes: Outcomes, row: int, style: str) -> Shape:
    found = outcomes.found
    class_id = int(found.class_ids[row])
    return Shape(style, class_id, found.boxes[row].tolist(), outcomes.labels[class_id], f"{found.scores[row]:.2f}")


def _shapes(outcomes: Outcomes, image: int, class_id: int | None) -> list[Shape]:
    """Return an image's outcomes for one class or for all, the mistakes first."""
    found_rows = np.r_[outcomes.found.rows_of(image)]
    shapes = [
        *(
            _true_shape(outcomes, row, "miss")
            for row in np.r_[outcomes.truth.rows_of(image)]
            if outcomes.is_missed[row]
        ),
        *(_found_shape(outcomes, row, "false") for row in found_rows if outcomes.is_false[row]),
        *(_found_shape(outcomes, row, "hit") for row in found_rows if outcomes.is_hit[row]),
    ]
    if class_id is None:
        return shapes
    return [replace(shape, is_named=False) for shape in shapes if shape.class_id == class_id]


class Gallery:
    """Makes scenes from the images of a data set."""

    def __init__(self, samples: Sequence[Sample]) -> None:
        self._samples = samples
        self._by_name = defaultdict(list)
        for sample in samples:
            self._by_name[sample.path.name].append(sample.path)

    def _scenes(self, image: int, sides: Sequence[list[Shape]], lines: int) -> list[Scene]:
        """Show the same part of an image once for each list of shapes."""
        sample = self._samples[image]
        everything = [shape for shapes in sides for shape in shapes]
        pixels = load_image(sample.path) if sample.path.is_file() else None
        reach = np.reshape([shape.corners[2:] for shape in everything], (-1, 2)).max(0, initial=1)
        size = np.ceil(pixels.shape[1::-1] if pixels is not None else sample.size or reach).astype(int)
        low, extent = _view(everything, size)
        jpeg = ""
        if pixels is not None:
            shown = np.ceil(extent * min(1, _LONGEST_SIDE / extent.max())).astype(int).tolist()
            part = pixels[low[1] : low[1] + extent[1], low[0] : low[0] + extent[0]]
            small = cv2.resize(part, shown, interpolation=cv2.INTER_AREA)
            jpeg = base64.b64encode(cv2.imencode(".jpg", small, [cv2.IMWRITE_JPEG_QUALITY, _QUALITY])[1].data).decode()
        letters = float((extent / _ASPECT).max() * _ASPECT[1] / lines)
        return [
            Scene(
                short_name(sample.path, self._by_name[sample.path.name]),
                jpeg,
                [*low.tolist(), *extent.tolist()],
                letters,
                _with_captions(shapes[:_MOST_SHAPES], low, extent, letters),
                Counter(shape.style for shape in shapes),
            )
            for shapes in sides
        ]

    def scenes(self, results: Sequence[Outcomes], image: int, class_id: int | None) -> list[Scene]:
        """Show each detector's outcomes on an image, for one class or for all."""
        lines = _LINES_IN_A_TILE if len(results) == 1 else _LINES_IN_A_PAIR
        scenes = self._scenes(image, [_shapes(outcomes, image, class_id) for outcomes in results], lines)
        return [replace(one, fit=side.mean_iou(image, class_id)) for one, side in zip(scenes, results, strict=True)]

    def close_up(self, outcomes: Outcomes, suspect: Suspect) -> Scene:
        """Show a suspect label, the detection that contradicts it, and the other labels around."""
        shapes = [] if suspect.true_row == NO_BOX else [_true_shape(outcomes, suspect.true_row, "suspect")]
        shapes += [] if suspect.row == NO_BOX else [_found_shape(outcomes, suspect.row, "seen")]
        others = np.r_[outcomes.truth.rows_of(suspect.image)]
        shapes += [_true_shape(outcomes, row, "other") for row in others if row != suspect.true_row]
        return self._scenes(suspect.image, [shapes], _LINES_IN_A_CLOSE_UP)[0]

"""One self-contained page: curves, the confusion matrix, and the worst pictures with truth beside detections."""

import base64
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import cv2
import jinja2
import numpy as np

from yolotiny.datasets.dataset import Sample
from yolotiny.measuring.accuracy import Accuracy
from yolotiny.measuring.operating_points import OperatingPoint, mistakes
from yolotiny.measuring.scoring import Scores
from yolotiny.predicting.detections import Detections
from yolotiny.predicting.drawing import draw_boxes
from yolotiny.support.files import PathLike, packaged, write_file
from yolotiny.support.images import encode_image, load_image
from yolotiny.support.text import printable

_WORST_SHOWN = 12
_LONGEST_SIDE = 520
_MOST_IN_MATRIX = 20


@dataclass(frozen=True)
class _Figures:
    """One class, or all together."""

    label: str
    boxes: int
    scores: Scores
    shipped: OperatingPoint
    best: OperatingPoint
    # SVG points: precision against recall, and each of the three figures against the score.
    curve: str
    by_score: dict[str, str]


def _points(values: Iterable[float]) -> str:
    """Spell 101 values from 0 to 1 as an SVG line."""
    return " ".join(f"{place},{100 - 100 * value:.1f}" for place, value in enumerate(values))


def _figures(accuracy: Accuracy, label: str, class_id: int | None) -> _Figures:
    scores = accuracy.scores if class_id is None else accuracy.scores.of_class(class_id)
    outcomes = accuracy.outcomes if class_id is None else accuracy.outcomes.of_class(class_id)
    at_half = scores.precision[0]
    points = [outcomes.at(place / 100) for place in range(101)]
    by_score = {
        "precision": _points(point.precision for point in points if point.precision or not point.score),
        "recall": _points(point.recall for point in points),
        "F1": _points(point.f1 for point in points),
    }
    curve = _points(at_half[:, (at_half >= 0).all(0)].mean(1)) if (at_half >= 0).any() else ""
    shipped = accuracy.at_threshold(class_id)
    return _Figures(
        label, len(outcomes.true_class_ids), scores, shipped, accuracy.best_threshold(class_id), curve, by_score
    )


def _matrix(accuracy: Accuracy, labels: Sequence[str]) -> tuple[list[str], list[list[int]]]:
    """Return the confusion matrix of the classes with the most mistakes, and their names."""
    counts = accuracy.confusion
    wrong = (counts.sum(0) + counts.sum(1) - 2 * counts.diagonal())[:-1]
    shown = [*sorted(np.argsort(-wrong, kind="stable")[:_MOST_IN_MATRIX]), len(labels)]
    return [[*labels, "nothing"][place] for place in shown], counts[np.ix_(shown, shown)].tolist()


def _pictures(sample: Sample, found: Detections, labels: Sequence[str]) -> list[str]:
    pixels = load_image(sample.path)
    scale = min(1.0, _LONGEST_SIDE / max(pixels.shape[:2]))
    size = [max(1, round(side * scale)) for side in pixels.shape[1::-1]]
    small = cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)
    counted = sample.only(~sample.ignored)
    captions = [labels[class_id] for class_id in counted.class_ids]
    pictures = draw_boxes(small, counted.boxes * scale, counted.class_ids, captions), found.plot(small)
    return [base64.b64encode(encode_image(picture, ".jpg")).decode() for picture in pictures]


def _worst(accuracy: Accuracy) -> list[tuple[str, int, int, list[str]]]:
    """Return the name, the misses, the false boxes and the drawings of the pictures with the most misses."""
    pairs = list(zip(accuracy.samples, accuracy.shipped, strict=True))
    counts = [mistakes(sample, found) for sample, found in pairs]
    order = sorted((place for place, count in enumerate(counts) if any(count)), key=counts.__getitem__, reverse=True)
    labels = accuracy.shipped_with.labels
    return [
        (pairs[place][0].path.name, *counts[place], _pictures(*pairs[place], labels)) for place in order[:_WORST_SHOWN]
    ]


def write_report(path: PathLike, title: str, accuracy: Accuracy, skipped_boxes: int) -> None:
    """Write the page."""
    labels = accuracy.shipped_with.labels
    classes = [_figures(accuracy, label, place) for place, label in enumerate(labels) if accuracy.box_counts[place]]
    template = packaged("report.html.j2", "yolotiny.measuring").read_text(encoding="utf-8")
    page = jinja2.Template(template, autoescape=True, finalize=printable).render(
        title=title,
        images=len(accuracy.samples),
        skipped_boxes=skipped_boxes,
        entries=[_figures(accuracy, "All classes", None), *classes],
        matrix=_matrix(accuracy, labels),
        worst=_worst(accuracy),
    )
    write_file(path, page)

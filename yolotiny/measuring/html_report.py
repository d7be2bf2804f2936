"""One self-contained page: precision-recall curves, and the worst images with truth beside detections."""

import base64
from collections.abc import Sequence
from typing import Any

import cv2
import jinja2
import numpy as np

from yolotiny.boxes import iou
from yolotiny.bundle.bundle import Bundle
from yolotiny.datasets.dataset import Dataset, Sample
from yolotiny.measuring.scoring import Scores
from yolotiny.predicting.detections import Detections
from yolotiny.predicting.drawing import draw_boxes, draw_detections
from yolotiny.support.files import PathLike, packaged, write_file
from yolotiny.support.images import encode_image, load_image
from yolotiny.support.text import printable

_WORST_SHOWN = 12
_LONGEST_SIDE = 520


def mistakes(sample: Sample, found: Detections) -> tuple[int, int]:
    """The true boxes that were missed, and the detections that are false, at IoU 0.5."""
    overlaps = iou(found.boxes[:, None], sample.boxes) * (found.class_ids[:, None] == sample.class_ids)
    unmatched = np.ones(len(sample.boxes), bool)
    false = 0
    for row in overlaps:
        free = row * (unmatched | sample.ignored)
        if free.max(initial=0) >= 0.5:
            unmatched[free.argmax()] = False
        else:
            false += 1
    return int((unmatched & ~sample.ignored).sum()), false


def _curve(scores: Scores) -> str:
    at_half = scores.precision[0]
    precision = at_half[:, (at_half >= 0).all(0)].mean(1) if (at_half >= 0).any() else []
    return " ".join(f"{recall},{100 - 100 * value:.1f}" for recall, value in enumerate(precision))


def _pictures(sample: Sample, found: Detections, labels: Sequence[str]) -> list[str]:
    pixels = load_image(sample.path)
    scale = min(1.0, _LONGEST_SIDE / max(pixels.shape[:2]))
    small = cv2.resize(
        pixels, [max(1, round(side * scale)) for side in pixels.shape[1::-1]], interpolation=cv2.INTER_AREA
    )
    counted = sample.only(~sample.ignored)
    truth = draw_boxes(
        small, counted.boxes * scale, counted.class_ids, [labels[class_id] for class_id in counted.class_ids]
    )
    return [
        base64.b64encode(encode_image(picture, ".jpg")).decode() for picture in (truth, draw_detections(small, found))
    ]


def write_report(
    path: PathLike,
    bundle: Bundle,
    dataset: Dataset,
    found: Sequence[Detections],
    scores: Scores,
    per_class: dict[str, Any],
) -> None:
    settings = bundle.manifest.settings
    shown = [one[one.scores > settings.score] for one in found]
    faults = [mistakes(sample, one) for sample, one in zip(dataset.samples, shown, strict=True)]
    worst = sorted((place for place, pair in enumerate(faults) if sum(pair)), key=lambda place: -sum(faults[place]))
    template = packaged("report.html.j2", "yolotiny.measuring").read_text(encoding="utf-8")
    page = jinja2.Template(template, autoescape=True, finalize=printable).render(
        bundle=bundle.path.resolve().name,
        data=dataset,
        settings=settings,
        overall={"ap": scores.ap, "ap50": scores.ap50, "curve": _curve(scores)},
        classes=[
            {"label": label, **row, "curve": _curve(scores.of_class(i))}
            for i, (label, row) in enumerate(per_class.items())
        ],
        worst=[
            (
                dataset.samples[place].path.name,
                *faults[place],
                _pictures(dataset.samples[place], shown[place], settings.labels),
            )
            for place in worst[:_WORST_SHOWN]
        ],
    )
    write_file(path, page)

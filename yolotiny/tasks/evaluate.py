"""Measure a bundle's accuracy on labelled pictures."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

from yolotiny.bundle.bundle import open_bundle
from yolotiny.datasets.reading import read_dataset
from yolotiny.errors import YolotinyError
from yolotiny.measuring.accuracy import Accuracy, for_scoring, warn_of_class_order
from yolotiny.measuring.operating_points import OperatingPoint
from yolotiny.measuring.scoring import EVAL_MAX_BOXES, EVAL_SCORE
from yolotiny.predicting.engine import Engine, EngineChoices
from yolotiny.support.files import PathLike, protect_inputs


class Point(TypedDict):
    """An `OperatingPoint` as plain data."""

    score: float
    precision: float
    recall: float
    f1: float


class ClassFigures(TypedDict):
    """The figures are None for a class with no box."""

    ap: float | None
    ap50: float | None
    boxes: int
    at_threshold: Point | None
    best_threshold: Point | None


class Confusion(TypedDict):
    """Boxes by true class (rows) and detected class (columns). The last label, None, stands for no box."""

    labels: list[str | None]
    matrix: list[list[int]]


@dataclass(frozen=True)
class Evaluation:
    """What `evaluate` found. `at_threshold` and `confusion` are at the bundle's own score."""

    ap: float
    ap50: float
    per_class: dict[str, ClassFigures]
    images: int
    skipped_boxes: int
    backend: str
    precision: str
    at_threshold: Point
    best_threshold: Point
    confusion: Confusion


def _plain(point: OperatingPoint) -> Point:
    return Point(score=point.score, precision=point.precision, recall=point.recall, f1=point.f1)


def _per_class(accuracy: Accuracy, labels: Sequence[str]) -> dict[str, ClassFigures]:
    table: dict[str, ClassFigures] = {}
    for class_id, (label, count) in enumerate(zip(labels, accuracy.box_counts, strict=True)):
        scores = accuracy.scores.of_class(class_id)
        table[f"{label} ({class_id})" if label in table else label] = ClassFigures(
            ap=scores.ap if count else None,
            ap50=scores.ap50 if count else None,
            boxes=count,
            at_threshold=_plain(accuracy.at_threshold(class_id)) if count else None,
            best_threshold=_plain(accuracy.best_threshold(class_id)) if count else None,
        )
    return table


def evaluate(
    bundle: PathLike,
    data: PathLike,
    *,
    images: PathLike | None = None,
    split: str | None = None,
    backend: str = "auto",
    device: str | int = "auto",
    precision: str = "auto",
    score: float = EVAL_SCORE,
    nms: float | None = None,
    max_boxes: int = EVAL_MAX_BOXES,
    report: PathLike | None = None,
) -> Evaluation:
    """Measure AP, and precision and recall at the bundle's own score. Each figure is from 0 to 1.

    With `report`, also write one self-contained HTML page there.
    """
    opened = open_bundle(bundle)
    settings = for_scoring(opened.manifest.settings).with_thresholds(score, nms, max_boxes)
    if report is not None:
        protect_inputs(report, data, *opened.paths)
        if Path(report).suffix.lower() not in (".html", ".htm"):
            raise YolotinyError(f"{report} is not the name of a web page. End it in .html.")
    dataset = read_dataset(data, images, split).matched(settings.labels)
    engine = Engine(opened, EngineChoices(backend, device, precision))
    accuracy = Accuracy.measure(engine, dataset.samples, settings)
    warn_of_class_order(accuracy, dataset.source)
    if report is not None:
        from yolotiny.measuring.html_report import write_report

        write_report(report, opened.path.resolve().name, accuracy, dataset.skipped_boxes)
    return Evaluation(
        ap=accuracy.scores.ap,
        ap50=accuracy.scores.ap50,
        per_class=_per_class(accuracy, settings.labels),
        images=len(dataset.samples),
        skipped_boxes=dataset.skipped_boxes,
        backend=engine.plan.backend.value,
        precision=str(engine.plan.precision),
        at_threshold=_plain(accuracy.at_threshold()),
        best_threshold=_plain(accuracy.best_threshold()),
        confusion=Confusion(labels=[*settings.labels, None], matrix=accuracy.confusion.tolist()),
    )

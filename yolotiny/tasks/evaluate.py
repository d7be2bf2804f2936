"""Measure a bundle's accuracy on labelled pictures."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from yolotiny.bundle.bundle import open_bundle
from yolotiny.datasets.dataset import Dataset
from yolotiny.datasets.reading import read_dataset
from yolotiny.errors import YolotinyError
from yolotiny.measuring import scoring
from yolotiny.measuring.scoring import EVAL_MAX_BOXES, EVAL_SCORE, Scores
from yolotiny.model.settings import Settings
from yolotiny.predicting.detections import Detections
from yolotiny.predicting.engine import Engine, EngineChoices
from yolotiny.support.extras import require
from yolotiny.support.files import PathLike, protect_inputs
from yolotiny.support.progress import track


@dataclass(frozen=True)
class Evaluation:
    """`per_class` maps each label to its `ap`, `ap50` and `boxes`; both figures are None for a class with no box."""

    ap: float
    ap50: float
    per_class: dict[str, dict[str, Any]]
    images: int
    skipped_boxes: int
    backend: str
    precision: str


def for_scoring(settings: Settings) -> Settings:
    return settings.with_thresholds(EVAL_SCORE, None, EVAL_MAX_BOXES)


def detect_all(engine: Engine, paths: Sequence[Path], settings: Settings, description: str) -> list[Detections]:
    return list(track(engine.stream(paths, settings), description, len(paths)))


def measure(engine: Engine, dataset: Dataset, settings: Settings) -> tuple[Scores, list[Detections]]:
    """`dataset` must already be matched to the engine's labels."""
    require("faster_coco_eval", "Measuring accuracy")
    found = detect_all(engine, [sample.path for sample in dataset.samples], settings, "Evaluating")
    return scoring.score(dataset.samples, found, len(settings.labels)), found


def _per_class(dataset: Dataset, scores: Scores, labels: Sequence[str]) -> dict[str, dict[str, Any]]:
    counted = np.concatenate([sample.class_ids[~sample.ignored] for sample in dataset.samples])
    table = {}
    for class_id, (label, count) in enumerate(
        zip(labels, np.bincount(counted, minlength=len(labels)).tolist(), strict=True)
    ):
        own = scores.of_class(class_id)
        figures = {"ap": own.ap, "ap50": own.ap50} if count else {"ap": None, "ap50": None}
        table[f"{label} ({class_id})" if label in table else label] = {**figures, "boxes": count}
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
    """Return COCO AP and AP50, each from 0 to 1. With `report`, also write one self-contained HTML page there."""
    opened = open_bundle(bundle)
    settings = opened.manifest.settings.with_thresholds(score, nms, max_boxes)
    if report is not None:
        protect_inputs(report, data, *opened.paths)
        if Path(report).suffix.lower() not in (".html", ".htm"):
            raise YolotinyError(f"{report} is not the name of a web page. End it in .html.")
    dataset = read_dataset(data, images, split).matched(settings.labels)
    engine = Engine(opened, EngineChoices(backend, device, precision))
    scores, found = measure(engine, dataset, settings)
    per_class = _per_class(dataset, scores, settings.labels)
    plan = engine.plan
    result = Evaluation(
        scores.ap, scores.ap50, per_class, len(found), dataset.skipped_boxes, plan.backend, plan.precision
    )
    if report is not None:
        from yolotiny.measuring.html_report import write_report

        write_report(report, opened, dataset, found, scores, per_class)
    return result

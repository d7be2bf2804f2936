"""Write the reports: each one file, with no script and nothing to fetch."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path

import jinja2
import numpy as np

from yolotiny.errors import YolotinyError
from yolotiny.files.disk import PathLike
from yolotiny.files.outputs import OutputFile
from yolotiny.files.private_paths import without_private_folders
from yolotiny.files.text import printable
from yolotiny.measuring.accuracy import Accuracy
from yolotiny.measuring.comparison import Changes
from yolotiny.measuring.detectors import Measured
from yolotiny.measuring.intervals import Interval
from yolotiny.measuring.operating_points import OperatingPoint, confusion_matrix
from yolotiny.measuring.scoring import precision_curve
from yolotiny.measuring.suspects import Suspect
from yolotiny.reporting.provenance import data_facts, subject_of
from yolotiny.reporting.scenes import close_up, scene_of, worst_images
from yolotiny.version import __version__

_MOST_IN_MATRIX = 20
_SUSPECTS_SHOWN = 25
_SIGNATURE = rb"(?s)\s*<!doctype html>.*<style>\s*:root \{ --ink: #1c2330; --faint: "


def report_file(path: PathLike, overwrite: bool) -> OutputFile:
    """Return the file of `--report`. Refuse a path that a browser would not open as a page."""
    if Path(path).suffix.lower() not in (".html", ".htm"):
        raise YolotinyError(f"{path} is not the name of a web page. End it in .html.")
    return OutputFile(path, overwrite, "--report", _SIGNATURE)


def _shown(value: object) -> object:
    # What a macro gives is HTML already, and must stay marked as that.
    return value if hasattr(value, "__html__") else printable(without_private_folders(str(value)))


def _points(values: Iterable[float]) -> str:
    """Spell up to 101 values from 0 to 1 as the points of an SVG line."""
    return " ".join(f"{place},{100 - 100 * value:.1f}" for place, value in enumerate(values))


def _shown_classes(accuracy: Accuracy) -> list[int]:
    return np.flatnonzero(accuracy.outcomes.box_counts).tolist()


def _curves(accuracy: Accuracy) -> dict[int | None, str]:
    """Return precision against recall for all classes, under None, and for each."""
    curves = {class_id: precision_curve(accuracy.outcomes, class_id) for class_id in _shown_classes(accuracy)}
    mean = np.mean(list(curves.values()), 0) if curves else ()
    return {None: _points(mean), **{class_id: _points(curve) for class_id, curve in curves.items()}}


@dataclass(frozen=True)
class _Figures:
    """One class, or all together."""

    class_id: int | None
    boxes: int
    ap: float
    ap50: float
    interval: Interval
    at_threshold: OperatingPoint
    best: OperatingPoint
    # SVG points of each figure against the confidence threshold.
    by_score: dict[str, str]


def _figures(accuracy: Accuracy, class_id: int | None) -> _Figures:
    scores = accuracy.scores
    ranking = accuracy.ranking(class_id)
    points = [ranking.at(place / 100) for place in range(101)]
    highest = ranking.scores.max(initial=0)
    return _Figures(
        class_id,
        ranking.true_boxes,
        scores.ap if class_id is None else scores.class_ap[class_id],
        scores.ap50 if class_id is None else scores.class_ap50[class_id],
        accuracy.ap50_interval(class_id),
        accuracy.at_threshold(class_id),
        ranking.best(accuracy.lowest_score),
        {
            "precision": _points(point.precision for point in points if point.score <= highest and point.precision),
            "recall": _points(point.recall for point in points),
            "F1": _points(point.f1 for point in points),
        },
    )


def _matrix(accuracy: Accuracy) -> tuple[list[str], list[list[int]]]:
    """Return the confusion matrix of the classes with the most mistakes, and their names."""
    labels = accuracy.labels
    counts = confusion_matrix(accuracy.thresholded)
    wrong = (counts.sum(0) + counts.sum(1) - 2 * counts.diagonal())[:-1]
    shown = [*sorted(np.argsort(-wrong, kind="stable")[:_MOST_IN_MATRIX]), len(labels)]
    return [[*labels, "nothing"][place] for place in shown], counts[np.ix_(shown, shown)].tolist()


def _write(file: OutputFile, template: str, measured: Measured, split: str | None, **values: object) -> None:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("yolotiny.reporting", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_shown,
    )
    page = environment.get_template(f"{template}.html.j2").render(
        labels=measured.accuracy.labels,
        class_ids=_shown_classes(measured.accuracy),
        data=data_facts(measured, split),
        date=datetime.now(timezone.utc).strftime("%Y-%m-%d %H:%M UTC"),
        version=__version__,
        **values,
    )
    file.write(page)


def write_evaluation(
    file: OutputFile, measured: Measured, split: str | None, suspects: Sequence[Suspect], misfit: str | None
) -> None:
    """Write `eval`'s report. `misfit` is the reason to doubt that the data suits the detector, if there is one."""
    accuracy = measured.accuracy
    _write(
        file,
        "evaluation",
        measured,
        split,
        subject=subject_of(measured),
        misfit=misfit,
        unscored=measured.dataset.unscored,
        thresholds=accuracy.thresholds,
        entries=[_figures(accuracy, class_id) for class_id in (None, *_shown_classes(accuracy))],
        curves=_curves(accuracy),
        matrix=_matrix(accuracy),
        scenes=[scene_of(accuracy.thresholded, image) for image in worst_images(accuracy.thresholded)],
        suspects=[(suspect, close_up(accuracy.for_suspects, suspect)) for suspect in suspects[:_SUSPECTS_SHOWN]],
    )


def write_comparison(
    file: OutputFile, old: Measured, new: Measured, changes: Changes, split: str | None, misfit: str | None
) -> None:
    """Write `compare`'s report, with old beside new."""
    sides = (old.accuracy, new.accuracy)
    _write(
        file,
        "comparison",
        old,
        split,
        old=subject_of(old),
        new=subject_of(new),
        changes=changes,
        misfit=misfit,
        box_counts=old.accuracy.outcomes.box_counts.tolist(),
        at_thresholds=[(str(side.thresholds), side.at_threshold()) for side in sides],
        curves=[_curves(side) for side in sides],
        scenes=[
            (gain, [scene_of(side.thresholded, image) for side in sides])
            for image, gain in changes.most_changed.items()
        ],
    )

"""Measure a detector's accuracy on labelled images."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypedDict

import numpy as np

from yolotiny.arguments import checks_arguments
from yolotiny.errors import YolotinyError, fraction, log, some
from yolotiny.files.disk import PathLike
from yolotiny.files.labels import distinct_labels
from yolotiny.measuring.accuracy import Accuracy, Thresholds
from yolotiny.measuring.data_fit import mismatch
from yolotiny.measuring.detectors import ModelDetector, Scoring, open_detector, read_validation_set
from yolotiny.measuring.matching import NO_BOX
from yolotiny.measuring.operating_points import OperatingPoint, confusion_matrix
from yolotiny.measuring.outcome_table import OutcomeTable, outcomes_file
from yolotiny.measuring.outcomes import Outcomes
from yolotiny.measuring.scoring import EVAL_MAX_BOXES, EVAL_SCORE
from yolotiny.measuring.stress import ap50_on_bad_days
from yolotiny.measuring.suspects import Suspect, find_suspects
from yolotiny.predicting.opening import EngineChoices
from yolotiny.predicting.predictor import Predictor
from yolotiny.reporting.evaluation import Findings, write_evaluation
from yolotiny.reporting.pages import report_file
from yolotiny.results import Result, Table
from yolotiny.spec.class_names import spell_class_scores
from yolotiny.tasks.on_the_way import runnable_or_frozen
from yolotiny.verifying.checks import CheckRunner, Status
from yolotiny.verifying.detector_checks import AccuracyChecks, Floors, check_detector

# Above this, the user most likely meant the confidence threshold.
_HIGHEST_USUAL_CUTOFF = 0.1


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
    ap50_interval: list[float] | None


class Confusion(TypedDict):
    """Boxes by true class (rows) and detected class (columns). The last label, None, stands for no box."""

    labels: list[str | None]
    matrix: list[list[int]]


class SuspectLabel(TypedDict):
    """A label to look at. `box` is the true box in doubt, or the detection that has none. `score` is from 0 to 1."""

    image: str
    kind: str
    box: list[float]
    score: float
    label: str


class Stress(TypedDict):
    """A kind of copy, such as `darker`, and the AP50 on it."""

    name: str
    ap50: float


@dataclass(frozen=True, repr=False)
class Figures:
    """What `eval --json` prints. `at_threshold` and `confusion` are at the confidence threshold in use."""

    ap: float
    ap50: float
    per_class: dict[str, ClassFigures]
    images: int
    skipped_boxes: int
    # The labelled classes that the detector lacks, and that no figure counts.
    unscored_classes: list[str]
    backend: str
    number_format: str
    at_threshold: Point
    best_threshold: Point
    confusion: Confusion
    ap50_interval: list[float]
    suspect_labels: list[SuspectLabel]
    # The thresholds that were asked for, each as `freeze --class-score` takes it.
    class_scores: list[str]
    # COCO's AP for objects of up to 32x32 pixels, up to 96x96, and more. None where there is no such object.
    ap_small: float | None
    ap_medium: float | None
    ap_large: float | None
    stress: list[Stress]
    # The targets that were missed, and the model's checks that failed, in words. Only a report runs the latter.
    failed_checks: list[str]


class Evaluation(Figures, Result):
    """What `evaluate` found. Its table has a row for each class; `outcomes` has one for each box."""

    # It is no field, so that `dataclasses.asdict` gives plain data.
    outcomes: OutcomeTable

    def _headline(self) -> str:
        return f"AP {self.ap:.3f}, AP50 {self.ap50:.3f} on {self.images} images ({self.backend}, {self.number_format})"

    def _table(self) -> Table:
        rows = []
        for label, figures in self.per_class.items():
            point = figures["at_threshold"]
            at_threshold = point.values() if point else [None] * 4
            rows.append((label, figures["boxes"], figures["ap"], figures["ap50"], *at_threshold))
        return Table(("label", "boxes", "ap", "ap50", "threshold", "precision", "recall", "f1"), rows)


def _plain(point: OperatingPoint) -> Point:
    return Point(score=point.score, precision=point.precision, recall=point.recall, f1=point.f1)


def _class_figures(accuracy: Accuracy, class_id: int) -> ClassFigures:
    count = int(accuracy.outcomes.box_counts[class_id])
    return ClassFigures(
        ap=float(accuracy.scores.class_ap[class_id]) if count else None,
        ap50=float(accuracy.scores.class_ap50[class_id]) if count else None,
        boxes=count,
        at_threshold=_plain(accuracy.at_threshold(class_id)) if count else None,
        best_threshold=_plain(accuracy.best_threshold(class_id)) if count else None,
        ap50_interval=list(accuracy.ap50_interval(class_id)) if count else None,
    )


def _suspect_label(outcomes: Outcomes, suspect: Suspect) -> SuspectLabel:
    table, row = (outcomes.found, suspect.row) if suspect.true_row == NO_BOX else (outcomes.truth, suspect.true_row)
    return SuspectLabel(
        image=str(outcomes.samples[suspect.image].path),
        kind=suspect.kind.value,
        box=table.boxes[row].astype(float).round(2).tolist(),
        score=round(suspect.score, 4),
        label=outcomes.labels[table.class_ids[row]],
    )


def _scores_for_recall(accuracy: Accuracy, recall: float) -> dict[int, float]:
    """Find the highest threshold at which each class reaches a recall. One that never does is left out, aloud."""
    scores = {}
    short = []
    for class_id in np.flatnonzero(accuracy.outcomes.box_counts).tolist():
        ranking = accuracy.ranking(class_id)
        if point := ranking.for_recall(recall):
            scores[class_id] = max(point.score, accuracy.lowest_score)
        else:
            short.append(f"{accuracy.labels[class_id]} (at most {ranking.at(0).recall:.3f})")
    if short:
        log.warning(
            "These classes cannot reach a recall of %g, and keep their thresholds: %s.", recall, some(short, 10)
        )
    return scores


def _check_question(threshold: float | None, for_recall: float | None, score: float) -> None:
    if threshold is not None and for_recall is not None:
        raise YolotinyError("--threshold and --for-recall each choose the confidence thresholds. Give only one.")
    fraction("--for-recall", for_recall or 0)
    if threshold is not None and fraction("--threshold", threshold) < score:
        raise YolotinyError(f"--threshold {threshold:g} is below --ap-cutoff (--score) {score:g}, so lower that too.")
    if score > _HIGHEST_USUAL_CUTOFF and threshold is None and for_recall is None:
        log.warning(
            "--score %g only leaves weaker boxes out of AP. To try it as the confidence threshold, use --threshold %g.",
            *(score, score),
        )


def _with_asked_thresholds(
    accuracy: Accuracy, threshold: float | None, for_recall: float | None
) -> tuple[Accuracy, dict[int, float]]:
    """Put the thresholds in use that were asked for, and return those by class."""
    own = accuracy.thresholds
    if threshold is not None:
        classes = len(accuracy.labels)
        return accuracy.with_thresholds(Thresholds.same(threshold, classes)), dict.fromkeys(range(classes), threshold)
    if for_recall is None:
        return accuracy, {}
    chosen = _scores_for_recall(accuracy, for_recall)
    of_class = tuple(chosen.get(class_id, score) for class_id, score in enumerate(own.of_class))
    return accuracy.with_thresholds(replace(own, of_class=of_class)), chosen


@checks_arguments
def evaluate(
    bundle: PathLike | Predictor,
    data: PathLike,
    *,
    images: PathLike | None = None,
    split: str | None = None,
    backend: str = "auto",
    device: str | int = "auto",
    precision: str = "auto",
    score: float | None = None,
    nms: float | None = None,
    max_boxes: int = EVAL_MAX_BOXES,
    report: PathLike | None = None,
    outcomes: PathLike | None = None,
    threshold: float | None = None,
    for_recall: float | None = None,
    stress: bool = False,
    min_ap50: float | None = None,
    min_ap: float | None = None,
    min_recall: float | None = None,
    min_class_recall: float | None = None,
    min_precision: float | None = None,
    overwrite: bool = False,
) -> Evaluation:
    """Measure AP, and precision and recall at the confidence threshold. Each figure is from 0 to 1.

    `bundle` may also be a Predictor, an export folder or stored detections. `threshold` is the confidence threshold to
    try, and `score` the cutoff below which AP counts no box. The arguments are the flags of `yolotiny eval`.
    """
    scoring = Scoring(score, nms, max_boxes)
    _check_question(threshold, for_recall, EVAL_SCORE if score is None else score)
    floors = Floors(min_ap50, min_ap, min_recall, min_class_recall, min_precision)
    floors.check_flags(has_data=True)
    detector = open_detector(bundle, EngineChoices(backend, device, precision), open_model=runnable_or_frozen)
    if stress and not isinstance(detector, ModelDetector):
        raise YolotinyError(f"{detector.path} holds stored detections, and --stress needs a model to run. Give that.")
    inputs = (data, images, *detector.inputs)
    page = None if report is None else report_file(report, overwrite).checked(*inputs)
    if outcomes is not None and Path(outcomes).suffix.lower() != ".csv":
        raise YolotinyError(f"{outcomes} is not the name of a CSV file. End it in .csv.")
    if outcomes is not None:
        outcomes_file(outcomes, overwrite).checked(*inputs)
    measured = detector.measure(read_validation_set(data, images, split, detector), scoring)
    accuracy, chosen = _with_asked_thresholds(measured.accuracy, threshold, for_recall)
    if cause := mismatch(accuracy.outcomes, accuracy.scores.ap50, measured.dataset.source):
        log.warning("%s", cause)
    suspects = find_suspects(accuracy.for_suspects)
    labels = accuracy.labels
    measured = replace(measured, accuracy=accuracy)
    on_copies = {}
    if stress and isinstance(detector, ModelDetector):
        on_copies = ap50_on_bad_days(detector.engine, measured.dataset.samples, measured.scored_with)
    targets = CheckRunner()
    for name, test in AccuracyChecks(detector, measured.dataset, measured).targets(floors).items():
        targets.run_or_fail(name, test)
    checks = check_detector(detector) if page else []
    by_size = {size: scores.ap for size, scores in accuracy.scores_by_size.items()}
    result = Evaluation(
        ap=accuracy.scores.ap,
        ap50=accuracy.scores.ap50,
        per_class={label: _class_figures(accuracy, place) for place, label in enumerate(distinct_labels(labels))},
        images=len(measured.dataset.samples),
        skipped_boxes=measured.dataset.skipped_boxes,
        unscored_classes=list(measured.dataset.unscored),
        backend=measured.backend,
        number_format=measured.precision,
        at_threshold=_plain(accuracy.at_threshold()),
        best_threshold=_plain(accuracy.best_threshold()),
        confusion=Confusion(labels=[*labels, None], matrix=confusion_matrix(accuracy.thresholded).tolist()),
        ap50_interval=list(accuracy.ap50_interval()),
        suspect_labels=[_suspect_label(accuracy.for_suspects, suspect) for suspect in suspects],
        class_scores=spell_class_scores(chosen, labels),
        ap_small=by_size.get("small"),
        ap_medium=by_size.get("medium"),
        ap_large=by_size.get("large"),
        stress=[Stress(name=name, ap50=ap50) for name, ap50 in on_copies.items()],
        failed_checks=[f"{one.title}: {one.detail}" for one in checks + targets.checks if one.status is Status.FAIL],
    )
    result.outcomes = OutcomeTable(accuracy.outcomes, accuracy.thresholds.floors)
    if outcomes is not None:
        result.outcomes.to_csv(outcomes, overwrite=overwrite)
    if page:
        write_evaluation(page, measured, split, Findings(checks, targets.checks, cause, suspects, on_copies))
    return result

"""The report of `eval`: what was measured, and which classes to work on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from yolotiny.files.outputs import OutputFile
from yolotiny.measuring.accuracy import Accuracy
from yolotiny.measuring.detectors import Measured
from yolotiny.measuring.intervals import Interval
from yolotiny.measuring.operating_points import OperatingPoint, confusion_matrix
from yolotiny.measuring.suspects import Suspect
from yolotiny.reporting.pages import images_for, line_points, precision_curves, write_page
from yolotiny.reporting.provenance import subject_of
from yolotiny.reporting.scenes import Gallery, Scene
from yolotiny.verifying.checks import Check

_MOST_IN_MATRIX = 12
_SUSPECTS_SHOWN = 25
# Another threshold is advised if it gains this much F1, and reaches a usable one.
_WORTH_A_THRESHOLD = 0.05
_USABLE_F1 = 0.4
_FEW_BOXES = 10


@dataclass(frozen=True)
class Findings:
    """What `eval` found beside the figures."""

    checks: Sequence[Check]
    targets: Sequence[Check]
    # The reason to doubt that the data suits the detector.
    mismatch: str | None
    suspects: Sequence[Suspect]
    # AP50 on each kind of copy.
    on_copies: Mapping[str, float]


@dataclass(frozen=True)
class _Figures:
    """One class, or all together. The counts are at the confidence threshold."""

    class_id: int | None
    boxes: int
    misses: int
    false: int
    ap: float
    ap50: float
    interval: Interval
    at_threshold: OperatingPoint
    best: OperatingPoint
    # SVG points of each figure against the confidence threshold.
    by_score: dict[str, str]

    @property
    def mistakes(self) -> int:
        return self.misses + self.false

    @property
    def badness(self) -> float:
        """Its mistakes for each box. A class with a box or two is not the worst for one unlucky miss."""
        return self.mistakes / (2 * self.boxes - self.misses + self.false + _FEW_BOXES)


def _figures(accuracy: Accuracy, class_id: int | None) -> _Figures:
    scores = accuracy.scores
    ranking = accuracy.ranking(class_id)
    points = [ranking.at(place / 100) for place in range(101)]
    highest = ranking.scores.max(initial=0)
    counts = accuracy.thresholded.counts_by_image(class_id)
    return _Figures(
        class_id,
        ranking.true_boxes,
        int(counts.misses.sum()),
        int(counts.false.sum()),
        scores.ap if class_id is None else scores.class_ap[class_id],
        scores.ap50 if class_id is None else scores.class_ap50[class_id],
        accuracy.ap50_interval(class_id),
        accuracy.at_threshold(class_id),
        ranking.best(accuracy.lowest_score),
        {
            "precision": line_points(point.precision for point in points if point.score <= highest and point.precision),
            "recall": line_points(point.recall for point in points),
            "F1": line_points(point.f1 for point in points),
        },
    )


def _advice(entry: _Figures, confusion: np.ndarray, labels: Sequence[str]) -> str:
    """Say what to try for a class, from its own figures."""
    if not entry.mistakes:
        return ""
    if not entry.boxes:
        return "The data has no box of this class. Label these objects, or leave the class out with --classes."
    taken_for = np.where(np.arange(len(labels)) == entry.class_id, 0, confusion[entry.class_id, :-1])
    other = int(taken_for.argmax())
    if taken_for[other] > max(entry.mistakes / 3, 1):
        return f"{taken_for[other]} of its boxes are taken for {labels[other]}. Check the labels of both."
    if entry.boxes < _FEW_BOXES:
        return "It has too few true boxes to tell much. Label more images of it."
    if entry.best.f1 > max(entry.at_threshold.f1 + _WORTH_A_THRESHOLD, _USABLE_F1):
        return (
            f"At a threshold of {entry.best.score:.2g}, its F1 on these images would be {entry.best.f1:.2f} "
            f"in place of {entry.at_threshold.f1:.2f}. Try that with freeze --class-score."
        )
    if entry.misses >= entry.false:
        return "Another threshold would not mend it. Train on more such images; for small objects, at a larger size."
    return "Another threshold would not mend it. See whether these objects lack labels, or train on such images."


def _worst_scenes(gallery: Gallery, accuracy: Accuracy, class_id: int, most: int) -> list[Scene]:
    counts = accuracy.thresholded.counts_by_image(class_id)
    mistakes = counts.misses + counts.false
    worst = np.argsort(-mistakes, kind="stable")[:most]
    return [gallery.scenes([accuracy.thresholded], image, class_id)[0] for image in worst.tolist() if mistakes[image]]


def _matrix(counts: np.ndarray, labels: Sequence[str]) -> tuple[list[str], list[list[int]]]:
    """Return the confusion matrix of the classes that are confused most, or else have most mistakes, with names."""
    wrong = counts - np.diag(counts.diagonal())
    confused, mistakes = ((table.sum(0) + table.sum(1))[: len(labels)] for table in (wrong[:-1, :-1], wrong))
    shown = [*sorted(np.lexsort((-mistakes, -confused))[:_MOST_IN_MATRIX]), len(labels)]
    return [[*labels, "nothing"][place] for place in shown], counts[np.ix_(shown, shown)].tolist()


def write_evaluation(file: OutputFile, measured: Measured, split: str | None, findings: Findings) -> None:
    accuracy = measured.accuracy
    gallery = Gallery(measured.dataset.samples)
    confusion = confusion_matrix(accuracy.thresholded)
    classes = {class_id: _figures(accuracy, class_id) for class_id in accuracy.thresholded.shown_classes}
    worst_first = sorted(classes, key=lambda class_id: -classes[class_id].badness)
    write_page(
        file,
        "evaluation",
        measured,
        split,
        subject=subject_of(measured, measured.detector.path.resolve().name, findings.checks),
        findings=findings,
        unscored=measured.dataset.unscored,
        thresholds=accuracy.thresholds,
        overall=_figures(accuracy, None),
        class_ids=worst_first,
        classes=classes,
        advice={class_id: _advice(entry, confusion, accuracy.labels) for class_id, entry in classes.items()},
        scenes={one: _worst_scenes(gallery, accuracy, one, images_for(rank)) for rank, one in enumerate(worst_first)},
        sizes=[(size, one.box_counts.sum(), accuracy.scores_by_size[size]) for size, one in accuracy.by_size.items()],
        curves=precision_curves(accuracy),
        matrix=_matrix(confusion, accuracy.labels),
        suspects=[(one, gallery.close_up(accuracy.for_suspects, one)) for one in findings.suspects[:_SUSPECTS_SHOWN]],
    )

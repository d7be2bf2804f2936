"""Run a model over labelled pictures, and hold all that can be said about the result."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from yolotiny.boxes import iou
from yolotiny.datasets.dataset import Sample
from yolotiny.errors import log, some
from yolotiny.measuring import scoring
from yolotiny.measuring.operating_points import OperatingPoint, Outcomes, confusion_matrix
from yolotiny.measuring.scoring import EVAL_MAX_BOXES, EVAL_SCORE, Scores
from yolotiny.model.heads.cells import Cells
from yolotiny.model.settings import Settings
from yolotiny.predicting.detections import Detections
from yolotiny.predicting.engine import Engine
from yolotiny.predicting.pipeline import Framing
from yolotiny.support.extras import require
from yolotiny.support.progress import track

_LEAST_TRUSTED_SCORE = 0.25
_LOW_AP50 = 0.5
_CLEAR_GAIN = 0.15


def for_scoring(settings: Settings) -> Settings:
    """Return the settings at which AP is measured. A box may have several classes, as when frameworks validate."""
    return replace(settings, score=EVAL_SCORE, max_boxes=EVAL_MAX_BOXES, multilabel=True)


def detect_all(engine: Engine, paths: Sequence[Path], settings: Settings, description: str) -> list[Detections]:
    """Detect in every picture, with a progress bar."""
    return list(track(engine.stream(paths, settings), description, len(paths)))


def _within(found: Sequence[Detections], settings: Settings) -> list[Detections]:
    return [one[one.scores > settings.score][: settings.max_boxes] for one in found]


def as_truth(paths: Sequence[Path], found: Sequence[Detections], score: float) -> list[Sample]:
    """Let a model's detections above `score` stand in for labels. Its near misses count neither way."""
    likely = [one[one.scores > score / 2] for one in found]
    return [
        Sample(path, one.boxes, one.class_ids, one.scores <= score) for path, one in zip(paths, likely, strict=True)
    ]


def agreement_score(settings: Settings) -> float:
    """Return the score above which a model's detections can stand in for labels. Some ship with one near zero."""
    return max(settings.score, _LEAST_TRUSTED_SCORE)


@dataclass(frozen=True)
class Accuracy:
    """A model's detections on some pictures, at the thresholds for AP and at those that it ships with."""

    samples: Sequence[Sample]
    # Down to the lower of the two scores.
    found: Sequence[Detections]
    # The same, with as many classes for a box as the bundle reports.
    found_as_shipped: Sequence[Detections]
    scored_with: Settings
    shipped_with: Settings

    @classmethod
    def measure(cls, engine: Engine, samples: Sequence[Sample], scored_with: Settings | None = None) -> "Accuracy":
        """The samples' classes must already be matched to the model's."""
        require("faster_coco_eval", "Measuring accuracy")
        shipped = engine.settings
        scored = scored_with or for_scoring(shipped)
        widest = scored.with_thresholds(
            min(scored.score, shipped.score), None, max(scored.max_boxes, shipped.max_boxes)
        )
        as_shipped = replace(widest, multilabel=shipped.multilabel)

        def decode(framing: Framing, cells: Sequence[Cells]) -> tuple[Detections, Detections]:
            found = framing.detections(cells, widest)
            return found, found if shipped.multilabel == widest.multilabel else framing.detections(cells, as_shipped)

        paths = [sample.path for sample in samples]
        pairs = list(track(engine.stream_decoded(paths, widest.score, decode), "Evaluating", len(paths)))
        return cls(samples, [pair[0] for pair in pairs], [pair[1] for pair in pairs], scored, shipped)

    @cached_property
    def scores(self) -> Scores:
        return scoring.score(self.samples, _within(self.found, self.scored_with), len(self.scored_with.labels))

    @cached_property
    def shipped(self) -> list[Detections]:
        """The detections that the bundle gives by default."""
        return _within(self.found_as_shipped, self.shipped_with)

    @cached_property
    def outcomes(self) -> Outcomes:
        return Outcomes.of(self.samples, [one[: self.shipped_with.max_boxes] for one in self.found_as_shipped])

    def _of(self, class_id: int | None) -> Outcomes:
        return self.outcomes if class_id is None else self.outcomes.of_class(class_id)

    def at_threshold(self, class_id: int | None = None) -> OperatingPoint:
        """Return the figures at the bundle's own score, for one class or for all boxes together."""
        return self._of(class_id).at(self.shipped_with.score)

    def best_threshold(self, class_id: int | None = None) -> OperatingPoint:
        """Return the figures at the score with the best F1."""
        return self._of(class_id).best(min(self.scored_with.score, self.shipped_with.score))

    @cached_property
    def box_counts(self) -> list[int]:
        """The number of true boxes in each class."""
        return np.bincount(self.outcomes.true_class_ids, minlength=len(self.scored_with.labels)).tolist()

    @cached_property
    def confusion(self) -> np.ndarray:
        return confusion_matrix(self.samples, self.shipped, len(self.scored_with.labels))


def likely_classes(samples: Sequence[Sample], found: Sequence[Detections], classes: int) -> list[int]:
    """Pair each detected class with the true class that its boxes most often lie on."""
    votes = np.eye(classes) * 1e-6
    for sample, one in zip(samples, found, strict=True):
        guessed, true = np.nonzero(iou(one.boxes[:, None], sample.boxes) > 0.5)
        np.add.at(votes, (one.class_ids[guessed], sample.class_ids[true]), one.scores[guessed])
    meaning = [0] * classes
    for _ in range(classes):
        row, column = divmod(int(votes.argmax()), classes)
        meaning[row] = column
        votes[row] = -1
        votes[:, column] = -1
    return meaning


def warn_of_class_order(accuracy: Accuracy, source: str) -> None:
    """Say so if AP is low, and another order of the classes would make it high."""
    ap50 = accuracy.scores.ap50
    labels = accuracy.scored_with.labels
    if ap50 > _LOW_AP50:
        return
    meaning = np.array(likely_classes(accuracy.samples, accuracy.found, len(labels)))
    if (meaning == np.arange(len(labels))).all():
        return
    renamed = [replace(one, class_ids=meaning[one.class_ids]) for one in accuracy.found]
    better = replace(accuracy, found=renamed).scores.ap50
    if better > max(2 * ap50, ap50 + _CLEAR_GAIN):
        moves = [f"{labels[ours]} on {labels[theirs]}" for ours, theirs in enumerate(meaning) if ours != theirs]
        log.warning(
            "AP50 is %.3f, and would be %.3f with the classes in another order: the model says %s. "
            "Check the order of the names in %s, and of the --labels that the model was frozen with.",
            *(ap50, better, some(moves), source),
        )

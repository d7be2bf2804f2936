"""Run a model over labelled images, and hold all that can be said about the result."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from yolotiny.concurrency.progress import track
from yolotiny.datasets.dataset import Sample
from yolotiny.images.loading import ImageLike
from yolotiny.measuring.intervals import Interval, Resampled, ap_interval, images_with_boxes
from yolotiny.measuring.operating_points import OperatingPoint, Ranking
from yolotiny.measuring.outcomes import SIZES, Outcomes
from yolotiny.measuring.scoring import EVAL_MAX_BOXES, EVAL_SCORE, Scores
from yolotiny.measuring.suspects import telling_score
from yolotiny.measuring.tables import FoundBoxes
from yolotiny.predicting.detections import Detections
from yolotiny.predicting.engine import Engine
from yolotiny.spec.spec import Spec

USUAL_THRESHOLD = 0.25


def for_scoring(spec: Spec, *, as_used: bool = False) -> Spec:
    """Return the settings at which AP is measured.

    A box may have several classes, as when frameworks validate. `as_used`, it has them only if the model says so.
    """
    scored = spec.with_thresholds(EVAL_SCORE, None, EVAL_MAX_BOXES)
    return replace(scored, multilabel=spec.multilabel or not as_used, limits_each_class=True)


def as_truth(
    samples: Sequence[Sample], found: Iterable[Detections | FoundBoxes], score: float, margin: float = 0
) -> list[Sample]:
    """Let a model's detections above `score` and a `margin` stand in for labels. Its near misses count neither way."""
    likely = (one[one.scores > score / 2] for one in found)
    return [
        sample.with_labels(one.boxes, one.class_ids, one.scores <= score + margin)
        for sample, one in zip(samples, likely, strict=True)
    ]


def agreement_score(spec: Spec) -> float:
    """Return the score above which a model's detections can stand in for labels. Some models' is near zero."""
    return max(spec.lowest_score, USUAL_THRESHOLD)


@dataclass(frozen=True)
class Thresholds:
    """The confidence threshold in general, and that of each class."""

    score: float
    of_class: tuple[float, ...]

    @classmethod
    def of(cls, spec: Spec) -> "Thresholds":
        return cls(spec.score, spec.class_scores or (spec.score,) * len(spec.labels))

    @classmethod
    def same(cls, score: float, classes: int) -> "Thresholds":
        return cls(score, (score,) * classes)

    @property
    def floors(self) -> np.ndarray:
        return np.array(self.of_class, np.float32)

    @property
    def vary(self) -> bool:
        return set(self.of_class) != {self.score}

    def __str__(self) -> str:
        return "each class's own threshold" if self.vary else f"a confidence threshold of {self.score:g}"


@dataclass(frozen=True)
class Accuracy:
    """What a detector found on labelled images: as AP counts it, and at its own confidence threshold."""

    # At the settings for AP.
    outcomes: Outcomes
    # With the detector's own limit on boxes and classes for a box, but down to `lowest_score`.
    unthresholded: FoundBoxes
    thresholds: Thresholds
    lowest_score: float = EVAL_SCORE

    @classmethod
    def measure(
        cls,
        engine: Engine,
        samples: Sequence[Sample],
        scored_with: Spec | None = None,
        images: Iterable[ImageLike] | None = None,
    ) -> "Accuracy":
        """Run a model on the samples' files, or on `images` in their place. The classes must be the model's own."""
        own = engine.spec
        scored = scored_with or for_scoring(own)
        lowest = min(scored.score, own.lowest_score)
        widest = scored.with_thresholds(lowest, None, max(scored.max_boxes, own.max_boxes))
        one_class = replace(widest, multilabel=False, limits_each_class=False)
        runs = [widest] if own.multilabel or not scored.multilabel else [widest, one_class]
        images = [sample.path for sample in samples] if images is None else images
        results = list(track(engine.stream_under(images, runs), "Evaluating", len(samples)))
        tables = [FoundBoxes.of(found) for found in zip(*results, strict=True)]
        outcomes = Outcomes.of(samples, own.labels, tables[0].above(scored.score).best_of_each_class(scored.max_boxes))
        return cls(outcomes, tables[-1].best(own.max_boxes), Thresholds.of(own), lowest)

    @property
    def labels(self) -> tuple[str, ...]:
        return self.outcomes.labels

    @cached_property
    def scores(self) -> Scores:
        return Scores.of(self.outcomes)

    @cached_property
    def by_size(self) -> dict[str, Outcomes]:
        """The outcomes for each size of object that has a true box."""
        of_all = {size: self.outcomes.of_size(size) for size in SIZES}
        return {size: outcomes for size, outcomes in of_all.items() if outcomes.box_counts.any()}

    @cached_property
    def scores_by_size(self) -> dict[str, Scores]:
        return {size: Scores.of(outcomes) for size, outcomes in self.by_size.items()}

    @cached_property
    def resampled(self) -> Resampled:
        return Resampled.of(self.outcomes, only_ap50=True)

    def ap50_interval(self, class_id: int | None = None) -> Interval:
        """Return the 95% interval of AP50, for one class or for their mean."""
        images = images_with_boxes(self.outcomes, class_id)
        if class_id is None:
            return ap_interval(self.scores.ap50, self.resampled.ap50, images)
        return ap_interval(float(self.scores.class_ap50[class_id]), self.resampled.class_ap50[:, class_id], images)

    @cached_property
    def at_any_threshold(self) -> Outcomes:
        """The outcomes from which a threshold is chosen."""
        return self.outcomes.with_found(self.unthresholded)

    @cached_property
    def thresholded(self) -> Outcomes:
        """The outcomes of the detections that pass their class's threshold."""
        found = self.unthresholded
        return self.outcomes.with_found(found[found.scores > self.thresholds.floors[found.class_ids]])

    @cached_property
    def for_suspects(self) -> Outcomes:
        """The outcomes of the detections that are sure enough to cast doubt on a label, whatever the threshold."""
        found = self.unthresholded
        return self.outcomes.with_found(found.above(telling_score(found.scores, len(self.outcomes.truth))))

    def on_images(self, places: Sequence[int]) -> "Accuracy":
        """Return the result on some of the images, whose places must be in order."""
        outcomes = self.outcomes.on_images(places)
        return replace(self, outcomes=outcomes, unthresholded=self.unthresholded.on_images(places))

    def on_paths(self, paths: Iterable[Path]) -> "Accuracy":
        """Return the result on those of its images that have these paths."""
        wanted = set(paths)
        return self.on_images([place for place, sample in enumerate(self.outcomes.samples) if sample.path in wanted])

    def against_itself(self, margin: float = 0) -> "Accuracy":
        """Return the result with its own detections as labels. Those up to `margin` above its threshold are ignored."""
        score = max(float(self.thresholds.floors.min()), USUAL_THRESHOLD)
        found = self.outcomes.found
        on_images = (found[found.rows_of(image)] for image in range(len(self.outcomes.samples)))
        samples = as_truth(self.outcomes.samples, on_images, score, margin)
        return replace(self, outcomes=Outcomes.of(samples, self.labels, found))

    def with_thresholds(self, thresholds: Thresholds) -> "Accuracy":
        return replace(self, thresholds=thresholds)

    def at_threshold(self, class_id: int | None = None) -> OperatingPoint:
        """Return the figures at the confidence threshold, for one class or for all boxes together."""
        ranking = Ranking.of(self.thresholded, class_id)
        score = self.thresholds.score if class_id is None else self.thresholds.of_class[class_id]
        return OperatingPoint.of(score, int(ranking.right.sum()), len(ranking.right), ranking.true_boxes)

    def ranking(self, class_id: int | None = None) -> Ranking:
        """Return the detections of one class, or of all, for the figures at any threshold."""
        return Ranking.of(self.at_any_threshold, class_id)

    def best_threshold(self, class_id: int | None = None) -> OperatingPoint:
        """Return the figures at the threshold with the best F1."""
        return self.ranking(class_id).best(self.lowest_score)

"""Two detectors on the same images: what changed, and whether that is more than chance."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from yolotiny.datasets.dataset import Dataset
from yolotiny.errors import log
from yolotiny.measuring.accuracy import Accuracy, Thresholds
from yolotiny.measuring.detectors import Detector, Measured, Scoring, StoredDetector
from yolotiny.measuring.intervals import Interval, Resampled, change_interval, images_with_boxes
from yolotiny.measuring.matching import IOU_LEVELS
from yolotiny.measuring.outcomes import Outcomes
from yolotiny.measuring.scoring import EVAL_SCORE
from yolotiny.string_enum import StringEnum

MOST_CHANGED_IMAGES = 20
LIST_ALL = "Store the detections as JSON lines, which tell an image that shows nothing from one that was not run."
# Runtimes differ by this much through rounding alone, however sure that difference is.
_LEAST_CHANGE = 1e-4
_HIGHEST_CUTOFF = 0.5


class Direction(StringEnum):
    """How the new detector stands to the old."""

    BETTER = "better"
    WORSE = "worse"
    UNCLEAR = "unclear"


@dataclass(frozen=True)
class Change:
    """A figure of both detectors, their difference, and its 95% interval."""

    old: float
    new: float
    change: float
    interval: Interval

    @classmethod
    def of(cls, old: float, new: float, drawn_changes: np.ndarray, images: int) -> "Change":
        change = float(new - old)
        return cls(float(old), float(new), change, change_interval(change, drawn_changes, images))

    @property
    def direction(self) -> Direction:
        low, high = self.interval
        if low <= 0 <= high or abs(self.change) < _LEAST_CHANGE:
            return Direction.UNCLEAR
        return Direction.BETTER if low > 0 else Direction.WORSE


def _on_classes(measured: Measured, common: Dataset, shared: Sequence[int]) -> Measured:
    """Restate a result in the classes of `common`, which are those of the data set that `shared` lists."""
    accuracy = measured.accuracy
    own = [measured.dataset.places[place] for place in shared]
    moves = [own.index(class_id) if class_id in own else -1 for class_id in range(len(accuracy.labels))]
    before = accuracy.thresholds
    restated = Accuracy(
        Outcomes.of(common.samples, common.names or (), accuracy.outcomes.found.renumbered(moves)),
        accuracy.unthresholded.renumbered(moves),
        Thresholds(before.score, tuple(before.of_class[class_id] if class_id >= 0 else 1 for class_id in own)),
        accuracy.lowest_score,
    )
    return replace(measured, dataset=common, accuracy=restated)


def _on_same_classes(dataset: Dataset, old: Measured, new: Measured) -> tuple[Measured, Measured]:
    """Number both results' classes alike. A class that only one detector has scores 0 for the other."""
    if (old.accuracy.labels, old.dataset.places) == (new.accuracy.labels, new.dataset.places):
        return old, new
    labels = {
        place: one.accuracy.labels[own]
        for one in (new, old)
        for place, own in enumerate(one.dataset.places)
        if own >= 0
    }
    shared = sorted(labels)
    places = [shared.index(place) if place in labels else -1 for place in range(dataset.class_count)]
    common = dataset.renumbered(places, [labels[place] for place in shared])
    common = replace(common, unscored=tuple(name for name in old.dataset.unscored if name in new.dataset.unscored))
    return _on_classes(old, common, shared), _on_classes(new, common, shared)


def _shared_cutoff(old: Measured, new: Measured) -> float:
    """Return the score above which both can be scored alike, where stored detections were cut at a threshold.

    All of a file's scores may be high because its detector is sure, so the other keeps what it would report in use.
    """

    def in_use(one: Measured) -> float:
        return _HIGHEST_CUTOFF if isinstance(one.detector, StoredDetector) else min(one.accuracy.thresholds.of_class)

    return max(min(one.cut_at - _LEAST_CHANGE, in_use(other)) for one, other in ((old, new), (new, old)))


def listed_by_both(old: Measured, new: Measured) -> list[int] | None:
    """Return the images that both results mention, unless that is all that have a box, or none."""
    unlisted = {*old.unlisted, *new.unlisted}
    labelled = {place for place, sample in enumerate(old.dataset.samples) if not sample.ignored.all()}
    if labelled.isdisjoint(unlisted) or labelled <= unlisted:
        return None
    return [place for place in range(len(old.dataset.samples)) if place not in unlisted]


def measure_both(old: Detector, new: Detector, dataset: Dataset) -> tuple[Measured, Measured]:
    """Measure two detectors on equal terms."""
    scoring = Scoring(max(old.built_in_score, new.built_in_score, EVAL_SCORE))
    cutoff = _shared_cutoff(old.measure(dataset, scoring), new.measure(dataset, scoring))
    scoring = Scoring(max(scoring.score, cutoff))
    if scoring.score > EVAL_SCORE:
        log.warning("One detector has no boxes at or below %.3g, so both are scored above that.", scoring.score)
    pair = list(_on_same_classes(dataset, old.measure(dataset, scoring), new.measure(dataset, scoring)))
    for own, other in ((0, 1), (1, 0)):
        # Stored detections have no confidence threshold of their own.
        if isinstance(pair[own].detector, StoredDetector):
            accuracy = pair[own].accuracy.with_thresholds(pair[other].accuracy.thresholds)
            pair[own] = replace(pair[own], accuracy=accuracy)
    return pair[0], pair[1]


def _mistakes_at_all_levels(outcomes: Outcomes) -> np.ndarray:
    """Count each image's missed and false boxes, averaged over the IoU levels, so that a looser box counts in part."""
    images = len(outcomes.samples)
    truth = outcomes.truth
    levels = range(len(IOU_LEVELS))
    hits, excused = (
        sum(bits >> level & 1 for level in levels) / len(levels)
        for bits in (outcomes.matches.hits, outcomes.matches.excused)
    )
    # A hit is one false box less, and one miss less.
    false_less_found = np.bincount(outcomes.found.images, 1 - excused - 2 * hits, images)
    return np.bincount(truth.images[~truth.ignored], minlength=images) + false_less_found


@dataclass(frozen=True)
class Changes:
    """What changed from one result to another, on the same images and classes. Both see the same draws of images."""

    old: Accuracy
    new: Accuracy
    # Where stored detections do not mention some images: the others.
    listed: Sequence[int] | None = None

    @cached_property
    def _draws(self) -> tuple[Resampled, Resampled]:
        return Resampled.of(self.old.outcomes), Resampled.of(self.new.outcomes)

    @cached_property
    def ap50(self) -> Change:
        old, new = self._draws
        images = images_with_boxes(self.old.outcomes)
        return Change.of(self.old.scores.ap50, self.new.scores.ap50, new.ap50 - old.ap50, images)

    @cached_property
    def ap(self) -> Change:
        old, new = self._draws
        return Change.of(self.old.scores.ap, self.new.scores.ap, new.ap - old.ap, images_with_boxes(self.old.outcomes))

    @cached_property
    def classes(self) -> dict[int, Change]:
        """The change in AP50 of each class that has a true box."""
        old, new = self._draws
        return {
            class_id: Change.of(
                self.old.scores.class_ap50[class_id],
                self.new.scores.class_ap50[class_id],
                new.class_ap50[:, class_id] - old.class_ap50[:, class_id],
                images_with_boxes(self.old.outcomes, class_id),
            )
            for class_id in np.flatnonzero(self.old.outcomes.box_counts).tolist()
        }

    @cached_property
    def verdict(self) -> Direction:
        """AP decides, since it also sees how well boxes fit. Where its change may be chance, AP50 does."""
        verdict = self.ap50.direction if self.ap.direction is Direction.UNCLEAR else self.ap.direction
        if self.listed is None or verdict is Direction.UNCLEAR:
            return verdict
        old, new = (replace(one, outcomes=one.outcomes.on_images(self.listed)) for one in (self.old, self.new))
        if (on_listed := Changes(old, new).verdict) is verdict:
            return verdict
        log.warning(
            "On the %d images that both detectors mention, the verdict is %s. %s", len(self.listed), on_listed, LIST_ALL
        )
        return Direction.UNCLEAR

    @cached_property
    def most_changed(self) -> dict[int, float]:
        """The images that changed most at the threshold, by their places, with how many mistakes fewer each has now."""
        gains = (_mistakes_at_all_levels(self.old.thresholded) - _mistakes_at_all_levels(self.new.thresholded)).round(1)
        order = np.argsort(-np.abs(gains), kind="stable")[:MOST_CHANGED_IMAGES]
        return {place: float(gains[place]) for place in order.tolist() if gains[place]}

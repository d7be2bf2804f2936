"""Measure two detectors on equal terms: the same images, classes and cutoff."""

from collections.abc import Sequence
from dataclasses import replace

from yolotiny.datasets.dataset import Dataset
from yolotiny.errors import log
from yolotiny.measuring.accuracy import Accuracy, Thresholds
from yolotiny.measuring.changes import LEAST_CHANGE
from yolotiny.measuring.detectors import Detector, Measured, Scoring, StoredDetector
from yolotiny.measuring.outcomes import Outcomes
from yolotiny.measuring.scoring import EVAL_SCORE

_HIGHEST_CUTOFF = 0.5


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

    return max(min(one.cut_at - LEAST_CHANGE, in_use(other)) for one, other in ((old, new), (new, old)))


def listed_by_both(old: Measured, new: Measured) -> list[int] | None:
    """Return the images that both results mention, unless that is all that have a box, or none."""
    unlisted = {*old.unlisted, *new.unlisted}
    labelled = {place for place, sample in enumerate(old.dataset.samples) if not sample.ignored.all()}
    if labelled.isdisjoint(unlisted) or labelled <= unlisted:
        return None
    return [place for place in range(len(old.dataset.samples)) if place not in unlisted]


def measure_both(old: Detector, new: Detector, dataset: Dataset) -> tuple[Measured, Measured]:
    """Measure two detectors on equal terms."""
    cutoff = max(old.built_in_score, new.built_in_score, EVAL_SCORE)
    # Stored detections count whole, unless the other detector is a model, which is not run that far down.
    are_alike = isinstance(old, StoredDetector) == isinstance(new, StoredDetector) and cutoff == EVAL_SCORE
    scoring = Scoring(None if are_alike else cutoff)
    cutoff = max(cutoff, _shared_cutoff(old.measure(dataset, scoring), new.measure(dataset, scoring)))
    if cutoff > EVAL_SCORE:
        scoring = Scoring(cutoff)
        log.warning("One detector has no boxes at or below %.3g, so both are scored above that.", cutoff)
    pair = list(_on_same_classes(dataset, old.measure(dataset, scoring), new.measure(dataset, scoring)))
    for own, other in ((0, 1), (1, 0)):
        # Stored detections have no confidence threshold of their own.
        if isinstance(pair[own].detector, StoredDetector):
            accuracy = pair[own].accuracy.with_thresholds(pair[other].accuracy.thresholds)
            pair[own] = replace(pair[own], accuracy=accuracy)
    return pair[0], pair[1]

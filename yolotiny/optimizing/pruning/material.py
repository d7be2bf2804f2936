"""What pruning works with: the user's images in three sets that share none, and the original's results on them."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from yolotiny.arrays import evenly_spaced
from yolotiny.datasets.dataset import Sample, is_footage
from yolotiny.errors import CheckFailedError, YolotinyError
from yolotiny.measuring.accuracy import Accuracy, as_truth
from yolotiny.measuring.footage import in_stretches, progress_in_time
from yolotiny.measuring.image_sets import ImageSet, held_out
from yolotiny.measuring.intervals import images_with_boxes
from yolotiny.measuring.stress import Alteration
from yolotiny.optimizing.pruning.lessons import Freedoms, Lessons
from yolotiny.predicting.engine import Engine
from yolotiny.training.augment import flipped, shift_hsv
from yolotiny.verifying.accuracy_gate import Gate, Limits
from yolotiny.verifying.stress_gate import STRESSES, Copies, measure_copies, with_other_paint

_REPORT_SHARE = 0.25
_MOST_FOR_REPORT = 500
_FEWEST_BESIDE_REPORT = 4
# Of the rest.
_SEARCH_SHARE = 0.2
_FEW_FOR_SEARCH = 30
_MOST_FOR_SEARCH = 150
# The original runs on so many of the labelled images that are fitted on. The others need no labels from it.
_MOST_MEASURED = 1400
# Without labels, a student must find the boxes that lie this far above the threshold, if this share of all do.
_SURE_MARGIN = 0.25
_FEWEST_SURE = 0.25
# Of a video's frames, those without an object are cut to this share of the others, or to so many.
_EMPTY_SHARE = 1 / 3
_FEW_EMPTY = 16
_FEWEST_STRETCHES = 2
# A change keeps the classes if the original loses no more than this on such copies: on average, and in any class.
_HARMLESS = 0.1
_HARMLESS_TO_A_CLASS = 0.5
_TRIED_WITH_CHANGES = 16


class ImageSets(NamedTuple):
    """Three sets that share no image, and no stretch of a video."""

    fitting: ImageSet
    # The search chooses by these, which flatter its choice.
    search: ImageSet
    # These see only the search's few finalists, and give the reported drop.
    report: ImageSet


def _divided(images: ImageSet, share: float, most: int) -> tuple[ImageSet, ImageSet]:
    held, rest = held_out(images.samples, min(math.ceil(share * len(images.samples)), most), images.seed)
    return images.part(rest), images.part(held)


def _search_share(count: float) -> float:
    # A handful of images would tell the search nothing.
    return min(max(_SEARCH_SHARE, _FEW_FOR_SEARCH / count), 1 / 3)


def _in_order_of_time(frames: ImageSet) -> ImageSets:
    """Choose on each sitting's beginning, fit on its middle, and report on its end.

    A stretch between two fitted ones shows the same visitor or the same view, and so says nothing about the next.
    """
    rest = 1 - _REPORT_SHARE
    phases = progress_in_time(frames.samples) * frames.sittings % 1
    roles = np.digitize(phases, [rest * _search_share(rest * len(phases)), rest])
    search, fitting, report = (frames.part(np.flatnonzero(roles == role).tolist()) for role in range(3))
    # The first few are used most, and must not all be of one moment.
    order = np.random.default_rng(frames.seed).permutation(len(fitting.samples))
    return ImageSets(fitting.part(order.tolist()), search, report)


def image_sets(given: ImageSet, report: ImageSet | None = None) -> ImageSets:
    """Divide the images. Those of a `report` of the user's choice are kept out of the other two sets."""
    if is_footage(given.samples):
        return _in_order_of_time(given)
    if report is None:
        rest, report = _divided(given, _REPORT_SHARE, _MOST_FOR_REPORT)
    else:
        taken = {path.resolve() for path in report.paths}
        rest = given.part([place for place, path in enumerate(given.paths) if path.resolve() not in taken])
        if len(rest.samples) < _FEWEST_BESIDE_REPORT:
            raise YolotinyError(
                f"Only {len(rest.samples)} images of {given.source} are not in --val-split, too few to fit on. "
                "Name another --split."
            )
    return ImageSets(*_divided(rest, _search_share(len(rest.samples)), _MOST_FOR_SEARCH), report)


def _with_few_empty(frames: Sequence[Sample]) -> list[int]:
    """Return the places of the frames that show an object, and of some others."""
    empty = [place for place, frame in enumerate(frames) if frame.ignored.all()]
    most = max(round(_EMPTY_SHARE * (len(frames) - len(empty))), _FEW_EMPTY)
    return sorted(set(range(len(frames))) - set(empty) | set(evenly_spaced(empty, most)))


def _flipped(axis: int, pixels: np.ndarray, sample: Sample, _: Generator) -> tuple[np.ndarray, Sample]:
    pixels, boxes = flipped(pixels, sample.boxes, axis)
    return pixels, replace(sample, boxes=boxes)


def _recoloured(pixels: np.ndarray, sample: Sample, rng: Generator) -> tuple[np.ndarray, Sample]:
    return shift_hsv(pixels, rng.uniform(0.15, 0.85), 1, 1), sample


def freedoms_of(original: Engine, reference: Accuracy) -> Freedoms:
    """Ask the original which changes keep the classes, on some of a reference's images and on two of each class."""
    truth = reference.outcomes.truth[~reference.outcomes.truth.ignored]
    of_classes = (np.unique(truth.images[truth.class_ids == class_id]) for class_id in np.unique(truth.class_ids))
    places = set(evenly_spaced(np.unique(truth.images).tolist(), _TRIED_WITH_CHANGES))
    clean = reference.on_images(sorted(places.union(*(evenly_spaced(images.tolist(), 2) for images in of_classes))))
    changes: dict[str, Alteration] = {"mirrored": partial(_flipped, 0), "recoloured": _recoloured}
    changes |= {name: STRESSES[name] for name in ("darker", "brighter")}
    # A camera stays the right way up, so the student need spend nothing on that. But its next visitor looks different.
    is_video = is_footage(clean.outcomes.samples)
    changes |= {"repainted": with_other_paint} if is_video else {"upside_down": partial(_flipped, 1)}
    copies = Copies(clean.outcomes.samples, changes)
    results = measure_copies(original, copies.by_kind).items()
    drops = {name: clean.scores.class_ap50 - result.scores.class_ap50 for name, result in results}
    return Freedoms(
        **{name: np.nanmean(one) <= _HARMLESS and np.nanmax(one) <= _HARMLESS_TO_A_CLASS for name, one in drops.items()}
    )


class Material:
    """The original runs once, at its full size. Without labels, its detections are then taught and tested."""

    def __init__(self, original: Engine, given: ImageSet, report: ImageSet | None, name: object) -> None:
        self._original = original
        self._name = name
        self._margin = 0.0
        if given.labelled:
            self.sets = sets = image_sets(given, report)
            measured = [*sets.fitting.samples[:_MOST_MEASURED], *sets.search.samples, *sets.report.samples]
            self._reference = Accuracy.measure(original, measured)
        else:
            self._reference = self._as_labels(Accuracy.measure(original, given.at_most().samples))
            self.sets = image_sets(replace(given, samples=self._reference.outcomes.samples))
            self._require_objects()

    def _as_labels(self, found: Accuracy) -> Accuracy:
        every, sure = (found.against_itself(margin) for margin in (0, _SURE_MARGIN))
        if sure.outcomes.box_counts.sum() >= _FEWEST_SURE * every.outcomes.box_counts.sum():
            self._margin = _SURE_MARGIN
        result = sure if self._margin else every
        if not is_footage(result.outcomes.samples):
            return result
        result = result.on_images(_with_few_empty(every.outcomes.samples))
        return replace(result, outcomes=replace(result.outcomes, samples=in_stretches(result.outcomes.samples)))

    def _on(self, *sets: ImageSet) -> Accuracy:
        return self._reference.on_paths(path for images in sets for path in images.paths)

    def _require_objects(self) -> None:
        outcomes = self._reference.outcomes
        is_video = is_footage(outcomes.samples)
        fewest = min(images_with_boxes(self._on(one).outcomes) if one.samples else 0 for one in self.sets)
        if fewest < (_FEWEST_STRETCHES if is_video else 1):
            raise CheckFailedError(
                f"{self._name} is sure of only {outcomes.box_counts.sum()} boxes in {self.sets.fitting.source}, in "
                f"{images_with_boxes(outcomes)} {'stretches of time' if is_video else 'images'}. That is too few to "
                "learn from and to test on, so nothing was written. Give more footage in which it finds its objects: "
                "a few dozen that come and go."
            )

    def gate(self, limits: Limits, *sets: ImageSet) -> Gate:
        """Return the gate on some of the images, as far as the original has run on them."""
        reference = self._on(*sets)
        fitting = self.sets.fitting
        has_margin = bool(self._margin)
        return Gate(reference, limits, self._name, fitting.source, labelled=fitting.labelled, has_margin=has_margin)

    def lessons(self) -> Lessons:
        fitting = self.sets.fitting
        reference = self._on(fitting)
        freedoms = freedoms_of(self._original, reference)
        if fitting.labelled:
            samples = [sample.only(~sample.ignored) for sample in fitting.samples]
            return Lessons(samples, [np.ones(len(sample.boxes)) for sample in samples], freedoms, fitting.seed)
        found = reference.thresholded.found
        own = [found[found.rows_of(image)] for image in range(len(reference.outcomes.samples))]
        samples = as_truth(reference.outcomes.samples, own, 0)
        return Lessons(samples, [one.scores for one in own], freedoms, fitting.seed)

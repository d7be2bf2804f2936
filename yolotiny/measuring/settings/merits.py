"""How good some settings are: by labels, or by how sure and steady the detections are. Each figure knows its noise."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from yolotiny.boxes import iou
from yolotiny.datasets.dataset import Dataset, Sample
from yolotiny.measuring.accuracy import for_scoring
from yolotiny.measuring.intervals import image_weights
from yolotiny.measuring.outcomes import Outcomes
from yolotiny.measuring.scoring import EVAL_MAX_BOXES, Scores, average_precisions
from yolotiny.measuring.settings.trials import Trials
from yolotiny.measuring.tables import FoundBoxes
from yolotiny.predicting.detections import Detections
from yolotiny.spec.spec import Spec

_DRAWS = 80
# On fewer images, the draws say nothing about the noise.
FEWEST_IMAGES = 4
# Up to so many labelled images, their mirrored copies are worth the time.
_MOST_MIRRORED = 70
_FAINT_SCORE = 0.1
_SAME_OBJECT = 0.6
# Weights are whole numbers.
_WEIGHT_OF_LONE_BOX = 16


@dataclass(frozen=True)
class Bar:
    """What a change must gain: at least so much, and so many standard errors."""

    gain: float
    standard_errors: float


@dataclass(frozen=True)
class Figure:
    """A figure on some images, and on each draw of as many from them. All figures share their draws."""

    value: float
    draws: np.ndarray
    images: int

    @classmethod
    def of(cls, images: int, compute: Callable[[np.ndarray], np.ndarray]) -> "Figure":
        """`compute` takes how often each image counts, as [draws, images]."""
        values = np.nan_to_num(compute(np.vstack([np.ones((1, images), np.uint8), image_weights(images, _DRAWS)])))
        return cls(float(values[0]), values[1:], images)

    def noise_against(self, other: "Figure") -> float:
        """Return the standard error of the difference. Few images understate it."""
        if self.images < FEWEST_IMAGES:
            return np.inf
        return float(np.std(self.draws - other.draws) * self.images / (self.images - 3))

    def beats(self, other: "Figure", bar: Bar) -> bool:
        return self.value - other.value > max(bar.gain, bar.standard_errors * self.noise_against(other))


# The figure of a spec on the first so many images.
Merit = Callable[[Spec, int], Figure]


def _as_one_class(outcomes: Outcomes) -> Outcomes:
    """Rank all classes together, each detection still matched within its own."""
    truth = replace(outcomes.truth, class_ids=np.zeros_like(outcomes.truth.class_ids))
    found = replace(outcomes.found, class_ids=np.zeros_like(outcomes.found.class_ids))
    return Outcomes(outcomes.samples, ("",), truth, found, outcomes.matches)


def _accuracy(outcomes: Outcomes) -> Figure:
    """Return the mean of AP, which rewards tight boxes, and AP50, which rewards finding them at all.

    On a few images, a mean over classes is mostly the luck of the rare ones, so all classes are ranked together. The
    boxes of a crowded image count for less: they are small, and would ask for an input that is too large for the rest.
    """
    truth = outcomes.truth
    boxes = np.bincount(truth.images[~truth.ignored], minlength=len(outcomes.samples))
    shares = np.ceil(_WEIGHT_OF_LONE_BOX / np.sqrt(np.maximum(boxes, 1))).astype(np.int32)

    def compute(weights: np.ndarray) -> np.ndarray:
        by_level = average_precisions(_as_one_class(outcomes), weights * shares)[:, 0]
        return np.asarray((by_level.mean(1) + by_level[:, 0]) / 2)

    return Figure.of(len(outcomes.samples), compute)


def merit_of_boxes(trials: Trials, samples: Sequence[Sample]) -> Merit:
    """Score the boxes alone, for as long as the classes may be in any order."""
    blind = [replace(sample, class_ids=np.zeros_like(sample.class_ids)) for sample in samples]

    def merit(spec: Spec, count: int) -> Figure:
        one_for_each = replace(for_scoring(spec), multilabel=False, rule=replace(spec.rule, agnostic=True))
        found = FoundBoxes.of(trials.detections(one_for_each, count))
        return _accuracy(Outcomes.of(blind[:count], ("",), found.renumbered([0] * len(spec.labels))))

    return merit


class ByLabels:
    """Scores detections against a data set whose classes have been numbered as the model's."""

    def __init__(self, trials: Trials, dataset: Dataset, *, is_by_name: bool) -> None:
        self.trials = trials
        self.samples = dataset.samples
        self.is_by_name = is_by_name
        # The detections of a class that the data does not know are not known to be false.
        self._places = [own if own in dataset.places else -1 for own in range(len(dataset.names or ()))]

    def scores(self, spec: Spec) -> Scores:
        return Scores.of(self.outcomes(for_scoring(spec)))

    def outcomes(self, spec: Spec, count: int | None = None, *, mirrored: bool = False) -> Outcomes:
        samples = self.samples[:count]
        found = FoundBoxes.of(self.trials.detections(spec, len(samples), mirrored=mirrored))
        return Outcomes.of(samples, spec.labels, found.renumbered(self._places))

    def __call__(self, spec: Spec, count: int) -> Figure:
        plain = _accuracy(self.outcomes(for_scoring(spec), count))
        if count != len(self.samples) or count > _MOST_MIRRORED:
            return plain
        # Much of the noise between two inputs is where objects fall on the grid, which a mirrored copy draws anew.
        copy = _accuracy(self.outcomes(for_scoring(spec), count, mirrored=True))
        return Figure((plain.value + copy.value) / 2, (plain.draws + copy.draws) / 2, count)


def f1_at(outcomes: Outcomes, score: float) -> Figure:
    """Return the harmonic mean of precision and recall at a confidence threshold."""
    count = len(outcomes.samples)
    found = outcomes.found
    passes = found.scores > score
    hits = np.bincount(found.images[passes & outcomes.is_hit], minlength=count)
    false = np.bincount(found.images[passes & outcomes.is_false], minlength=count)
    true = np.bincount(outcomes.truth.images[~outcomes.truth.ignored], minlength=count)
    return Figure.of(count, lambda weights: 2 * (weights @ hits) / np.maximum(weights @ (hits + false + true), 1))


def _steadiness(first: Detections, second: Detections) -> float:
    """Return about the share of an image's sure detections that its mirrored copy has too. Finding nothing gives 0."""
    is_same = (iou(first.boxes[:, None], second.boxes) > _SAME_OBJECT) & (first.class_ids[:, None] == second.class_ids)
    in_both = np.minimum(first.scores[:, None], second.scores) * is_same
    scores = np.concatenate([first.scores, second.scores])
    confirmed = np.concatenate([in_both.max(1, initial=0), in_both.max(0, initial=0)])
    # Cubes let one sure box outweigh the many faint ones that any input gives.
    agreeing = (confirmed**3).sum() / 2
    differing = (scores**2 * (scores - confirmed)).sum() / 2
    return float(agreeing / (agreeing + differing + 1))


def merit_without_labels(trials: Trials) -> Merit:
    """Under the right input, detections are confident, and follow the image when it is flipped and shifted."""

    def merit(spec: Spec, count: int) -> Figure:
        sure = replace(spec.with_thresholds(_FAINT_SCORE, None, EVAL_MAX_BOXES), multilabel=False)
        pairs = zip(trials.detections(sure, count), trials.detections(sure, count, mirrored=True), strict=True)
        each = np.array([_steadiness(*pair) for pair in pairs])
        return Figure.of(len(each), lambda weights: weights @ each / len(each))

    return merit

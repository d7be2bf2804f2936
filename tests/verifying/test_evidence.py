"""Labels and agreement together, on made-up detections whose true loss is known."""

import numpy as np
import pytest

from tests.helpers import SHAPES
from yolotiny.datasets.dataset import Sample
from yolotiny.measuring.accuracy import Accuracy, Thresholds
from yolotiny.measuring.outcomes import Outcomes
from yolotiny.measuring.tables import FoundBoxes
from yolotiny.predicting.detections import Detections
from yolotiny.verifying.accuracy_gate import Gate, Limits
from yolotiny.verifying.evidence import Estimate

BOXES = np.array([0.0, 0, 40, 40]) + 100 * np.arange(4)[:, None]
CLASSES = np.zeros(4, int)


def shifted(shifts, is_blind=lambda image: False):
    """Results on images of four boxes, each found so many pixels to the right. Past 13.3 it misses at IoU 0.5."""
    samples = [Sample(SHAPES, BOXES, CLASSES, np.zeros(4, bool))] * len(shifts)
    scores = np.random.default_rng(0).uniform(0.6, 1, shifts.shape)
    found = [
        Detections(BOXES + np.outer(moves, [1, 0, 1, 0]), scores[image], CLASSES, CLASSES, 500, 500)
        for image, moves in enumerate(shifts)
    ]
    found = [one[: 0 if is_blind(image) else 4] for image, one in enumerate(found)]
    outcomes = Outcomes.of(samples, ["thing"], FoundBoxes.of(found))
    return Accuracy(outcomes, outcomes.found, Thresholds.same(0.5, 1))


def loss_of(made, original):
    return Gate(original, Limits(0.01), "the model", "data").loss(made)


def test_two_estimates_count_by_their_certainty():
    joined = Estimate(0, 0.03).joined(Estimate(0.25, 0.04))
    assert (joined.drop, joined.error) == pytest.approx((0.09, 0.024))


def test_the_interval_reaches_two_standard_errors_over_the_images():
    """A model that is blind on every other image loses a share of the boxes, which varies like a coin's heads."""
    exact = np.zeros((100, 4))
    loss = loss_of(shifted(exact, lambda image: image % 2), shifted(exact))
    assert (loss.by_labels.drop, loss.by_labels.reach) == pytest.approx((0.5, 2 * 0.5 / 100**0.5), rel=0.2)
    assert not loss.passed


def test_luck_on_few_images_neither_fails_a_good_model_nor_passes_a_bad_one():
    """Slight shifts gain as often as they lose. Boxes that have moved far have merely been lucky."""
    by_labels = []
    for seed in range(20):
        rng = np.random.default_rng(seed)
        shifts = rng.uniform(0, 16, (40, 4))
        loss = loss_of(shifted(shifts + rng.normal(0, 0.3, shifts.shape)), shifted(shifts))
        by_labels.append((loss.ap50 > 0.01, loss.spent.ap50 > 0.01))
    failed_by_labels, failed_by_both = np.sum(by_labels, 0)
    assert failed_by_labels >= 3
    assert failed_by_both <= failed_by_labels / 3

    shifts = np.random.default_rng(0).uniform(0, 16, (40, 4))
    lucky = loss_of(shifted(np.where(np.arange(4) % 2, shifts, -shifts)), shifted(shifts))
    assert (lucky.ap50, lucky.is_safe()) == (pytest.approx(0), False)


def test_a_class_may_lose_twice_its_limit_only_while_the_model_finds_the_originals_boxes():
    """Three boxes in twenty lie at the very edge of a hit. A pixel makes them misses, and so does a leap."""
    shifts = np.where(np.arange(160).reshape(40, 4) % 20 < 3, 13.0, 0)
    original = shifted(shifts)
    nudged, leapt = (shifted(shifts + step * (shifts > 0)) for step in (1, 40))
    assert loss_of(nudged, original).points[1].f1 == loss_of(leapt, original).points[1].f1 == pytest.approx(0.85)
    assert (list(loss_of(nudged, original).classes_by_f1), list(loss_of(leapt, original).classes_by_f1)) == (
        [],
        ["thing"],
    )
    strict = Gate(original, Limits(0.01, given_class_drop=0.1), "the model", "data")
    assert list(strict.loss(nudged).classes_by_f1) == ["thing"]

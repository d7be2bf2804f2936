"""The gate on darker, blurred and moved copies, and the copies themselves."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import DATA, LABELS, SHAPES
from yolotiny.bundle.bundle import open_bundle
from yolotiny.datasets.dataset import Sample
from yolotiny.images.loading import load_image
from yolotiny.images.spoiling import SPOILERS, repainted
from yolotiny.measuring.image_sets import ImageSet
from yolotiny.optimizing.pruning.validation import Validator
from yolotiny.predicting.opening import unsaved_engine
from yolotiny.spec.preprocessing import Preprocessing
from yolotiny.verifying.accuracy_gate import Gate, Limits
from yolotiny.verifying.stress_gate import moved


def test_each_copy_is_as_bad_as_the_manual_says():
    grey = np.full((200, 1000, 3), 100, np.uint8)
    line = np.where(np.arange(1000)[:, None] == 500, 255, 0).astype(np.uint8) + 0 * grey
    rng = np.random.default_rng(0)
    assert [SPOILERS[name](grey, 1, rng).max() for name in ("darker", "brighter")] == [35, 160]
    assert SPOILERS["noisy"](grey, 1, rng).std() == pytest.approx(12, abs=0.1)
    assert SPOILERS["blurred"](line, 1, rng).max() == pytest.approx(255 / 3 / np.sqrt(2 * np.pi), abs=1)
    speckled = SPOILERS["noisy"](grey, 0.5, rng)
    assert SPOILERS["compressed"](speckled, 1, rng).std() < 0.3 * speckled.std()


@given(st.integers(0, 70), st.integers(5, 30), st.integers(0, 99))
def test_a_moved_objects_box_moves_with_it(left, width, seed):
    pixels = np.zeros((40, 100, 3), np.uint8)
    pixels[5:20, left : left + width] = 255
    copy, sample = moved(pixels, Sample.of(DATA, [(left, 5, left + width, 20, 0, 0)]), np.random.default_rng(seed))
    drawn = np.zeros_like(copy)
    for x1, y1, x2, y2 in sample.boxes.astype(int):
        drawn[y1:y2, x1:x2] = 255
    assert np.array_equal(copy, drawn)
    assert not np.array_equal(copy, pixels)
    assert sample.ignored.all() == (len(sample.boxes) == 2 or left == 0 or left + width == 100)


@given(st.integers(0, 999))
def test_repainting_changes_an_objects_colour_wherever_it_is_in_those_rows_and_no_other(seed):
    pixels = np.full((60, 100, 3), 220, np.uint8)
    pixels[10:50, 10:30] = pixels[10:50, 70:90] = 20
    copy = repainted(pixels, np.array([10.0, 10, 30, 50]), np.random.default_rng(seed))
    assert (copy[pixels == 220] == 220).all()
    assert np.array_equal(copy[:, 10:30], copy[:, 70:90])
    rows = np.flatnonzero((copy != pixels).any((1, 2)))
    assert len(rows) == 0 or len(rows) == rows[-1] - rows[0] + 1 >= 12


def test_repainting_makes_dark_objects_light_and_often_as_the_background_is():
    pixels = np.full((60, 100, 3), 220, np.uint8)
    pixels[10:50, 10:30] = 20
    box = np.array([10.0, 10, 30, 50])
    levels = np.array([repainted(pixels, box, np.random.default_rng(seed))[10:50, 20].max() for seed in range(200)])
    assert (levels == 220).mean() == pytest.approx(0.5 * (1 - 800 / 6000), abs=0.1)
    assert (levels > 127).mean() > 0.6


def test_a_model_that_fails_only_in_the_dark_is_refused(bundle, monkeypatch):
    model = open_bundle(bundle).read_model()
    images = ImageSet.read(LABELS, SHAPES / "instances.json", None, None, "")
    validator = Validator(model, Gate.on(unsaved_engine(model), images, Limits(0.01), "it"))
    sound = validator(model, on_copies=True)
    assert (sound.passed, list(sound.loss.on_copies)) == (True, [*SPOILERS, "moved"])
    # A file that sees nothing in an image as dark as no clean one is.
    darkest = min(load_image(path).max() for path in images.paths)
    to_input = Preprocessing.to_input
    monkeypatch.setattr(Preprocessing, "to_input", lambda steps, x: to_input(steps, x * (x.max() > 0.6 * darkest)))
    assert validator(model).passed
    brittle = validator(model, on_copies=True)
    assert (brittle.passed, brittle.loss.lost_copies, brittle.strain > 1) == (False, ["darker"], True)
    assert "AP50 on darker copies fell from" in brittle.objections[0]


def test_a_pruned_model_that_loses_one_size_of_object_has_no_room_for_a_further_cut(bundle):
    model = open_bundle(bundle).read_model()
    images = ImageSet.read(LABELS, SHAPES / "instances.json", None, None, "")
    whole = Validator(model, Gate.on(unsaved_engine(model), images, Limits(0.01), "it")).original
    cut = replace(whole, loss=replace(whole.loss, sizes={"small": (0.9, 0.2)}))
    assert (whole.passed, whole.strain <= 1, cut.passed, cut.strain > 1) == (True, True, False, True)

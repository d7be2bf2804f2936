"""Specialising on a camera: its lessons, the search's moves, and the whole way from a video to an export."""

import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import yolotiny
from tests.helpers import IMAGES, LABELS, SHAPES
from tests.measuring.test_footage import write_video
from yolotiny.bundle.bundle import open_bundle
from yolotiny.datasets.dataset import Sample
from yolotiny.measuring.accuracy import Accuracy
from yolotiny.measuring.footage import in_stretches
from yolotiny.measuring.image_sets import ImageSet
from yolotiny.network.blocks import Part
from yolotiny.optimizing.pruning.calibrating import with_raised_scores
from yolotiny.optimizing.pruning.lessons import with_moved_objects
from yolotiny.optimizing.pruning.material import Material, freedoms_of, image_sets
from yolotiny.optimizing.pruning.pruner import _finalists
from yolotiny.optimizing.pruning.search import next_move
from yolotiny.optimizing.pruning.shrinking import input_sizes
from yolotiny.optimizing.pruning.validation import Validator
from yolotiny.predicting.opening import unsaved_engine
from yolotiny.spec.preprocessing import Resize
from yolotiny.training.augment import BoxedImage
from yolotiny.verifying.accuracy_gate import Limits


def camera(folder, empty=0):
    """Write a video in which each image of shapes drifts for three frames, with so many noisy empty frames after it."""
    rng = np.random.default_rng(0)
    frames = []
    for path in IMAGES:
        pixels = cv2.resize(cv2.imread(str(path)), (192, 192))
        frames += [np.roll(pixels, shift, 1) for shift in (0, 3, 6)]
        frames += [np.full_like(pixels, rng.integers(256)) for _ in range(empty)]
    return write_video(folder / "monday.avi", frames)


def with_less_objectness(model, shift):
    weights = dict(model.weights)
    for block in model.network.head_blocks:
        name = block.names[Part.BIAS]
        weights[name] = weights[name] - shift * (np.arange(len(weights[name]), dtype=np.float32) % 8 == 4)
    return replace(model, weights=weights)


def test_sizes_hold_the_images_with_little_padding(bundle):
    spec = open_bundle(bundle).spec.at_size((640, 640))
    wide = list(input_sizes(spec.with_preprocessing(resize=Resize.LETTERBOX), [(768, 432)]))
    assert (wide[0], wide[4], wide[-3:]) == ((640, 384), (448, 256), [(224, 128), (160, 96), (128, 64)])
    both_ways = input_sizes(spec.with_preprocessing(resize=Resize.LETTERBOX), [(768, 432), (432, 768)])
    assert list(both_ways) == [(side, side) for side in range(640, 63, -32)]


@pytest.mark.parametrize(
    ("strains", "works", "start", "work"),
    [
        ([0.5, 0.85], [2000, 1000], 1, 800),
        ([0.1], [1000], 0, 350),
        ([0.5, 0.1], [1000, 400], 1, 140),
        ([0.5, 1.1], [1000, 400], 1, None),
        ([0.5, 2], [1000, 250], 0, 500),
        ([0.5, 0.8, 2], [1000, 400, 360], 1, None),
        ([0.5, 1.4, 1.3, 2], [1000, 250, 200, 180], 0, 500),
        ([0.5, 0.1], [1000, 40], 1, 20),
        ([0.5, 1.05], [1000, 21], 1, None),
    ],
)
def test_a_round_cuts_further_or_trains_on_or_steps_back(strains, works, start, work):
    path = [SimpleNamespace(strain=strain, work=1e6 * one) for strain, one in zip(strains, works, strict=True)]
    move = next_move(path, 1)
    assert (move.start, move.work) == (path[start], work and pytest.approx(1e6 * work))


def test_the_search_ends_early_when_nothing_more_can_be_won():
    assert next_move([SimpleNamespace(strain=0.95, work=work) for work in (1e9, 2e7)], 1) is None


@given(st.integers(0, 999))
def test_every_moved_object_has_its_box_and_hides_no_other(seed):
    def scene(left, top, level, class_id):
        pixels = np.zeros((96, 128, 3), np.uint8)
        pixels[top : top + 20, left : left + 20] = level
        return BoxedImage(pixels, np.array([[left, top, left + 20, top + 20.0]]), np.array([class_id]), np.ones(1))

    result = with_moved_objects(scene(10, 10, 100, 0), scene(90, 60, 200, 1), np.random.default_rng(seed))
    outside = np.ones((96, 128), bool)
    for (left, top, right, bottom), class_id in zip(result.boxes.astype(int), result.class_ids, strict=True):
        assert (result.pixels[top:bottom, left:right] == 100 * (class_id + 1)).mean() >= 0.9
        outside[top:bottom, left:right] = False
    assert result.pixels[outside].astype(bool).mean() <= 40 / outside.sum()


def test_a_change_that_turns_one_class_into_another_is_not_learnt(bundle):
    """The demo's triangles all point up, and its shapes come in any colour."""
    engine = unsaved_engine(open_bundle(bundle).read_model())
    reference = Accuracy.measure(engine, ImageSet.read(LABELS, SHAPES / "instances.json", None, None, "").samples)
    free = freedoms_of(engine, reference)
    assert (free.mirrored, free.upside_down, free.recoloured) == (True, False, True)


@pytest.mark.parametrize(
    ("sittings", "empty", "roles"),
    [
        (1, 0, "sssssfffffffffffffffffffrrrrrrrr"),
        (2, 0, "ssffffffffffrrrrssffffffffffrrrr"),
        (1, 12, "sssssssssssssssffffffffffffrrrrr"),
    ],
)
def test_of_footage_the_beginning_and_the_end_are_held_out(sittings, empty, roles):
    """Of the stretches with an object, 15% steer the search, 60% are fitted on and 25% give the report."""
    frames = [Sample.of(Path(str(number)), [(0, 0, 9, 9, 0, 0)] * (number >= 10 * empty)) for number in range(320)]
    sets = image_sets(ImageSet("it", in_stretches(frames), labelled=False, sittings=sittings))
    found = sorted({(one.stretch, role) for role, images in zip("fsr", sets, strict=True) for one in images.samples})
    assert "".join(role for _, role in found) == roles


def test_models_without_training_still_get_a_look_after_all_that_were_distilled():
    def trial(work, on_copies):
        loss = SimpleNamespace(on_copies=on_copies, lost_copies=[])
        return SimpleNamespace(model=None, work=work, flops=work, passed=True, strain=1, loss=loss)

    trials = [trial(work, {"darker": (1, 1)} if work <= 5 else {}) for work in range(9, 0, -1)]
    assert [one.work for one in _finalists(trials, lambda *_, **__: trials[0], 10)] == [1, 2, 3, 6, 7, 8, 9]


def test_frames_with_objects_are_favoured_and_the_originals_boxes_are_taught(bundle, tmp_path):
    given = ImageSet.read(LABELS, None, camera(tmp_path, empty=4), None, "")
    material = Material(unsaved_engine(open_bundle(bundle).read_model()), given, None, "it")
    stretches = [{sample.stretch for sample in one.samples} for one in material.sets]
    assert sum(map(len, stretches)) == len(set().union(*stretches)) == 32
    empty = [sample.ignored.all() for one in material.sets for sample in one.samples]
    assert (len(given.samples) > 120, np.mean(empty)) == (True, pytest.approx(0.25, abs=0.03))
    lessons = material.lessons()
    # A flat shape that is repainted as its background is gone.
    assert (lessons.freedoms.mirrored, lessons.freedoms.repainted) == (True, False)
    assert {one.path for one in lessons.samples} == set(material.sets.fitting.paths)
    sample, certainties = max(zip(lessons.samples, lessons.certainties, strict=True), key=lambda pair: len(pair[1]))
    found = yolotiny.Predictor(bundle, "onnxruntime")(sample.path)
    np.testing.assert_allclose(
        np.column_stack([sample.boxes, certainties]), np.column_stack([found.boxes, found.scores]), atol=1e-2
    )


def test_without_labels_a_model_whose_scores_have_sunk_fails_until_they_are_raised(bundle):
    model = open_bundle(bundle).read_model().folded()
    material = Material(unsaved_engine(model), ImageSet.read(LABELS, None, SHAPES / "images", None, ""), None, "it")
    validator = Validator(model, material.gate(Limits(0.03), *material.sets))
    shy = with_less_objectness(model, 6)
    trial = validator(shy)
    assert (trial.loss.ap50 < 0.03, trial.passed, bool(trial.loss.classes_by_f1)) == (True, False, True)
    for _ in range(4):
        shy = with_raised_scores(shy, validator.measure(shy))
    assert validator(shy).passed


def test_a_video_with_nothing_to_find_is_refused_with_what_it_needs(cli, bundle, tmp_path):
    video = write_video(tmp_path / "night.avi", [np.full((96, 96, 3), level, np.uint8) for level in range(0, 240, 6)])
    outcome = cli("slim", bundle, "--images", video, "--out", tmp_path / "new")
    assert (outcome.status, "night.avi" in outcome.err, "Give more footage" in outcome.err) == (1, True, True)
    assert not (tmp_path / "new").exists()


@pytest.mark.slow
def test_from_a_video_to_an_export_that_says_what_it_was_fitted_on(cli, tmp_path):
    yolotiny.freeze("demo", tmp_path / "b", onnx_only=True, classes="circle,square")
    flags = ("--images", camera(tmp_path), "--minutes", 0.05, "--max-drop", 0.2, "--out", tmp_path / "e", "--json")
    result = cli("export", tmp_path / "b", "--for", "pc", "--number-format", "fp32", *flags).json
    original, *others = result["candidates"]
    assert next(one for one in others if one["chosen"])["flops"] < original["flops"]
    (accuracy,) = (check for check in result["checks"] if check["name"] == "accuracy")
    assert ("stretches of time" in accuracy["detail"], "darker" in accuracy["detail"]) == (True, True)
    fitted_on = json.loads((tmp_path / "e/export.json").read_text())["pruning"]["fitted_on"]
    assert (fitted_on["source"], fitted_on["labelled"], 24 < fitted_on["images"] < 48) == ("monday.avi", False, True)
    assert "Another scene or camera angle needs another run" in (tmp_path / "e/README.md").read_text()
    assert yolotiny.evaluate(tmp_path / "e", SHAPES / "instances.json").ap50 > 0.8

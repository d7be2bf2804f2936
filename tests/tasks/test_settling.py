"""`freeze --data` finds the settings that a model was trained with. The right ones are those of its training."""

import json

import numpy as np
import pytest

import yolotiny
from tests.helpers import FLUID, LABELS, REAL, SHAPES, edited_shapes, needs_real_data, rotate_names
from yolotiny import YolotinyError

DATA = SHAPES / "instances.json"
RIGHT_AP = 0.896
BARE = FLUID / "single-bare"


def with_shifted_sizes(checkpoint, path, seed):
    """Save a checkpoint as if it had been trained with other anchors. Returns their factors, coarsest head first."""
    arrays = dict(yolotiny.read_checkpoint(checkpoint))
    names = [name for name, one in arrays.items() if one.shape == (24,)]
    factors = np.exp(np.random.default_rng(seed).uniform(-0.7, 0.7, (2, 3, 2)))
    for name, own in zip(sorted(names, key=lambda name: (len(name), name)), factors, strict=True):
        arrays[name] = arrays[name] - np.pad(np.log(own), [(0, 0), (2, 4)]).ravel().astype(np.float32)
    np.savez(path, **arrays)
    return factors


def test_a_right_model_gets_its_names_and_nothing_else_changes(cli, tmp_path):
    outcome = cli("freeze", "--weights", BARE, "--data", DATA, "--onnx-only", "--out", tmp_path / "b")
    manifest = json.loads((tmp_path / "b/manifest.json").read_text())
    assert (manifest["labels"], list(manifest["settled"]["gains"])) == (list(LABELS), ["labels"])
    assert manifest["settled"]["ap"] == pytest.approx(RIGHT_AP, abs=0.005)
    assert "labels inferred AP +0.896 circle" in " ".join(outcome.out.split())
    assert yolotiny.verify(tmp_path / "b", weights=BARE)


def test_names_follow_the_boxes_and_not_the_datas_order(tmp_path):
    _, data, _, images = edited_shapes(tmp_path, rotate_names)
    frozen = yolotiny.freeze(BARE, tmp_path / "b", data=data, images=images, onnx_only=True)
    assert frozen["labels"] == ["triangle", "circle", "square"]


def test_anchors_of_its_own_are_fitted(tmp_path):
    weights = tmp_path / "own.npz"
    factors = with_shifted_sizes(FLUID / "folder", weights, 0)
    yolotiny.freeze(weights, tmp_path / "stock", labels=LABELS, onnx_only=True)
    assert yolotiny.evaluate(tmp_path / "stock", DATA).ap < 0.5
    frozen = yolotiny.freeze(weights, tmp_path / "b", data=DATA, onnx_only=True)
    assert yolotiny.evaluate(tmp_path / "b", DATA).ap > RIGHT_AP - 0.02
    assert frozen["anchors"][2] == pytest.approx(factors[1, 2] * [37, 58], rel=0.05)
    assert yolotiny.verify(tmp_path / "b", weights=weights)


def test_a_flag_wins_over_the_data(tmp_path):
    flags = {"masks": "3,4,5;1,2,3", "size": 192, "score": 0.9}
    frozen = yolotiny.freeze(BARE, tmp_path / "b", data=DATA, onnx_only=True, **flags)
    kept = frozen["masks"][1], frozen["preprocessing"]["width"], frozen["thresholds"]["score"]
    assert kept == ([1, 2, 3], 192, 0.9)


def test_data_that_fits_under_no_settings_is_refused(tmp_path):
    def misplace(content):
        for one in content["annotations"]:
            one["bbox"] = [0, 0, 2, 2]

    _, data, _, images = edited_shapes(tmp_path, misplace)
    with pytest.raises(YolotinyError, match="fits the data under no settings"):
        yolotiny.freeze(BARE, tmp_path / "b", data=data, images=images, onnx_only=True)
    assert not (tmp_path / "b").exists()


def test_diagnose_says_nothing_to_change_only_when_it_knows(bundle, quick_freeze):
    assert yolotiny.diagnose(bundle, data=DATA).advice == "Nothing to change."
    assert "do not show" in yolotiny.diagnose(bundle, images=SHAPES / "images").advice
    assert yolotiny.diagnose(quick_freeze(labels=None), data=DATA).suggested == {"labels": ",".join(LABELS)}


@needs_real_data
def test_bccd_with_other_anchors_gets_its_names_and_its_accuracy(tmp_path):
    with_shifted_sizes(REAL / "bccd/yolo-v3-tiny", tmp_path / "own.npz", 1)
    frozen = yolotiny.freeze(tmp_path / "own.npz", tmp_path / "b", data=REAL / "bccd", split="val", onnx_only=True)
    assert frozen["labels"] == (REAL / "bccd/labels.txt").read_text().split()
    assert yolotiny.evaluate(tmp_path / "b", REAL / "bccd", split="test").ap > 0.51


@needs_real_data
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "flags", "least"),
    [
        ("yolox-nano-2021", {"labels": "coco"}, 0.42),
        ("nanodet-m", {"labels": "coco"}, 0.395),
        ("rtmdet-nano", {"data": REAL / "coco"}, 0.57),
    ],
)
def test_strangers_files_reach_their_published_accuracy(tmp_path, name, flags, least):
    yolotiny.freeze(REAL / f"onnx/{name}.onnx", tmp_path / "b", onnx_only=True, **flags)
    assert yolotiny.evaluate(tmp_path / "b", REAL / "coco").ap50 >= least

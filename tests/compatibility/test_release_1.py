"""What release 1 stored opens whole, and the names that it documented are still there."""

import csv
import importlib
import json
import shutil

import numpy as np
import pytest

import yolotiny
from tests.helpers import BACKENDS, DATA, FLUID, IMAGES, SHAPES, assert_heads

STORED = DATA / "format-1"


def test_a_status_is_still_its_word(bundle):
    status = yolotiny.verify(bundle).checks[0].status
    assert (status, str(status), f"{status}", json.dumps(status)) == ("pass", "pass", "pass", '"pass"')


def test_ray_serve_configs_find_their_application():
    assert callable(importlib.import_module("yolotiny.cluster.serving").application)


def test_a_stored_bundle_opens_whole(tmp_path):
    stored = shutil.copytree(STORED / "bundle", tmp_path / "b")
    verdict = yolotiny.verify(stored, weights=FLUID / "folder", require=["paddle", "onnxruntime"])
    assert verdict.passed, verdict
    assert_heads(yolotiny.Predictor(stored, precision="fp32").raw, SHAPES / "expected-heads.npz")
    assert sorted(yolotiny.Predictor(stored)(IMAGES[0]).labels) == ["circle", "triangle"]


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_stored_bundle_with_every_kind_of_layer_gives_its_own_reference(backend):
    stored = STORED / "every-layer-bundle"
    assert_heads(yolotiny.Predictor(stored, backend).raw, stored / "reference.npz")


def test_a_stored_bundle_verifies_and_freezes_again_to_the_same_model(tmp_path):
    stored = STORED / "every-layer-bundle"
    assert yolotiny.verify(stored, weights=STORED / "every-layer-run")
    manifest = yolotiny.freeze(stored, tmp_path / "again", onnx_only=True)
    before = json.loads((stored / "manifest.json").read_text())
    for key in ("labels", "anchors", "masks", "thresholds", "tensors"):
        assert manifest[key] == before[key]
    assert_heads(yolotiny.Predictor(tmp_path / "again").raw, stored / "reference.npz")


@pytest.mark.parametrize("name", ["run", "every-layer-run"])
def test_a_stored_run_freezes_and_resumes(cli, name, tmp_path, monkeypatch):
    run = shutil.copytree(STORED / name, tmp_path / "run")
    assert yolotiny.freeze(run, tmp_path / "b", onnx_only=True)["labels"] == ["circle", "square", "triangle"]
    before = yolotiny.read_checkpoint(run / "last.safetensors")
    monkeypatch.chdir(DATA)
    assert cli("train", "--resume", "--out", run, "--workers", 0).status == 0
    with (run / "history.csv").open() as file:
        assert [row["epoch"] for row in csv.DictReader(file)] == ["1", "2"]
    after = yolotiny.read_checkpoint(run / "last.safetensors")
    assert after.keys() == before.keys()
    assert not np.array_equal(after["conv2d_0.w_0"], before["conv2d_0.w_0"])

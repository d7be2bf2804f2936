"""What release 2 stored opens whole."""

import json
import shutil

import pytest

import yolotiny
from tests.helpers import BACKENDS, DATA, assert_heads

STORED = DATA / "format-2"


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_stored_bundle_gives_its_own_reference(backend):
    assert_heads(yolotiny.Predictor(STORED / "bundle", backend).raw, STORED / "bundle/reference.npz")


def test_a_stored_bundle_verifies_against_its_run():
    assert yolotiny.verify(STORED / "bundle", weights=STORED / "run")


def test_a_stored_bundle_whose_end_to_end_model_uses_yolo_box_verifies():
    verdict = yolotiny.verify(STORED / "end-to-end-bundle")
    assert verdict.passed, verdict
    assert {check.name: check.status for check in verdict.checks}["boxes end_to_end.pdmodel"] == "pass"


def test_a_stored_export_is_still_its_bundles_and_can_be_replaced(tmp_path):
    verdict = yolotiny.verify(STORED / "bundle", candidate=STORED / "export")
    assert [check.status for check in verdict.checks if check.name.startswith("candidate")] == ["pass"] * 3
    assert (
        "run.py"
        in yolotiny.export_model(STORED / "bundle", "onnx", shutil.copytree(STORED / "export", tmp_path / "e")).files
    )


def test_a_stored_bundle_freezes_again_to_the_same_keys(tmp_path):
    manifest = yolotiny.freeze(STORED / "bundle", tmp_path / "again", onnx_only=True)
    before = json.loads((STORED / "bundle/manifest.json").read_text())
    assert manifest.keys() > before.keys()
    for key in ("labels", "anchors", "masks", "network", "thresholds", "tensors"):
        assert manifest[key] == before[key]
    assert manifest["preprocessing"].items() >= before["preprocessing"].items()


def test_a_stored_run_resumes(cli, tmp_path, monkeypatch):
    run = shutil.copytree(STORED / "run", tmp_path / "run")
    monkeypatch.chdir(DATA)
    assert cli("train", "--resume", "--out", run, "--workers", 0).status == 0
    assert len((run / "history.csv").read_text().splitlines()) == 3

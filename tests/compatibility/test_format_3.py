"""What format 3 stored opens whole: each kind of head, the composite layers, a run and an export."""

import json
import shutil

import pytest

import yolotiny
from tests.helpers import DATA, assert_heads, reseal

STORED = DATA / "format-3"


@pytest.mark.parametrize("name", ["distances", "centre-size", "composites"])
def test_a_stored_bundle_gives_its_own_reference_and_freezes_again(name, tmp_path):
    assert_heads(yolotiny.Predictor(STORED / name, "onnxruntime").raw, STORED / name / "reference.npz")
    before = json.loads((STORED / name / "manifest.json").read_text())
    again = yolotiny.freeze(STORED / name, tmp_path / "again", onnx_only=True)
    newer_fields = {"attention": {"half_scale": False}, "anchor_head": {"objectness_only": False}}
    for layer in before["layers"]:
        layer |= newer_fields.get(layer["kind"], {})
    for key in ("layers", "formula", "clip_before_nms", "tensors"):
        assert again[key] == before[key]


def test_a_stored_export_is_still_its_bundles():
    assert yolotiny.verify(STORED / "distances", candidate=STORED / "export")


def test_a_stored_run_resumes(cli, tmp_path, monkeypatch):
    run = shutil.copytree(STORED / "run", tmp_path / "run")
    monkeypatch.chdir(DATA)
    assert cli("train", "--resume", "--out", run, "--workers", 0).status == 0
    assert len((run / "history.csv").read_text().splitlines()) == 3


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"kind": "deformable"}, "unknown kind 'deformable'"),
        ({"stride": 0}, "stride"),
        ({"sources": [5]}, "does not come before it"),
        ({"activation": {"kind": "gelu"}}, "gelu"),
    ],
)
def test_a_stored_layer_that_makes_no_sense_is_named(cli, tmp_path, change, words):
    bundle = shutil.copytree(STORED / "distances", tmp_path / "b")
    reseal(bundle, lambda content: content["layers"][0].update(change))
    cli("predict", bundle, "demo").refused("manifest.json is damaged", words)

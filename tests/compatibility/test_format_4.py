"""What format 4 stored opens whole: a bundle with a network, one without, and the export of that."""

import json

import pytest

import yolotiny
from tests.helpers import DATA, SHAPES, assert_detections, assert_heads

STORED = DATA / "format-4"


def test_a_stored_network_gives_the_heads_that_format_3_stored():
    assert_heads(yolotiny.Predictor(STORED / "distances").raw, DATA / "format-3/distances/reference.npz")


@pytest.mark.parametrize("name", ["without-network", "export"])
def test_the_demo_without_its_network_finds_paddles_boxes(name):
    assert_detections(yolotiny.Predictor(STORED / name), SHAPES / "expected-detections.json", SHAPES / "images")


@pytest.mark.parametrize("name", ["distances", "without-network"])
def test_a_stored_bundle_verifies_and_freezes_again(name, tmp_path):
    assert yolotiny.verify(STORED / name)
    before = json.loads((STORED / name / "manifest.json").read_text())
    again = yolotiny.freeze(STORED / name, tmp_path / "again", onnx_only=True)
    for key in ("layers", "table", "source_table", "without_network", "tensors"):
        assert again[key] == before[key]


def test_a_stored_export_is_still_its_bundles():
    assert yolotiny.verify(STORED / "without-network", candidate=STORED / "export")

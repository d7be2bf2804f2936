"""`freeze --class-score`: thresholds that a bundle stores, and that everything made from it honours."""

import json

import numpy as np
import onnxruntime
import pytest
from PIL import Image

import yolotiny
from tests.helpers import BACKENDS, IMAGES, SHAPES, python

# Paddle 1.8.5's own detections, which these thresholds cut well away from any score.
PADDLES = json.loads((SHAPES / "expected-detections.json").read_text())
THRESHOLDS = {"circle": 1.0, "square": 0.25, "triangle": 0.9}
SOME = IMAGES[:8]


def expected(path):
    return sorted(one["label"] for one in PADDLES[path.name] if one["score"] > THRESHOLDS[one["label"]])


@pytest.fixture(scope="module")
def choosy(tmp_path_factory):
    out = tmp_path_factory.mktemp("choosy") / "bundle"
    yolotiny.freeze("demo", out, end_to_end=True, score=0.9, class_score={"circle": 1, "square": 0.25})
    return out


def test_the_thresholds_matter_on_these_images():
    scores = [(one["label"], one["score"]) for path in SOME for one in PADDLES[path.name]]
    assert {(label, score > 0.9) for label, score in scores} >= {
        ("circle", True),
        ("square", False),
        ("triangle", True),
    }


@pytest.mark.parametrize("backend", BACKENDS)
def test_every_backend_honours_them(choosy, backend):
    found = yolotiny.Predictor(choosy, backend).batch(SOME)
    assert [sorted(one.labels) for one in found] == list(map(expected, SOME))


def test_a_call_overrules_them(choosy):
    predictor = yolotiny.Predictor(choosy)
    for options in ({"score": 0.25}, {"class_score": "circle=0.25,triangle=0.25"}):
        assert list(map(len, predictor.batch(SOME, **options))) == [len(PADDLES[path.name]) for path in SOME]


def test_the_end_to_end_model_honours_them(choosy):
    session = onnxruntime.InferenceSession(next(choosy.glob("*end*.onnx")))
    for path in SOME:
        pixels = np.array(Image.open(path).resize((256, 256), Image.BILINEAR))[None]
        assert 0 not in session.run(["class_ids"], {"image": pixels})[0]
    compared = [int(check.detail.split()[0]) for check in yolotiny.verify(choosy).checks if "boxes" in check.name]
    assert len(compared) == 2
    assert compared[0] == compared[1] > 10


@pytest.mark.parametrize(
    ("target", "outputs"),
    [("ncnn", "heads"), ("onnx", "boxes"), pytest.param("paddledetection", "boxes", marks=pytest.mark.slow)],
)
def test_exports_and_their_scripts_honour_them(choosy, tmp_path, target, outputs):
    yolotiny.export_model(choosy, target, tmp_path / "e", outputs=outputs)
    lines = python(tmp_path / "e/run.py", *SOME).stdout.splitlines()
    rows = [json.loads(line) for line in lines if line.startswith("{")]
    assert [sorted(one["label"] for one in row["detections"]) for row in rows] == list(map(expected, SOME))


def test_freezing_again_keeps_them_unless_one_score_is_given(cli, choosy, tmp_path):
    def stored(*flags):
        outcome = cli("freeze", "--weights", choosy, "--onnx-only", "--out", tmp_path / "b", *flags, "--json")
        return outcome.json["thresholds"].get("class_scores")

    assert stored() == [1, 0.25, 0.9]
    assert stored("--class-score", "Triangle=0.4") == [1, 0.25, 0.4]
    assert stored("--score", 0.3) is None
    cli("freeze", "--weights", "demo", "--class-score", "circel=0.3", "--out", tmp_path / "c").refused("'circle'")
    assert "circle=1,square=0.25" in cli("freeze", "--weights", choosy, "--onnx-only", "--out", tmp_path / "b").out

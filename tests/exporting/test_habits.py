"""Settings that few models need hold wherever the model goes: the padding, its place, and one class for each box."""

import json

import cv2
import numpy as np
import pytest

import yolotiny
from tests.exporting.test_export import ALONE
from tests.helpers import IMAGES, python
from yolotiny.runtimes.onnxruntime_session import open_onnx
from yolotiny.runtimes.paddle_inference import open_predictor, run_predictor
from yolotiny.spec.preprocessing import NORMALIZATIONS, Preprocessing, Resize

# So low that a second class of some boxes passes.
SCORE = 0.001


@pytest.fixture(scope="module")
def best_class_only(tmp_path_factory):
    out = tmp_path_factory.mktemp("habits") / "bundle"
    yolotiny.freeze("demo", out, end_to_end=True, resize="top-left", padding=114, multilabel=False, score=SCORE)
    return out


@pytest.mark.parametrize(("resize", "rows"), [(Resize.TOP_LEFT, slice(0, 16)), (Resize.LETTERBOX, slice(8, 24))])
def test_an_image_lies_on_the_padding_that_was_asked_for(resize, rows):
    steps = Preprocessing(32, 32, resize, NORMALIZATIONS["unit"], padding=114)
    expected = np.full((32, 32, 3), 114)
    expected[rows] = 7
    assert (steps.fit(np.full((50, 100, 3), 7, np.uint8))[0] == expected).all()


def test_without_nms_each_box_comes_once_with_its_best_class(bundle, best_class_only):
    image = cv2.resize(cv2.imread(str(IMAGES[1])), (256, 256))
    every = yolotiny.Predictor(bundle)(image, score=SCORE, nms=1)
    best = {}
    for box, score in zip(every.boxes.tolist(), every.scores.tolist(), strict=True):
        best.setdefault(tuple(box), score)
    assert len(best) < len(every)
    found = yolotiny.Predictor(best_class_only)(image, nms=1)
    np.testing.assert_allclose(found.scores, list(best.values()), atol=1e-6)


def test_the_end_to_end_files_report_one_class_too(best_class_only):
    image = cv2.resize(cv2.imread(str(IMAGES[1])), (256, 256))
    expected = yolotiny.Predictor(best_class_only)(image).scores
    rgb = image[None, ..., ::-1].copy()
    scores, counts = open_onnx(best_class_only / "end_to_end.onnx", 1).run(["scores", "counts"], {"image": rgb})
    rows, _ = run_predictor(open_predictor(best_class_only / "end_to_end.pdmodel"), rgb)
    np.testing.assert_allclose(scores[0, : counts[0]], expected, atol=1e-4)
    np.testing.assert_allclose(np.sort(rows[:, 1])[::-1], expected, atol=1e-4)


def test_an_exports_script_keeps_all_three(best_class_only, tmp_path):
    path = tmp_path / "wide.png"
    cv2.imwrite(str(path), cv2.resize(cv2.imread(str(IMAGES[1])), (320, 200)))
    expected = yolotiny.Predictor(best_class_only)(path)
    yolotiny.export_model(best_class_only, "onnx", tmp_path / "e")
    printed = json.loads(python("-c", ALONE, tmp_path / "e/run.py", path).stdout)["detections"]
    np.testing.assert_allclose([one["box"] for one in printed], expected.boxes, atol=0.1)


def test_a_padding_that_is_no_pixel_value_is_refused(cli, tmp_path):
    cli("freeze", "--weights", "demo", "--padding", 300, "--out", tmp_path / "b").refused("padding", "0 to 255")

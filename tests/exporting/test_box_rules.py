"""A model's own rule for boxes holds wherever it runs. The expected boxes are Paddle's, or arithmetic."""

import json

import cv2
import numpy as np
import pytest

import yolotiny
from tests.helpers import IMAGES, python
from tests.importing.nms_rules import ADAPTIVE, RULES, export_with
from yolotiny import YolotinyError
from yolotiny.boxes import iou
from yolotiny.bundle.bundle import open_bundle
from yolotiny.runtimes.onnxruntime_session import open_onnx
from yolotiny.runtimes.paddle_inference import open_predictor, run_predictor
from yolotiny.spec.box_rules import matrix_decay

SIDE = 160
PIXELS = [cv2.resize(cv2.imread(str(path)), (SIDE, SIDE)) for path in IMAGES[:6]]
RGB = np.stack(PIXELS)[..., ::-1].copy()


def ranked(class_ids, scores):
    """Detections as rows of class and score, in an order that rounding does not change."""
    return np.array(sorted(zip(np.asarray(class_ids).tolist(), np.asarray(scores).tolist(), strict=True)))


def by_paddle(model, inputs):
    predictor = open_predictor(model)
    for name in predictor.get_input_names():
        predictor.get_input_handle(name).copy_from_cpu(inputs[name])
    predictor.run()
    return by_image(*(predictor.get_output_handle(name).copy_to_cpu() for name in predictor.get_output_names()))


def by_image(rows, counts):
    return [ranked(own[:, 0], own[:, 1]) for own in np.split(rows, np.cumsum(counts)[:-1])]


def by_predictor(bundle):
    return [ranked(one.class_ids, one.scores) for one in yolotiny.Predictor(bundle, "onnxruntime").batch(PIXELS)]


def by_onnx(bundle):
    outputs = open_onnx(bundle / "end_to_end.onnx", 1).run(["class_ids", "scores", "counts"], {"image": RGB})
    return [ranked(classes[:count], scores[:count]) for classes, scores, count in zip(*outputs, strict=True)]


def by_script(bundle, folder, target, outputs):
    paths = [folder / f"{number}.png" for number in range(len(PIXELS))]
    for path, pixels in zip(paths, PIXELS, strict=True):
        cv2.imwrite(str(path), pixels)
    yolotiny.export_model(bundle, target, folder / "e", outputs=outputs)
    lines = (json.loads(line)["detections"] for line in python(folder / "e/run.py", *paths).stdout.splitlines())
    return [ranked([one["class_id"] for one in line], [one["score"] for one in line]) for line in lines]


def assert_same(found, expected):
    assert sum(map(len, expected)) > len(expected)
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-3)


@pytest.fixture(scope="module", params=RULES)
def frozen(request, tmp_path_factory):
    """A bundle, and what Paddle finds with the graph that it came from."""
    folder = tmp_path_factory.mktemp("rule")
    source = export_with(RULES[request.param], folder)
    yolotiny.freeze(source, folder / "bundle", score=0.05, end_to_end=True)
    inputs = {
        "image": open_bundle(folder / "bundle").spec.preprocessing.to_input(np.stack(PIXELS)),
        "im_shape": np.full((len(PIXELS), 2), SIDE, np.float32),
        "scale_factor": np.ones((len(PIXELS), 2), np.float32),
    }
    return folder / "bundle", by_paddle(source / "model.pdmodel", inputs)


def test_the_predictor_and_both_graphs_give_the_sources_detections(frozen):
    bundle, expected = frozen
    assert_same(by_predictor(bundle), expected)
    assert_same(by_onnx(bundle), expected)
    assert_same(by_image(*run_predictor(open_predictor(bundle / "end_to_end.pdmodel"), RGB)), expected)


@pytest.mark.parametrize(("target", "outputs"), [("onnx", "heads"), ("openvino", "boxes")])
def test_an_exports_script_gives_them_too(frozen, tmp_path, target, outputs):
    bundle, expected = frozen
    assert_same(by_script(bundle, tmp_path, target, outputs), expected)


def test_freezing_again_keeps_the_rule_and_flags_replace_it(frozen, tmp_path):
    bundle, expected = frozen
    yolotiny.freeze(bundle, tmp_path / "again", onnx_only=True)
    assert_same(by_predictor(tmp_path / "again"), expected)
    plain = yolotiny.freeze(bundle, tmp_path / "plain", onnx_only=True, nms=0.45, background="none")
    assert plain["box_rule"] == {"agnostic": False, "background": None, "matrix_sigma": None}
    with pytest.raises(AssertionError):
        assert_same(by_predictor(tmp_path / "plain"), expected)


def test_the_source_check_sees_a_matrix_nms_that_was_misread(tmp_path, monkeypatch):
    monkeypatch.setattr("yolotiny.importing.paddle.paddle_postprocessing.Suppression.matrix_sigma", 2.0)
    with pytest.raises(YolotinyError, match="detections differ"):
        yolotiny.freeze(export_with(RULES["linear matrix"], tmp_path), tmp_path / "b", onnx_only=True)


def test_an_adaptive_threshold_is_refused_until_a_plain_one_is_given(tmp_path):
    source = export_with(ADAPTIVE, tmp_path)
    with pytest.raises(YolotinyError, match="--nms"):
        yolotiny.freeze(source, tmp_path / "b", onnx_only=True)
    assert yolotiny.freeze(source, tmp_path / "b", onnx_only=True, nms=0.5)["thresholds"]["nms"] == 0.5


def test_matrix_decay_by_hand():
    overlaps = np.array([[1, 0.5, 0.1], [0.5, 1, 0.8], [0.1, 0.8, 1]])
    assert matrix_decay(overlaps, 0) == pytest.approx([1, 0.5, 0.2 / 0.5])
    assert matrix_decay(overlaps, 2) == pytest.approx(np.exp([0, -0.5, 2 * (0.25 - 0.64)]))


def test_nms_across_classes_holds_in_onnx_and_paddle_refuses_it(tmp_path):
    flags = {"size": SIDE, "score": 0.01, "end_to_end": True}
    yolotiny.freeze("demo", tmp_path / "within", onnx_only=True, **flags)
    yolotiny.freeze("demo", tmp_path / "b", onnx_only=True, agnostic=True, **flags)
    for found in yolotiny.Predictor(tmp_path / "b").batch(PIXELS):
        assert np.triu(iou(found.boxes[:, None], found.boxes), 1).max(initial=0) < 0.6
    expected = by_predictor(tmp_path / "b")
    assert sum(map(len, expected)) < sum(map(len, by_predictor(tmp_path / "within")))
    assert_same(by_onnx(tmp_path / "b"), expected)
    assert_same(by_script(tmp_path / "b", tmp_path, "onnx", "decoded"), expected)
    with pytest.raises(YolotinyError, match="no Paddle operator"):
        yolotiny.export_model(tmp_path / "b", "paddledetection", tmp_path / "p")


@pytest.mark.parametrize(("given", "words"), [("hexagon", "hexagon"), ("circle,square", "Name one class")])
def test_a_background_must_be_one_known_class(cli, tmp_path, given, words):
    cli("freeze", "--weights", "demo", "--background", given, "--onnx-only", "--out", tmp_path / "b").refused(words)

"""Sound models that were misread or refused, and damaged side files that were believed."""

import json
import shutil

import numpy as np
import pytest

import yolotiny
from tests.exporting.test_export import ALONE
from tests.helpers import (
    EVERYTHING,
    FLUID,
    IMAGES,
    LABELS,
    MOBILENET,
    REPORTED,
    SHAPES,
    darknet_bytes,
    network_of,
    python,
    save_darknet,
)
from tests.importing.random_graphs import save_random_detector
from yolotiny.bundle.bundle import open_bundle
from yolotiny.extras import require
from yolotiny.formats.checkpoint import SideFile
from yolotiny.importing.paddle.deploy_configs import read_deploy_config

COCO = SHAPES / "instances.json"


def test_heads_with_anchor_lists_of_their_own_are_reported_as_they_decode(quick_freeze, tmp_path):
    cfg = EVERYTHING.replace("anchors=4,5,8,9,16.5,17,30,20\nmask=1", "anchors=1,2,3,4,5,6,7,8\nmask=1")
    bundle = quick_freeze(save_darknet(tmp_path, cfg), labels=None)
    manifest = json.loads((bundle / "manifest.json").read_text())
    per_head = [[manifest["anchors"][slot] for slot in mask] for mask in manifest["masks"]]
    assert per_head == [[[16.5, 17], [30, 20]], [[3, 4]], [[4, 5]]]
    # What `diagnose` and the table of settings print freezes to the same heads.
    spelled = open_bundle(bundle).spec.spelled()
    again = open_bundle(quick_freeze(bundle, "again", labels=None, anchors=spelled["anchors"], masks=spelled["masks"]))
    assert [list(map(list, head.layer.priors)) for head in again.spec.heads.heads] == per_head


def test_anchors_beyond_num_are_passed_over_as_in_darknet():
    assert network_of(EVERYTHING.replace("30,20", "30,20,77,78,79")) == network_of(EVERYTHING)
    with pytest.raises(yolotiny.YolotinyError, match="4 anchors need 8"):
        network_of(EVERYTHING.replace(",30,20", ""))


@pytest.mark.parametrize("clip", [True, False])
def test_clipping_before_nms_keeps_the_boxes_that_paddle_keeps(tmp_path, clip):
    paddle = require("paddle")

    def detector(builder, image):
        # Anchors far larger than the image, whose boxes are all alike once they are clipped.
        x = builder.head(builder.functional.max_pool2d(image, 16, 16))
        size = paddle.assign(np.int32([[32, 32]] * 2))
        boxes, scores = paddle.vision.ops.yolo_box(x * 0.01, size, [900, 90, 90, 900, 300, 300], 2, 0.01, 16, clip)
        limits = (0.1, -1, 100, 0.5, True, 1.0, -1)
        return [paddle._C_ops.multiclass_nms3(boxes, scores.transpose([0, 2, 1]), None, *limits)[0]]

    _, (rows,) = save_random_detector(tmp_path / "in/model", 0, True, detector, batch=2)
    manifest = yolotiny.freeze(tmp_path / "in", tmp_path / "b", onnx_only=True, end_to_end=True)
    assert (manifest["clip_before_nms"], len(rows) // 2) == (clip, 2 if clip else 6)
    assert len(yolotiny.Predictor(tmp_path / "b")(IMAGES[0])) == len(rows) // 2
    yolotiny.export_model(tmp_path / "b", "onnx", tmp_path / "e")
    printed = python("-c", ALONE, tmp_path / "e/run.py", IMAGES[0]).stdout
    assert len(json.loads(printed)["detections"]) == len(rows) // 2


@pytest.mark.parametrize(
    ("step", "version", "size"),
    [("", "version: 1.3.11", (96, 128)), ("", "", (96, 128)), (", keep_ratio: false", "version: 2.1.0", (128, 96))],
)
def test_only_paddlex_1_lists_the_width_first(step, version, size):
    text = f"Transforms:\n- Resize: {{target_size: [96, 128]{step}}}\n_Attributes: {{labels: [a]}}\n{version}"
    assert read_deploy_config(SideFile("model.yml", text.encode()))[0].size == size


def test_an_infer_cfg_that_is_cut_anywhere_is_refused_or_claims_nothing_false():
    data = (MOBILENET / "export/infer_cfg.yml").read_bytes()
    whole, _ = read_deploy_config(SideFile("infer_cfg.yml", data))
    for length in range(len(data)):
        try:
            found, _ = read_deploy_config(SideFile("infer_cfg.yml", data[:length]))
        except yolotiny.YolotinyError as error:
            assert "infer_cfg.yml" in str(error)
        else:
            assert (found.normalize, found.size) in ((whole.normalize, whole.size), (None, None)), data[:length]
    after_resize = data[: data.index(b"type: Resize") + 13]
    with pytest.raises(yolotiny.YolotinyError, match="cut short"):
        read_deploy_config(SideFile("infer_cfg.yml", after_resize))


@pytest.mark.parametrize("seen", [12345, 0])
def test_a_darknet_header_of_version_zero_freezes_with_a_note(cli, tmp_path, seen):
    folder = shutil.copytree(REPORTED / "zero-header", tmp_path / "in")
    data = (folder / "pruned.weights").read_bytes()
    (folder / "pruned.weights").write_bytes(data[:12] + np.int32(seen).tobytes() + data[16:])
    flags = ("--labels", ",".join(LABELS), "--onnx-only", "--out", tmp_path / "b")
    assert "Darknet itself would misread it" in cli("freeze", "--weights", folder / "pruned.weights", *flags).err
    assert yolotiny.evaluate(tmp_path / "b", COCO).ap == pytest.approx(0.784, abs=0.002)


def test_quantized_weights_are_multiplied_by_their_scales(tmp_path):
    yolotiny.freeze(REPORTED / "paddle-int8-with-scales", tmp_path / "b", onnx_only=True)
    assert yolotiny.evaluate(tmp_path / "b", COCO).ap == pytest.approx(0.893, abs=0.002)


def test_quantized_weights_whose_scales_are_lost_are_refused_for_that(cli, tmp_path):
    """Under NumPy 2, Paddle's quantizer stores each scale as the integer 0."""
    outcome = cli("freeze", "--weights", REPORTED / "paddle-int8-weights/export", "--out", tmp_path / "b")
    outcome.refused("quantized weights", "are zero", "float export")


def test_a_barely_trained_model_is_not_told_that_it_was_shuffled(cli, tmp_path):
    assert cli("convert", FLUID / "folder", "--out", tmp_path / "a.weights").status == 0
    arrays = yolotiny.read_checkpoint(tmp_path / "a.weights")
    # Running means that have not caught up with their layer.
    arrays["batch_norm_4.w_1"] = np.random.default_rng(0).permutation(arrays["batch_norm_4.w_1"])

    def freeze(weights, seen=None):
        if seen:
            weights.write_bytes(darknet_bytes(arrays, (0, 2, 0, seen, 0)))
        return cli("freeze", "--weights", weights, "--onnx-only", "--out", tmp_path / f"b{seen}")

    freeze(tmp_path / "a.weights", 640_000).refused("shuffled")
    for outcome in (freeze(tmp_path / "a.weights", 160), freeze(tmp_path / "b160")):
        assert (outcome.status, "only 160 images" in outcome.err, "shuffled" in outcome.err) == (0, True, False)


def test_assumed_settings_stay_assumed_through_fine_tuning_and_conversion(cli, tmp_path):
    brief = ("--data", COCO, "--epochs", 1, "--size", 64, "--workers", 0)
    assert cli("train", "--weights", "demo", *brief, "--out", tmp_path / "tuned").status == 0
    assert cli("convert", "demo", "--out", tmp_path / "a.weights").status == 0
    for weights, assumed in (("tuned", "anchors, masks, normalize"), ("a.weights", "size, anchors, masks, normalize")):
        printed = cli("freeze", "--weights", tmp_path / weights, "--onnx-only", "--out", tmp_path / "b").out
        assert f"do not store them: {assumed}" in printed
        assert "manifest.json" not in printed

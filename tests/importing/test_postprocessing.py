"""A graph's post-processing is reproduced or refused. The expected boxes are those of Paddle's executor."""

import itertools
import json
import shutil

import numpy as np
import pytest

import yolotiny
from tests.helpers import DATA, IMAGES, MOBILENET, PICODET, SHAPES, python, reseal, without
from tests.importing.random_graphs import save_random_detector
from tests.importing.random_postprocessing import FAULTS, KINDS, save_with_postprocessing
from yolotiny import YolotinyError
from yolotiny.bundle.bundle import open_bundle
from yolotiny.extras import installed
from yolotiny.importing.choices import Choices
from yolotiny.importing.loading import load_model
from yolotiny.network.numpy_ops import forward
from yolotiny.runtimes.paddle_inference import parse_program
from yolotiny.verifying.sources.checking import check_source

pytestmark = [
    pytest.mark.skipif(not installed("paddle"), reason="paddle is not installed"),
    pytest.mark.filterwarnings("ignore:(?s).*The behavior of expression"),
]
OFF = [
    (kind, fault)
    for kind, fault in itertools.product(KINDS, FAULTS)
    if fault != "reversed bins" or kind in ("distances", "picodet")
]


def imported_and_checked(folder, **choices):
    imported = load_model(folder, Choices(**choices))
    return imported.model, check_source(imported, imported.binding.trace)


def assert_same_boxes(model, image, boxes, scores):
    """Each box of each class, on either side, is on the other too."""
    layout = model.spec.heads
    our_boxes, our_scores, our_classes = layout.read(layout.named(forward(model.network, model.weights, image)), 0)
    for class_id, theirs in enumerate(scores.T):
        own = our_classes == class_id
        near = np.isclose(our_boxes[own][:, None], boxes, rtol=1e-3, atol=0.02).all(2)
        near &= np.isclose(our_scores[own][:, None], theirs, atol=1e-4)
        assert near.any(0).all()
        assert near.any(1).all()


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_postprocessing_is_reproduced(tmp_path, kind, seed):
    expected = save_with_postprocessing(tmp_path / "model", 10 * seed + KINDS.index(kind), seed % 2, kind)
    model, detail = imported_and_checked(tmp_path)
    assert_same_boxes(model, *expected)
    assert "every box and score equals yolotiny's" in detail
    assert not {"formula", "anchors"} & set(model.spec.assumed)


@pytest.mark.parametrize("pir", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["program", "pir"])
@pytest.mark.parametrize(("kind", "fault"), OFF)
def test_a_postprocessing_that_is_slightly_off_is_reproduced_or_refused(tmp_path, kind, fault, pir):
    expected = save_with_postprocessing(tmp_path / "model", 2 * OFF.index((kind, fault)) + pir, pir, kind, fault)
    try:
        model, _ = imported_and_checked(tmp_path)
    except YolotinyError as error:
        what = "scores" if fault in ("scaled scores", "exchanged classes") else "boxes"
        assert f"the {what} in " in str(error) and "differ by up to" in str(error)
        assert fault != "offset" or kind.startswith("yolov")
    else:
        assert_same_boxes(model, *expected)


@pytest.mark.parametrize("batch", [None, 2])
def test_yolov5s_own_rows_are_read_for_a_free_or_a_fixed_batch(tmp_path, batch):
    """They hold a centre, a size, the objectness and the classes, and are computed on five axes."""

    def detector(builder, image):
        paddle = builder.paddle
        raw = builder.head(builder.functional.max_pool2d(image, 8, 8))
        y = builder.functional.sigmoid(raw.reshape([batch or -1, 3, 7, 4, 4]).transpose([0, 1, 3, 4, 2]))
        grid = paddle.stack(paddle.meshgrid(paddle.arange(4), paddle.arange(4))[::-1], -1).astype("float32")
        sizes = (y[..., 2:4] * 2) ** 2 * paddle.assign(np.float32([5, 7, 11, 13, 17, 19]).reshape(3, 1, 1, 2))
        return [paddle.concat([(y[..., :2] * 2 - 0.5 + grid) * 8, sizes, y[..., 4:]], -1).reshape([batch or -1, 48, 7])]

    image, (rows,) = save_random_detector(tmp_path / "model", 0, True, detector, batch)
    model, _ = imported_and_checked(tmp_path)
    centre, size, objectness, classes = np.split(rows[0], [2, 4, 5], 1)
    assert_same_boxes(model, image[:1], np.c_[centre - size / 2, centre + size / 2], objectness * classes)
    assert (model.network.layout.formula, model.network.layout.anchors) == ("yolov5", ((5, 7), (11, 13), (17, 19)))


def test_yolo_box_without_nms_is_compared_too(tmp_path):
    def detector(builder, image):
        raw = builder.head(builder.functional.max_pool2d(image, 8, 8))
        size = builder.paddle.assign(np.int32([[32, 32]] * 2))
        return list(builder.paddle.vision.ops.yolo_box(raw, size, [5, 7, 11, 13, 17, 19], 2, 0.5, 8))

    save_random_detector(tmp_path / "model", 0, True, detector, batch=2)
    assert imported_and_checked(tmp_path)[1].endswith("every box and score equals yolotiny's")


def scaled_after_nms(postprocessing, boxes, scores):
    return [postprocessing.suppressed(boxes, scores) * postprocessing.constant([1, 1, 1.1, 1.1, 1.1, 1.1])]


def test_what_follows_the_nms_is_checked_too(cli, tmp_path):
    save_with_postprocessing(tmp_path / "in/model", 0, True, "distances", outputs=scaled_after_nms)
    outcome = cli("freeze", "--weights", tmp_path / "in", "--onnx-only", "--out", tmp_path / "b")
    assert (outcome.status, (tmp_path / "b").exists()) == (1, False)
    assert "but after that" in outcome.err


def test_an_nms_that_is_given_centres_and_sizes_is_refused(tmp_path):
    def centred(postprocessing, boxes, scores):
        low, high = postprocessing.part(boxes, 0, 2), postprocessing.part(boxes, 2, 4)
        return [postprocessing.suppressed(postprocessing.paddle.concat([(low + high) * 0.5, high - low], 2), scores)]

    save_with_postprocessing(tmp_path / "model", 0, True, "yolox", outputs=centred)
    with pytest.raises(YolotinyError, match="other values than corners and scores"):
        imported_and_checked(tmp_path)


def test_a_threshold_that_lets_nothing_through_is_lowered_for_the_check(tmp_path):
    def strict(postprocessing, boxes, scores):
        return [postprocessing.suppressed(boxes, scores, score_threshold=0.999) * 2.0]

    save_with_postprocessing(tmp_path / "model", 0, True, "yolox", outputs=strict)
    with pytest.raises(YolotinyError, match="detections differ"):
        imported_and_checked(tmp_path)


def test_a_yolov5_postprocessing_freezes_with_its_own_formula_and_anchors(tmp_path):
    expected = save_with_postprocessing(tmp_path / "in/model", 3, False, "yolov5")
    manifest = yolotiny.freeze(tmp_path / "in", tmp_path / "b", onnx=True)
    assert (manifest["formula"], manifest["origins"]["formula"]) == ("yolov5", "read")
    assert_same_boxes(open_bundle(tmp_path / "b").read_model(), *expected)
    assert yolotiny.verify(tmp_path / "b", weights=tmp_path / "in")
    # Release 2 froze such a graph with YOLOv3's formula.
    reseal(tmp_path / "b", lambda content: content["layers"][-1].update(scale_x_y=1, squared_sizes=False))
    (failed,) = [
        check for check in yolotiny.verify(tmp_path / "b", weights=tmp_path / "in").checks if check.status == "fail"
    ]
    assert "but not its formula" in failed.detail


@pytest.mark.parametrize(
    ("order", "words"), [((1, 0, 2), "the boxes in concat.* differ by up to"), ((2, 1, 0), "in different orders")]
)
def test_yolo_boxes_that_go_with_other_cells_scores_are_refused(tmp_path, order, words):
    folder = shutil.copytree(MOBILENET / "export", tmp_path / "export")
    program = parse_program((folder / "model.pdmodel").read_bytes())
    boxes = [op for op in program.blocks[0].ops if op.type == "concat"][-2].inputs[-1].arguments
    boxes[:] = [boxes[place] for place in order]
    (folder / "model.pdmodel").write_bytes(program.SerializeToString())
    with pytest.raises(YolotinyError, match=words):
        imported_and_checked(folder)


def test_paddle_1_nms_is_run_and_its_background_class_is_named(caplog):
    _, detail = imported_and_checked(DATA / "fluid/frozen-decoded", labels="cat,dog")
    assert "detections" in detail
    assert "drops the class cat as background" in caplog.text


def test_without_paddle_a_postprocessing_in_plain_operators_is_refused(tmp_path):
    arguments = ("freeze", "--weights", PICODET / "export", "--onnx-only", "--out", tmp_path / "b")
    child = python("-c", without("paddle"), *arguments)
    assert (child.returncode, "only running them shows how" in child.stderr) == (2, True)


def test_the_users_images_are_the_ones_that_are_run(cli, tmp_path):
    flags = ("--images", SHAPES / "images", "--onnx-only", "--out", tmp_path / "b")
    assert "at 160x160 batch 4; every box" in cli("freeze", "--weights", MOBILENET / "export", *flags).out


def test_raw_heads_have_an_assumed_formula_that_diagnose_tests(cli, bundle, tmp_path):
    for name in ("model.pdmodel", "model.pdiparams"):
        shutil.copy(bundle / name, tmp_path)
    flags = ("--weights", tmp_path / "model.pdmodel", "--labels", "circle,square,triangle", "--onnx-only")
    assert "masks, formula," in cli("freeze", *flags, "--out", tmp_path / "b").out
    assert "formula" in yolotiny.diagnose(tmp_path / "b", images=SHAPES / "images").untested
    # Labels where YOLOv5's formula puts the boxes, as if the model had been trained with that.
    assert cli("freeze", *flags, "--formula", "yolov5", "--out", tmp_path / "v5").status == 0
    found = yolotiny.Predictor(tmp_path / "v5").batch(IMAGES)
    data = json.loads((SHAPES / "instances.json").read_text())
    ids = {image["file_name"].rpartition("/")[2]: image["id"] for image in data["images"]}
    data["annotations"] = [
        {"image_id": ids[path.name], "category_id": data["categories"][kind]["id"], "bbox": [x, y, x2 - x, y2 - y]}
        for path, one in zip(IMAGES, found, strict=True)
        for (x, y, x2, y2), kind in zip(one.boxes.tolist(), one.class_ids.tolist(), strict=True)
    ]
    (tmp_path / "v5.json").write_text(json.dumps(data))
    diagnosis = yolotiny.diagnose(tmp_path / "b", data=tmp_path / "v5.json", images=SHAPES / "images")
    assert diagnosis.suggested == {"formula": "yolov5"}
    assert cli("freeze", *flags, "--formula", "distances", "--out", tmp_path / "d").status == 2


def test_our_own_paddledetection_export_is_read_back(tmp_path):
    first = yolotiny.freeze(MOBILENET / "export", tmp_path / "b", onnx_only=True)
    yolotiny.export_model(tmp_path / "b", "paddledetection", tmp_path / "e")
    again = yolotiny.freeze(tmp_path / "e", tmp_path / "again", onnx_only=True)
    for key in ("anchors", "masks", "formula", "thresholds", "clip_before_nms"):
        assert again[key] == first[key]

"""Published weights and data sets, against answers from Paddle 1.8.5, Darknet and pycocotools."""

import shutil

import numpy as np
import pytest

import yolotiny
from tests.helpers import (
    BACKENDS,
    REAL,
    assert_detections,
    assert_heads,
    darknet_bytes,
    load_network,
    needs_real_data,
    random_arrays,
)
from yolotiny.formats.cfg.presets import built_in
from yolotiny.runtimes import machine

pytestmark = needs_real_data
BCCD, DARKNET, COCO = REAL / "bccd", REAL / "darknet", REAL / "coco/instances.json"
PUBLISHED = DARKNET / "yolov3-tiny.weights"


@pytest.fixture(scope="module")
def frozen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("real")
    recipes = {
        "bccd": (BCCD / "yolo-v3-tiny", {"labels": BCCD / "labels.txt"}),
        "yolov3-tiny": (PUBLISHED, {"arch": DARKNET / "yolov3-tiny.cfg"}),
        "true-masks": (PUBLISHED, {}),
        "yolo-fastest-1.1": (DARKNET / "yolo-fastest-1.1.weights", {"labels": DARKNET / "coco.names"}),
    }

    def get(name):
        if not (folder / name).exists():
            yolotiny.freeze(recipes[name][0], folder / name, onnx=True, **recipes[name][1])
        return folder / name

    return get


def test_the_first_convolution_has_1758_bytes(cli, tmp_path):
    outcome = cli(
        "freeze", "--weights", BCCD / "yolo-v3-tiny", "--labels", BCCD / "labels.txt", "--out", tmp_path / "b"
    )
    assert next(line for line in outcome.out.splitlines() if line.startswith("conv2d_0.w_0")).split()[-2:] == [
        "1,728",
        "1,758",
    ]


@pytest.mark.parametrize("backend", BACKENDS)
def test_bccd_equals_paddle_1_8(frozen, backend):
    predictor = yolotiny.Predictor(frozen("bccd"), backend)
    assert_heads(predictor.raw, BCCD / "expected-heads.npz")
    assert_detections(predictor, BCCD / "expected-detections.json", BCCD / "JPEGImages")


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", ["yolov3-tiny", pytest.param("yolo-fastest-1.1", marks=pytest.mark.slow)])
def test_detections_equal_darknets(frozen, name, backend):
    assert_detections(yolotiny.Predictor(frozen(name), backend), DARKNET / f"{name}.expected.json", DARKNET / "photos")


@pytest.mark.parametrize("name", ["yolov3-tiny-prn", "yolov3-tiny_3l", "yolov4-tiny"])
@pytest.mark.slow
def test_relatives_freeze_and_verify(name, tmp_path):
    (tmp_path / "w").write_bytes(darknet_bytes(random_arrays(load_network(DARKNET / f"{name}.cfg"))))
    yolotiny.freeze(tmp_path / "w", tmp_path / "b", arch=DARKNET / f"{name}.cfg", size="96x64", onnx=True)
    verdict = yolotiny.verify(tmp_path / "b")
    assert verdict.passed, verdict


def test_our_yolov3_tiny_is_darknets():
    assert built_in("yolov3-tiny") == load_network(DARKNET / "yolov3-tiny.cfg")


def test_the_published_weights_are_recognised(cli, tmp_path):
    alone = cli(
        "freeze", "--weights", shutil.copy(PUBLISHED, tmp_path / "w"), "--onnx-only", "--json", "--out", tmp_path / "b"
    )
    assert (alone.json["masks"], alone.json["labels"], alone.err) == (
        [[3, 4, 5], [1, 2, 3]],
        (DARKNET / "coco.names").read_text().splitlines(),
        "",
    )
    freeze = ("freeze", "--weights", PUBLISHED, "--onnx-only", "--json", "--out", tmp_path / "b")
    assert cli(*freeze).json["masks"] == [[3, 4, 5], [1, 2, 3]], "A cfg that only lies beside them does not win."
    with_cfg = cli(*freeze, "--arch", DARKNET / "yolov3-tiny.cfg")
    assert with_cfg.json["masks"] == [[3, 4, 5], [0, 1, 2]]
    assert '--masks "3,4,5;1,2,3"' in with_cfg.err


def test_darknet_to_pdparams_and_back(cli, tmp_path):
    cli("convert", PUBLISHED, "--out", tmp_path / "a.pdparams")
    cli("convert", tmp_path / "a.pdparams", "--out", tmp_path / "b.weights")
    assert (tmp_path / "b.weights").read_bytes()[20:] == PUBLISHED.read_bytes()[20:]


@pytest.mark.parametrize(
    ("name", "data", "split", "expected"),
    [
        ("bccd", BCCD, "test", (0.523, 0.869)),
        pytest.param("true-masks", COCO, None, (0.196, 0.398), marks=pytest.mark.slow),
        pytest.param("yolov3-tiny", COCO, None, (0.121, 0.225), marks=pytest.mark.slow),
    ],
)
def test_eval_equals_pycocotools(frozen, name, data, split, expected):
    result = yolotiny.evaluate(frozen(name), data, split=split)
    assert (result.ap, result.ap50) == pytest.approx(expected, abs=0.005)


@pytest.mark.slow
def test_diagnose_finds_the_masks_of_the_published_weights(frozen):
    assert yolotiny.diagnose(frozen("yolov3-tiny"), data=COCO).suggested == {"masks": "3,4,5;1,2,3"}


@pytest.mark.slow
def test_diagnose_on_bccd(frozen, quick_freeze):
    assert yolotiny.diagnose(frozen("bccd"), data=BCCD, split="test").suggested == {}
    assert yolotiny.diagnose(frozen("bccd"), images=BCCD / "JPEGImages").suggested == {}
    wrong = quick_freeze(BCCD / "yolo-v3-tiny", normalize="unit")
    assert yolotiny.diagnose(wrong, images=BCCD / "JPEGImages").suggested == {"normalize": "symmetric"}


def test_stream_equals_one_at_a_time_on_another_backend(frozen):
    paths, plain = (
        sorted((REAL / "coco/images").iterdir())[:24],
        yolotiny.Predictor(frozen("true-masks"), "onnxruntime"),
    )
    for path, found in zip(paths, yolotiny.Predictor(frozen("true-masks")).stream(paths), strict=True):
        np.testing.assert_allclose(found.boxes, plain(path).boxes, atol=0.02)


@pytest.mark.slow
def test_int8_keeps_the_accuracy_of_the_published_weights(frozen, tmp_path):
    bundle = shutil.copytree(frozen("true-masks"), tmp_path / "b")
    if "vnni" not in machine.features():
        pytest.skip("int8 may saturate on a CPU without VNNI")
    assert {trial.precision: trial.kept for trial in yolotiny.optimize(bundle, data=COCO)}["int8+trim"]
    assert yolotiny.evaluate(bundle, COCO, precision="int8+trim").ap50 >= 0.398 - 0.01

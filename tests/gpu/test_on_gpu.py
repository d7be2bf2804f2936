"""Everything that needs an NVIDIA GPU. `make test-gpu` runs it, with the WebGPU tests."""

import os
import shutil

import numpy as np
import pytest

import yolotiny
from tests.cluster.scenarios import same
from tests.helpers import (
    EVERYTHING,
    IMAGES,
    MOBILENET,
    NEWER_LAYERS,
    SHAPES,
    assert_detections,
    assert_heads,
    python,
    save_darknet,
)
from tests.training.test_dali import assert_decodes_as_opencv, assert_validation_tensors_agree, needs_codec, needs_dali
from yolotiny.errors import UnavailableError
from yolotiny.extras import installed, require
from yolotiny.files.disk import packaged
from yolotiny.predicting.gpu_decoding import GpuDecoder
from yolotiny.runtimes.cuda_session import CUDA
from yolotiny.runtimes.gpus import has_gpu_driver

pytestmark = pytest.mark.skipif(not has_gpu_driver(), reason="no NVIDIA GPU")
needs_cuda = pytest.mark.skipif(
    not (installed("onnxruntime") and CUDA in require("onnxruntime").get_available_providers()),
    reason="ONNX Runtime's CUDA build is not installed: [cuda]",
)


def on_card(bundle, backend, precision="fp32"):
    """ONNX Runtime's CUDA provider must work. The other two need installs of their own."""
    try:
        return yolotiny.Predictor(bundle, backend, "cuda", precision)
    except UnavailableError as error:
        if backend == "onnxruntime":
            raise
        pytest.skip(str(error))


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    out = tmp_path_factory.mktemp("shapes") / "bundle"
    yolotiny.freeze("demo", out, onnx=True, onnx_only=not installed("paddle"))
    return out


@pytest.mark.parametrize("backend", ["onnxruntime", "tensorrt", "paddle"])
@needs_cuda
def test_fp32_gives_paddles_heads_and_boxes(shapes, backend):
    predictor = on_card(shapes, backend)
    assert_heads(predictor.raw, SHAPES / "expected-heads.npz")
    assert_detections(predictor, SHAPES / "expected-detections.json", SHAPES / "images")


@pytest.mark.parametrize(
    ("backend", "precision"),
    [("onnxruntime", "tf32"), ("onnxruntime", "fp16"), ("tensorrt", "fp16"), ("paddle", "fp16")],
)
@needs_cuda
def test_lower_precisions_keep_the_accuracy(shapes, backend, precision):
    on_card(shapes, backend, precision)
    result = yolotiny.evaluate(shapes, SHAPES / "instances.json", backend=backend, device="cuda", precision=precision)
    assert (result.ap, result.ap50) == pytest.approx((0.896, 1), abs=0.01)


@needs_cuda
def test_tf32_is_really_off_in_fp32_and_on_when_asked_for(tmp_path):
    yolotiny.freeze(save_darknet(tmp_path, packaged("yolov3-tiny.cfg").read_text()), tmp_path / "b", onnx_only=True)
    code = "import sys; from yolotiny.predicting.selection import *; from yolotiny.bundle.bundle import open_bundle; "
    code += "b = open_bundle(sys.argv[1]); print(*(reference_error(b, select(b, 'onnxruntime', 0, p, 1).sessions[0]) "
    environment = {name: value for name, value in os.environ.items() if name != "NVIDIA_TF32_OVERRIDE"}
    full, short = map(
        float, python("-c", code + "for p in ('fp32', 'tf32')))", tmp_path / "b", env=environment).stdout.split()
    )
    assert full < 1e-5 < short


@pytest.mark.parametrize("source", [EVERYTHING, NEWER_LAYERS, MOBILENET / "export"], ids=["older", "newer", "lifted"])
@needs_cuda
def test_every_kind_of_layer_verifies(tmp_path, source):
    yolotiny.freeze(
        save_darknet(tmp_path, source) if isinstance(source, str) else source, tmp_path / "b", onnx_only=True
    )
    verdict = yolotiny.verify(tmp_path / "b", device="cuda:0", require=["onnxruntime"])
    assert verdict.passed, verdict.to_markdown()


@needs_cuda
def test_auto_takes_the_card_and_batches_agree_with_single_images(shapes, monkeypatch):
    monkeypatch.setattr("yolotiny.predicting.engine.gpu_decoder", lambda _: None)
    predictor = yolotiny.Predictor(shapes)
    assert predictor.device == "cuda:0"
    for path, found in zip(IMAGES * 2, predictor.stream(IMAGES * 2), strict=True):
        assert same(found.to_json()["detections"], predictor(path).to_json()["detections"])
    assert len(predictor(np.zeros((9, 9, 3), np.uint8), score=1)) == 0


@needs_cuda
def test_a_card_that_is_not_there_is_refused(shapes):
    with pytest.raises(yolotiny.YolotinyError, match=r"cuda:63 .* is not usable"):
        yolotiny.Predictor(shapes, device="cuda:63")


@needs_cuda
def test_optimize_gates_tf32_and_fp16(shapes, tmp_path):
    copy = shutil.copytree(shapes, tmp_path / "b")
    trials = yolotiny.optimize(copy, data=SHAPES / "instances.json", device="cuda")
    assert {trial.precision for trial in trials if trial.kept} == {"fp32", "tf32", "fp16"}
    assert yolotiny.verify(copy, device="cuda:0")


@needs_codec
def test_jpegs_decoded_on_the_card():
    assert_decodes_as_opencv(GpuDecoder(0))


@needs_dali
def test_both_loaders_on_the_card():
    assert_validation_tensors_agree(0)


def test_a_short_training(cli, shapes, tmp_path):
    on_card(shapes, "paddle")
    flags = ("--data", SHAPES / "instances.json", "--weights", "demo", "--epochs", 2, "--device", "cuda")
    assert cli("train", *flags, "--out", tmp_path / "run", "--json").json["best"]["value"] > 0.5

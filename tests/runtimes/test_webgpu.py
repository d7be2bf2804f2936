"""`--device webgpu`, really run: on a software Vulkan driver, or under `make test-gpu` on a GPU."""

import json
import os
import shutil
from collections import Counter

import numpy as np
import onnx
import pytest

import yolotiny
from tests.helpers import (
    DATA,
    IMAGES,
    NEWER_LAYERS,
    REAL,
    SHAPES,
    assert_detections,
    assert_heads,
    needs_real_data,
    python,
    reseal,
    save_darknet,
    without,
)
from tests.software_vulkan import ALLOW_SOFTWARE, needs_webgpu
from yolotiny.extras import require
from yolotiny.runtimes.vulkan import GpuAdapter, vulkan_adapters
from yolotiny.runtimes.webgpu_session import WebGpuSession

pytestmark = needs_webgpu


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    out = tmp_path_factory.mktemp("shapes") / "bundle"
    yolotiny.freeze("demo", out, onnx_only=True)
    return out


def assert_same_as_on_the_cpu(cli, bundle, images):
    on_gpu, on_cpu = (
        cli("predict", bundle, *images, "--score", 0.25, "--device", one, "--json") for one in ("webgpu", "cpu")
    )
    assert vulkan_adapters()[0].name in on_gpu.err
    for found, expected in zip(on_gpu.lines, on_cpu.lines, strict=True):
        assert len(expected["detections"])
        for one, other in zip(found["detections"], expected["detections"], strict=True):
            assert (one["label"], one["score"]) == (other["label"], pytest.approx(other["score"], abs=1e-3))
            assert one["box"] == pytest.approx(other["box"], abs=0.05)


def test_the_demo_gives_paddles_heads_and_boxes(shapes):
    predictor = yolotiny.Predictor(shapes, device="webgpu")
    assert (predictor.backend, predictor.device) == ("onnxruntime", "webgpu")
    assert_heads(predictor.raw, SHAPES / "expected-heads.npz")
    assert_detections(predictor, SHAPES / "expected-detections.json", SHAPES / "images")


def test_an_anchor_free_model_matches_the_cpu_with_every_node_on_the_gpu(cli, tmp_path, monkeypatch):
    yolotiny.freeze(DATA / "picodet-xs.onnx", tmp_path / "b", onnx_only=True)
    runtime = require("onnxruntime")
    open_onnx = runtime.InferenceSession
    sessions = []

    def profiled(model, options, *providers, **spec):
        options.enable_profiling = not providers
        options.profile_file_prefix = str(tmp_path / "profile")
        sessions.append(open_onnx(model, options, *providers, **spec))
        return sessions[-1]

    monkeypatch.setattr(runtime, "InferenceSession", profiled)
    assert_same_as_on_the_cpu(cli, tmp_path / "b", IMAGES[:3])
    with open(sessions[0].end_profiling()) as profile:
        providers = Counter(event["args"]["provider"] for event in json.load(profile) if event["cat"] == "Node")
    assert list(providers) == ["WebGpuExecutionProvider"]


@needs_real_data
@pytest.mark.slow
def test_yolo11_with_its_attention_matches_the_cpu(cli, tmp_path):
    yolotiny.freeze(REAL / "onnx/yolo11n.onnx", tmp_path / "b", onnx_only=True, size=320)
    assert_same_as_on_the_cpu(cli, tmp_path / "b", [REAL / "darknet/photos/dog-320.png"])


@pytest.mark.parametrize(
    "source",
    [
        pytest.param(NEWER_LAYERS, marks=pytest.mark.slow),
        DATA / "format-1/every-layer-bundle",
        pytest.param(DATA / "format-3/composites", marks=pytest.mark.slow),
    ],
    ids=["newer", "older", "composites"],
)
def test_every_kind_of_layer_verifies(tmp_path, source):
    yolotiny.freeze(
        save_darknet(tmp_path, source) if isinstance(source, str) else source, tmp_path / "b", onnx_only=True
    )
    verdict = yolotiny.verify(tmp_path / "b", device="webgpu")
    (check,) = (check for check in verdict.checks if check.name == "outputs onnxruntime webgpu")
    assert (verdict.passed, check.status) == (True, "pass"), verdict.to_markdown()
    assert vulkan_adapters()[0].name in check.detail


@pytest.mark.slow
def test_optimize_and_bench_take_it(cli, shapes, tmp_path):
    copy = shutil.copytree(shapes, tmp_path / "b")
    few = tmp_path / "few"
    few.mkdir()
    for image in IMAGES[:8]:
        shutil.copy(image, few)
    assert {trial.precision for trial in yolotiny.optimize(copy, images=few, device="webgpu") if trial.kept} >= {"fp32"}
    assert {one["device"] for one in json.loads((copy / "manifest.json").read_text())["variants"]} == {"webgpu"}
    assert yolotiny.Predictor(copy, device="cpu").precision == "fp32"
    rows = cli("bench", shapes, "--device", "webgpu", "--runs", 1, "--json").json["rows"]
    assert [(row["backend"], row["device"]) for row in rows] == [("onnxruntime", "webgpu")]


def test_a_node_that_the_gpu_lacks_is_refused_and_not_left_to_the_cpu(shapes, tmp_path):
    copy = shutil.copytree(shapes, tmp_path / "b")
    model = onnx.load(copy / "model.onnx")
    activation = next(node for node in model.graph.node if node.op_type.endswith("Relu"))
    activation.op_type = "Shrink"
    del activation.attribute[:]
    onnx.save(model, copy / "model.onnx")
    reseal(copy)
    with pytest.raises(yolotiny.YolotinyError, match="fallback to CPU"):
        yolotiny.Predictor(copy, device="webgpu")


def test_a_driver_that_computes_wrongly_is_refused(shapes, monkeypatch):
    run = WebGpuSession.run
    monkeypatch.setattr(
        WebGpuSession, "run", lambda *given, **_: {name: head * 1.01 for name, head in run(*given).items()}
    )
    with pytest.raises(yolotiny.YolotinyError, match=r"off the NumPy reference.*driver"):
        yolotiny.Predictor(shapes, device="webgpu")


def test_a_software_driver_is_used_only_on_request_and_with_a_warning(cli, shapes, monkeypatch):
    monkeypatch.setattr("yolotiny.runtimes.webgpu_session.vulkan_adapters", lambda: [GpuAdapter("llvmpipe", True)])
    predict = ("predict", shapes, IMAGES[0], "--device", "webgpu")
    assert "warning: WebGPU runs on llvmpipe, a software driver" in cli(*predict).err
    monkeypatch.delenv(ALLOW_SOFTWARE)
    cli(*predict).refused("finds no GPU", "--device cpu")


def test_refusals(cli, shapes, tmp_path):
    predict = ("predict", shapes, IMAGES[0], "--device", "webgpu")
    no_driver = python("-m", "yolotiny", *predict, env={**os.environ, "VK_DRIVER_FILES": str(tmp_path / "none.json")})
    assert (no_driver.returncode, no_driver.stdout, "finds no GPU" in no_driver.stderr) == (2, "", True)
    assert "yolotiny[webgpu]" in python("-c", without("onnxruntime_ep_webgpu"), *predict).stderr
    cli(*predict, "--backend", "opencv").refused("does not run on webgpu")
    cli(*predict, "--precision", "int8").refused("fp32 or fp16")


def test_threads_share_it(shapes):
    predictor = yolotiny.Predictor(shapes, device="webgpu")
    for image, found in zip(IMAGES[:6], predictor.stream(IMAGES[:6]), strict=True):
        np.testing.assert_array_equal(found.boxes, predictor(image).boxes)

"""How the GPU adapters drive ONNX Runtime, with a stand-in that computes on the CPU. No GPU is involved."""

import os
from contextlib import suppress
from unittest import mock

import numpy as np
import pytest

from tests.helpers import DATA, IMAGES
from yolotiny import Predictor, YolotinyError
from yolotiny.extras import require
from yolotiny.images.loading import load_image
from yolotiny.runtimes.cuda_session import CUDA, TENSORRT
from yolotiny.runtimes.gpus import NvidiaGpu
from yolotiny.runtimes.paddle_inference import require_gpu


@pytest.fixture
def sessions(monkeypatch):
    runtime, made = require("onnxruntime"), []
    real = runtime.InferenceSession

    class Binding:
        def __init__(self, session):
            self.inner = session.io_binding()
            self.bind_cpu_input, self.copy_outputs_to_cpu = self.inner.bind_cpu_input, self.inner.copy_outputs_to_cpu

        def bind_output(self, name, device, gpu):
            self.inner.bind_output(name)

    class Session:
        def __init__(self, model, options, providers, **_):
            self.inner, self.providers, self.runs = real(model, options, ["CPUExecutionProvider"]), providers, 0
            self.get_outputs = self.inner.get_outputs
            made.append(self)

        def get_providers(self):
            return [name for name, spec in self.providers if spec["device_id"] < 2] + ["CPUExecutionProvider"]

        def io_binding(self):
            return Binding(self.inner)

        def run_with_iobinding(self, binding):
            self.runs += 1
            if self.providers[0][1]["device_id"] == 1 and os.environ.get("NO_CUDNN"):
                raise RuntimeError("cuDNN failed to load")
            self.inner.run_with_iobinding(binding.inner)

    monkeypatch.setattr(runtime, "get_available_providers", lambda: [TENSORRT, CUDA])
    monkeypatch.setattr(runtime, "preload_dlls", lambda: None)
    monkeypatch.setattr(runtime, "InferenceSession", Session)
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "1")
    monkeypatch.setattr("yolotiny.predicting.engine.gpu_decoder", lambda _: None)
    return made


@pytest.mark.parametrize("name", ["distances", "centre-size"])
def test_other_kinds_of_head_are_filtered_by_their_own_bound(sessions, name):
    stored = DATA / "format-3" / name
    expected = Predictor(stored, "opencv", "cpu")(IMAGES[0], score=0.3)
    found = Predictor(stored, device="0")(IMAGES[0], score=0.3)
    assert len(expected) > 1
    np.testing.assert_allclose(np.sort(found.boxes, 0), np.sort(expected.boxes, 0), atol=0.01)


def test_a_stream_is_spread_over_the_cards_in_batches(bundle, sessions):
    found = list(Predictor(bundle, device="0,1").stream(IMAGES))
    # One run checks each GPU, and one takes its batch.
    assert [(session.providers[0][1]["device_id"], session.runs) for session in sessions] == [(0, 2), (1, 2)]
    for one, expected in zip(found, Predictor(bundle, "opencv", "cpu").batch(IMAGES), strict=True):
        np.testing.assert_allclose(one.boxes, expected.boxes, atol=0.01)


def test_bytes_go_to_the_card_and_only_likely_cells_come_back(bundle, sessions):
    Predictor(bundle, device=0)
    session = sessions[0].inner
    assert session.get_inputs()[0].type == "tensor(uint8)"
    pixels = np.ascontiguousarray(load_image(IMAGES[0])[None, :256, :256, ::-1])
    _, values = session.run(None, {"pixels": pixels, "floor": np.zeros(1, np.float32)})
    assert 0 < len(values) < 20


@pytest.mark.parametrize(("precision", "tf32"), [("fp32", 0), ("fp16", 0), ("tf32", 1)])
def test_tf32_is_off_unless_asked_for_and_the_search_is_quick(bundle, sessions, precision, tf32):
    Predictor(bundle, device=0, precision=precision)
    assert sessions[0].providers == [(CUDA, {"device_id": 0, "use_tf32": tf32, "cudnn_conv_algo_search": "HEURISTIC"})]


def test_a_provider_that_starts_but_cannot_compute_is_refused_and_auto_says_so(bundle, sessions, monkeypatch, caplog):
    monkeypatch.setenv("NO_CUDNN", "1")
    with pytest.raises(YolotinyError, match=r"started, but cannot compute.*cuDNN"):
        Predictor(bundle, device=1)
    monkeypatch.setattr("yolotiny.predicting.selection.has_gpu_driver", lambda: True)
    monkeypatch.setattr(require("onnxruntime"), "get_available_providers", list)
    assert Predictor(bundle).device == "cpu"
    assert "Using the CPU" in caplog.text


def test_paddles_cuda_11_build_is_refused_on_a_card_that_it_has_no_code_for():
    paddle = mock.Mock(__version__="2.6.2", **{"version.cuda.return_value": "11.8"})
    paddle.device.cuda.device_count.return_value = 1
    paddle.device.cuda.get_device_capability.return_value = (8, 6)
    require_gpu(paddle, 0)
    paddle.device.cuda.get_device_capability.return_value = (9, 0)
    with pytest.raises(YolotinyError, match=r"Paddle 2\.6\.2.*no code for this GPU.*yolotiny\[cuda\]"):
        require_gpu(paddle, 0)


def test_paddle_turns_tf32_off_before_it_touches_a_card(bundle, sessions):
    with suppress(YolotinyError):
        Predictor(bundle, "paddle", 0)
    assert os.environ["NVIDIA_TF32_OVERRIDE"] == "0"


def test_a_provider_that_does_not_start_is_an_error(bundle, sessions):
    with pytest.raises(YolotinyError, match=r"cuda:2 .* is not usable with onnxruntime 1\.\d+.*yolotiny\[cuda\]"):
        Predictor(bundle, device="cuda:2")


def test_a_gpu_too_old_for_cuda_13_is_told_the_last_build_that_serves_it(bundle, sessions, monkeypatch):
    monkeypatch.setattr("yolotiny.runtimes.cuda_session.nvidia_gpu", lambda _: NvidiaGpu("GTX 1080", 6.1, "580"))
    with pytest.raises(YolotinyError, match=r"(?s)capability 7\.5.*<1\.27.*--device webgpu"):
        Predictor(bundle, device="cuda:2")
    with pytest.raises(YolotinyError, match="tensorrt<11"):
        Predictor(bundle, "tensorrt", "cuda:2")


def test_the_fp16_model_is_valid_and_close(bundle, sessions):
    found = Predictor(bundle, device=0, precision="fp16")(IMAGES[0])
    np.testing.assert_allclose(found.boxes, Predictor(bundle, "opencv", "cpu")(IMAGES[0]).boxes, atol=1)


def test_each_model_has_its_own_tensorrt_engines(bundle, letterboxed, sessions):
    for path in (bundle, letterboxed):
        Predictor(path, "tensorrt", precision="fp16")
    first, second = (session.providers[0][1] for session in sessions)
    assert (first["trt_fp16_enable"], os.environ["NVIDIA_TF32_OVERRIDE"]) == (True, "0")
    assert (first["trt_profile_min_shapes"], first["trt_profile_max_shapes"]) == (
        "pixels:1x32x32x3",
        "pixels:16x256x256x3",
    )
    assert first["trt_engine_cache_path"] != second["trt_engine_cache_path"]

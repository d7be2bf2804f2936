"""How the GPU adapters drive ONNX Runtime, with a stand-in that computes on the CPU. No GPU is involved."""

import numpy as np
import pytest

from tests.helpers import IMAGES
from yolotiny import Predictor, YolotinyError
from yolotiny.backends.cuda_backend import CUDA, TENSORRT
from yolotiny.support.extras import require


@pytest.fixture
def sessions(monkeypatch):
    runtime, made = require("onnxruntime"), []
    real = runtime.InferenceSession

    class Binding:
        def __init__(self, session):
            self.inner = session.io_binding()
            self.bind_cpu_input, self.copy_outputs_to_cpu = self.inner.bind_cpu_input, self.inner.copy_outputs_to_cpu

        def bind_output(self, name, device, card):
            self.inner.bind_output(name)

    class Session:
        def __init__(self, model, options, providers, **_):
            self.inner, self.providers, self.runs = real(model, options, ["CPUExecutionProvider"]), providers, 0
            self.get_outputs = self.inner.get_outputs
            made.append(self)

        def get_providers(self):
            return [name for name, settings in self.providers if settings["device_id"] < 2] + ["CPUExecutionProvider"]

        def io_binding(self):
            return Binding(self.inner)

        def run_with_iobinding(self, binding):
            self.runs += 1
            self.inner.run_with_iobinding(binding.inner)

    monkeypatch.setattr(runtime, "get_available_providers", lambda: [TENSORRT, CUDA])
    monkeypatch.setattr(runtime, "preload_dlls", lambda: None)
    monkeypatch.setattr(runtime, "InferenceSession", Session)
    return made


def test_a_stream_is_spread_over_the_cards(bundle, sessions):
    found = list(Predictor(bundle, device="0,1").stream(IMAGES))
    assert [(session.providers[0][1]["device_id"], session.runs) for session in sessions] == [(0, 12), (1, 12)]
    assert [len(one) for one in found] == [len(one) for one in Predictor(bundle, "opencv", "cpu").batch(IMAGES)]


def test_a_provider_that_does_not_start_is_an_error(bundle, sessions):
    with pytest.raises(YolotinyError, match=r"cuda:2 .* is not usable with onnxruntime 1\.\d+.*yolotiny\[cuda\]"):
        Predictor(bundle, device="cuda:2")


def test_the_fp16_model_is_valid_and_close(bundle, sessions):
    found = Predictor(bundle, device=0, precision="fp16")(IMAGES[0])
    np.testing.assert_allclose(found.boxes, Predictor(bundle, "opencv", "cpu")(IMAGES[0]).boxes, atol=1)


def test_each_model_has_its_own_tensorrt_engines(bundle, letterboxed, sessions):
    for path in (bundle, letterboxed):
        Predictor(path, "tensorrt", precision="fp16")
    first, second = (session.providers[0][1] for session in sessions)
    assert first["trt_fp16_enable"]
    assert first["trt_engine_cache_path"] != second["trt_engine_cache_path"]

"""From JPEG file to boxes on a GPU, beside the usual script on ONNX Runtime: python benchmarks/gpu_speed.py

It uses the model for BCCD and its test split, which `make gpu-kit` brings along. `--rehearse` takes a software driver
and two images, and prints no speed.
"""

import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
from common import ROOT, print_table
from peers import SCORE, UsualScript

from yolotiny.extras import require
from yolotiny.predicting.gpu_decoding import gpu_decoder
from yolotiny.runtimes.cuda_session import CUDA, TENSORRT
from yolotiny.runtimes.gpus import describe_gpu
from yolotiny.runtimes.machine import describe
from yolotiny.runtimes.vulkan import vulkan_adapters

sys.path.insert(0, str(ROOT))

import yolotiny
from tests.gpu.kit import bccd_folder, split_images

TIMED_IMAGES = 480
WARM_UP = 16
ROUNDS = 3
PLANS = [
    *(("onnxruntime", "cuda", precision) for precision in ("fp32", "tf32", "fp16")),
    ("tensorrt", "cuda", "fp16"),
    *(("onnxruntime", "webgpu", precision) for precision in ("fp32", "fp16")),
]


def plain_webgpu(bundle):
    """Yield ONNX Runtime's WebGPU plugin with its own defaults, on the device that ours takes."""
    runtime = require("onnxruntime")
    (device, *_) = (one for one in runtime.get_ep_devices() if one.ep_name == "WebGpuExecutionProvider")
    exact = onnx.load(bundle / "model.onnx")
    half = require("onnxruntime.transformers.float16").convert_float_to_float16(
        onnx.load(bundle / "model.onnx"), keep_io_types=True
    )
    for precision, model in {"fp32": exact, "fp16": half}.items():
        options = runtime.SessionOptions()
        options.add_provider_for_devices([device], {"powerPreference": "high-performance"})
        yield (
            f"The usual script, WebGPU {precision}",
            script_around(bundle, runtime.InferenceSession(model.SerializeToString(), options)),
        )


def script_around(bundle, session):
    return partial(UsualScript(bundle).around(lambda blob: session.run(None, {"image": blob})), score=SCORE)


def peers(bundle):
    runtime = require("onnxruntime")
    for provider in (CUDA, TENSORRT, "CPUExecutionProvider"):
        if provider not in runtime.get_available_providers():
            print(f"skipped: this ONNX Runtime has no {provider}")
            continue
        providers = [provider, CUDA] if provider == TENSORRT else [provider]
        session = runtime.InferenceSession(bundle / "model.onnx", providers=providers)
        if session.get_providers()[0] != provider:
            print(f"skipped: {provider} did not start")
            continue
        yield f"The usual script, {provider}", script_around(bundle, session)


def ours(bundle, is_rehearsal):
    has_vulkan_gpu = any(is_rehearsal or not adapter.is_software for adapter in vulkan_adapters())
    for backend, device, precision in PLANS:
        if device == "webgpu" and not has_vulkan_gpu:
            print("skipped: Vulkan has no GPU, and a software driver's speed means nothing")
            continue
        try:
            predictor = yolotiny.Predictor(bundle, backend, device, precision)
        except yolotiny.YolotinyError as error:
            print(f"skipped: {error}")
            continue

        def decoded_on_cpu(paths, predictor=predictor):
            with mock.patch("yolotiny.predicting.engine.gpu_decoder", return_value=None):
                return predictor.batch(paths, SCORE)

        name = f"{backend} {device} {precision}"
        yield f"{name}, one at a time", lambda paths, predictor=predictor: [predictor(path, SCORE) for path in paths]
        yield f"{name}, `stream`", decoded_on_cpu
        if device == "cuda" and gpu_decoder(0):
            yield f"{name}, `stream` with `[dali]`", lambda paths, predictor=predictor: predictor.batch(paths, SCORE)


def rate(run, paths):
    start = time.perf_counter()
    run(paths)
    return len(paths) / (time.perf_counter() - start)


def main(scratch, is_rehearsal):
    bccd = bccd_folder()
    if not bccd.is_dir():
        return f"{bccd} is missing, so no speed was measured. Run make gpu-kit where the real data is."
    paths = np.resize(list(map(str, split_images(bccd))), 2 if is_rehearsal else TIMED_IMAGES).tolist()
    bundle = scratch / "bundle"
    yolotiny.freeze(bccd / "yolo-v3-tiny", bundle, labels=bccd / "labels.txt", onnx_only=True)
    own = dict(ours(bundle, is_rehearsal))
    # Our own session has registered the plugin.
    on_webgpu = dict(plain_webgpu(bundle)) if any("webgpu" in name for name in own) else {}
    runners = on_webgpu | dict(peers(bundle)) | own
    # Shaders are compiled for the first images.
    counts = [sum(map(len, run(paths[:WARM_UP]))) for run in runners.values()]
    if is_rehearsal:
        return print_table(("Rehearsed", "Boxes"), zip(runners, counts, strict=True))
    rates = np.median([[rate(run, paths) for run in runners.values()] for _ in range(ROUNDS)], 0)
    print(describe_gpu(0), *vulkan_adapters()[:1], describe(), sep="; ")
    rows = zip(
        runners, counts, (f"{one:.0f}" for one in rates), (f"{one / rates[0]:.1f}" for one in rates), strict=True
    )
    return print_table(("", f"Boxes in {WARM_UP} images", "Images/s", "Against the first"), rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(main(Path(folder), "--rehearse" in sys.argv))

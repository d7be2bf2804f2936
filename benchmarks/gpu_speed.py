"""From JPEG file to boxes on a GPU, beside the usual script on ONNX Runtime: python benchmarks/gpu_speed.py

It uses the published weights and COCO's images where they are there. Otherwise it takes seeded weights, whose
heads are set to find nothing, and the images in the repository.
"""

import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
from common import ROOT, WEIGHTS, coco_images, print_table
from peers import SCORE, UsualScript

from yolotiny.extras import require
from yolotiny.formats.cfg.presets import built_in
from yolotiny.predicting.gpu_decoding import gpu_decoder
from yolotiny.runtimes.cuda_session import CUDA, TENSORRT
from yolotiny.runtimes.gpus import describe_gpu
from yolotiny.runtimes.machine import describe
from yolotiny.runtimes.vulkan import vulkan_adapters

sys.path.insert(0, str(ROOT))

import yolotiny
from tests.helpers import IMAGES, darknet_bytes, random_arrays

TIMED_IMAGES = 480
ROUNDS = 3
PLANS = [
    *(("onnxruntime", "cuda", precision) for precision in ("fp32", "tf32", "fp16")),
    ("tensorrt", "cuda", "fp16"),
    *(("onnxruntime", "webgpu", precision) for precision in ("fp32", "fp16")),
]


def weights_and_images(scratch):
    if WEIGHTS.exists():
        return WEIGHTS, coco_images()
    network = built_in("yolov3-tiny")
    arrays = random_arrays(network)
    for block in network.head_blocks:
        arrays[block.names["bias"]] -= 10
    (scratch / "seeded.weights").write_bytes(darknet_bytes(arrays))
    return scratch / "seeded.weights", list(map(str, IMAGES))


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
        detect = UsualScript(bundle).around(lambda blob, session=session: session.run(None, {"image": blob}))
        yield f"The usual script, {provider}", partial(detect, score=SCORE)


def ours(bundle):
    has_vulkan_gpu = any(not adapter.is_software for adapter in vulkan_adapters())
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


def main(scratch):
    weights, images = weights_and_images(scratch)
    paths = np.resize(images, TIMED_IMAGES).tolist()
    yolotiny.freeze(weights, scratch / "bundle", arch="yolov3-tiny", onnx_only=True)
    own = dict(ours(scratch / "bundle"))
    runners = dict(peers(scratch / "bundle")) | own
    rates = np.median([[rate(run, paths) for run in runners.values()] for _ in range(ROUNDS)], 0)
    print(describe_gpu(0), *vulkan_adapters()[:1], describe(), weights.name, sep="; ")
    rows = [(name, f"{one:.0f}", f"{one / rates[0]:.1f}") for name, one in zip(runners, rates, strict=True)]
    print_table(("", "Images/s", "Against the first"), rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))

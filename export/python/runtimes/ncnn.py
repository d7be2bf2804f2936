"""Run the model in ncnn."""

import os

import cv2
import numpy as np

from shared import require_cpu


def load_model(folder, export, threads=0, streams=1, device="CPU"):
    """Return a function from the input tensor to the outputs, by name. `streams` calls at once share the `threads`."""
    require_cpu(device)
    import ncnn

    net = ncnn.Net()
    net.opt.use_fp16_packed = net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = False
    net.opt.use_bf16_storage = False
    net.opt.num_threads = threads // streams or net.opt.num_threads
    # With VNNI, which OpenCV numbers 23, plain int8 sums take half the time of Winograd's.
    net.opt.use_winograd_convolution = export["precision"] != "int8" or not cv2.checkHardwareSupport(23)
    # From within the folder, since on Windows ncnn cannot open a path that is not ASCII.
    before = os.getcwd()
    os.chdir(folder)
    failed = net.load_param("model.param") or net.load_model("model.bin")
    os.chdir(before)
    if failed:
        raise OSError("model.param or model.bin is missing or damaged")

    def run(tensor):
        with net.create_extractor() as extractor:
            extractor.input(export["input"]["name"], ncnn.Mat(tensor[0]).clone())
            return {name: np.array(extractor.extract(name)[1])[None] for name in net.output_names()}

    return run

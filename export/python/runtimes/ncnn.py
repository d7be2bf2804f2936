import os

import numpy as np


def load_model(folder, export):
    """Return a function from the input tensor to the outputs, by name."""
    import ncnn

    net = ncnn.Net()
    net.opt.use_fp16_packed = net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = False
    net.opt.use_bf16_storage = False
    # From within the folder, since on Windows ncnn cannot open a path that is not ASCII.
    before = os.getcwd()
    os.chdir(folder)
    failed = net.load_param("model.param") or net.load_model("model.bin")
    os.chdir(before)
    if failed:
        raise OSError("model.param or model.bin is missing or damaged")

    def run(tensor):
        with net.create_extractor() as extractor:
            extractor.input("image", ncnn.Mat(tensor[0]).clone())
            return {name: np.array(extractor.extract(name)[1])[None] for name in net.output_names()}

    return run

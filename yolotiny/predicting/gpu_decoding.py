"""Decode JPEGs on a GPU with nvImageCodec, which the `[dali]` extra brings."""

import threading
from functools import cache

import cv2
import numpy as np

from yolotiny.errors import YolotinyError, gist, log
from yolotiny.extras import installed, require
from yolotiny.runtimes.gpus import describe_gpu

# The library's NVIMGCODEC_DEVICE_CPU_ONLY.
_NO_GPU = -99999


class GpuDecoder:
    """Turns a JPEG's bytes into upright BGR pixels. With no GPU it uses the library's own CPU decoder."""

    def __init__(self, gpu: int | None) -> None:
        self._codec = require("nvidia.nvimgcodec", "Decoding on a GPU")
        self._gpu = gpu
        self._own = threading.local()
        self._own.decoder = self._new_decoder()

    def _new_decoder(self) -> object:
        kinds = self._codec.BackendKind
        if self._gpu is None:
            return self._codec.Decoder(device_id=_NO_GPU, max_num_cpu_threads=1, backends=[kinds.CPU_ONLY])
        # Without smooth upsampling of the colour planes, pixels would differ visibly from OpenCV's.
        return self._codec.Decoder(device_id=self._gpu, max_num_cpu_threads=1, options=":fancy_upsampling=1")

    def __call__(self, data: bytes) -> np.ndarray:
        if not hasattr(self._own, "decoder"):
            self._own.decoder = self._new_decoder()
        options = self._codec.DecodeParams(apply_exif_orientation=True, color_spec=self._codec.ColorSpec.SRGB)
        image = self._own.decoder.decode(data, params=options)
        if image is None:
            raise ValueError("its pixels cannot be decoded")
        return cv2.cvtColor(np.asarray(image.cpu()), cv2.COLOR_RGB2BGR)


@cache
def gpu_decoder(gpu: int) -> GpuDecoder | None:
    """Return a decoder for this GPU, if nvImageCodec is installed and can use it."""
    if not installed("nvidia.nvimgcodec"):
        return None
    try:
        return GpuDecoder(gpu)
    except (RuntimeError, YolotinyError) as error:
        log.warning("JPEGs are decoded on the CPU: nvImageCodec cannot use %s: %s", describe_gpu(gpu), gist(error))
        return None

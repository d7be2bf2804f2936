"""Make the int8 model with NNCF."""

import io
import logging
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np

from yolotiny.bundle.manifest import INPUT_NAME
from yolotiny.bundle.onnx_writer import build_onnx, save_onnx
from yolotiny.extras import require
from yolotiny.images import load_image
from yolotiny.network.numpy_ops import Arrays
from yolotiny.settings import Settings


def write_int8(settings: Settings, arrays: Arrays, calibration: Sequence[Path], path: Path) -> None:
    """The result is standard quantised ONNX, which OpenVINO and ONNX Runtime both run."""
    require("onnxruntime", "Calibrating int8")
    nncf, steps = require("nncf", "Making an int8 model"), settings.preprocessing

    def as_input(image: Path) -> dict[str, np.ndarray]:
        return {INPUT_NAME: steps.to_input(steps.fit(load_image(image))[0][None])}

    # The overflow fix halves the weights' range for CPUs without VNNI. We check each machine at load instead.
    advanced = nncf.AdvancedQuantizationParameters(overflow_fix=nncf.OverflowFix.DISABLE)
    nncf.set_log_level(logging.ERROR)
    with redirect_stdout(io.StringIO()):
        model = nncf.quantize(
            build_onnx(settings.network, arrays, fold_norms=True),
            nncf.Dataset(list(calibration), as_input),
            preset=nncf.QuantizationPreset.MIXED,
            subset_size=len(calibration),
            advanced_parameters=advanced,
        )
    save_onnx(model, path)

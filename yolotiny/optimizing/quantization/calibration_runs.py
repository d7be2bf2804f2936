"""Run a model on calibration images."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx

from yolotiny.extras import require
from yolotiny.images.loading import load_image
from yolotiny.spec.preprocessing import Preprocessing


def calibration_input(path: Path, steps: Preprocessing) -> np.ndarray:
    """Return an image file as the network's input, [1, C, H, W]."""
    return steps.to_input(steps.fit(load_image(path))[0][None])


def calibration_session(model: onnx.ModelProto) -> Any:
    """Load a model in ONNX Runtime, whose idle threads then leave the cores to NumPy between runs."""
    runtime = require("onnxruntime", "Calibrating int8")
    options = runtime.SessionOptions()
    options.log_severity_level = 3
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return runtime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])

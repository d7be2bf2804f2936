"""Make a `.tflite` file int8, with LiteRT's own quantizer."""

import io
from collections.abc import Sequence
from contextlib import redirect_stderr, redirect_stdout
from typing import Any

import numpy as np

from yolotiny.arrays import evenly_spaced
from yolotiny.exporting.targets import ultralytics_layout
from yolotiny.exporting.targets.flatbuffer import SIGNATURE, with_weights_inside
from yolotiny.exporting.targets.target import ExportRequest
from yolotiny.extras import require
from yolotiny.images.loading import load_image
from yolotiny.runtimes.machine import usable_cores
from yolotiny.spec.tables import ULTRALYTICS_OUTPUT

# Starts the names of the tensors before and after the network, which are never quantized.
IN_FLOAT = "float/"
_MOST_CALIBRATED = 32
_SHARE_HELD = 0.75


def _usual_ranges(of_each: Sequence[dict[str, dict[str, Any]]]) -> dict[str, dict[str, Any]]:
    """Return for each tensor a range that holds most images' values.

    The quantizer's own running mean follows its first image, and the very widest range wastes levels.
    """

    def end(name: str, which: str, share: float) -> np.ndarray:
        return np.quantile([ranges[name][which] for ranges in of_each], share, 0).astype(np.float32)

    return {
        name: {**first, "min": end(name, "min", 1 - _SHARE_HELD), "max": end(name, "max", _SHARE_HELD)} if first else {}
        for name, first in of_each[0].items()
    }


def quantized_litert(model: bytes, request: ExportRequest) -> bytes:
    """Make every tensor int8, the input and the heads included, apart from the blocks that are to stay in float."""
    library = require("ai_edge_quantizer", "LiteRT in int8")
    quantizer = library.quantizer.Quantizer(bytearray(model), require("ai_edge_quantizer.recipe").static_wi8_ai8())
    # Operators are picked by the names of their outputs, and a head's convolution writes the head itself.
    network = request.lifted.network
    has_float_head = any(block.name in request.in_float for block in network.head_blocks)
    float_ends = network.layout.names if has_float_head else []
    steps = request.model.spec.preprocessing
    if request.is_ultralytics:
        float_ends = [request.input_name, IN_FLOAT, ULTRALYTICS_OUTPUT]
        steps = ultralytics_layout.as_fed(steps)
    for name in (*request.in_float, *float_ends):
        quantizer.update_quantization_recipe(rf"^{name}(?!\d)", "*", algorithm_key="no_quantize")
    paths = evenly_spaced(request.calibration, _MOST_CALIBRATED)
    images = (steps.to_input(steps.fit(load_image(path))[0][None]) for path in paths)
    inputs = [{request.input_name: image.transpose(0, 2, 3, 1).repeat(request.batch, 0)} for image in images]
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        of_each = [quantizer.calibrate({SIGNATURE: [one]}, num_threads=usable_cores()) for one in inputs]
        quantized = quantizer.quantize(_usual_ranges(of_each), enable_progress_report=False).quantized_model
    return with_weights_inside(bytes(quantized))

"""The int8 models that `optimize` tries, the fastest first."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import onnx

from yolotiny.errors import log
from yolotiny.optimizing.quantization import quantization
from yolotiny.optimizing.quantization.calibration_runs import calibration_input
from yolotiny.optimizing.quantization.rounding import round_with_feedback
from yolotiny.optimizing.quantization.sensitivity import in_float, most_sensitive
from yolotiny.spec.spec import Model

_ROUNDING_IMAGES = 24
# Each of these runs once for every quantized tensor.
_SENSITIVITY_IMAGES = 3
_LEFT_IN_FLOAT = (2, 6, 18)


def int8_attempts(model: Model, calibration: Sequence[Path]) -> Iterator[onnx.ModelProto]:
    """Yield the model wholly in int8, and then with more and more of its most sensitive tensors in float."""
    folded = model.folded()
    steps = model.spec.preprocessing
    log.info("Calibrating int8 on %d images.", len(calibration))
    quantized = quantization.quantize(model, calibration, full_range=False, clip_outliers=True)
    round_with_feedback(quantized, folded, (calibration_input(path, steps) for path in calibration[:_ROUNDING_IMAGES]))
    yield quantized
    log.info("Looking for the layers that are most sensitive to quantization.")
    inputs = [calibration_input(path, steps) for path in calibration[:_SENSITIVITY_IMAGES]]
    ranked = most_sensitive(quantized, folded, inputs)
    # With more than half of it in float, it would not be an int8 model.
    for count in (count for count in _LEFT_IN_FLOAT if count <= len(ranked) / 2):
        log.info("Leaving %d of %d tensors in float.", count, len(ranked))
        yield in_float(quantized, folded, ranked[:count])

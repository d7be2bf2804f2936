"""Make the int8 model with NNCF."""

import io
import logging
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import onnx

from yolotiny.bundle.manifest import INPUT_NAME
from yolotiny.exporting.onnx_writer import build_onnx, save_onnx
from yolotiny.model.numpy_ops import Arrays
from yolotiny.model.settings import Settings
from yolotiny.support.extras import require
from yolotiny.support.images import load_image


def _make_activations_unsigned(model: onnx.ModelProto) -> None:
    """The same levels, 128 higher. With signed ones, OpenVINO gets YOLOv3-tiny's heads badly wrong."""
    zero_points = {node.input[2] for node in model.graph.node if node.op_type == "QuantizeLinear"}
    for tensor in model.graph.initializer:
        if tensor.name in zero_points and tensor.data_type == onnx.TensorProto.INT8:
            shifted = onnx.numpy_helper.to_array(tensor).astype(int) + 128
            tensor.CopyFrom(onnx.numpy_helper.from_array(shifted.astype(np.uint8), tensor.name))
    del model.graph.value_info[:]


def write_int8(settings: Settings, arrays: Arrays, calibration: Sequence[Path], path: Path) -> None:
    """The result is standard quantised ONNX, which OpenVINO and ONNX Runtime both run."""
    require("onnxruntime", "Calibrating int8")
    nncf = require("nncf", "Making an int8 model")
    steps = settings.preprocessing

    def as_input(image: Path) -> dict[str, np.ndarray]:
        return {INPUT_NAME: steps.to_input(steps.fit(load_image(image))[0][None])}

    # The overflow fix halves the weights' range for CPUs without VNNI. We check each machine at load instead.
    advanced = nncf.AdvancedQuantizationParameters(overflow_fix=nncf.OverflowFix.DISABLE)
    logging.getLogger("nncf").setLevel(logging.ERROR)
    with redirect_stdout(io.StringIO()):
        model = nncf.quantize(
            build_onnx(settings.network, arrays, fold_norms=True),
            nncf.Dataset(list(calibration), as_input),
            preset=nncf.QuantizationPreset.MIXED,
            subset_size=len(calibration),
            advanced_parameters=advanced,
        )
    _make_activations_unsigned(model)
    save_onnx(model, path)

"""The export targets."""

from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

from yolotiny.errors import choose
from yolotiny.exporting.targets.target import ExportRequest, Int8Rules, Outputs, Runner, Target
from yolotiny.runtimes.artifact import Axes
from yolotiny.runtimes.choices import NumberFormat, Runtime

_ALL_NUMBER_FORMATS = (NumberFormat.FP32, NumberFormat.FP16, NumberFormat.INT8)
_WRITTEN_AS_LAYERS = (Outputs.HEADS, Outputs.ULTRALYTICS)


@dataclass(frozen=True)
class _Writer:
    """Writes a file, or else the whole folder. Predicting needs no writer, so its module is imported when it runs."""

    module: str
    function: str
    file: str = ""

    def __call__(self, request: ExportRequest, folder: Path) -> None:
        getattr(import_module(f"{__package__}.{self.module}"), self.function)(request, folder / self.file)


_TARGETS = (
    Target(
        "onnx",
        _Writer("fixed_onnx", "write_fixed_onnx", "model.onnx"),
        "model.onnx",
        (Runtime.ONNXRUNTIME, Runtime.OPENCV),
        ("onnxruntime",),
        tuple(Outputs),
        _ALL_NUMBER_FORMATS,
        takes_batches=True,
        runners=tuple(Runner),
        int8_rules=Int8Rules(per_tensor=True, results=True),
        takes_graphs=True,
        has_free_shapes=True,
    ),
    Target(
        "openvino",
        _Writer("fixed_onnx", "write_openvino", "model.xml"),
        "model.xml",
        (Runtime.OPENVINO,),
        ("openvino",),
        tuple(Outputs),
        (*_ALL_NUMBER_FORMATS, NumberFormat.BF16),
        takes_batches=True,
        takes_graphs=True,
        has_free_shapes=True,
        folder_suffix="_openvino_model",
    ),
    Target(
        "ncnn",
        _Writer("ncnn_files", "write_ncnn"),
        "model.param",
        (Runtime.NCNN,),
        ("ncnn",),
        _WRITTEN_AS_LAYERS,
        _ALL_NUMBER_FORMATS,
        runners=(Runner.CPP,),
        int8_rules=Int8Rules(symmetric=True, full_range=True),
        has_free_shapes=True,
        folder_suffix="_ncnn_model",
    ),
    Target(
        "litert",
        _Writer("litert_file", "write_litert"),
        "model.tflite",
        (Runtime.LITERT,),
        ("ai_edge_litert",),
        _WRITTEN_AS_LAYERS,
        _ALL_NUMBER_FORMATS,
        axes=Axes.NHWC,
        int8_rules=Int8Rules(per_tensor=True, full_range=True),
        takes_batches=True,
    ),
    Target(
        "paddle-lite",
        _Writer("paddle_family", "write_paddle_lite"),
        "model.x86.nb",
        (Runtime.PADDLE_LITE,),
        ("paddle", "paddlelite"),
    ),
    Target(
        "paddledetection",
        _Writer("paddle_family", "write_paddledetection"),
        "model.pdmodel",
        (Runtime.PADDLE,),
        ("paddle",),
        outputs=(Outputs.BOXES,),
    ),
)
TARGETS = {target.name: target for target in _TARGETS}
_OTHER_NAMES = {"tflite": "litert"}


def target_named(name: str) -> Target:
    """Return the target that `--to` names."""
    return TARGETS[choose("--to", _OTHER_NAMES.get(str(name).strip().lower(), name), TARGETS)]

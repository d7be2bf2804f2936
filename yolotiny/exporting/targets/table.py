"""The export targets. Each writer imports its framework only when it runs."""

from pathlib import Path

from yolotiny.errors import choose
from yolotiny.exporting.targets.litert_file import write_litert
from yolotiny.exporting.targets.ncnn_files import write_ncnn
from yolotiny.exporting.targets.paddle_family import write_paddle_lite, write_paddledetection
from yolotiny.exporting.targets.target import ExportRequest, Int8Rules, Outputs, Runner, Target
from yolotiny.runtimes.artifact import Axes
from yolotiny.runtimes.choices import NumberFormat, Runtime

_ALL_NUMBER_FORMATS = (NumberFormat.FP32, NumberFormat.FP16, NumberFormat.INT8)
_WRITTEN_AS_LAYERS = (Outputs.HEADS, Outputs.ULTRALYTICS)


def _write_onnx(request: ExportRequest, folder: Path) -> None:
    from yolotiny.exporting.targets.fixed_onnx import write_fixed_onnx

    write_fixed_onnx(request, folder / "model.onnx")


def _write_openvino(request: ExportRequest, folder: Path) -> None:
    from yolotiny.exporting.targets.fixed_onnx import write_openvino

    write_openvino(request, folder / "model.xml")


_TARGETS = (
    Target(
        "onnx",
        _write_onnx,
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
        _write_openvino,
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
        write_ncnn,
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
        write_litert,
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
        write_paddle_lite,
        "model.x86.nb",
        (Runtime.PADDLE_LITE,),
        ("paddle", "paddlelite"),
    ),
    Target(
        "paddledetection",
        write_paddledetection,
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

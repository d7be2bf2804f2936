"""The export targets. Each writer imports its framework only when it runs."""

from pathlib import Path

from yolotiny.bundle.variants import NumberFormat
from yolotiny.errors import choose
from yolotiny.exporting.targets.litert_file import write_litert
from yolotiny.exporting.targets.ncnn_files import write_ncnn
from yolotiny.exporting.targets.paddle_family import write_paddle_lite, write_paddledetection
from yolotiny.exporting.targets.target import ExportRequest, Layout, Outputs, Runner, Runtime, Target

_ALL_NUMBER_FORMATS = (NumberFormat.FP32, NumberFormat.FP16, NumberFormat.INT8)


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
        prefers_symmetric=True,
    ),
    Target(
        "openvino",
        _write_openvino,
        "model.xml",
        (Runtime.OPENVINO,),
        ("openvino",),
        tuple(Outputs),
        _ALL_NUMBER_FORMATS,
        takes_batches=True,
    ),
    Target(
        "ncnn",
        write_ncnn,
        "model.param",
        (Runtime.NCNN,),
        ("ncnn",),
        number_formats=(NumberFormat.FP32, NumberFormat.FP16),
        runners=(Runner.CPP,),
    ),
    Target(
        "litert",
        write_litert,
        "model.tflite",
        (Runtime.LITERT,),
        ("ai_edge_litert",),
        number_formats=_ALL_NUMBER_FORMATS,
        layout=Layout.NHWC,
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

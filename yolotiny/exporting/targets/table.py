"""The export targets. Each writer imports its framework only when it runs."""

from pathlib import Path

from yolotiny.bundle.variants import NumberFormat
from yolotiny.exporting.targets.litert_file import write_litert
from yolotiny.exporting.targets.ncnn_files import write_ncnn
from yolotiny.exporting.targets.paddle_family import write_paddle_lite, write_paddledetection
from yolotiny.exporting.targets.target import ExportRequest, Layout, Outputs, Runtime, Target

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
        "Give `model.onnx` to your vendor's converter. For TensorRT:\n\n"
        "    trtexec --onnx=model.onnx --noTF32 --saveEngine=model.engine\n\n"
        "To run it as it is: `pip install onnxruntime opencv-python-headless`.",
        tuple(Outputs),
        _ALL_NUMBER_FORMATS,
        takes_batches=True,
    ),
    Target(
        "openvino",
        _write_openvino,
        "model.xml",
        (Runtime.OPENVINO,),
        ("openvino",),
        "    pip install openvino opencv-python-headless\n    benchmark_app -m model.xml -d CPU",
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
        "    pip install ncnn opencv-python-headless\n\n"
        "`run.py` turns ncnn's half-precision arithmetic off, as the proof did. On Arm it is faster with it on.",
        number_formats=(NumberFormat.FP32, NumberFormat.FP16),
    ),
    Target(
        "litert",
        write_litert,
        "model.tflite",
        (Runtime.LITERT,),
        ("ai_edge_litert",),
        "    pip install ai-edge-litert opencv-python-headless\n\n"
        "For a Coral, export in int8, then: `edgetpu_compiler model.tflite`.",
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
        "Copy `model.arm.nb` to the device, beside a Paddle Lite 2.13 for it. Only the x86 file was run, so first try "
        "`sample.npy` there.",
    ),
    Target(
        "paddledetection",
        write_paddledetection,
        "model.pdmodel",
        (Runtime.PADDLE,),
        ("paddle",),
        "    python PaddleDetection/deploy/python/infer.py --model_dir=. --image_file=photo.jpg",
        outputs=(Outputs.BOXES,),
    ),
)
TARGETS = {target.name: target for target in _TARGETS}

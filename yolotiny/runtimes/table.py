"""The runtimes in one table, and opening an artifact in one."""

from dataclasses import dataclass, replace
from importlib import import_module

from yolotiny.extras import install_line, installed
from yolotiny.runtimes.artifact import Artifact
from yolotiny.runtimes.choices import CPU, FP32, WEBGPU, Device, DeviceKind, NumberFormat, Precision, Runtime
from yolotiny.runtimes.session import Session, SessionOptions


@dataclass(frozen=True)
class _Adapter:
    # The module and the class of its session, which are imported only when it is used.
    home: str
    number_formats: tuple[NumberFormat, ...] = (NumberFormat.FP32,)


_WEBGPU_PLUGIN = "onnxruntime_ep_webgpu"
_FULL_OR_HALF = (NumberFormat.FP32, NumberFormat.FP16)
_FULL_OR_INT8 = (NumberFormat.FP32, NumberFormat.INT8)
PACKAGES = {
    Runtime.OPENVINO: "openvino",
    Runtime.ONNXRUNTIME: "onnxruntime",
    Runtime.PADDLE: "paddle",
    Runtime.OPENCV: "cv2",
    Runtime.TENSORRT: "onnxruntime",
    Runtime.NCNN: "ncnn",
    Runtime.LITERT: "ai_edge_litert",
    Runtime.PADDLE_LITE: "paddlelite",
}
_ADAPTERS = {
    DeviceKind.CPU: {
        Runtime.OPENVINO: _Adapter(
            "openvino.session:OpenVinoSession", (*_FULL_OR_HALF, NumberFormat.BF16, NumberFormat.INT8)
        ),
        Runtime.ONNXRUNTIME: _Adapter("onnxruntime_session:OnnxRuntimeSession", _FULL_OR_INT8),
        Runtime.PADDLE: _Adapter("paddle_session:PaddleSession"),
        Runtime.OPENCV: _Adapter("opencv_session:OpenCvSession"),
        Runtime.NCNN: _Adapter("edge:NcnnSession"),
        Runtime.LITERT: _Adapter("edge:LiteRtSession"),
        Runtime.PADDLE_LITE: _Adapter("edge:PaddleLiteSession"),
    },
    DeviceKind.CUDA: {
        Runtime.ONNXRUNTIME: _Adapter("cuda_session:CudaSession", (*_FULL_OR_HALF, NumberFormat.TF32)),
        Runtime.PADDLE: _Adapter("paddle_session:PaddleSession", _FULL_OR_HALF),
        Runtime.TENSORRT: _Adapter("cuda_session:TensorRtSession", _FULL_OR_HALF),
    },
    DeviceKind.WEBGPU: {Runtime.ONNXRUNTIME: _Adapter("webgpu_session:WebGpuSession", _FULL_OR_HALF)},
}


@dataclass(frozen=True)
class Plan:
    """A runtime and a number format with its shortcuts, on a device."""

    backend: Runtime
    precision: Precision = FP32
    device: Device = CPU

    @property
    def number_format(self) -> NumberFormat:
        return self.precision.number_format

    @property
    def number_formats(self) -> tuple[NumberFormat, ...]:
        """Those that this runtime has on this kind of device. There are none if it does not run there."""
        adapter = _ADAPTERS[self.device.kind].get(self.backend)
        return adapter.number_formats if adapter else ()

    @property
    def unsupported(self) -> str | None:
        """Why the runtime cannot do this, whatever is installed."""
        if not self.number_formats:
            return f"the {self.backend} backend does not run on {self.device}. Choose another backend or device"
        if self.number_format not in self.number_formats:
            others = " or ".join(self.number_formats)
            return f"the {self.backend} backend has no {self.number_format} on {self.device}. Use {others}"
        return None

    @property
    def not_installed(self) -> str | None:
        """What must be installed first."""
        package = PACKAGES[self.backend]
        if self.device == WEBGPU and not (installed(package) and installed(_WEBGPU_PLUGIN)):
            return f"WebGPU needs a plugin. With Python 3.11 or later, run: {install_line(_WEBGPU_PLUGIN)}"
        if installed(package):
            return None
        install = 'pip install "yolotiny[cuda]"' if self.device.gpus and package != "paddle" else install_line(package)
        return f"the {self.backend} backend needs {package}, which is not installed. Run: {install}"


def open_sessions(artifact: Artifact, device: Device = CPU, options: SessionOptions | None = None) -> list[Session]:
    """Open one session for each CUDA GPU, or one for another device. A runtime may abort on a strange file."""
    module, name = _ADAPTERS[device.kind][artifact.runtime].home.split(":")
    create = getattr(import_module(f"yolotiny.runtimes.{module}"), name)
    return [create(artifact, replace(options or SessionOptions(), gpu=gpu)) for gpu in device.gpus or (None,)]


def open_session(artifact: Artifact) -> Session:
    """Open an artifact on every core of the CPU."""
    return open_sessions(artifact)[0]

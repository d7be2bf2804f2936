"""The backends in one table, and opening one by a plan."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path

from yolotiny.bundle.bundle import Bundle
from yolotiny.bundle.names import INT8_MODEL, ONNX_MODEL
from yolotiny.bundle.variants import FP32, BackendName, DeviceKind, NumberFormat, Precision
from yolotiny.errors import UnavailableError, YolotinyError, gist
from yolotiny.exporting.model_formats import ONNX, PADDLE, PIR
from yolotiny.extras import install_line, installed
from yolotiny.runtimes.choices import CPU, WEBGPU, Device
from yolotiny.runtimes.machine import features
from yolotiny.runtimes.session import Backend, BackendOptions


@dataclass(frozen=True)
class _Adapter:
    # Its module and class, which are imported only when it is used.
    home: str
    number_formats: tuple[NumberFormat, ...]


@dataclass(frozen=True)
class _Runtime:
    package: str
    cpu: _Adapter | None
    cuda: _Adapter | None = None
    webgpu: _Adapter | None = None


_WEBGPU_PLUGIN = "onnxruntime_ep_webgpu"
_FULL = (NumberFormat.FP32,)
_FULL_OR_HALF = (NumberFormat.FP32, NumberFormat.FP16)
_RUNTIMES = {
    BackendName.OPENVINO: _Runtime(
        "openvino", _Adapter("openvino.adapter:OpenVinoBackend", (*_FULL_OR_HALF, NumberFormat.BF16, NumberFormat.INT8))
    ),
    BackendName.ONNXRUNTIME: _Runtime(
        "onnxruntime",
        _Adapter("onnxruntime_backend:OnnxRuntimeBackend", (*_FULL, NumberFormat.INT8)),
        _Adapter("cuda_backend:CudaBackend", (*_FULL_OR_HALF, NumberFormat.TF32)),
        _Adapter("webgpu_backend:WebGpuBackend", _FULL_OR_HALF),
    ),
    BackendName.PADDLE: _Runtime(
        "paddle",
        _Adapter("paddle_backend:PaddleBackend", _FULL),
        _Adapter("paddle_backend:PaddleBackend", _FULL_OR_HALF),
    ),
    BackendName.OPENCV: _Runtime("cv2", _Adapter("opencv_backend:OpenCvBackend", _FULL)),
    BackendName.TENSORRT: _Runtime("onnxruntime", None, _Adapter("cuda_backend:TensorRtBackend", _FULL_OR_HALF)),
}


@dataclass(frozen=True)
class Plan:
    """A backend and a precision, on a device."""

    backend: BackendName
    precision: Precision = FP32
    device: Device = CPU

    @property
    def number_format(self) -> NumberFormat:
        return self.precision.number_format

    @property
    def adapter(self) -> _Adapter | None:
        """What runs this backend on this kind of device, if anything does."""
        runtime = _RUNTIMES[self.backend]
        adapters = {DeviceKind.CPU: runtime.cpu, DeviceKind.CUDA: runtime.cuda, DeviceKind.WEBGPU: runtime.webgpu}
        return adapters[self.device.kind]

    @property
    def number_formats(self) -> tuple[NumberFormat, ...]:
        """Those that this backend has on this kind of device."""
        return self.adapter.number_formats if self.adapter else ()


def package_of(backend: BackendName) -> str:
    return _RUNTIMES[backend].package


def model_files(bundle: Bundle, plan: Plan) -> tuple[str, ...]:
    """Return the files that a plan runs, its model first. There are none if the bundle has no such model."""
    if plan.number_format is NumberFormat.INT8:
        return (INT8_MODEL,) if bundle.has(INT8_MODEL) else ()
    usable = (one for one in (ONNX, PADDLE, PIR) if plan.backend in one.backends and bundle.has(one.file))
    return next((model_format.files for model_format in usable), ())


def obstacle(bundle: Bundle, plan: Plan) -> str | None:
    """Say why a plan cannot even be tried."""
    if plan.adapter is None:
        return f"the {plan.backend} backend does not run on {plan.device}. Choose another backend or device"
    if plan.number_format not in plan.number_formats:
        others = " or ".join(plan.number_formats)
        return f"the {plan.backend} backend has no {plan.number_format} on {plan.device}. Use {others}"
    if not model_files(bundle, plan):
        if plan.number_format is NumberFormat.INT8:
            return f"it has no {INT8_MODEL}. Run `yolotiny optimize` on it first"
        if plan.backend is BackendName.PADDLE:
            return "it has no Paddle model. Freeze it without --onnx-only"
        return f"it has no {ONNX_MODEL}, which {plan.backend} needs. Freeze it with --onnx"
    package = package_of(plan.backend)
    if plan.device == WEBGPU and not (installed(package) and installed(_WEBGPU_PLUGIN)):
        return f"WebGPU needs a plugin. With Python 3.11 or later, run: {install_line(_WEBGPU_PLUGIN)}"
    if not installed(package):
        install = 'pip install "yolotiny[cuda]"' if plan.device.gpus and package != "paddle" else install_line(package)
        return f"the {plan.backend} backend needs {package}, which is not installed. Run: {install}"
    return None


def _keeps_to_one_core(bundle: Bundle, plan: Plan) -> bool:
    """Say whether `optimize` found one image faster on a single core, with this plan and on this kind of CPU."""
    here = plan.precision, plan.backend, plan.device.kind, features()
    variants = (variant for variant in bundle.manifest.variants if variant.single_core)
    return any((one.precision, one.backend, one.device, one.cpu_features) == here for one in variants)


def open_backends(bundle: Bundle, plan: Plan, threads: int) -> list[Backend]:
    """Open one backend for each CUDA GPU, or one for another device."""
    if reason := obstacle(bundle, plan):
        raise UnavailableError(f"{bundle.path} cannot run on {plan.device}: {reason}")
    files = model_files(bundle, plan)

    def model() -> Path:
        paths = [bundle.checked(name) for name in files]
        return paths[0]

    @contextmanager
    def loading() -> Iterator[None]:
        try:
            yield
        except YolotinyError:
            raise
        except Exception as error:  # Each framework has error types of its own.
            raise YolotinyError(
                f"{plan.backend} could not load {bundle.locate(files[0])} on {plan.device}: {gist(error)}. "
                "Try another backend or device."
            ) from error

    assert plan.adapter is not None
    module, name = plan.adapter.home.split(":")
    create = getattr(import_module(f"yolotiny.backends.{module}"), name)
    single_core = _keeps_to_one_core(bundle, plan)
    options = BackendOptions(model, bundle.spec, threads, plan.number_format, single_core, loading=loading)
    with loading():
        return [create(replace(options, gpu=gpu)) for gpu in plan.device.gpus or (None,)]

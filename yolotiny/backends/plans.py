"""The backends in one table, and opening one by a plan."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path

from yolotiny.backends.backend import Backend, BackendOptions
from yolotiny.bundle.bundle import Bundle
from yolotiny.bundle.names import INT8_MODEL, ONNX_MODEL
from yolotiny.bundle.variants import FP32, BackendName, DeviceKind, NumberFormat, Precision
from yolotiny.errors import UnavailableError, YolotinyError, gist
from yolotiny.exporting.model_formats import ONNX, PADDLE, PIR
from yolotiny.support.extras import install_line, installed


@dataclass(frozen=True)
class _Adapter:
    # Its module and class, which are imported only when it is used.
    home: str
    number_formats: tuple[NumberFormat, ...]


@dataclass(frozen=True)
class _Runtime:
    package: str
    cpu: _Adapter | None
    gpu: _Adapter | None = None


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
    """A backend and a precision, on the CPU or on some cards."""

    backend: BackendName
    precision: Precision = FP32
    gpus: tuple[int, ...] = ()

    @property
    def number_format(self) -> NumberFormat:
        return self.precision.number_format

    @property
    def device(self) -> str:
        return ",".join(f"cuda:{gpu}" for gpu in self.gpus) or "cpu"

    @property
    def device_kind(self) -> DeviceKind:
        return DeviceKind.CUDA if self.gpus else DeviceKind.CPU

    @property
    def adapter(self) -> _Adapter | None:
        """What runs this backend on this kind of device, if anything does."""
        runtime = _RUNTIMES[self.backend]
        return runtime.gpu if self.gpus else runtime.cpu

    @property
    def number_formats(self) -> tuple[NumberFormat, ...]:
        """Those that this backend has on this kind of device."""
        return self.adapter.number_formats if self.adapter else ()


def parse_device(device: str | int) -> tuple[int, ...] | None:
    """Return the GPUs asked for: none for the CPU, None for `auto`."""
    text = str(device).lower().replace(" ", "")
    words = {"auto": None, "cpu": (), "-1": (), "cuda": (0,), "gpu": (0,)}
    if text in words:
        return words[text]
    matches = [re.fullmatch(r"(?:cuda:|gpu:)?(\d{1,3})", part) for part in text.split(",")]
    if not all(matches):
        raise YolotinyError(f"device cannot be {device!r}. Use auto, cpu (or -1), cuda:N, or several cards as 0,1.")
    return tuple(dict.fromkeys(int(match[1]) for match in matches if match))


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
    if not installed(package):
        install = 'pip install "yolotiny[cuda]"' if plan.gpus and package != "paddle" else install_line(package)
        return f"the {plan.backend} backend needs {package}, which is not installed. Run: {install}"
    return None


def open_backends(bundle: Bundle, plan: Plan, threads: int) -> list[Backend]:
    """Open one backend for each card, or one for the CPU."""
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
    options = BackendOptions(model, bundle.settings, threads, plan.number_format, loading=loading)
    with loading():
        return [create(replace(options, gpu=gpu)) for gpu in plan.gpus or (None,)]

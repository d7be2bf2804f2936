"""Choose a backend, a device and a precision, and prove any fast choice on this machine before using it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path

from yolotiny.backends.backend import Backend, BackendOptions
from yolotiny.bundle.bundle import Bundle
from yolotiny.bundle.manifest import INT8_MODEL, ONNX_MODEL, PADDLE_PARAMETERS, REFERENCE, Variant
from yolotiny.bundle.reference import read_reference
from yolotiny.errors import DamagedBundleError, YolotinyError, choose, gist, log
from yolotiny.support.extras import installed, require
from yolotiny.support.machine import is_x86

TRIM = "+trim"
PRECISIONS = tuple(name + trim for trim in ("", TRIM) for name in ("fp32", "bf16", "fp16", "int8"))


@dataclass(frozen=True)
class _Kind:
    package: str
    # The adapter's class and its precisions, for the CPU and for a GPU.
    cpu: tuple[str, tuple[str, ...]] | None
    gpu: tuple[str, tuple[str, ...]] | None = None


_GPU_PRECISIONS = ("fp32", "fp16")
_KINDS = {
    "openvino": _Kind("openvino", ("openvino.adapter.OpenVinoBackend", ("fp32", "bf16", "fp16", "int8"))),
    "onnxruntime": _Kind(
        "onnxruntime",
        ("onnxruntime_backend.OnnxRuntimeBackend", ("fp32", "int8")),
        ("onnxruntime_backend.CudaBackend", _GPU_PRECISIONS),
    ),
    "paddle": _Kind(
        "paddle", ("paddle_backend.PaddleBackend", ("fp32",)), ("paddle_backend.PaddleBackend", _GPU_PRECISIONS)
    ),
    "opencv": _Kind("cv2", ("opencv_backend.OpenCvBackend", ("fp32",))),
    "tensorrt": _Kind("onnxruntime", None, ("onnxruntime_backend.TensorRtBackend", _GPU_PRECISIONS)),
}
BACKENDS = tuple(_KINDS)


@dataclass(frozen=True)
class Plan:
    backend: str
    precision: str = "fp32"
    gpus: tuple[int, ...] = ()

    @property
    def arithmetic(self) -> str:
        return self.precision.removesuffix(TRIM)

    @property
    def device(self) -> str:
        return ",".join(f"cuda:{gpu}" for gpu in self.gpus) or "cpu"


def parse_device(device: str | int) -> tuple[int, ...] | None:
    """Return the GPUs asked for: none for the CPU, None for `auto`."""
    text = str(device).lower().replace(" ", "")
    if text in ("auto", "cpu", "-1", "cuda", "gpu"):
        return None if text == "auto" else () if text in ("cpu", "-1") else (0,)
    matches = [re.fullmatch(r"(?:cuda:|gpu:)?(\d{1,3})", part) for part in text.split(",")]
    if not all(matches):
        raise YolotinyError(f"device cannot be {device!r}. Use auto, cpu (or -1), cuda:N, or several cards as 0,1.")
    return tuple(dict.fromkeys(int(match[1]) for match in matches if match))


def model_file(bundle: Bundle, backend: str, arithmetic: str = "fp32") -> str | None:
    if arithmetic == "int8":
        names = [INT8_MODEL]
    else:
        graph = bundle.paddle_graph or ""
        # OpenVINO reads .pdmodel too, but not PIR.
        names = {"paddle": [graph], "openvino": [ONNX_MODEL, graph.replace(".json", "")]}.get(backend, [ONNX_MODEL])
    return next((name for name in names if bundle.has(name)), None)


def obstacle(bundle: Bundle, plan: Plan) -> str | None:
    """Say why a plan cannot even be tried."""
    kind = _KINDS[plan.backend]
    adapter = kind.gpu if plan.gpus else kind.cpu
    if adapter is None:
        return f"the {plan.backend} backend does not run on {plan.device}. Choose another backend or device"
    if plan.arithmetic not in adapter[1]:
        return f"the {plan.backend} backend has no {plan.arithmetic} on {plan.device}. Use {' or '.join(adapter[1])}"
    if model_file(bundle, plan.backend, plan.arithmetic) is None:
        if plan.arithmetic == "int8":
            return f"it has no {INT8_MODEL}. Run `yolotiny optimize` on it first"
        if plan.backend == "paddle":
            return "it has no Paddle model. Freeze it without --onnx-only"
        return f"it has no {ONNX_MODEL}, which {plan.backend} needs. Freeze it with --onnx"
    if not installed(kind.package):
        try:
            require(kind.package, f"the {plan.backend} backend")
        except YolotinyError as error:
            return str(error)
    return None


def open_backends(bundle: Bundle, plan: Plan, threads: int) -> list[Backend]:
    """One backend for each card, or one for the CPU."""
    if reason := obstacle(bundle, plan):
        raise YolotinyError(f"{bundle.path} cannot run on {plan.device}: {reason}")
    name = model_file(bundle, plan.backend, plan.arithmetic) or ""
    kind = _KINDS[plan.backend]

    def model() -> Path:
        if not name.endswith(".onnx"):
            bundle.checked(PADDLE_PARAMETERS)
        return bundle.checked(name)

    @contextmanager
    def loading() -> Iterator[None]:
        try:
            yield
        except YolotinyError:
            raise
        except Exception as error:  # Each framework has error types of its own.
            raise YolotinyError(
                f"{plan.backend} could not load {bundle.locate(name)} on {plan.device}: {gist(error)}. "
                "Try another backend or device."
            ) from error

    module, _, adapter = ((kind.gpu if plan.gpus else kind.cpu) or ("",))[0].rpartition(".")
    create = getattr(import_module(f"yolotiny.backends.{module}"), adapter)
    options = BackendOptions(model, bundle.manifest.settings.preprocessing, threads, plan.arithmetic, loading=loading)
    with loading():
        return [create(replace(options, gpu=gpu)) for gpu in plan.gpus or (None,)]


def reference_error(bundle: Bundle, backend: Backend) -> float:
    settings = bundle.manifest.settings
    case = read_reference(bundle.checked(REFERENCE), settings.network).main
    with backend.borrow_heads(settings.preprocessing.to_pixels(case.image[0])[None]) as heads:
        return case.relative_error(heads)


def variant_fault(bundle: Bundle, variant: Variant, backend: Backend) -> str | None:
    """int8 sums can saturate on a CPU without VNNI, so what held on one machine is measured again on each."""
    error = reference_error(bundle, backend)
    if error <= 1.5 * variant.reference_error + 1e-3:
        return None
    return (
        f"its outputs are {error:.1%} off the reference here, against {variant.reference_error:.1%} where it was judged"
    )


def precisions_of(backend: str, gpus: tuple[int, ...]) -> tuple[str, ...]:
    adapter = _KINDS[backend].gpu if gpus else _KINDS[backend].cpu
    return adapter[1] if adapter else ()


def backend_order() -> list[str]:
    """Fastest first. OpenVINO leads on x86 only."""
    return [*BACKENDS] if is_x86() else ["onnxruntime", *(name for name in BACKENDS if name != "onnxruntime")]


def _first_plan(bundle: Bundle, backend: str, precision: str, gpus: tuple[int, ...]) -> Plan:
    """The fastest plan that can be tried; failing that, the one whose obstacle is most useful to hear."""
    plans = [Plan(name, precision, gpus) for name in (backend_order() if backend == "auto" else [backend])]
    usable = [plan for plan in plans if obstacle(bundle, plan) is None]
    if gpus or precision != "fp32":
        return (usable or [plan for plan in plans if not gpus or _KINDS[plan.backend].gpu] or plans)[0]
    # Predicting from ONNX must not pull Paddle in.
    usable.sort(key=lambda plan: plan.backend == "paddle")
    return (usable or [plan for plan in plans if plan.backend == "paddle"] or plans)[0]


def _select_on(
    bundle: Bundle, backend: str, precision: str, gpus: tuple[int, ...], threads: int
) -> tuple[Plan, list[Backend]]:
    kept = [variant for variant in bundle.manifest.variants if variant.device == ("cuda" if gpus else "cpu")]
    kept.sort(key=lambda variant: -variant.images_per_second)
    if precision != "auto":
        plan = _first_plan(bundle, backend, precision, gpus)
        backends = open_backends(bundle, plan, threads)
        judged = next((v for v in kept if v.precision.removesuffix(TRIM) == plan.arithmetic != "fp32"), None)
        if judged and (fault := variant_fault(bundle, judged, backends[0])):
            raise YolotinyError(
                f"{bundle.path} is not right in {precision} on this machine: {fault}. Use fp32 or auto."
            )
        return plan, backends
    refused: set[str] = set()
    for variant in kept:
        plan = Plan(variant.backend, variant.precision, gpus)
        if backend not in ("auto", variant.backend) or obstacle(bundle, plan):
            # Another backend may still run it; the probe below decides.
            plan = _first_plan(bundle, backend, variant.precision, gpus)
        if plan.arithmetic in refused or obstacle(bundle, plan):
            continue
        try:
            backends = open_backends(bundle, plan, threads)
            fault = None if plan.arithmetic == "fp32" else variant_fault(bundle, variant, backends[0])
        except DamagedBundleError:
            raise
        except YolotinyError as error:
            fault = str(error).rstrip(".")
        if fault is None:
            return plan, backends
        refused.add(plan.arithmetic)
        log.warning("%s: not using %s on %s: %s. Falling back.", bundle.path, plan.arithmetic, plan.backend, fault)
    plan = _first_plan(bundle, backend, "fp32", gpus)
    return plan, open_backends(bundle, plan, threads)


def _has_gpu_driver() -> bool:
    return any(Path(path).exists() for path in ("/dev/nvidiactl", "/dev/dxg", "C:/Windows/System32/nvcuda.dll"))


def select(bundle: Bundle, backend: str, device: str | int, precision: str, threads: int) -> tuple[Plan, list[Backend]]:
    backend = choose("backend", backend, ("auto", *BACKENDS))
    precision = choose("precision", precision, ("auto", *PRECISIONS))
    gpus = parse_device(device)
    if gpus is None and backend == "tensorrt":
        gpus = (0,)
    if gpus is None and _has_gpu_driver():
        try:
            return _select_on(bundle, backend, precision, (0,), threads)
        except YolotinyError as error:
            log.info("Using the CPU. %s", error)
    return _select_on(bundle, backend, precision, gpus or (), threads)

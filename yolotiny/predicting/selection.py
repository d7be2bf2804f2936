"""Choose a backend, a device and a precision, and check any fast choice on this machine before using it."""

from dataclasses import dataclass, replace

import cv2
import numpy as np

from yolotiny.bundle.bundle import Bundle
from yolotiny.bundle.reference import Case, reference_of
from yolotiny.bundle.variants import Variant, ranked
from yolotiny.errors import DamagedBundleError, UnavailableError, YolotinyError, choose, log
from yolotiny.extras import install_line
from yolotiny.files.cache import recall, remember
from yolotiny.predicting.plans import model_files, obstacle, open_plan
from yolotiny.runtimes.choices import (
    BACKENDS,
    CPU,
    FIRST_CUDA,
    FP32,
    WEBGPU,
    Device,
    NumberFormat,
    Precision,
    Runtime,
    parse_device,
    parse_precision,
)
from yolotiny.runtimes.gpus import has_gpu_driver
from yolotiny.runtimes.machine import is_x86
from yolotiny.runtimes.session import Session
from yolotiny.runtimes.table import Plan
from yolotiny.spec.layout import Named

AUTO = "auto"
# How much further from the reference a lower precision may be here than where it was validated.
_ERROR_MARGIN = 1.5
_SCORES_COMPARED = 100
_LEAST_SCORE = 1e-5


@dataclass(frozen=True)
class Opened:
    """A plan, and its sessions."""

    plan: Plan
    sessions: list[Session]


def _best_scores(outputs: Named) -> np.ndarray:
    """Return the logarithms of a table's best scores. Unlike its rows, those keep their order when a top-k changes."""
    scores = np.concatenate([outputs["scores"].ravel(), np.zeros(_SCORES_COMPARED)])
    return np.log(np.sort(scores)[-_SCORES_COMPARED:].clip(_LEAST_SCORE))


def reference_error(bundle: Bundle, session: Session) -> float:
    """Measure how far a session's outputs are from the reference, relatively."""
    spec = bundle.spec
    case = reference_of(bundle).main
    outputs = session.from_pixels(spec.preprocessing.to_pixels(case.image[0]))
    if spec.heads:
        return case.relative_error(spec.heads.raw(outputs))
    return Case(case.image, [_best_scores(case.named(spec))]).relative_error([_best_scores(outputs)])


def variant_fault(bundle: Bundle, variant: Variant, session: Session) -> str | None:
    """Say how a lower precision is worse here than where it was validated, as int8 can be on a CPU without VNNI."""
    if variant.precision.number_format is NumberFormat.FP32:
        return None
    passed_here = session.cache_key and f"{session.cache_key} passed as {variant.precision}"
    if passed_here and recall(passed_here) is not None:
        return None
    error = reference_error(bundle, session)
    if error <= _ERROR_MARGIN * variant.reference_error + 1e-3:
        if passed_here:
            remember(passed_here, b"")
        return None
    expected = variant.reference_error
    return f"its outputs are {error:.1%} off the reference here, against {expected:.1%} where it was validated"


def _require_reference_outputs(bundle: Bundle, session: Session, name: object, cure: str) -> None:
    """Refuse a runtime that computes wrongly."""
    case = reference_of(bundle).main
    if fault := case.fault(session.run_one(case.image), bundle.spec):
        raise YolotinyError(f"On {name}, the outputs of {bundle.name} are wrong: {fault}. {cure}")


def _by_preference() -> list[Runtime]:
    """List the backends, fastest first. OpenVINO leads on x86 only, and Paddle is slow to load."""
    first = [Runtime.OPENVINO, Runtime.ONNXRUNTIME]
    return [*(first if is_x86() else first[::-1]), Runtime.OPENCV, Runtime.PADDLE, Runtime.TENSORRT]


def _open_first(bundle: Bundle, backend: Runtime | None, wanted: Plan, threads: int) -> Opened:
    """Open the named backend, or else the fastest that really runs."""
    plans = [replace(wanted, backend=name) for name in ([backend] if backend else _by_preference())]
    possible = [plan for plan in plans if obstacle(bundle, plan) is None]

    def shortcomings(plan: Plan) -> tuple[bool, ...]:
        return not plan.number_formats, plan.number_format not in plan.number_formats, not model_files(bundle, plan)

    # With none possible, the obstacle to hear is that of the backend which comes nearest to running.
    refusals = []
    for plan in possible or [min(plans, key=shortcomings)]:
        try:
            return Opened(plan, open_plan(bundle, plan, threads))
        except UnavailableError as error:
            refusals.append(error)
    raise refusals[0]


def _open_fastest_kept(bundle: Bundle, backend: Runtime | None, fp32: Plan, threads: int) -> Opened:
    """Open the best variant that `optimize` kept and that is still right on this machine, or else fp32."""
    refused: set[NumberFormat] = set()
    for variant in ranked(variant for variant in bundle.manifest.variants if variant.device is fp32.device.kind):
        plan = replace(fp32, backend=backend or variant.backend, precision=variant.precision)
        others = [replace(plan, backend=name) for name in ([] if backend else _by_preference())]
        possible = [one for one in (plan, *others) if obstacle(bundle, one) is None]
        if plan.number_format in refused or not possible:
            continue
        plan = possible[0]
        try:
            sessions = open_plan(bundle, plan, threads, uses_cache=True)
            fault = variant_fault(bundle, variant, sessions[0])
        except DamagedBundleError:
            raise
        except YolotinyError as error:
            fault = str(error).rstrip(".")
        if fault is None:
            return Opened(plan, sessions)
        refused.add(plan.number_format)
        log.warning("%s: not using %s on %s: %s. Falling back.", bundle.path, plan.number_format, plan.backend, fault)
    return _open_first(bundle, backend, fp32, threads)


def _open_on(
    bundle: Bundle, backend: Runtime | None, precision: Precision | None, device: Device, threads: int
) -> Opened:
    wanted = Plan(Runtime.ONNXRUNTIME, precision or FP32, device)
    if precision is None:
        return _open_fastest_kept(bundle, backend, wanted, threads)
    opened = _open_first(bundle, backend, wanted, threads)
    validated = [
        variant
        for variant in bundle.manifest.variants
        if variant.device is wanted.device.kind and variant.precision.number_format is wanted.number_format
    ]
    if validated and (fault := variant_fault(bundle, validated[0], opened.sessions[0])):
        raise YolotinyError(f"{bundle.path} is not right in {precision} on this machine: {fault}. Use fp32 or auto.")
    return opened


def select(bundle: Bundle, backend: str, device: str | int, precision: str, threads: int) -> Opened:
    """Open what the user asked for. Each of the three choices may be `auto`."""
    backend = choose("backend", backend, (AUTO, *BACKENDS))
    named = None if backend == AUTO else Runtime(backend)
    wanted = parse_precision(precision)
    asked = parse_device(device)
    if asked is None and named is Runtime.TENSORRT:
        asked = FIRST_CUDA
    if asked is None and has_gpu_driver() and (named is None or Plan(named, device=FIRST_CUDA).number_formats):
        try:
            return _open_on(bundle, named, wanted, FIRST_CUDA, threads)
        except UnavailableError as error:
            log.warning("Using the CPU; --device cpu says so without this warning. %s", error)
    opened = _open_on(bundle, named, wanted, asked or CPU, threads)
    if asked == WEBGPU and opened.plan.number_format is NumberFormat.FP32:
        # Each vendor's driver compiles the shaders in its own way.
        first = opened.sessions[0]
        _require_reference_outputs(bundle, first, first.adapter_name, "Update the GPU's driver, or use --device cpu.")
    elif opened.plan.backend is Runtime.OPENCV and cv2.__version__.startswith("4."):
        # It passes over attributes that it does not know, where a later one follows them.
        cure = f"Use another backend: {install_line('onnxruntime')}"
        _require_reference_outputs(bundle, opened.sessions[0], f"OpenCV {cv2.__version__}", cure)
    return opened

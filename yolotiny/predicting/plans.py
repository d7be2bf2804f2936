"""Which of a bundle's files a plan runs, and what may stand in its way."""

from yolotiny.bundle.bundle import Bundle
from yolotiny.bundle.names import INT8_MODEL, ONNX_MODEL
from yolotiny.errors import UnavailableError
from yolotiny.exporting.model_formats import ONNX, PADDLE, PIR
from yolotiny.network.box_branches import box_branches
from yolotiny.runtimes.artifact import Artifact
from yolotiny.runtimes.choices import NumberFormat, Runtime
from yolotiny.runtimes.machine import features
from yolotiny.runtimes.session import Session, SessionOptions
from yolotiny.runtimes.table import Plan, open_sessions


def model_files(bundle: Bundle, plan: Plan) -> tuple[str, ...]:
    """Return the files that a plan runs, its model first. There are none if the bundle has no such model."""
    if plan.number_format is NumberFormat.INT8:
        return (INT8_MODEL,) if bundle.has(INT8_MODEL) else ()
    if bundle.manifest.without_network and plan.backend is Runtime.OPENCV:
        # It passes over operators' attributes that it does not know, and a stranger's graph may have any.
        return ()
    usable = (one for one in (ONNX, PADDLE, PIR) if plan.backend in one.backends and bundle.has(one.file))
    return next((model_format.files for model_format in usable), ())


def obstacle(bundle: Bundle, plan: Plan) -> str | None:
    """Say why a plan cannot even be tried."""
    if plan.unsupported or model_files(bundle, plan):
        return plan.unsupported or plan.not_installed
    if plan.number_format is NumberFormat.INT8:
        return f"it has no {INT8_MODEL}. Run `yolotiny optimize` on it first"
    if cause := bundle.manifest.without_network:
        return f"its graph runs only on onnxruntime and openvino, since {cause}"
    if plan.backend is Runtime.PADDLE:
        return "it has no Paddle model. Freeze it without --onnx-only"
    return f"it has no {ONNX_MODEL}, which {plan.backend} needs. Freeze it with --onnx"


def _keeps_to_one_core(bundle: Bundle, plan: Plan) -> bool:
    """Say whether `optimize` found one image faster on a single core, with this plan and on this kind of CPU."""
    here = plan.precision, plan.backend, plan.device.kind, features()
    variants = (variant for variant in bundle.manifest.variants if variant.single_core)
    return any((one.precision, one.backend, one.device, one.cpu_features) == here for one in variants)


def artifact_of(bundle: Bundle, plan: Plan) -> Artifact:
    """Return the file that a plan runs, or refuse a plan that cannot be tried."""
    if reason := obstacle(bundle, plan):
        raise UnavailableError(f"{bundle.name} cannot run on {plan.device}: {reason}")
    files = model_files(bundle, plan)
    network = bundle.manifest.network
    return Artifact(
        bundle.locate(files[0]),
        plan.backend,
        bundle.spec,
        plan.number_format,
        bundle.sha256,
        check=lambda: list(map(bundle.checked, files)),
        is_flexible=network is not None,
        file_sha256=bundle.manifest.files[files[0]].sha256,
        box_branches=box_branches(network, bundle.spec.size) if network else (),
    )


def open_plan(bundle: Bundle, plan: Plan, threads: int, *, uses_cache: bool = False) -> list[Session]:
    """Open a bundle as a plan says."""
    options = SessionOptions(threads, single_core=_keeps_to_one_core(bundle, plan), uses_cache=uses_cache)
    return open_sessions(artifact_of(bundle, plan), plan.device, options)

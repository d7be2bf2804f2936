"""Open a model: a bundle, an export folder, or one that has no files yet."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Union

from yolotiny.bundle.bundle import Bundle, is_export, open_bundle
from yolotiny.bundle.names import ONNX_MODEL
from yolotiny.errors import UnavailableError, YolotinyError, at_least, choose, gist
from yolotiny.exporting.model_formats import formats_of
from yolotiny.files.cache import recall, remember
from yolotiny.files.disk import PathLike
from yolotiny.network.model import AnyModel, Model
from yolotiny.predicting.engine import Engine
from yolotiny.predicting.plans import model_files
from yolotiny.predicting.selection import AUTO, select
from yolotiny.runtimes.artifact import Artifact
from yolotiny.runtimes.choices import CPU, FIRST_CUDA, FP32, Precision, Runtime, parse_device, parse_precision
from yolotiny.runtimes.machine import usable_cores
from yolotiny.runtimes.session import Session, SessionOptions
from yolotiny.runtimes.table import Plan, open_sessions

if TYPE_CHECKING:
    from yolotiny.exporting.targets.export_folder import ExportFolder

Runnable = Union[Bundle, "ExportFolder"]
_QUICKLY_HASHED_BYTES = 4 << 20


@dataclass(frozen=True)
class EngineChoices:
    """How the user asks for a model to be run, still unparsed."""

    backend: str = "auto"
    device: str | int = "auto"
    precision: str = "auto"
    threads: int | None = None
    reduced_decode: bool = False

    @property
    def thread_count(self) -> int:
        return usable_cores() if self.threads is None else at_least("threads", self.threads, 1)


def export_at(path: PathLike) -> "ExportFolder | None":
    """Read an export folder's record, if that is what the path holds. A bundle starts sooner without those modules."""
    if not is_export(path):
        return None
    from yolotiny.exporting.targets.export_folder import open_export

    return open_export(path)


def open_runnable(path: PathLike) -> Runnable:
    """Read a model's record, without loading the model."""
    return export_at(path) or open_bundle(path).require_sealed()


def _require_untouched(bundle: Bundle, name: str) -> None:
    """Check a file, though it may not be run. A large one is hashed again only if it was written to or replaced."""
    status = bundle.locate(name).stat()
    state = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    key = f"{bundle.manifest.files[name]} at {state}" if status.st_size > _QUICKLY_HASHED_BYTES else None
    if not key or recall(key) is None:
        bundle.checked(name)
        if key:
            remember(key, b"")


def _bundle_engine(bundle: Bundle, choices: EngineChoices) -> Engine:
    opened = select(bundle.require_sealed(), choices.backend, choices.device, choices.precision, choices.thread_count)
    # A session hashes each file that it reads. Damage to another shows that this copy cannot be trusted either.
    names = {name for one in formats_of(bundle) if not one.end_to_end for name in one.files}
    for name in filter(bundle.has, sorted({*names, *model_files(bundle, opened.plan)})):
        _require_untouched(bundle, name)
    return Engine(opened.sessions, plan=opened.plan, reduced=choices.reduced_decode)


def _export_plan(export: "ExportFolder", choices: EngineChoices) -> Plan:
    """An export runs as it is: in its own number format, and by default where its `run.py` does."""
    # OpenCV passes over attributes that it does not know, and an export has no reference that would show it.
    runtimes = export.target.runtimes[:1]
    if Runtime.ONNXRUNTIME in runtimes:
        runtimes = (*runtimes, Runtime.TENSORRT)
    backend = choose("backend", choices.backend, (AUTO, *Runtime))
    precision = Precision(export.number_format, reduced=export.reduced)
    asked = {
        "--backend": backend not in (AUTO, *runtimes),
        "--number-format": parse_precision(choices.precision) not in (None, precision, Precision(export.number_format)),
    }
    if flags := [flag for flag, is_other in asked.items() if is_other]:
        raise YolotinyError(
            f"{export.path} is an export, which runs as it is: in {runtimes[0]}, in {precision}. "
            f"Leave out {' and '.join(flags)}, or give the bundle."
        )
    device = parse_device(choices.device) or (FIRST_CUDA if backend == Runtime.TENSORRT else CPU)
    plan = Plan(runtimes[0] if backend == AUTO else Runtime(backend), device=device)
    if reason := plan.unsupported or plan.not_installed:
        raise UnavailableError(f"{export.path} cannot run on {device}: {reason}")
    return replace(plan, precision=precision)


def _export_engine(export: "ExportFolder", choices: EngineChoices) -> Engine:
    plan = _export_plan(export, choices)
    # A runtime may abort on a damaged file.
    check = partial(export.require_unchanged, export.model_files)
    artifact = Artifact(
        export.path / export.target.file,
        plan.backend,
        export.spec,
        export.target.computes_in(export.number_format),
        sha256=export.sha256,
        check=check,
        batch=export.batch,
    )
    sessions = open_sessions(artifact, plan.device, SessionOptions(choices.thread_count))
    try:
        sessions[0].run_blank()
    except YolotinyError:
        raise
    except Exception as error:  # Each runtime has error types of its own.
        raise YolotinyError(
            f"{plan.backend} cannot run {export.path} as its export.json describes it ({gist(error)}). Export again."
        ) from error
    return Engine(sessions, plan=plan, reduced=choices.reduced_decode)


def open_engine(model: Runnable, choices: EngineChoices, *, expects_many: bool = False) -> Engine:
    """Load a stored model. `expects_many` images earn back a slower start."""
    engine = _bundle_engine(model, choices) if isinstance(model, Bundle) else _export_engine(model, choices)
    for session in engine.sessions:
        session.expects_many = expects_many
    return engine


def exact_engine(bundle: Bundle) -> Engine:
    """Load a bundle in fp32 on the CPU, as the original that other forms of it are held to."""
    return open_engine(bundle, EngineChoices(device="cpu", precision=str(FP32)))


def unsaved_session(model: AnyModel, threads: int | None = None) -> Session:
    """Load a model that has no files: in ONNX Runtime, or else in the best runtime that is installed."""
    from yolotiny.exporting.onnx_writer import float_graph

    graph = float_graph(model).SerializeToString()
    runtimes = (Runtime.ONNXRUNTIME, Runtime.OPENVINO, Runtime.OPENCV)
    runtime = next(one for one in runtimes if not Plan(one).not_installed)
    artifact = Artifact(Path(ONNX_MODEL), runtime, model.spec, graph=graph, is_flexible=isinstance(model, Model))
    return open_sessions(artifact, options=SessionOptions(threads or usable_cores()))[0]


def unsaved_engine(model: AnyModel) -> Engine:
    return Engine([unsaved_session(model)])


def weight_hashes(model: Runnable) -> list[str]:
    """Return hashes that change whenever a model's weights do."""
    if isinstance(model, Bundle):
        return [entry.sha256 for entry in model.manifest.tensors]
    return [model.files[name].sha256 for name in model.model_files]

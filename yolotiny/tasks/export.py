"""Export a bundle for a device: write it beside the target, check it in its own runtime, then move it into place."""

import math
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from yolotiny.arguments import checks_arguments
from yolotiny.bundle.bundle import Bundle
from yolotiny.bundle.names import EXPORT_RECORD
from yolotiny.errors import NoNetworkError, UnavailableError, YolotinyError, log, some
from yolotiny.exporting.targets.description import CHECK_FOLDER, describe_export
from yolotiny.exporting.targets.export_folder import is_export, open_export
from yolotiny.exporting.targets.table import TARGETS, target_named
from yolotiny.exporting.targets.target import ExportRequest, Outputs, Runner, Target
from yolotiny.extras import installed, require_installed
from yolotiny.files.disk import PathLike, files_in
from yolotiny.files.outputs import FolderKind, Written
from yolotiny.measuring.image_sets import FEWEST_IMAGES, ImageSet, divide
from yolotiny.measuring.scoring import Scores
from yolotiny.network.model import AnyModel, GraphModel, Model
from yolotiny.predicting.opening import exact_engine
from yolotiny.results import Result, Table
from yolotiny.runtimes.choices import NumberFormat, Runtime
from yolotiny.spec.partial_settings import SizeLike, parse_size
from yolotiny.tasks.on_the_way import open_or_freeze
from yolotiny.verifying.accuracy_gate import Gate, Limits
from yolotiny.verifying.checks import Check, Measurement, Status, checks_as_table, count_checks, require_passed
from yolotiny.verifying.export_checks import ExportChecks

_OPSETS = range(11, 22)
_USUAL_OPSET = 13
_MAX_BATCH = 256
# Leaving a few tensors in float can bring a loss within the limit from this many times it.
_HOPEFUL = 2


@dataclass(frozen=True, repr=False)
class Exported(Result):
    """The target's name, the files in the folder, and the checks that they passed."""

    target: str
    files: list[str]
    checks: list[Check]

    def _headline(self) -> str:
        return f"{len(self.files)} files for {self.target}. Checks: {count_checks(self.checks)}"

    def _table(self) -> Table:
        return checks_as_table(self.checks)


def _require_packages(target: Target) -> None:
    if "paddlelite" in target.packages and not installed("paddlelite"):
        raise UnavailableError(
            "Exporting to paddle-lite needs Paddle Lite, which has a wheel only for Python 3.10 on x86-64 Linux. "
            'Make an environment with that Python, and run there: pip install "yolotiny[cpu,edge]"'
        )
    for package in target.packages:
        require_installed(package, f"Exporting to {target.name}")


def _runners(target: Target, names: str | Sequence[str]) -> tuple[Runner, ...]:
    runners = dict.fromkeys(Runner.parse_all("--runner", names))
    for runner in runners:
        if runner not in target.runners:
            able = " or ".join(other.name for other in TARGETS.values() if runner in other.runners)
            raise YolotinyError(f"There is no {runner} runner for {target.name}. Export --to {able}.")
    return tuple(runners)


def _at_usable_size(target: Target, model: AnyModel) -> AnyModel:
    """PaddleDetection fits an image's short side to the input's short side, so only a square holds every image."""
    width, height = model.spec.size
    if Runtime.PADDLE not in target.runtimes or not model.spec.preprocessing.keeps_aspect or width == height:
        return model
    side = max(width, height)
    log.warning(
        "Exporting at %dx%d, not %dx%d: PaddleDetection can letterbox every image only into a square.",
        *(side, side, width, height),
    )
    return replace(model, spec=model.spec.at_size((side, side)))


def _request(
    target: Target, model: AnyModel, batch: int, opset: int | None, outputs: str | None, precision: str
) -> ExportRequest:
    """Parse the choices, and refuse those that the target cannot hold."""
    own = Outputs.HEADS if isinstance(model, Model) else Outputs.DECODED
    kind = (
        (own if own in target.outputs else target.outputs[0])
        if outputs is None
        else Outputs.parse("--outputs", outputs)
    )
    number_format = NumberFormat.parse("The number format (--precision)", precision)
    if kind not in target.outputs:
        raise YolotinyError(f"{target.name} cannot hold --outputs {kind}. Use {' or '.join(target.outputs)}.")
    if number_format not in target.number_formats:
        raise YolotinyError(
            f"{target.name} is not exported in {number_format}. Use {' or '.join(target.number_formats)}."
        )
    if number_format is not NumberFormat.FP32 and kind is not own:
        raise YolotinyError(
            f"Boxes would lose whole pixels in {number_format}, so it ends before them. Use --outputs {own}."
        )
    most = _MAX_BATCH if target.takes_batches else 1
    if not 1 <= batch <= most:
        raise YolotinyError(
            f"--batch cannot be {batch} for {target.name}. Give 1" + (f" to {most}." if most > 1 else ".")
        )
    if opset is not None and Runtime.ONNXRUNTIME not in target.runtimes:
        raise YolotinyError(f"--opset is for --to onnx, and means nothing to {target.name}. Leave it out.")
    lowest = _USUAL_OPSET if kind is Outputs.BOXES or number_format is NumberFormat.INT8 else _OPSETS[0]
    if opset is not None and not lowest <= opset <= _OPSETS[-1]:
        raise YolotinyError(f"--opset cannot be {opset} for {kind} in {number_format}. Give {lowest} to {_OPSETS[-1]}.")
    return ExportRequest(
        model.folded() if isinstance(model, Model) else model, kind, number_format, batch, opset or _USUAL_OPSET
    )


def _require_layers(model: GraphModel, name: Path, needs: Mapping[str, object]) -> None:
    """Refuse each of the flags that was given, since it needs the layers of a model that has none."""
    for flag, is_given in needs.items():
        if is_given:
            raise NoNetworkError(name, model.obstacle, flag)


def _attempts(target: Target, request: ExportRequest, is_hopeful: Callable[[], bool]) -> Iterator[ExportRequest]:
    """Yield what to try: for int8, the quantizer's attempts under each of the target's rules.

    Rules that are only preferred get a further attempt only while the last one `is_hopeful`.
    """
    if request.number_format is not NumberFormat.INT8:
        yield request
        return
    from yolotiny.exporting.onnx_writer import float_graph
    from yolotiny.optimizing.quantization.recipe import int8_attempts

    graph = float_graph(request.model, request.opset)
    for rules in target.int8_rules:
        for quantized in int8_attempts(graph, request.model.spec, request.calibration, rules):
            yield replace(request, quantized=quantized)
            if rules is not target.int8_rules[-1] and not is_hopeful():
                break


def _accuracy(gate: Gate, scores: Scores, request: ExportRequest, validation: ImageSet) -> Measurement:
    found = gate.loss(scores).measurement("the bundle", validation.measured_by("fp32"))
    kept = f"; in float: {some(request.in_float, 8)}" if request.in_float else ""
    return replace(found, detail=found.detail + kept)


def _write_and_check(
    draft: Path, target: Target, request: ExportRequest, gated: tuple[Gate, ImageSet] | None, bundle: Bundle
) -> list[Check]:
    shutil.rmtree(draft)
    draft.mkdir()
    target.write(request, draft)
    runner = ExportChecks(draft, target, request)
    runner.check_model(gated[0].reference.samples if gated else ())
    compared = runner.compared
    if gated and compared and compared.scores:
        gate, validation = gated
        runner.run(
            "accuracy", partial(_accuracy, gate, compared.scores, request, validation), vouches_for=[target.file]
        )
    if compared and not runner.damaged:
        runner.write_self_test()
        describe_export(draft, target, request, compared.port, bundle, compared.sample, compared.outputs)
        runner.check_script()
    return runner.checks


def _advice(request: ExportRequest, bundle: Bundle, is_gated: bool) -> str:
    if not is_gated:
        return "Try another target, and please report this."
    cures = ["another --size"] if request.model.spec.size != bundle.spec.size else []
    cures += ["a wider --number-format"] if request.number_format is not NumberFormat.FP32 else []
    return f"Use {' or '.join([*cures, 'a larger --max-drop or --max-ap-drop'])}."


def _written(folder: Path) -> Written | None:
    """Return the files of the export in a folder, with what running it has left there."""
    if not is_export(folder):
        return None
    left_by_python = (name for name in files_in(folder) if name.startswith("__pycache__/"))
    export = open_export(folder)
    hashes = {name: entry.sha256 for name, entry in export.files.items()}
    # No file has that hash, so an edited record counts as the user's.
    return {**dict.fromkeys(left_by_python), **hashes, EXPORT_RECORD: "edited" if export.is_edited else None}


_EXPORT_FOLDER = FolderKind("an export", _written)


@checks_arguments
def export_model(
    bundle: PathLike,
    to: str,
    out: PathLike,
    *,
    size: SizeLike | None = None,
    batch: int = 1,
    opset: int | None = None,
    outputs: str | None = None,
    precision: str = "fp32",
    images: PathLike | None = None,
    data: PathLike | None = None,
    split: str | None = None,
    max_drop: float = 0.01,
    max_ap_drop: float | None = None,
    runner: str | Sequence[str] = (),
    include_images: bool = False,
    overwrite: bool = False,
) -> Exported:
    """Write a verified export folder at `out`, for the runtime that `to` names.

    If a check fails, it raises YolotinyError and leaves `out` as it was.
    The arguments are the flags of `yolotiny export`.
    """
    target = target_named(to)
    limits = Limits.of(max_drop, max_ap_drop)
    if include_images and images is None and data is None:
        raise YolotinyError("--include-images has no images to take. Add --images or --data, or leave it out.")
    opened = open_or_freeze(bundle)
    model = opened.read_any_model()
    wanted_size = model.spec.size if size is None else parse_size(size)
    if isinstance(model, GraphModel):
        needs = {
            f"--to {target.name}": not target.takes_graphs,
            "Another --size": wanted_size != model.spec.size,
            "--batch": batch != 1,
            "--opset": opset,
            "--outputs heads": outputs and Outputs.parse("--outputs", outputs) is Outputs.HEADS,
        }
        _require_layers(model, opened.name, needs)
    model = replace(model, spec=model.spec.at_size(wanted_size))
    request = _request(target, _at_usable_size(target, model), batch, opset, outputs, precision)
    request = replace(request, runners=_runners(target, runner))
    _require_packages(target)
    _EXPORT_FOLDER.require_place(out, opened.name, images, data, Path.cwd(), overwrite=overwrite)
    gated = None
    is_calibrated = request.number_format is NumberFormat.INT8
    if (
        is_calibrated
        or images
        or data
        or (isinstance(model, GraphModel) and request.number_format is not NumberFormat.FP32)
    ):
        fewest = FEWEST_IMAGES if is_calibrated else 1
        validation = ImageSet.read(model.spec.labels, data, images, split, f"An export in {precision}", fewest)
        if is_calibrated:
            calibration, validation = map(validation.part, divide(len(validation.samples)))
            request = replace(request, calibration=calibration.paths)
        # The original is the bundle as it stands, at its own size, whatever the export changes.
        gated = (
            Gate.on(exact_engine(opened), validation.at_most().absolute(), limits, opened.name),
            validation.at_most(),
        )
        if include_images:
            request = replace(request, included_images=validation.absolute().paths)
    checks: list[Check] = []

    def is_hopeful() -> bool:
        return any(check.values.get("ap50_drop", math.inf) <= _HOPEFUL * limits.ap50 for check in checks)

    with _EXPORT_FOLDER.writing(out, overwrite=overwrite) as draft:
        for attempt in _attempts(target, request, is_hopeful):
            checks = _write_and_check(draft, target, attempt, gated, opened)
            if all(check.status is not Status.FAIL for check in checks):
                break
        checks = [replace(check, detail=check.detail.replace(str(draft), str(out))) for check in checks]
        advice = _advice(request, opened, is_gated=gated is not None)
        require_passed(checks, f"The export failed its checks, so {out} was left as it was.", advice)
        files = list(files_in(draft))
    if gated and include_images:
        log.info("%s holds a few images from %s, without their metadata.", Path(out, CHECK_FOLDER), gated[1].source)
    if attempt.quantized and target.int8_rules[0].symmetric and not attempt.quantized.rules.symmetric:
        log.warning("TensorRT will refuse this file: int8 kept its accuracy only with zero points other than 0.")
    return Exported(target.name, files, checks)

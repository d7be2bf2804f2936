"""Export a bundle for a device: write it beside the target, check it in its own runtime, then move it into place."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from yolotiny.arguments import checks_arguments
from yolotiny.bundle.bundle import Bundle, open_bundle
from yolotiny.bundle.variants import FP32, NumberFormat
from yolotiny.errors import UnavailableError, YolotinyError, log
from yolotiny.exporting.targets.description import CHECK_FOLDER, EXPORT_RECORD, describe_export
from yolotiny.exporting.targets.export_folder import is_export, open_export
from yolotiny.exporting.targets.table import TARGETS, target_named
from yolotiny.exporting.targets.target import ExportRequest, Outputs, Runner, Runtime, Target
from yolotiny.extras import installed, require_installed
from yolotiny.files.disk import PathLike, files_in
from yolotiny.files.outputs import FolderKind, Written
from yolotiny.measuring.accuracy import Accuracy
from yolotiny.measuring.image_sets import FEWEST_IMAGES, ImageSet, divide
from yolotiny.measuring.scoring import Scores
from yolotiny.predicting.engine import Engine, EngineChoices
from yolotiny.results import Result, Table
from yolotiny.spec.partial_settings import SizeLike, parse_size
from yolotiny.spec.spec import Model
from yolotiny.verifying.accuracy_gate import AccuracyGate, Limits
from yolotiny.verifying.checks import Check, Measurement, Status, checks_as_table, count_checks, require_passed
from yolotiny.verifying.export_checks import ExportChecks

_OPSETS = range(11, 22)
_USUAL_OPSET = 13
_MAX_BATCH = 256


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


def _at_usable_size(target: Target, model: Model) -> Model:
    """PaddleDetection fits an image's short side to the input's short side, so only a square holds every image."""
    width, height = model.spec.size
    if Runtime.PADDLE not in target.runtimes or not model.spec.preprocessing.keeps_aspect or width == height:
        return model
    side = max(width, height)
    log.warning(
        "Exporting at %dx%d, not %dx%d: PaddleDetection can letterbox every image only into a square.",
        *(side, side, width, height),
    )
    return model.at_size((side, side))


def _request(
    target: Target, model: Model, batch: int, opset: int | None, outputs: str | None, precision: str
) -> ExportRequest:
    """Parse the choices, and refuse those that the target cannot hold."""
    kind = target.outputs[0] if outputs is None else Outputs.parse("--outputs", outputs)
    number_format = NumberFormat.parse("The number format (--precision)", precision)
    if kind not in target.outputs:
        raise YolotinyError(f"{target.name} cannot hold --outputs {kind}. Use {' or '.join(target.outputs)}.")
    if number_format not in target.number_formats:
        raise YolotinyError(
            f"{target.name} is not exported in {number_format}. Use {' or '.join(target.number_formats)}."
        )
    if number_format is not NumberFormat.FP32 and kind is not Outputs.HEADS:
        raise YolotinyError(
            f"Boxes would lose whole pixels in {number_format}, so it ends at the heads. Use --outputs heads."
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
    return ExportRequest(model.folded(), kind, number_format, batch, opset or _USUAL_OPSET)


def _gate(bundle: Bundle, validation: ImageSet, limits: Limits) -> AccuracyGate:
    """The baseline is the bundle as it stands, at its own size, whatever the export changes."""
    engine = Engine(bundle, EngineChoices(device="cpu", precision=str(FP32)))
    return AccuracyGate(
        Accuracy.measure(engine, validation.truth(engine)).outcomes, limits, bundle.path, validation.source
    )


def _attempts(target: Target, request: ExportRequest) -> list[ExportRequest]:
    """List what to try: int8 throughout, and then with the most sensitive layers, the first and the last, in float.

    Where the target prefers it, both are first tried with zero points of 0.
    """
    if request.number_format is not NumberFormat.INT8:
        return [request]
    network = request.model.network
    sensitive = tuple(block.name for block in (network.live_blocks[0], *network.head_blocks))
    symmetries = (True, False) if target.prefers_symmetric else (False,)
    return [replace(request, symmetric=one, in_float=blocks) for one in symmetries for blocks in ((), sensitive)]


def _accuracy(gate: AccuracyGate, scores: Scores, request: ExportRequest, validation: ImageSet) -> Measurement:
    found = gate.loss(scores).measurement("the bundle", validation.measured_by("fp32"))
    kept = f"; in float: {', '.join(request.in_float)}" if request.in_float else ""
    return replace(found, detail=found.detail + kept)


def _write_and_check(
    draft: Path, target: Target, request: ExportRequest, gated: tuple[AccuracyGate, ImageSet] | None, bundle: Bundle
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
    opened = open_bundle(bundle)
    model = opened.read_model()
    model = model if size is None else model.at_size(parse_size(size))
    request = _request(target, _at_usable_size(target, model), batch, opset, outputs, precision)
    request = replace(request, runners=_runners(target, runner))
    _require_packages(target)
    _EXPORT_FOLDER.require_place(out, opened.path, images, data, Path.cwd(), overwrite=overwrite)
    gated = None
    is_calibrated = request.number_format is NumberFormat.INT8
    if is_calibrated or images or data:
        fewest = FEWEST_IMAGES if is_calibrated else 1
        validation = ImageSet.read(model.spec.labels, data, images, split, f"An export in {precision}", fewest)
        if is_calibrated:
            calibration, validation = map(validation.part, divide(len(validation.samples)))
            request = replace(request, calibration=calibration.paths)
        gated = _gate(opened, validation.at_most().absolute(), limits), validation.at_most()
        if include_images:
            request = replace(request, included_images=validation.absolute().paths)
    with _EXPORT_FOLDER.writing(out, overwrite=overwrite) as draft:
        for attempt in _attempts(target, request):
            checks = _write_and_check(draft, target, attempt, gated, opened)
            if all(check.status is not Status.FAIL for check in checks):
                break
        checks = [replace(check, detail=check.detail.replace(str(draft), str(out))) for check in checks]
        advice = _advice(request, opened, is_gated=gated is not None)
        require_passed(checks, f"The export failed its checks, so {out} was left as it was.", advice)
        files = list(files_in(draft))
    if gated and include_images:
        log.info("%s holds a few images from %s, without their metadata.", Path(out, CHECK_FOLDER), gated[1].source)
    if is_calibrated and target.prefers_symmetric and not attempt.symmetric:
        log.warning("TensorRT will refuse this file: int8 kept its accuracy only with zero points other than 0.")
    return Exported(target.name, files, checks)

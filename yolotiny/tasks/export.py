"""Export a bundle for a device: search for the fastest accurate file, check it, and only then move it into place."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from yolotiny.arguments import checks_arguments
from yolotiny.bundle.bundle import Bundle, open_bundle
from yolotiny.bundle.names import EXPORT_RECORD, INT8_MODEL
from yolotiny.errors import CheckFailedError, YolotinyError, log, some
from yolotiny.exporting.targets.description import CHECK_FOLDER
from yolotiny.exporting.targets.export_folder import is_export, open_export
from yolotiny.exporting.targets.target import ExportRequest
from yolotiny.exporting.targets.trade_off import Candidate, TradeOff
from yolotiny.files.disk import PathLike, files_in
from yolotiny.files.outputs import FolderKind, Written
from yolotiny.measuring.image_sets import FEWEST_IMAGES, ImageSet
from yolotiny.measuring.remote import Remote
from yolotiny.network.model import GraphModel
from yolotiny.optimizing.export_plan import ExportPlan, Wishes, plan_export
from yolotiny.optimizing.export_search import ExportSearch, Speeds, fastest
from yolotiny.optimizing.recipes import Recipe
from yolotiny.optimizing.search import Trial
from yolotiny.predicting.opening import exact_engine
from yolotiny.results import Result, Table
from yolotiny.runtimes import machine
from yolotiny.runtimes.choices import FP32, NumberFormat
from yolotiny.runtimes.table import PACKAGES
from yolotiny.spec.partial_settings import SizeLike
from yolotiny.tasks.on_the_way import open_or_freeze
from yolotiny.verifying.accuracy_gate import Gate, Limits
from yolotiny.verifying.checks import Check, Status, checks_as_table, count_checks, require_passed, run_check
from yolotiny.verifying.export_writing import write_export


@dataclass(frozen=True, repr=False)
class Exported(Result):
    """The target's name, the files in the folder, the checks that they passed, and the candidates that were tried."""

    target: str
    files: list[str]
    checks: list[Check]
    candidates: list[Candidate] = field(default_factory=list)
    # How the candidates were measured.
    method: str = ""

    def _headline(self) -> str:
        return f"{len(self.files)} files for {self.target}. Checks: {count_checks(self.checks)}"

    def _table(self) -> Table:
        return checks_as_table(self.checks)


@dataclass(frozen=True)
class _Choice:
    """What is to be written, and what is known of it already."""

    bundle: Bundle
    request: ExportRequest
    accuracy: Check | None = None
    trade_off: TradeOff | None = None
    on_device: Check | None = None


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


def _without_images(bundle: Bundle, plan: ExportPlan, is_auto: bool) -> _Choice:
    """Take the model as it is, or as `optimize` has validated it in the same runtime."""
    precision = plan.precision or FP32
    if plan.precision is None and NumberFormat.FP32 not in plan.number_formats:
        precision = type(FP32)(plan.number_formats[0])
    number_format = precision.number_format
    quantized = None
    if number_format is NumberFormat.INT8 and is_auto and plan.target.takes_graphs and not plan.profile:
        from yolotiny.optimizing.quantization.recipe import stored_int8

        quantized = stored_int8(bundle.checked(INT8_MODEL), plan.request.model)
    is_unchecked = isinstance(plan.request.model, GraphModel) and number_format is not NumberFormat.FP32
    if (
        not quantized
        and (number_format in (NumberFormat.INT8, NumberFormat.BF16) or is_unchecked)
        and not (is_auto and number_format is NumberFormat.BF16)
    ):
        raise YolotinyError(
            f"An export in {number_format} needs images to validate on. Give --data, or unlabelled ones with --images."
        )
    if plan.profile:
        log.info("Without --data or --images nothing can be searched, so the model keeps its size, in %s.", precision)
    return _Choice(bundle, plan.request_for(Recipe(plan.request.model.spec.size, precision, quantized)))


def _accuracy(search: ExportSearch, trial: Trial) -> Check:
    found = trial.loss.measurement("the bundle", search.validation.measured_by("fp32"))
    in_float = trial.recipe.quantized.in_float if trial.recipe.quantized else ()
    kept = f"; in float: {some(in_float, 8)}" if in_float else ""
    return run_check("accuracy", lambda: replace(found, detail=found.detail + kept))


def _time_on_device(
    search: ExportSearch, finalists: Sequence[Trial], remote: Remote, scratch: Path
) -> tuple[Speeds, dict[Trial, str]]:
    """Return the speeds there of the finalists that pass their self-test, and each one's verdict."""
    folders = [scratch / f"finalist-{number}" for number in range(len(finalists))]
    for folder, trial in zip(folders, finalists, strict=True):
        folder.mkdir()
        request = replace(search.request_for(trial.recipe), runners=())
        accuracy = _accuracy(search, trial)
        checks = write_export(folder, search.bundle, search.plan.target, request, search.timed_paths, accuracy)
        require_passed(checks, "A candidate failed its checks, so nothing was written.", "Please report this.")
    log.info("Testing and timing %d candidates on %s.", len(folders), remote.host)
    results = dict(zip(finalists, remote.measure(folders, search.timed_paths), strict=True))
    speeds = {trial: one.images_per_second for trial, one in results.items() if one.images_per_second}
    faults = [f"{trial.recipe.precision}: {one.verdict}" for trial, one in results.items() if trial not in speeds]
    if not speeds:
        raise CheckFailedError("\n".join([f"No candidate passed on {remote.host}, so nothing was written.", *faults]))
    for fault in faults:
        log.warning("On %s, this candidate failed, and is left out. %s", remote.host, fault)
    return speeds, {trial: one.verdict for trial, one in results.items()}


def _method(search: ExportSearch, is_on_device: bool) -> str:
    profile = search.plan.profile
    timing = f"Times are from files to boxes on the exporting machine: {machine.describe()}."
    if is_on_device:
        timing += " Those that are marked are the device's own, and they decided."
    elif profile and not profile.is_like_this_machine:
        timing += (
            " They are not the device's, so the choice follows FLOPs and the number formats that it is known to run."
        )
    return (
        f"AP50 is by {search.validation.measured_by('fp32')}. The drop is what is expected on other images, against "
        f"the original, with its 95% interval; {search.trials[0].loss.limits.ap50:g} is allowed. {timing}"
    )


def _choose(search: ExportSearch, earlier: Sequence[Candidate], remote: Remote | None, scratch: Path) -> _Choice:
    search.run()
    finalists = search.finalists()
    speeds = search.speeds(finalists)
    profile = search.plan.profile
    there: Speeds = {}
    on_device = None
    if remote and finalists[0].loss.passed:
        there, verdicts = _time_on_device(search, finalists, remote, scratch)
        chosen = fastest(list(there), there, by_time=True)
        values = {"images_per_second": there[chosen]}
        on_device = Check("device", Status.PASS, f"on {remote.host}, {verdicts[chosen]}", values)
    else:
        chosen = fastest(finalists, speeds, by_time=profile is None or profile.is_like_this_machine)
    if profile is None and chosen.number_format is NumberFormat.INT8 and speeds[chosen] < speeds[search.trials[0]]:
        log.warning("Here int8 runs slower than fp32. --for takes the faster of the two.")
    candidates = [
        search.candidate(trial, there.get(trial, speeds[trial]), on_device=trial in there, chosen=trial is chosen)
        for trial in search.trials
    ]
    trade_off = TradeOff([*earlier, *candidates], _method(search, bool(there)))
    return _Choice(search.bundle, search.request_for(chosen.recipe), _accuracy(search, chosen), trade_off, on_device)


def _pruned(bundle: Bundle, images: ImageSet, limits: Limits, minutes: float, out: Path) -> Bundle | None:
    # Pruning needs modules that other exports do without.
    from yolotiny.optimizing.pruning.pruner import image_sets
    from yolotiny.tasks.slim import write_slimmed

    try:
        write_slimmed(bundle, image_sets(images), limits, minutes, out)
    except CheckFailedError as error:
        log.warning("%s The search goes on without pruning.", str(error).replace(", so nothing was written", ""))
        return None
    return open_bundle(out)


def _searched(
    bundle: Bundle,
    plan: ExportPlan,
    wishes: Wishes,
    images: ImageSet,
    limits: Limits,
    minutes: float | None,
    remote: Remote | None,
    scratch: Path,
) -> _Choice:
    scored = images.at_most().absolute()
    # The original is the bundle as it stands, at its own size, whatever the export changes.
    gate = Gate.on(exact_engine(bundle), scored, limits, bundle.name)
    search = ExportSearch(bundle, plan, scored, [gate], scratch / "whole")
    slimmed = None if minutes is None else _pruned(bundle, images, limits, minutes, scratch / "slimmed")
    if slimmed is None:
        return _choose(search, [], remote, scratch)
    original = search.attempt(Recipe(search.model.spec.size))
    rest = Limits.after(slimmed.manifest.slimmed, limits.ap50, limits.given_ap_drop)
    gates = [Gate.on(exact_engine(slimmed), scored, rest, bundle.name), *([gate] if images.labelled else [])]
    on_slimmed = ExportSearch(slimmed, plan_export(slimmed, wishes), scored, gates, scratch / "pruned")
    return _choose(on_slimmed, [search.candidate(original, original.images_per_second)], remote, scratch)


def _advice(request: ExportRequest, bundle: Bundle, is_gated: bool) -> str:
    if not is_gated:
        return "Try another target, and please report this."
    cures = ["another --size"] if request.model.spec.size != bundle.spec.size else []
    cures += ["a wider --number-format"] if request.number_format is not NumberFormat.FP32 else []
    return f"Use {' or '.join([*cures, 'a larger --max-drop or --max-ap-drop'])}."


@checks_arguments
def export_model(
    bundle: PathLike,
    to: str | None = None,
    out: PathLike | None = None,
    *,
    for_device: str | None = None,
    size: SizeLike | None = None,
    batch: int = 1,
    opset: int | None = None,
    outputs: str | None = None,
    precision: str | None = None,
    images: PathLike | None = None,
    data: PathLike | None = None,
    split: str | None = None,
    max_drop: float | None = None,
    max_ap_drop: float | None = None,
    minutes: float | None = None,
    seed: int = 0,
    on: str | None = None,
    on_python: str = "python3",
    runner: str | Sequence[str] = (),
    include_images: bool = False,
    overwrite: bool = False,
) -> Exported:
    """Write a verified export folder at `out`: the fastest accurate one `for_device`, or one for the runtime `to`.

    If a check fails, it raises YolotinyError and leaves `out` as it was.
    The arguments are the flags of `yolotiny export`.
    """
    if out is None:
        raise YolotinyError("export_model() has no folder to write. Give `out`.")
    has_images = images is not None or data is not None
    for flag, is_given in {"--include-images": include_images, "--minutes": minutes is not None, "--on": on}.items():
        if is_given not in (None, False) and not has_images:
            raise YolotinyError(f"{flag} has no images to work on. Add --images or --data, or leave it out.")
    opened = open_or_freeze(bundle)
    limits = Limits.after(opened.manifest.slimmed, max_drop, max_ap_drop)
    limits.require_room(opened.name)
    wishes = Wishes(to, for_device, size, batch, opset, outputs, precision, runner)
    plan = plan_export(opened, wishes)
    _EXPORT_FOLDER.require_place(out, opened.name, images, data, Path.cwd(), overwrite=overwrite)
    remote = None if on is None else Remote(on, on_python)
    if remote:
        remote.require(PACKAGES[plan.target.runtimes[0]])
    compared_on: list[Path] = []
    with tempfile.TemporaryDirectory(prefix="yolotiny-") as scratch:
        if has_images:
            fewest = FEWEST_IMAGES if NumberFormat.INT8 in plan.number_formats or minutes is not None else 1
            given = ImageSet.read(opened.spec.labels, data, images, split, "An export", fewest, seed)
            choice = _searched(opened, plan, wishes, given, limits, minutes, remote, Path(scratch))
            compared_on = given.absolute().paths
        else:
            choice = _without_images(opened, plan, is_auto=str(precision).strip().lower() == "auto")
        request = replace(choice.request, included_images=compared_on if include_images else ())
        subject = f"The export failed its checks, so {out} was left as it was."
        advice = _advice(request, opened, is_gated=has_images)
        require_passed([choice.accuracy] if choice.accuracy else [], subject, advice)
        with _EXPORT_FOLDER.writing(out, overwrite=overwrite) as draft:
            checks = write_export(
                draft, choice.bundle, plan.target, request, compared_on, choice.accuracy, choice.trade_off
            )
            checks = [replace(check, detail=check.detail.replace(str(draft), str(out))) for check in checks]
            require_passed(checks, subject, advice)
            files = list(files_in(draft))
    if include_images:
        log.info("%s holds a few images from %s, without their metadata.", Path(out, CHECK_FOLDER), data or images)
    checks += [choice.on_device] if choice.on_device else []
    if choice.trade_off is None:
        return Exported(plan.target.name, files, checks)
    return Exported(plan.target.name, files, checks, list(choice.trade_off.candidates), choice.trade_off.method)

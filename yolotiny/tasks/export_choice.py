"""Choose what an export is to hold: by a search on the user's images, or without any."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from yolotiny.bundle.bundle import Bundle, open_bundle
from yolotiny.bundle.names import INT8_MODEL
from yolotiny.errors import CheckFailedError, YolotinyError, log, some
from yolotiny.exporting.targets.target import ExportRequest
from yolotiny.exporting.targets.trade_off import Candidate, TradeOff
from yolotiny.measuring.image_sets import ImageSet
from yolotiny.measuring.remote import Remote
from yolotiny.measuring.timing import sample_images
from yolotiny.network.model import Model
from yolotiny.optimizing.export_outputs import is_newly_letterboxed
from yolotiny.optimizing.export_plan import ExportPlan, Wishes, plan_export
from yolotiny.optimizing.export_search import ExportSearch, Speeds, fastest, keeps_pace, opener_of
from yolotiny.optimizing.recipes import Recipe
from yolotiny.optimizing.search import Trial
from yolotiny.predicting.opening import exact_engine
from yolotiny.runtimes import machine
from yolotiny.runtimes.choices import NumberFormat, Precision
from yolotiny.verifying.accuracy_gate import Gate, Limits
from yolotiny.verifying.checks import Check, Status, require_passed, run_check
from yolotiny.verifying.export_writing import write_export
from yolotiny.verifying.stress_gate import StressGate


@dataclass(frozen=True)
class Choice:
    """What is to be written, and what is known of it already."""

    bundle: Bundle
    request: ExportRequest
    accuracy: Check | None = None
    trade_off: TradeOff | None = None
    on_device: Check | None = None


def without_images(bundle: Bundle, plan: ExportPlan, scratch: Path) -> Choice:
    """Take the model as it is, or as `optimize` has validated it in the same runtime."""
    formats = plan.number_formats
    precision = plan.precision or Precision(NumberFormat.FP32 if NumberFormat.FP32 in formats else formats[0])
    model = plan.request.model
    # Only on a network's heads can fp16 be checked without images.
    needs_none = (NumberFormat.FP32, NumberFormat.FP16) if isinstance(model, Model) else (NumberFormat.FP32,)
    is_validated = plan.follows_optimize and plan.target.takes_graphs and not is_newly_letterboxed(bundle, plan.request)
    if precision.number_format not in needs_none and not is_validated:
        raise YolotinyError(
            f"An export in {precision.number_format} needs images to validate on. "
            "Give --data, or unlabelled ones with --images."
        )
    quantized = None
    if precision.number_format is NumberFormat.INT8:
        from yolotiny.optimizing.quantization.recipe import stored_int8

        quantized = stored_int8(bundle.checked(INT8_MODEL), model)
    if plan.profile:
        log.info("Without --data or --images nothing can be searched, so the model keeps its size, in %s.", precision)
    recipe = Recipe(model.spec.size, precision, quantized)
    request = plan.request_for(recipe)
    if plan.weighs_layout:
        kept = plan.request_for(replace(recipe, keeps_layout=True))
        openers = opener_of(plan.target, kept, scratch / "kept"), opener_of(plan.target, request, scratch / "tuned")
        request = kept if keeps_pace(*openers, sample_images(None)) else request
    if is_newly_letterboxed(bundle, request):
        log.warning(
            "This model was trained on stretched images, and code for Ultralytics' layout letterboxes them. That can "
            "cost much on images that are not square. With --data or --images it is measured, and larger inputs "
            "are tried."
        )
    return Choice(bundle, request)


def _accuracy(search: ExportSearch, trial: Trial) -> Check:
    found = trial.loss.measurement("the bundle", search.validation.measured_by("fp32"))
    in_float = trial.recipe.quantized.in_float if trial.recipe.quantized else ()
    kept = f"; in float: {some(in_float, 8)}" if in_float else ""
    found = replace(found, detail=found.detail + kept)
    if search.calibration:
        # This is the figure that other software will show on the same data.
        detail = f"{found.detail}. On all the images, those for calibration too, AP50 is {trial.ap50_on_all_images:.4f}"
        found = replace(found, detail=detail, values={**found.values, "ap50_on_all_images": trial.ap50_on_all_images})
    return run_check("accuracy", lambda: found)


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
    interval = "the 95% interval of the steps after pruning" if search.bundle.manifest.slimmed else "its 95% interval"
    return (
        f"AP50 is by {search.validation.measured_by('fp32')}. The drop is what is expected on other images, against "
        f"the original, with {interval}; {search.trials[0].loss.limits.ap50:g} is allowed. {timing}"
    )


def _choose(search: ExportSearch, earlier: Sequence[Candidate], remote: Remote | None, scratch: Path) -> Choice:
    search.run()
    finalists = search.finalists()
    speeds = search.speeds(finalists)
    profile = search.plan.profile
    by_time = profile is None or profile.is_like_this_machine
    if search.plan.weighs_layout and finalists[0].loss.passed:
        leader = fastest(finalists, speeds, by_time=by_time)
        kept = search.in_own_layout(leader)
        speeds = {trial: trial.images_per_second for trial in search.trials} | speeds
        finalists = finalists if kept is leader else [kept]
    there: Speeds = {}
    on_device = None
    if remote and finalists[0].loss.passed:
        there, verdicts = _time_on_device(search, finalists, remote, scratch)
        chosen = fastest(list(there), there, by_time=True)
        values = {"images_per_second": there[chosen]}
        on_device = Check("device", Status.PASS, f"on {remote.host}, {verdicts[chosen]}", values)
    else:
        chosen = fastest(finalists, speeds, by_time=by_time)
    if profile is None and chosen.number_format is NumberFormat.INT8 and speeds[chosen] < speeds[search.trials[0]]:
        log.warning("Here int8 runs slower than fp32. --for takes the faster of the two.")
    candidates = [
        search.candidate(trial, there.get(trial, speeds[trial]), on_device=trial in there, chosen=trial is chosen)
        for trial in search.trials
    ]
    trade_off = TradeOff([*earlier, *candidates], _method(search, bool(there)))
    return Choice(search.bundle, search.request_for(chosen.recipe), _accuracy(search, chosen), trade_off, on_device)


def _pruned(bundle: Bundle, images: ImageSet, limits: Limits, minutes: float, out: Path) -> StressGate | None:
    """Write a pruned bundle, and return the gate that its exports must pass too. None if nothing can be pruned."""
    # Pruning needs modules that other exports do without.
    from yolotiny.optimizing.pruning.pruner import prune
    from yolotiny.tasks.slim import write_slimmed

    try:
        pruned = prune(bundle.read_model("Pruning"), images, None, limits, minutes, bundle.name)
        write_slimmed(bundle, pruned, out)
    except CheckFailedError as error:
        log.warning("%s The search goes on without pruning.", str(error).replace(", so nothing was written", ""))
        return None
    return pruned.stress


def searched(
    bundle: Bundle,
    plan: ExportPlan,
    wishes: Wishes,
    images: ImageSet,
    limits: Limits,
    minutes: float | None,
    remote: Remote | None,
    scratch: Path,
) -> Choice:
    """Search the plan's recipes, after pruning if there are `minutes`, and choose the fastest that is accurate."""
    scored = images.at_most().absolute()
    # The original is the bundle as it stands, at its own size, whatever the export changes.
    gate_on = partial(Gate.on, images=scored, name=bundle.name, as_used=plan.request.is_ultralytics)
    gate = gate_on(exact_engine(bundle), limits=limits)
    search = ExportSearch(bundle, plan, scored, [gate], scratch / "whole")
    stress = None if minutes is None else _pruned(bundle, images, limits, minutes, scratch / "slimmed")
    if stress is None:
        return _choose(search, [], remote, scratch)
    slimmed = open_bundle(scratch / "slimmed")
    original = search.attempt(Recipe(search.model.spec.size))
    rest = Limits.after(slimmed.manifest.slimmed, limits.ap50, limits.given_ap_drop)
    gates = [gate_on(exact_engine(slimmed), limits=rest), *([gate] if images.labelled else [])]
    on_slimmed = ExportSearch(slimmed, plan_export(slimmed, wishes), scored, gates, scratch / "pruned", stress)
    return _choose(on_slimmed, [search.candidate(original, original.images_per_second)], remote, scratch)

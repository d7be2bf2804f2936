"""The deployment gate."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from yolotiny.backends.plans import parse_device
from yolotiny.bundle.bundle import Bundle, NotABundleError, open_bundle, require_manifest
from yolotiny.bundle.variants import BackendName, NumberFormat
from yolotiny.datasets.reading import read_dataset
from yolotiny.errors import DamagedBundleError, UnavailableError, YolotinyError, fraction
from yolotiny.formats.kinds import locate
from yolotiny.importing.scanning import holds_graph, scan
from yolotiny.importing.values import not_finite
from yolotiny.predicting.engine import Engine, EngineChoices
from yolotiny.support.extras import require_installed
from yolotiny.support.files import PathLike
from yolotiny.verifying.audit.auditing import audit_check
from yolotiny.verifying.bundle_checks import BundleChecks, check_stored_bundle
from yolotiny.verifying.checks import Check, Status, Test, require_passed, require_that, run_check
from yolotiny.verifying.gate_checks import Gates
from yolotiny.verifying.reports import Verdict

# How much one class may lose against a baseline, unless the user says. A class has fewer boxes, and so more noise.
_USUAL_CLASS_DROP = 0.1


def _foreign_checks(source: PathLike, required: Sequence[BackendName], gpus: tuple[int, ...]) -> list[Check]:
    """Check a Paddle inference model from elsewhere, which has only its own graph to be held to."""
    checkpoint = scan(source)

    def sizes() -> str:
        require_that(not checkpoint.problems, " ".join(checkpoint.problems[:5]))
        return f"{len(checkpoint.tensors)} parameters have the types, shapes and sizes in the graph"

    def values() -> str:
        if not checkpoint.tensors:
            raise UnavailableError("no tensor could be read")
        problems = not_finite({str(tensor.name): tensor.array for tensor in checkpoint.tensors}, checkpoint.path)
        require_that(not problems, " ".join(problems))
        return "all finite"

    unproven = "it has no hashes or reference outputs; sizes alone miss exchanged tensors. Freeze it for those"
    checks = [run_check("byte sizes", sizes), run_check("values", values), Check("outputs", Status.SKIP, unproven)]
    checks += [Check(f"outputs {name}", Status.FAIL, f"{name} is required, but {unproven}") for name in required]
    if gpus:
        checks.append(Check("device", Status.FAIL, f"no backend ran on cuda:{gpus[0]}"))
    return checks


def _candidate_checks(bundle: Bundle, candidate: PathLike, gates: Gates, max_drop: float) -> list[Check]:

    from yolotiny.verifying.candidates.candidate_checks import check_candidate

    samples = gates.dataset.matched(bundle.settings.labels).samples if gates.dataset else ()
    return check_candidate(bundle, Path(candidate), samples, max_drop)


def verify(
    bundle: PathLike,
    *,
    weights: PathLike | None = None,
    data: PathLike | None = None,
    images: PathLike | None = None,
    split: str | None = None,
    min_ap50: float | None = None,
    baseline: PathLike | None = None,
    max_drop: float = 0.01,
    max_size_mb: float | None = None,
    max_latency_ms: float | None = None,
    device: str | int = "cpu",
    require: Sequence[str] = (),
    min_recall: float | None = None,
    min_precision: float | None = None,
    max_class_drop: float | None = None,
    candidate: PathLike | None = None,
) -> Verdict:
    """Check a bundle, and return the verdict. Damage is a failed check; only unusable arguments raise.

    The arguments are the flags of `yolotiny verify`.
    """
    entries = [require] if isinstance(require, str) else require
    required = [BackendName.parse("--require", name) for entry in entries for name in entry.split(",")]
    gpus = parse_device(device) or ()
    limits = {
        "--min-ap50": min_ap50,
        "--min-recall": min_recall,
        "--min-precision": min_precision,
        "--max-class-drop": max_class_drop,
    }
    for flag, limit in limits.items():
        if limit is not None and data is None:
            raise YolotinyError(f"{flag} needs labelled pictures to measure on. Add --data.")
        fraction(flag, limit or 0)
    fraction("--max-drop", max_drop)
    if max_class_drop is not None and baseline is None:
        raise YolotinyError("--max-class-drop needs a bundle to compare with. Add --baseline.")
    try:
        require_manifest(bundle)
        opened = open_bundle(bundle)
    except DamagedBundleError as error:
        return Verdict(str(bundle), [Check("manifest", Status.FAIL, str(error))])
    except NotABundleError:
        needs_bundle = (weights, data, baseline, max_size_mb, max_latency_ms, candidate)
        if not holds_graph(locate(bundle)) or any(value is not None for value in needs_bundle):
            raise
        return Verdict(str(bundle), _foreign_checks(bundle, required, gpus))

    gates = Gates(opened, None if data is None else read_dataset(data, images, split), device)
    if gates.dataset is not None:
        require_installed("faster_coco_eval", "Measuring accuracy")
    asked: dict[str, Test] = {}
    if weights is not None:
        locate(weights)
        asked["source"] = partial(gates.source, weights)
    if min_ap50 is not None:
        asked["accuracy"] = partial(gates.accuracy, min_ap50)
    if min_recall is not None:
        asked["recall"] = partial(gates.recall, min_recall)
    if min_precision is not None:
        asked["precision"] = partial(gates.precision, min_precision)
    if baseline is not None:
        class_drop = max(_USUAL_CLASS_DROP, max_drop) if max_class_drop is None else max_class_drop
        asked["baseline"] = partial(gates.baseline, open_bundle(baseline).require_sealed(), max_drop, class_drop)
    if max_size_mb is not None:
        asked["size"] = partial(gates.size, max_size_mb)
    if max_latency_ms is not None:
        asked["latency"] = partial(gates.latency, max_latency_ms)

    checks = check_stored_bundle(opened, gpus, required)
    if opened.manifest.audit:
        checks.append(audit_check(opened.manifest.audit))
    for name, test in asked.items():
        # A gate that was asked for and could not be run must not let the bundle through.
        check = run_check(name, test)
        checks.append(replace(check, status=Status.FAIL) if check.status is Status.SKIP else check)
    if data is not None and min_ap50 is None:
        checks.append(run_check("accuracy", gates.ungated_accuracy))
    if candidate is not None:
        checks += _candidate_checks(opened, candidate, gates, max_drop)
    return Verdict(str(bundle), checks)


def require_verified(bundle: PathLike, action: str) -> None:
    """Refuse to go on with a bundle that fails `verify`."""
    open_bundle(bundle)
    subject = f"{bundle} fails verification, so it is not {action}."
    require_passed(verify(bundle).checks, subject, "Run `yolotiny verify` for all checks.")


def verified_engine(bundle: PathLike, choices: EngineChoices) -> Engine:
    """Open a bundle for serving, once every file's hash is right and the chosen backend gives the reference.

    Loading the other backends too would cost a small machine seconds, and hundreds of megabytes.
    """
    subject = f"{bundle} fails verification, so it is not served."
    advice = "Run `yolotiny verify` for all checks."
    require_manifest(bundle)
    runner = BundleChecks(open_bundle(bundle))
    runner.check_hashes()
    require_passed(runner.checks, subject, advice)
    engine = Engine(runner.bundle, choices)
    # A lower precision was already held to the reference when it was chosen.
    if engine.plan.number_format is NumberFormat.FP32:
        runner.check_opened(engine.plan, engine.backends[0])
    require_passed(runner.checks, subject, advice)
    return engine

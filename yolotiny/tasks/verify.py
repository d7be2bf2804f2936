"""The deployment gate."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from yolotiny.arguments import checks_arguments
from yolotiny.bundle.bundle import Bundle, NotABundleError, is_export, open_bundle, require_manifest
from yolotiny.datasets.dataset import Dataset
from yolotiny.errors import DamagedBundleError, UnavailableError, YolotinyError, choose
from yolotiny.exporting.targets.export_folder import open_export
from yolotiny.files.disk import PathLike
from yolotiny.formats.kinds import locate
from yolotiny.importing.scanning import holds_graph, scan
from yolotiny.importing.values import not_finite
from yolotiny.measuring.detectors import ModelDetector, holds_detections, open_detector, read_validation_set
from yolotiny.measuring.image_sets import ImageSet
from yolotiny.predicting.engine import Engine
from yolotiny.predicting.opening import EngineChoices, open_engine
from yolotiny.runtimes.choices import BACKENDS, CPU, Device, NumberFormat, Runtime, parse_device
from yolotiny.verifying.accuracy_gate import Limits
from yolotiny.verifying.bundle_checks import BundleChecks
from yolotiny.verifying.checks import Check, CheckRunner, Status, Test, require_passed, require_that, run_check
from yolotiny.verifying.detector_checks import AccuracyChecks, Floors, check_detector, export_files, same_as_baseline
from yolotiny.verifying.gate_checks import Gates
from yolotiny.verifying.reports import Verdict

_MOST_UNLABELLED = 500


def _foreign_checks(source: PathLike, required: Sequence[Runtime], device: Device) -> list[Check]:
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

    reason = "it has no hashes or reference outputs, so exchanged tensors would go unseen. Freeze it first"
    checks = [run_check("byte sizes", sizes), run_check("values", values), Check("outputs", Status.SKIP, reason)]
    checks += [Check(f"outputs {name}", Status.FAIL, f"{name} is required, but {reason}") for name in required]
    if device.is_gpu:
        checks.append(Check("device", Status.FAIL, f"no backend ran on {device}"))
    return checks


def _check_drop_flags(limits: Limits, can_measure: bool, can_compare: bool) -> None:
    """Refuse a limit that nothing would be held to."""
    for flag, limit in {"--max-ap-drop": limits.given_ap_drop, "--max-class-drop": limits.given_class_drop}.items():
        if limit is not None and not can_measure:
            raise YolotinyError(f"{flag} needs labelled images to measure on. Add --data.")
        if limit is not None and not can_compare:
            raise YolotinyError(f"{flag} needs something to compare with. Add --baseline or --candidate.")


def _run_asked(tests: Mapping[str, Test]) -> list[Check]:
    runner = CheckRunner()
    for name, test in tests.items():
        runner.run_or_fail(name, test)
    return runner.checks


def _candidate_images(bundle: Bundle, dataset: Dataset | None, images: PathLike | None) -> ImageSet | None:
    if dataset:
        return ImageSet(dataset.source, dataset.matched(bundle.spec.labels).samples, labelled=True)
    if images is None:
        return None
    return ImageSet.read(bundle.spec.labels, None, images, None, "--candidate", fewest=1).at_most(_MOST_UNLABELLED)


@checks_arguments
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
    require: str | Sequence[str] = (),
    min_recall: float | None = None,
    min_precision: float | None = None,
    max_class_drop: float | None = None,
    candidate: PathLike | None = None,
    min_ap: float | None = None,
    min_class_recall: float | None = None,
    max_ap_drop: float | None = None,
) -> Verdict:
    """Check a bundle, and return the verdict. Damage is a failed check; only unusable arguments raise.

    With `data`, an export folder or stored detections can be held to the limits on accuracy too. The arguments are the
    flags of `yolotiny verify`.
    """
    required = [Runtime(choose("--require", name, BACKENDS)) for name in Runtime.parse_all("--require", require)]
    checked_on = parse_device(device) or CPU
    floors = Floors(min_ap50, min_ap, min_recall, min_class_recall, min_precision)
    floors.check_flags(has_data=data is not None)
    limits = Limits.of(max_drop, max_ap_drop, max_class_drop)
    can_measure = data is not None or (images is not None and candidate is not None)
    _check_drop_flags(limits, can_measure, can_compare=baseline is not None or candidate is not None)
    choices = EngineChoices(device=device)
    old = None if baseline is None else open_detector(baseline, choices, only_for_bundles=True)
    asks_for_bundle = any(value is not None for value in (weights, max_size_mb, max_latency_ms, candidate))
    is_other_detector = is_export(bundle) or holds_detections(bundle)
    if is_other_detector and data is None and not holds_graph(locate(bundle)):
        raise YolotinyError(
            f"{bundle} is not a bundle. Add --data to check its accuracy, "
            "or give an export as its bundle's --candidate."
        )
    if is_other_detector and data is not None:
        if asks_for_bundle or required:
            raise YolotinyError(
                f"{bundle} is not a bundle, so only its accuracy can be checked. Leave out the other checks."
            )
        other = open_detector(bundle, choices)
        on_data = AccuracyChecks(other, read_validation_set(data, images, split, other, old or other))
        checks = check_detector(other) + _run_asked(on_data.tests(floors, old, limits))
        return Verdict(str(bundle), checks + ([on_data.without_a_floor()] if min_ap50 is None else []))
    try:
        require_manifest(bundle)
        opened = open_bundle(bundle)
    except DamagedBundleError as error:
        return Verdict(str(bundle), [Check("manifest", Status.FAIL, str(error))])
    except NotABundleError:
        if not holds_graph(locate(bundle)) or asks_for_bundle or data is not None or old:
            raise
        return Verdict(str(bundle), _foreign_checks(bundle, required, checked_on))

    detector = ModelDetector(opened, choices)
    dataset = None if data is None else read_validation_set(data, images, split, detector)
    gates = Gates(opened, dataset, device)
    accuracy = AccuracyChecks(detector, dataset) if dataset else None
    asked: dict[str, Test] = {}
    if weights is not None:
        locate(weights)
        asked["source"] = partial(gates.source, weights)
    if accuracy:
        asked |= accuracy.tests(floors, old, limits)
    elif old:
        asked["baseline"] = partial(same_as_baseline, opened, old)
    if max_size_mb is not None:
        asked["size"] = partial(gates.size, max_size_mb)
    if max_latency_ms is not None:
        asked["latency"] = partial(gates.latency, max_latency_ms)
    candidate_images = None if candidate is None else _candidate_images(opened, dataset, images)

    checks = check_detector(detector, checked_on, required) + _run_asked(asked)
    if accuracy and min_ap50 is None:
        checks.append(accuracy.without_a_floor())
    if candidate is not None:
        from yolotiny.verifying.candidates.candidate_checks import check_candidate

        checks += check_candidate(opened, Path(candidate), candidate_images, limits)
    return Verdict(str(bundle), checks)


def require_verified(bundle: PathLike, action: str) -> None:
    """Refuse to go on with a bundle that fails `verify`."""
    model = open_export(bundle) if is_export(bundle) else open_bundle(bundle)
    subject = f"{bundle} fails verification, so it is not {action}."
    checks = verify(bundle).checks if isinstance(model, Bundle) else [run_check("files", partial(export_files, model))]
    require_passed(checks, subject, "Run `yolotiny verify` for all checks.")


def verified_engine(bundle: PathLike, choices: EngineChoices) -> Engine:
    """Open a model for serving, once every file's hash is right and a bundle's backend gives the reference.

    Loading the other backends too would cost a small machine seconds, and hundreds of megabytes.
    """
    subject = f"{bundle} fails verification, so it is not served."
    advice = "Run `yolotiny verify` for all checks."
    if is_export(bundle):
        require_verified(bundle, "served")
        return open_engine(open_export(bundle), choices)
    require_manifest(bundle)
    runner = BundleChecks(open_bundle(bundle))
    runner.check_hashes()
    require_passed(runner.checks, subject, advice)
    engine = open_engine(runner.bundle, choices)
    # A reduced number format was already held to the reference when it was chosen.
    if engine.plan.number_format is NumberFormat.FP32:
        runner.check_opened(engine.plan, engine.sessions[0])
    require_passed(runner.checks, subject, advice)
    return engine

"""The deployment gate."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from yolotiny.backends.selection import BACKENDS, parse_device
from yolotiny.bundle.bundle import RESTORE, NotABundleError, open_bundle
from yolotiny.bundle.manifest import REFERENCE
from yolotiny.datasets.reading import read_dataset
from yolotiny.errors import DamagedBundleError, YolotinyError, choose, fraction
from yolotiny.importing.scanning import MANIFEST, holds_graph, locate, scan
from yolotiny.importing.values import not_finite
from yolotiny.proving.check import Check, require_passed, run_check
from yolotiny.proving.gates import Gates
from yolotiny.proving.integrity import Integrity
from yolotiny.proving.verdict import Verdict
from yolotiny.support.extras import require as require_package
from yolotiny.support.files import PathLike


def _foreign_checks(source: PathLike) -> list[Check]:
    """A Paddle inference model from elsewhere has only its own graph to be held to."""
    checkpoint = scan(source)
    sizes = Check(
        "byte sizes", "pass", f"{len(checkpoint.tensors)} parameters have the types, shapes and sizes in the graph"
    )
    bad = not_finite({str(tensor.name): tensor.array for tensor in checkpoint.tensors}, checkpoint.path)
    values = Check("values", "fail", bad[0]) if bad else Check("values", "pass", "all finite")
    return [
        replace(sizes, status="fail", detail=" ".join(checkpoint.problems[:5])) if checkpoint.problems else sizes,
        values if checkpoint.tensors else Check("values", "skip", "no tensor could be read"),
        Check(
            "outputs",
            "skip",
            "it has no hashes or reference outputs; sizes alone miss exchanged tensors. Freeze it for those",
        ),
    ]


def _with_required(checks: list[Check], required: Sequence[str], gpus: tuple[int, ...]) -> list[Check]:
    def failed(check: Check, name: str) -> Check:
        return replace(check, status="fail", detail=f"{name} is required, but was skipped: {check.detail}")

    for name in required:
        own = [check for check in checks if check.name.split()[:2] == ["outputs", name]]
        checks = [failed(check, name) if check in own and check.status == "skip" else check for check in checks]
        if not own:
            checks.append(failed(Check(f"outputs {name}", "skip", "it cannot run this model on this device"), name))
    on_card = [check for check in checks if check.name.startswith("outputs") and "cuda:" in check.name]
    if gpus and all(check.status == "skip" for check in on_card):
        checks.append(Check("device", "fail", f"no backend ran on cuda:{gpus[0]}"))
    return checks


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
) -> Verdict:
    """Check a bundle, and return the verdict. Damage is a failed check; only unusable arguments raise.

    The arguments are the flags of `yolotiny verify`.
    """
    entries = [require] if isinstance(require, str) else require
    required = [choose("--require", name, BACKENDS) for entry in entries for name in entry.split(",")]
    gpus = parse_device(device) or ()
    if min_ap50 is not None and data is None:
        raise YolotinyError("--min-ap50 needs labelled pictures to measure on. Add --data.")
    subject = str(bundle)
    path = locate(bundle)
    if (path / REFERENCE).exists() and not (path / MANIFEST).exists():
        return Verdict(subject, [Check("manifest", "fail", f"{path / MANIFEST} is missing. {RESTORE}")])
    try:
        opened = open_bundle(bundle)
    except DamagedBundleError as error:
        return Verdict(subject, [Check("manifest", "fail", str(error))])
    except NotABundleError:
        if not holds_graph(path) or any(x is not None for x in (weights, data, baseline, max_size_mb, max_latency_ms)):
            raise
        return Verdict(subject, _with_required(_foreign_checks(bundle), required, gpus))
    gates = Gates(opened, None if data is None else read_dataset(data, images, split), device)
    if gates.dataset is not None:
        require_package("faster_coco_eval", "Measuring accuracy")
    asked: dict[str, Callable[[], str]] = {}
    if weights is not None:
        locate(weights)
        asked["source"] = partial(gates.source, weights)
    if min_ap50 is not None:
        asked["accuracy"] = partial(gates.accuracy, fraction("--min-ap50", min_ap50))
    if baseline is not None:
        asked["baseline"] = partial(
            gates.baseline, open_bundle(baseline).require_sealed(), fraction("--max-drop", max_drop)
        )
    if max_size_mb is not None:
        asked["size"] = partial(gates.size, max_size_mb)
    if max_latency_ms is not None:
        asked["latency"] = partial(gates.latency, max_latency_ms)
    checks = _with_required(Integrity(opened).checks(gpus), required, gpus)
    checks += [run_check(name, test) for name, test in asked.items()]
    if data is not None and min_ap50 is None:
        measured = run_check("accuracy", lambda: f"AP50 is {gates.ap50:.4f}, but no --min-ap50 was given to hold it to")
        checks.append(replace(measured, status="skip") if measured.status == "pass" else measured)
    return Verdict(subject, checks)


def require_verified(bundle: PathLike, action: str) -> None:
    open_bundle(bundle)
    require_passed(
        verify(bundle).checks,
        f"{bundle} fails verification, so it is not {action}.",
        "Run `yolotiny verify` for all checks.",
    )

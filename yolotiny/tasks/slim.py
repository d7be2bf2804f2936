"""Slim a bundle's model: find the fastest narrowing within the allowed drop, and write it as a new bundle."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from yolotiny.bundle.bundle import open_bundle
from yolotiny.bundle.manifest import Manifest, Slimmed
from yolotiny.bundle.writing import require_bundle_place
from yolotiny.errors import CheckFailedError, YolotinyError, log, some
from yolotiny.exporting.model_formats import formats_of
from yolotiny.measuring.image_sets import ImageSet
from yolotiny.model.settings import Model
from yolotiny.slimming.refitting import with_true_statistics
from yolotiny.slimming.running import best_times
from yolotiny.slimming.search import Search, fitted_pixels
from yolotiny.slimming.validation import PrunedModel, Validator
from yolotiny.support.extras import require_installed
from yolotiny.support.files import PathLike, protect_inputs
from yolotiny.tasks.freeze import write_bundle
from yolotiny.verifying.accuracy_gate import Limits
from yolotiny.verifying.checks import Check

_MOST_MINUTES = 24 * 60
_HELD_OUT_SHARE = 0.25
_MOST_HELD_OUT = 500
# Of the passing candidates, this many with the fewest FLOPs are timed.
_TIMED = 3


@dataclass(frozen=True)
class SlimResult:
    """What slimming saved and cost. `uncertainty` is two standard errors of the drop in AP50."""

    flops_before: int
    flops_after: int
    ap50_before: float
    ap50_after: float
    uncertainty: float
    judged_by: str
    size: tuple[int, int]
    # The original network's measured time over the new one's.
    speedup: float
    checks: list[Check]


def _fitted_and_judged(
    model: Model, data: PathLike | None, images: PathLike | None, split: str | None, val_split: str | None
) -> tuple[ImageSet, ImageSet]:
    """Read the pictures, as two sets that share none."""
    if data is None and (split or val_split):
        raise YolotinyError("--split and --val-split choose within --data. Give --data, or leave them out.")
    pictures = ImageSet.read(model.settings.labels, data, images, split, "Slimming")
    if val_split is None:
        order = np.random.default_rng(0).permutation(len(pictures.samples)).tolist()
        cut = min(math.ceil(_HELD_OUT_SHARE * len(order)), _MOST_HELD_OUT)
        return pictures.part(order[cut:]), pictures.part(order[:cut])
    judged = ImageSet.read(model.settings.labels, data, images, val_split, "Slimming")
    taken = {path.resolve() for path in judged.paths}
    fitted = pictures.part([place for place, path in enumerate(pictures.paths) if path.resolve() not in taken])
    if not fitted.samples:
        raise YolotinyError(f"Every picture of {data} is in --val-split, so none is left to fit. Name another --split.")
    return fitted, judged


def _fastest(original: PrunedModel, trials: list[PrunedModel]) -> tuple[PrunedModel, float] | None:
    """Return the passing trial that runs fastest and its speed-up, if it does beat the original."""
    # Of the same widths the last has trained longest, which says more than a small lead on the judged pictures.
    passed = {trial.flops: trial for trial in trials if trial.passed}
    contenders = [original, *(passed[flops] for flops in sorted(passed)[:_TIMED])]
    times = best_times([trial.model for trial in contenders])
    best = int(np.argmin(times))
    return (contenders[best], times[0] / times[best]) if best else None


def _advice(trials: list[PrunedModel], max_drop: float) -> str:
    """Say what to do when no candidate has passed."""
    good_on_average = [trial.loss for trial in trials if trial.drop <= max_drop and not trial.passed]
    if not good_on_average:
        return "Allow a larger drop, or give more --minutes or more images."
    nearest = min(good_on_average, key=lambda loss: len(loss.excesses))
    cure = "Give more images of that" if nearest.classes else "Allow a larger --max-ap-drop"
    return f"A candidate kept AP50, but {some(nearest.excesses)}. {cure}, or more --minutes."


def slim(
    bundle: PathLike,
    out: PathLike,
    *,
    data: PathLike | None = None,
    images: PathLike | None = None,
    split: str | None = None,
    val_split: str | None = None,
    max_drop: float = 0.01,
    minutes: float = 12.0,
    max_ap_drop: float | None = None,
) -> SlimResult:
    """Write a faster model as a new bundle at `out`, or raise YolotinyError and write nothing.

    The arguments are the flags of `yolotiny slim`.
    """
    limits = Limits.of(max_drop, max_ap_drop)
    if not 0 <= minutes <= _MOST_MINUTES:
        raise YolotinyError(f"--minutes cannot be {minutes:g}. Give 0 to {_MOST_MINUTES}; 0 only refits.")
    for package in ("paddle", "onnxruntime"):
        require_installed(package, "Slimming")
    opened = open_bundle(bundle)
    protect_inputs(out, opened.path, data, images, Path.cwd())
    require_bundle_place(Path(out))
    opened.settings.network.trainable_heads("slim")
    model = opened.read_model()
    # The tensors get our own names, and neutral ones change too, so a graph's names no longer hold.
    model = replace(model, settings=replace(model.settings, network=replace(model.network, aliases={})))
    fitted, judged = _fitted_and_judged(model, data, images, split, val_split)
    validator = Validator(model, judged, limits, bundle)
    original = validator.original
    judged_by = judged.judged_by("the original")
    log.info("Fitting on %d images. The original has AP50 %.4f by %s.", len(fitted.samples), original.ap50, judged_by)
    if unwatched := validator.gate.unwatched:
        log.warning("The validation set has too few boxes of %s, so nothing protects that class.", some(unwatched))
    search = Search(validator, fitted)
    search.run(60 * minutes)
    found = _fastest(original, search.trials)
    if found is None:
        raise CheckFailedError(
            f"Nothing can be cut from {bundle} within --max-drop {max_drop:g}, by {judged_by}, so nothing was "
            f"written. {_advice(search.trials, max_drop)}"
        )
    best, speedup = found
    slimmed = with_true_statistics(best.model, fitted_pixels(best.model, fitted))
    origin = Slimmed(opened.sha256, original.flops, best.flops, original.ap50, best.ap50, judged_by)
    # Slimming would make damaged weights look consistent, so the original's audit stays with them.
    manifest = replace(Manifest.of(slimmed, opened.manifest.source), audit=opened.manifest.audit, slimmed=origin)
    frozen = write_bundle(slimmed, manifest, formats_of(opened), out)
    uncertainty = validator.uncertainty(best)
    if best.drop + uncertainty > max_drop:
        log.warning(
            "On %d images the drop is so uncertain that it may be %.3f, above --max-drop %g. "
            "Compare both bundles with `yolotiny compare` on other pictures before you rely on it.",
            *(len(judged.samples), best.drop + uncertainty, max_drop),
        )
    return SlimResult(
        flops_before=original.flops,
        flops_after=best.flops,
        ap50_before=original.ap50,
        ap50_after=best.ap50,
        uncertainty=uncertainty,
        judged_by=judged_by,
        size=slimmed.settings.size,
        speedup=speedup,
        checks=frozen.checks,
    )

"""Prune a bundle's channels: find the fastest model within the allowed drop, and write it as a new bundle."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from yolotiny.arguments import checks_arguments
from yolotiny.bundle.bundle import Bundle, open_bundle
from yolotiny.bundle.manifest import Manifest, Slimmed
from yolotiny.bundle.writing import BUNDLE_FOLDER
from yolotiny.errors import CheckFailedError, YolotinyError, log, some
from yolotiny.exporting.model_formats import formats_of
from yolotiny.extras import require_installed
from yolotiny.files.disk import PathLike
from yolotiny.files.outputs import locked
from yolotiny.measuring.image_sets import ImageSet
from yolotiny.network.model import Model
from yolotiny.optimizing.pruning.refitting import with_true_statistics
from yolotiny.optimizing.pruning.search import Search, fitted_pixels
from yolotiny.optimizing.pruning.timing import best_times
from yolotiny.optimizing.pruning.validation import PrunedModel, Validator
from yolotiny.results import Result, Table
from yolotiny.tasks.freeze import write_bundle
from yolotiny.verifying.accuracy_gate import Limits
from yolotiny.verifying.checks import Check

_MOST_MINUTES = 24 * 60
_REPORT_SHARE = 0.25
_MOST_FOR_REPORT = 500
_FEWEST_BESIDE_REPORT = 4
# Of the rest.
_SEARCH_SHARE = 0.2
_FEW_FOR_SEARCH = 30
_MOST_FOR_SEARCH = 150
# Of the passing candidates, this many with the fewest FLOPs are timed.
_TIMED = 3
_CLEAR_LEAD = 1.15


@dataclass(frozen=True, repr=False)
class SlimResult(Result):
    """What pruning saved and cost. `uncertainty` is half the width of the 95% interval of the drop in AP50."""

    flops_before: int
    flops_after: int
    ap50_before: float
    ap50_after: float
    uncertainty: float
    # What the AP50 was measured against.
    measured_by: str
    size: tuple[int, int]
    # The original network's measured time over the new one's.
    speedup: float
    checks: list[Check]

    def _headline(self) -> str:
        return (
            f"{self.flops_before / self.flops_after:.1f} times fewer FLOPs, {self.speedup:.1f} times as fast. "
            f"AP50 changed by {self.ap50_after - self.ap50_before:+.3f} ± {self.uncertainty:.3f}, by {self.measured_by}"
        )

    def _table(self) -> Table:
        rows = [
            ("GFLOPs", self.flops_before / 1e9, self.flops_after / 1e9),
            ("AP50", self.ap50_before, self.ap50_after),
        ]
        return Table(("figure", "before", "after"), rows)


class _ImageSets(NamedTuple):
    """Three sets that share no image."""

    fitting: ImageSet
    # The search chooses by these, which flatter its choice.
    search: ImageSet
    # These see only the chosen model, and give the reported drop.
    report: ImageSet


def _held_out(images: ImageSet, share: float, most: int) -> tuple[ImageSet, ImageSet]:
    """Return most of the images, and a random share of them that is held out."""
    order = np.random.default_rng(0).permutation(len(images.samples)).tolist()
    count = min(math.ceil(share * len(order)), most)
    return images.part(order[count:]), images.part(order[:count])


def _image_sets(
    model: Model, data: PathLike | None, images: PathLike | None, split: str | None, val_split: str | None
) -> _ImageSets:
    if data is None and (split or val_split):
        raise YolotinyError("--split and --val-split choose within --data. Give --data, or leave them out.")
    given = ImageSet.read(model.spec.labels, data, images, split, "Pruning")
    if val_split is None:
        rest, report = _held_out(given, _REPORT_SHARE, _MOST_FOR_REPORT)
    else:
        report = ImageSet.read(model.spec.labels, data, images, val_split, "Pruning")
        taken = {path.resolve() for path in report.paths}
        rest = given.part([place for place, path in enumerate(given.paths) if path.resolve() not in taken])
        if len(rest.samples) < _FEWEST_BESIDE_REPORT:
            raise YolotinyError(
                f"Only {len(rest.samples)} images of {data} are not in --val-split, too few to fit on. "
                "Name another --split."
            )
    # A handful of images would tell the search nothing.
    share = min(max(_SEARCH_SHARE, _FEW_FOR_SEARCH / len(rest.samples)), 0.5)
    return _ImageSets(*_held_out(rest, share, _MOST_FOR_SEARCH), report)


def _fastest(original: PrunedModel, trials: list[PrunedModel]) -> tuple[PrunedModel, float] | None:
    """Return the passing trial that runs fastest and its speed-up, if it does beat the original."""
    # Of the same widths the last has trained longest, which says more than a small lead in the search.
    passed = {trial.flops: trial for trial in trials if trial.passed}
    contenders = [original, *(passed[flops] for flops in sorted(passed)[:_TIMED])]
    times = best_times([trial.model for trial in contenders])
    # Other runtimes and devices follow the FLOPs more closely than this one, so only a clear lead counts against them.
    best = next((place for place in range(1, len(times)) if times[place] <= _CLEAR_LEAD * min(times)), 0)
    return (contenders[best], times[0] / times[best]) if times[best] < times[0] else None


def _advice(trials: list[PrunedModel], max_drop: float) -> str:
    """Say what to do when no candidate has passed."""
    good_on_average = [trial.loss for trial in trials if trial.drop <= max_drop and trial.loss.other_excesses]
    if not good_on_average:
        return "Allow a larger drop, or give more --minutes or more images."
    nearest = min(good_on_average, key=lambda loss: len(loss.other_excesses))
    cure = "Give more images of that" if nearest.classes else "Allow a larger --max-ap-drop"
    return f"A candidate kept AP50, but {some(nearest.other_excesses)}. {cure}, or more --minutes."


@checks_arguments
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
    overwrite: bool = False,
) -> SlimResult:
    """Prune channels, distil, and write the faster model as a new bundle at `out`.

    If no pruned model is accurate enough, it raises YolotinyError and writes nothing.
    The arguments are the flags of `yolotiny slim`.
    """
    limits = Limits.of(max_drop, max_ap_drop)
    if not 0 <= minutes <= _MOST_MINUTES:
        raise YolotinyError(f"--minutes cannot be {minutes:g}. Give 0 to {_MOST_MINUTES}; 0 skips distillation.")
    for package in ("paddle", "onnxruntime"):
        require_installed(package, "Pruning")
    opened = open_bundle(bundle)
    BUNDLE_FOLDER.require_place(out, opened.path, data, images, Path.cwd(), overwrite=overwrite)
    model = opened.read_model("`slim`")
    # The tensors get our own names, and neutral ones change too, so a graph's names no longer hold.
    model = model.with_network(replace(model.network, aliases={}))
    sets = _image_sets(model, data, images, split, val_split)
    with locked(out):
        return _slim(opened, model, sets, limits, minutes, out, overwrite)


def _slim(
    opened: Bundle, model: Model, sets: _ImageSets, limits: Limits, minutes: float, out: PathLike, overwrite: bool
) -> SlimResult:
    bundle = opened.path
    max_drop = limits.ap50
    reporter = Validator(model, sets.report, limits, bundle)
    validator = Validator(model, sets.search, limits, bundle)
    original = reporter.original
    measured_by = sets.report.measured_by("the original")
    log.info("Fitting on %d images and choosing on %d.", len(sets.fitting.samples), len(sets.search.samples))
    log.info("The original has AP50 %.4f by %s.", original.loss.after.ap50, measured_by)
    if unwatched := reporter.gate.unwatched:
        log.warning("The validation set has too few boxes of %s, so nothing protects that class.", some(unwatched))
    search = Search(validator, sets.fitting)
    search.run(60 * minutes)
    found = _fastest(original, search.trials)
    if found is None and any(trial.passed for trial in search.trials):
        raise CheckFailedError(
            f"The models that were pruned from {bundle} keep its accuracy but ran no faster here, so nothing was "
            "written. If other programs were busy, run it again without them. Otherwise allow a larger --max-drop."
        )
    if found is None:
        raise CheckFailedError(
            f"No channels can be pruned from {bundle} within --max-drop {max_drop:g}, by "
            f"{sets.search.measured_by('the original')}, so nothing was written. {_advice(search.trials, max_drop)}"
        )
    chosen, speedup = found
    best = reporter(chosen.model)
    if best.objections:
        raise CheckFailedError(
            f"The model that was pruned from {bundle} loses too much by {measured_by} that the search had not seen: "
            f"{some(best.objections)}. Nothing was written. Give more images or more --minutes, or allow a larger drop."
        )
    before, after = best.loss.before.ap50, best.loss.after.ap50
    slimmed = with_true_statistics(best.model, fitted_pixels(best.model, sets.fitting))
    origin = Slimmed(opened.sha256, original.flops, best.flops, before, after, measured_by)
    # Refitting would make damaged weights look consistent, so the original's audit stays with them.
    manifest = replace(Manifest.of(slimmed, opened.manifest.source), audit=opened.manifest.audit, slimmed=origin)
    frozen = write_bundle(slimmed, manifest, formats_of(opened), out, overwrite=overwrite)
    if needed := reporter.images_to_tell(best):
        log.warning(
            "%d images are too few to tell: the drop may be up to %.3f, above --max-drop %g. About %d could tell. "
            "Before you rely on the new bundle, run `yolotiny compare` on that many.",
            *(len(sets.report.samples), best.measured.drop + best.measured.reach, max_drop, needed),
        )
    return SlimResult(
        flops_before=original.flops,
        flops_after=best.flops,
        ap50_before=before,
        ap50_after=after,
        uncertainty=best.measured.reach,
        measured_by=measured_by,
        size=slimmed.spec.size,
        speedup=speedup,
        checks=frozen.checks,
    )

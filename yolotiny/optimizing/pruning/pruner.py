"""Prune a model within a budget: divide the images, search, choose, and let unseen images have their say."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from yolotiny.bundle.manifest import Spent
from yolotiny.errors import CheckFailedError, YolotinyError, log, some
from yolotiny.extras import require_installed
from yolotiny.measuring.image_sets import ImageSet
from yolotiny.network.model import Model
from yolotiny.optimizing.pruning.refitting import with_true_statistics
from yolotiny.optimizing.pruning.search import WidthSearch, fitted_pixels
from yolotiny.optimizing.pruning.timing import best_times
from yolotiny.optimizing.pruning.validation import PrunedModel, Validator
from yolotiny.verifying.accuracy_gate import Limits, Loss

_MOST_MINUTES = 24 * 60
_REPORT_SHARE = 0.25
_MOST_FOR_REPORT = 500
_FEWEST_BESIDE_REPORT = 4
# Of the rest.
_SEARCH_SHARE = 0.2
_FEW_FOR_SEARCH = 30
_MOST_FOR_SEARCH = 150
# The rest of the budget is left for a narrower number format.
_SHARE_OF_THE_BUDGET = 0.85


class ImageSets(NamedTuple):
    """The user's images, and three sets that share none."""

    all: ImageSet
    fitting: ImageSet
    # The search chooses by these, which flatter its choice.
    search: ImageSet
    # These see only the chosen model, and give the reported drop.
    report: ImageSet


def _held_out(images: ImageSet, share: float, most: int) -> tuple[ImageSet, ImageSet]:
    """Return most of the images, and a random share of them that is held out."""
    order = np.random.default_rng(images.seed).permutation(len(images.samples)).tolist()
    count = min(math.ceil(share * len(order)), most)
    return images.part(order[count:]), images.part(order[:count])


def image_sets(given: ImageSet, report: ImageSet | None = None) -> ImageSets:
    """Divide the images. Those of a `report` of the user's choice are kept out of the other two sets."""
    if report is None:
        rest, report = _held_out(given, _REPORT_SHARE, _MOST_FOR_REPORT)
    else:
        taken = {path.resolve() for path in report.paths}
        rest = given.part([place for place, path in enumerate(given.paths) if path.resolve() not in taken])
        if len(rest.samples) < _FEWEST_BESIDE_REPORT:
            raise YolotinyError(
                f"Only {len(rest.samples)} images of {given.source} are not in --val-split, too few to fit on. "
                "Name another --split."
            )
    # A handful of images would tell the search nothing.
    share = min(max(_SEARCH_SHARE, _FEW_FOR_SEARCH / len(rest.samples)), 0.5)
    return ImageSets(given, *_held_out(rest, share, _MOST_FOR_SEARCH), report)


@dataclass(frozen=True)
class Pruned:
    """The chosen model, with its loss on the images that the search had not seen."""

    model: Model
    loss: Loss
    # What it has taken of the budget.
    spent: Spent
    steps: int
    # The original network's measured time over the new one's.
    speedup: float


def _advice(trials: list[PrunedModel], max_drop: float) -> str:
    """Say what to do when no candidate has passed."""
    good_on_average = [trial.loss for trial in trials if trial.drop <= max_drop and trial.loss.other_excesses]
    if not good_on_average:
        return "Allow a larger drop, or give more --minutes or more images."
    nearest = min(good_on_average, key=lambda loss: len(loss.other_excesses))
    cure = "Give more images of that" if nearest.classes else "Allow a larger --max-drop or --max-ap-drop"
    return f"A candidate kept AP50, but {some(nearest.other_excesses)}. {cure}, or more --minutes."


def _smallest(trials: list[PrunedModel], on_all: Validator) -> tuple[PrunedModel, Spent] | None:
    """Return the passing trial with the fewest FLOPs that `verify --baseline` will pass too, and what it spends."""
    # Of the same widths the last has trained longest, which says more than a small lead in the search.
    passed = sorted((trial for trial in reversed(trials) if trial.passed), key=lambda trial: trial.flops)
    for trial in passed:
        if (loss := on_all(trial.model).loss).passed:
            # The images that it was fitted on flatter it.
            both = zip(vars(trial.loss.spent).values(), vars(loss.spent).values(), strict=True)
            return trial, Spent(*(max(*pair, 0) for pair in both))
    return None


def prune(model: Model, sets: ImageSets, limits: Limits, minutes: float, name: object) -> Pruned:
    """Return the model with the fewest FLOPs that keeps within the limits, or raise why there is none."""
    if not 0 <= minutes <= _MOST_MINUTES:
        raise YolotinyError(f"--minutes cannot be {minutes:g}. Give 0 to {_MOST_MINUTES}; 0 skips distillation.")
    for package in ("paddle", "onnxruntime"):
        require_installed(package, "Pruning")
    reporter = Validator(model, sets.report, limits, name)
    ap50, ap = (_SHARE_OF_THE_BUDGET * limit for limit in (limits.ap50, reporter.gate.limits.ap))
    own_share = replace(limits, ap50=ap50, given_ap_drop=ap)
    measured_by = sets.report.measured_by("the original")
    log.info("Fitting on %d images and choosing on %d.", len(sets.fitting.samples), len(sets.search.samples))
    log.info("The original has AP50 %.4f by %s.", reporter.original.loss.after.ap50, measured_by)
    if unwatched := reporter.gate.unwatched:
        log.warning("The validation set has too few boxes of %s, so nothing protects that class.", some(unwatched))
    search = WidthSearch(Validator(model, sets.search, own_share, name), sets.fitting)
    search.run(60 * minutes)
    found = _smallest(search.trials, Validator(model, sets.all.at_most(), own_share, name))
    if found is None:
        raise CheckFailedError(
            f"No channels can be pruned from {name} within --max-drop {limits.ap50:g}, by "
            f"{sets.search.measured_by('the original')}, so nothing was written. {_advice(search.trials, limits.ap50)}"
        )
    chosen, spent = found
    before, after = best_times([model, chosen.model])
    if after >= before:
        raise CheckFailedError(
            f"The model that was pruned from {name} keeps its accuracy but ran no faster here, so nothing was "
            "written. If other programs were busy, run it again without them. Otherwise allow a larger --max-drop."
        )
    best = reporter(chosen.model)
    if best.objections:
        raise CheckFailedError(
            f"The model that was pruned from {name} loses too much by {measured_by} that the search had not seen: "
            f"{some(best.objections)}, so nothing was written. Give more images or --minutes, or allow a larger drop."
        )
    if needed := reporter.images_to_tell(best):
        measured = best.loss.by_labels
        log.warning(
            "%d images are too few to tell: the drop may be up to %.3f, above --max-drop %g. About %d could tell. "
            "Before you rely on the pruned model, run `yolotiny compare` on that many.",
            *(len(sets.report.samples), measured.drop + measured.reach, limits.ap50, needed),
        )
    restated = with_true_statistics(best.model, fitted_pixels(best.model, sets.fitting))
    return Pruned(restated, best.loss, spent, search.steps, before / after)

"""Prune a model within a budget: search, choose, and let unseen images have their say."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from yolotiny.bundle.manifest import Spent
from yolotiny.errors import CheckFailedError, YolotinyError, log, some
from yolotiny.extras import require_installed
from yolotiny.measuring.image_sets import ImageSet
from yolotiny.network.model import Model
from yolotiny.optimizing.pruning.material import ImageSets, Material
from yolotiny.optimizing.pruning.search import PruningSearch
from yolotiny.optimizing.pruning.shrinking import input_sizes
from yolotiny.optimizing.pruning.timing import best_times
from yolotiny.optimizing.pruning.unshuffling import without_shuffles
from yolotiny.optimizing.pruning.validation import PrunedModel, Validator
from yolotiny.predicting.opening import unsaved_engine
from yolotiny.training.session import tune_cpu
from yolotiny.verifying.accuracy_gate import Limits, Loss
from yolotiny.verifying.stress_gate import StressGate

_MOST_MINUTES = 24 * 60
# The rest of the minutes go to pruning and to validating.
_SHARE_FOR_STEPS = 0.85
# The rest of the budget is left for a narrower number format.
_SHARE_OF_THE_BUDGET = 0.85
# On so many of the fitted images, scores are set to suit the threshold.
_MOST_FOR_SCORES = 200
# On the search's few images, a distilled model with this strain may have been unlucky. More images decide.
_NEAR_MISS = 1.35
# Each further distilled model that the held-out images see could pass there by chance.
_MOST_LOOKS = 3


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
    sets: ImageSets
    # On copies of the held-out images, for the steps that follow.
    stress: StressGate


def _advice(trials: list[PrunedModel], max_drop: float) -> str:
    """Say what to do when no candidate has passed."""
    good_on_average = [trial.loss for trial in trials if trial.drop <= max_drop and trial.loss.other_excesses]
    if not good_on_average:
        return "Allow a larger drop, or give more --minutes or more images."
    nearest = min(good_on_average, key=lambda loss: len(loss.other_excesses))
    cure = "Give more images of that" if nearest.classes else "Allow a larger --max-drop or --max-ap-drop"
    return f"A candidate kept AP50, but {some(nearest.other_excesses)}. {cure}, or more --minutes."


def _finalists(trials: list[PrunedModel], chooser: Validator, most_flops: int) -> Iterator[PrunedModel]:
    """Yield the trials that are worth a look at further images, fastest first: near misses, and some that passed."""
    # Of the same shape the last has trained longest, which says more than a small lead in the search.
    smaller = sorted((trial for trial in reversed(trials) if trial.flops < most_flops), key=lambda trial: trial.work)
    looks = {True: 0, False: 0}
    for trial in smaller:
        # The search tries only distilled models on the copies. The others lead step by step back to the original.
        if not trial.loss.on_copies:
            if trial.passed and not chooser(trial.model, on_copies=True).loss.lost_copies:
                yield trial
        elif trial.strain <= _NEAR_MISS and not trial.loss.lost_copies and looks[trial.passed] < _MOST_LOOKS:
            looks[trial.passed] += 1
            yield trial


def _warn_of_few_images(reporter: Validator, best: PrunedModel, images: ImageSet) -> None:
    if needed := reporter.images_to_tell(best):
        measured = best.loss.by_labels
        log.warning(
            "%d images are too few to tell: the drop may be up to %.3f, above --max-drop %g. About %d could tell. "
            "Before you rely on the pruned model, run `yolotiny compare` on that many.",
            *(len(images.samples), measured.drop + measured.reach, reporter.max_drop, needed),
        )


def prune(
    model: Model, given: ImageSet, report: ImageSet | None, limits: Limits, minutes: float, name: object
) -> Pruned:
    """Return the model with the least work that keeps within the limits, or raise why there is none."""
    if not 0 <= minutes <= _MOST_MINUTES:
        raise YolotinyError(f"--minutes cannot be {minutes:g}. Give 0 to {_MOST_MINUTES}; 0 skips distillation.")
    for package in ("paddle", "onnxruntime"):
        require_installed(package, "Pruning")
    tune_cpu()
    material = Material(unsaved_engine(model), given, report, name)
    sets = material.sets
    reporter = Validator(model, material.gate(limits, sets.report))
    ap50, ap = (_SHARE_OF_THE_BUDGET * limit for limit in (limits.ap50, reporter.gate.limits.ap))
    own_share = replace(limits, ap50=ap50, given_ap_drop=ap)
    measured_by = sets.report.measured_by("the original")
    log.info("Fitting on %d images and choosing on %d.", len(sets.fitting.samples), len(sets.search.samples))
    log.info("The original has AP50 %.4f by %s.", reporter.original.loss.after.ap50, measured_by)
    if unwatched := reporter.gate.unwatched:
        log.warning("The validation set has too few boxes of %s, so nothing protects that class.", some(unwatched))
    some_fitted = replace(sets.fitting, samples=sets.fitting.samples[:_MOST_FOR_SCORES])
    fitted, unfitted, on_all = (
        Validator(model, material.gate(own_share, *chosen)) for chosen in ([some_fitted], sets[1:], sets)
    )
    narrowing = math.sqrt(len(sets.search.samples) / (len(sets.search.samples) + len(sets.report.samples)))
    chooser = Validator(model, material.gate(own_share, sets.search), narrowing)
    sizes = list(input_sizes(model.spec, given.sizes))
    search = PruningSearch(without_shuffles(model.folded()), sizes, material.lessons(), chooser, fitted)
    search.run(_SHARE_FOR_STEPS * 60 * minutes)
    objections: list[str] = []
    for chosen in _finalists(search.trials, chooser, reporter.original.flops):
        # `verify --baseline` will look at all the images.
        result = on_all.measure(chosen.model)
        overall = on_all(chosen.model, result).loss
        best = reporter(chosen.model, result, on_copies=True)
        together = unfitted(chosen.model, result)
        if objections := best.objections or together.loss.excesses or together.doubts or overall.excesses:
            times = reporter.original.flops / chosen.flops
            log.info("On further images, the model with %.1f times fewer FLOPs fails: %s.", times, some(objections))
            continue
        # The images that it was fitted on flatter it.
        both = zip(vars(together.loss.spent).values(), vars(overall.spent).values(), strict=True)
        spent = Spent(*(max(*pair, 0) for pair in both))
        before, after = best_times([model, best.model])
        if after >= before:
            raise CheckFailedError(
                f"The model that was pruned from {name} keeps its accuracy but ran no faster here, so nothing was "
                "written. If other programs were busy, run it again without them. Otherwise allow a larger --max-drop."
            )
        _warn_of_few_images(reporter, best, sets.report)
        return Pruned(best.model, best.loss, spent, search.steps, before / after, sets, reporter.stress)
    if objections:
        raise CheckFailedError(
            f"The model that was pruned from {name} loses too much by {measured_by} that the search had not seen: "
            f"{some(objections)}, so nothing was written. Give more images or --minutes, or allow a larger drop."
        )
    raise CheckFailedError(
        f"No channels can be pruned from {name} within --max-drop {limits.ap50:g}, by "
        f"{sets.search.measured_by('the original')}, so nothing was written. {_advice(search.trials, limits.ap50)}"
    )

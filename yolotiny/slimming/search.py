"""Search for the fastest model that stays within the allowed drop."""

from collections.abc import Callable, Sequence

import numpy as np

from yolotiny.errors import log, some
from yolotiny.measuring.image_sets import ImageSet
from yolotiny.model.settings import Model
from yolotiny.slimming.channels import Kept, find_spaces
from yolotiny.slimming.distilling import distil
from yolotiny.slimming.ranking import rank_channels
from yolotiny.slimming.refitting import Refitter
from yolotiny.slimming.running import Runner
from yolotiny.slimming.validation import PrunedModel, Validator
from yolotiny.slimming.widths import ladder
from yolotiny.support.images import load_image
from yolotiny.support.machine import usable_cores

_MOST_FITTED = 96
# Refitting holds one layer's output for all its pictures at once.
_MOST_LAYER_BYTES = 400_000_000
# About the AP50 that recovery wins back after refitting.
_RECOVERABLE = 0.04
# Short recoveries choose the widths, each with this share of the time. The chosen widths get all that is left.
_PROBES = 2
_PROBE_SHARE = 0.2
# A probe that misses the limit by less than this is worth going on with.
_NEAR_MISS = 0.01


def fitted_pixels(model: Model, pictures: ImageSet) -> np.ndarray:
    """Load as many pictures at the model's input size as refitting has memory for."""
    network = model.network
    largest = max(4 * width * network.cells(index, *model.settings.size) for index, width in network.widths.items())
    count = int(np.clip(_MOST_LAYER_BYTES // largest, 1, _MOST_FITTED))
    paths = pictures.paths
    chosen = np.random.default_rng(0).permutation(len(paths))[:count]
    return np.stack([model.settings.preprocessing.fit(load_image(paths[place]))[0] for place in chosen])


def spend_distillation(
    recovered: Callable[[int, float], PrunedModel], good: int, rung: int, last: int, max_drop: float
) -> None:
    """Probe the ladder from `rung`, and give the remaining time to one rung. `good` passes without recovery.

    That is the narrowest which passed its probe. Longer training then buys it a margin, which it needs on new
    pictures: the judged ones flatter whatever they have chosen.
    """
    left = 1.0
    passed = None
    for _ in range(_PROBES):
        trial = recovered(rung, _PROBE_SHARE)
        left -= _PROBE_SHARE
        if trial.passed:
            passed = rung
            if trial.drop > max_drop / 2 or rung == last:
                break
            rung = min(rung + 1 if trial.drop > 0 else rung + 2, last)
        elif passed is not None or trial.drop <= max_drop + _NEAR_MISS or rung <= good + 1:
            break
        else:
            rung = (good + rung + 1) // 2
    recovered(rung if passed is None else passed, left)


class Search:
    """Tries sizes, then widths, then recovery, and remembers every trial."""

    def __init__(self, validator: Validator, pictures: ImageSet) -> None:
        self._validator = validator
        self._pictures = pictures
        self.trials: list[PrunedModel] = []

    def _try(self, model: Model, how: str) -> PrunedModel:
        trial = self._validator(model)
        self.trials.append(trial)
        log.info(
            "%dx%d, %.1f times fewer FLOPs, %s: AP50 %.4f (%+.4f)%s",
            *(*model.settings.size, self._validator.original.flops / trial.flops, how, trial.ap50, -trial.drop),
            f", but {some(trial.loss.excesses)}" if trial.drop <= self._validator.max_drop and not trial.passed else "",
        )
        return trial

    def _smallest_input(self) -> Model:
        """Shrink the input while that uses at most half of the allowed drop, and to no less than half of each side."""
        best = original = self._validator.original.model
        step = original.network.size_step
        longest = max(original.settings.size)
        for side in range(longest - step, (longest - 1) // 2, -step):
            width, height = (max(1, round(one * side / longest / step)) * step for one in original.settings.size)
            trial = self._try(original.at_size((width, height)), "resized")
            if not trial.passed or trial.drop > self._validator.max_drop / 2:
                break
            best = trial.model
        return best

    def _refit_by_bisection(
        self, refitter: Refitter, plans: Sequence[Kept], allowed: float, tried: dict[int, PrunedModel]
    ) -> None:
        """Find the last plan that loses at most `allowed` by refitting alone. `tried` gains each trial, by rung."""
        good = 0
        bad = len(plans)
        while bad - good > 1:
            rung = (good + bad) // 2
            if rung not in tried:
                tried[rung] = self._try(refitter.narrowed(plans[rung]), "refitted")
            is_good = tried[rung].passed or (allowed > self._validator.max_drop and tried[rung].drop <= allowed)
            good, bad = (rung, bad) if is_good else (good, rung)

    def run(self, seconds: float) -> None:
        """Search, with that long for recovery."""
        model = self._smallest_input()
        spaces = find_spaces(model.network)
        pixels = fitted_pixels(model, self._pictures)
        plans = ladder(spaces, rank_channels(model, spaces, pixels), model.settings.size)
        refitter = Refitter(model, spaces, pixels)
        allowed = self._validator.max_drop + (_RECOVERABLE if seconds else 0)
        tried: dict[int, PrunedModel] = {}
        self._refit_by_bisection(refitter, plans, allowed, tried)
        if not seconds or len(plans) == 1:
            return
        # Training takes one core, and the original runs beside it on the others.
        original = Runner(model, max(1, usable_cores() - 1))

        refitted = dict(tried)

        def recovered(rung: int, share: float) -> PrunedModel:
            start = tried[rung].model if rung in tried else refitter.narrowed(plans[rung])
            tried[rung] = self._try(distil(start, original, self._pictures, share * seconds), "recovered")
            return tried[rung]

        good = max((rung for rung, trial in tried.items() if trial.passed), default=0)
        hopeful = max([good + 1, *(rung for rung, trial in tried.items() if trial.drop <= allowed)])
        last = len(plans) - 1
        spend_distillation(recovered, good, min(hopeful, last), last, self._validator.max_drop)
        if not any(trial.passed for rung, trial in tried.items() if rung > good):
            # Recovery fell short, but a smaller cut may need none.
            self._refit_by_bisection(refitter, plans, self._validator.max_drop, refitted)

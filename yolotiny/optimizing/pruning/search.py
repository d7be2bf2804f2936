"""Search for the fastest model that stays within the allowed drop."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from yolotiny.errors import log, some
from yolotiny.images.loading import load_image
from yolotiny.measuring.image_sets import ImageSet
from yolotiny.network.model import Model
from yolotiny.optimizing.pruning.channels import Kept, find_spaces
from yolotiny.optimizing.pruning.distilling import distil, steps_in
from yolotiny.optimizing.pruning.ranking import rank_channels
from yolotiny.optimizing.pruning.refitting import Refitter
from yolotiny.optimizing.pruning.unshuffling import without_shuffles
from yolotiny.optimizing.pruning.validation import PrunedModel, Validator
from yolotiny.optimizing.pruning.widths import ladder
from yolotiny.optimizing.recipes import smaller_sizes
from yolotiny.predicting.opening import unsaved_session
from yolotiny.runtimes.machine import usable_cores

_MOST_FITTED = 96
# Refitting holds one layer's output for all its images at once.
_MOST_LAYER_BYTES = 300_000_000
# Each candidate runs on all of them.
_MOST_FITTED_FLOPS = 250_000_000_000
# About the AP50 that distillation wins back after refitting.
_DISTILLATION_GAIN = 0.025
# Short distillations choose the widths, each with this share of the time. The chosen widths get all that is left.
_PROBES = 2
_PROBE_SHARE = 0.15
# The share of a probe's drop that is left after the long distillation, and the factor by which each rung raises it.
_LEFT_AFTER_LONG_RUN = 0.6
_GROWTH_BY_RUNG = 1.5
# A smaller input also weakens the original as a teacher, so distillation cannot win that loss back.
_SHARE_FOR_RESIZING = 0.25


def fitted_pixels(model: Model, images: ImageSet) -> np.ndarray:
    """Load as many images at the model's input size as refitting has memory and time for."""
    network = model.network
    largest = max(4 * width * network.cells(index, *model.spec.size) for index, width in network.widths.items())
    count = min(_MOST_LAYER_BYTES // largest, _MOST_FITTED_FLOPS // network.flops(*model.spec.size))
    count = int(np.clip(count, 1, _MOST_FITTED))
    paths = images.paths
    chosen = np.random.default_rng(images.seed).permutation(len(paths))[:count]
    return np.stack([model.spec.preprocessing.fit(load_image(paths[place]))[0] for place in chosen])


def _rungs_to_move(trial: PrunedModel, max_drop: float) -> int:
    """Predict from a probe how many rungs narrower, or wider, the long distillation can just keep the limit."""
    drop = max(trial.drop, trial.loss.spent.f1)
    room = max(max_drop, 1e-6) / max(_LEFT_AFTER_LONG_RUN * drop, 1e-6)
    move = min(math.floor(math.log(room, _GROWTH_BY_RUNG)), 2)
    return min(move, -1) if trial.loss.excesses_by_class_or_ap else move


def spend_distillation(
    distilled: Callable[[int, float], PrunedModel], good: int, rung: int, last: int, max_drop: float
) -> None:
    """Probe the ladder from `rung`, and give the remaining time to one rung. `good` passes without distillation."""
    left = 1.0
    widest = good + 1
    for probe in range(1, _PROBES + 1):
        move = _rungs_to_move(distilled(rung, _PROBE_SHARE), max_drop)
        left -= _PROBE_SHARE
        if move >= 0:
            widest = rung
        # The long run goes no narrower than a probe has, and no wider than one that looked good.
        chosen = min(max(rung + move, widest), rung if probe == _PROBES else last)
        if chosen == rung:
            break
        rung = chosen
    distilled(rung, left)


class WidthSearch:
    """Tries sizes, then widths, then distillation, and remembers every trial."""

    def __init__(self, validator: Validator, images: ImageSet) -> None:
        self._validator = validator
        self._images = images
        self.trials: list[PrunedModel] = []
        # Of all distillations together.
        self.steps = 0

    def _try(self, model: Model, how: str) -> PrunedModel:
        trial = self._validator(model)
        self.trials.append(trial)
        log.info(
            "%dx%d, %.1f times fewer FLOPs, %s: expected change in AP50 %+.4f ± %.4f%s",
            *(*model.spec.size, self._validator.original.flops / trial.flops, how, -trial.drop),
            trial.loss.expected.reach,
            f", and {some(excesses)}" if (excesses := trial.loss.other_excesses) else "",
        )
        return trial

    def _smallest_input(self) -> Model:
        """Shrink the input while that uses little of the allowed drop, and to no less than half of each side."""
        best = original = self._validator.original.model
        for size in smaller_sizes(original.spec.size, original.network.size_step):
            trial = self._try(original.at_size(size), "resized")
            if not trial.passed or trial.drop > _SHARE_FOR_RESIZING * self._validator.max_drop:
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
        """Search, with as many steps of distillation as take about that long."""
        model = without_shuffles(self._smallest_input())
        spaces = find_spaces(model.network)
        pixels = fitted_pixels(model, self._images)
        plans = ladder(spaces, rank_channels(model, spaces, pixels), model.spec.size)
        refitter = Refitter(model, spaces, pixels)
        allowed = self._validator.max_drop + (_DISTILLATION_GAIN if seconds else 0)
        tried: dict[int, PrunedModel] = {}
        self._refit_by_bisection(refitter, plans, allowed, tried)
        if not seconds or len(plans) == 1:
            return
        # Training takes one core, and the original runs beside it on the others.
        original = unsaved_session(model, max(1, usable_cores() - 1))

        refitted = dict(tried)

        def distilled(rung: int, share: float) -> PrunedModel:
            start = tried[rung].model if rung in tried else refitter.narrowed(plans[rung])
            steps = steps_in(share * seconds, start, model, self._images)
            self.steps += steps
            tried[rung] = self._try(distil(start, original, self._images, steps), f"distilled for {steps} steps")
            return tried[rung]

        good = max((rung for rung, trial in tried.items() if trial.passed), default=0)
        hopeful = max([good + 1, *(rung for rung, trial in tried.items() if trial.drop <= allowed)])
        last = len(plans) - 1
        spend_distillation(distilled, good, min(hopeful, last), last, self._validator.max_drop)
        if not any(trial.passed for rung, trial in tried.items() if rung > good):
            # Distillation fell short, but lighter pruning may need none.
            self._refit_by_bisection(refitter, plans, self._validator.max_drop, refitted)

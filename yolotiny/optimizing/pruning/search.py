"""Search sizes and widths together, for the fastest model that stays within the allowed drop."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from yolotiny.errors import log, some
from yolotiny.network.model import Model
from yolotiny.optimizing.pruning.calibrating import with_raised_scores
from yolotiny.optimizing.pruning.distilling import Course, distil
from yolotiny.optimizing.pruning.lessons import Lessons
from yolotiny.optimizing.pruning.shrinking import Shrinker
from yolotiny.optimizing.pruning.validation import PrunedModel, Validator
from yolotiny.optimizing.recipes import Size

# The search starts at the smallest input that takes no more than this share of the allowed drop.
_SHARE_FOR_RESIZING = 0.5
# The original teaches less at a size where it loses AP50, and nothing once it loses this much.
_USELESS_TUTOR = 0.1
# Each round's share of the time; and the strain that it and the later rounds can be expected to bring down to 1.
_ROUNDS = ((0.08, 2.0), (0.08, 1.8), (0.1, 1.6), (0.12, 1.4), (0.16, 1.2), (0.2, 1.1), (0.26, 0.95))
# A round with fewer steps would be over before it had warmed up, so it gives its time to the next.
_FEWEST_STEPS = 300
# What a cut leaves of the work, when nothing strains and when there is just room for one.
_DEEPEST_CUT = 0.35
_SLIGHTEST_CUT = 0.8
# Against what the later rounds can mend, there is room for a cut below this strain.
_ROOMY = 0.85
# Above this one, a cut went too far. While much time is left it takes more, as a wider model needs training too.
_TOO_FAR = 1.15
# Of a round, each of two ways to cut gets this share before one is chosen.
_PROBE_SHARE = 0.15
# Below so many multiplications, reading the image takes several times as long as the network.
_LEAST_WORK = 20e6


@dataclass(frozen=True)
class Move:
    """What a round does: it trains a trial's model, after shrinking it to so much `work` if that is given."""

    start: PrunedModel
    work: float | None = None


def next_move(path: Sequence[PrunedModel], mendable: float) -> Move | None:
    """Choose from the trials so far, widest first, whether to cut further, to train on, or to undo half of a cut."""
    last = path[-1]
    strain = last.strain / mendable
    is_smallest = last.work * _SLIGHTEST_CUT <= _LEAST_WORK
    if is_smallest and last.strain <= 1:
        return None
    if len(path) == 1 or (strain <= _ROOMY and not is_smallest):
        share = float(np.interp(strain, [_ROOMY / 3, _ROOMY], [_DEEPEST_CUT, _SLIGHTEST_CUT]))
        # The first cut is of a model that has had no training yet, which wins back much.
        share = _DEEPEST_CUT if len(path) == 1 else share
        return Move(last, max(last.work * share, min(_LEAST_WORK, _SLIGHTEST_CUT * last.work)))
    if strain <= _TOO_FAR * mendable:
        return Move(last)
    # Earlier cuts were made in the hope of more training than is left now.
    place = max((place for place, one in enumerate(path[:-1]) if one.strain <= max(mendable, 1)), default=0)
    wider, narrower = path[place : place + 2]
    is_near = narrower.work > _SLIGHTEST_CUT * wider.work
    return Move(wider) if is_near and place else Move(wider, math.sqrt(wider.work * narrower.work))


class PruningSearch:
    """Shrinks the input and the widths as far as that needs no training, and then goes on in rounds that have some."""

    def __init__(self, model: Model, sizes: Sequence[Size], lessons: Lessons, validator: Validator, fitted: Validator):
        """`model` is the original without batch norms. `fitted` is on some of the images that `lessons` are made of."""
        self._model = model
        self._sizes = sizes
        self._lessons = lessons
        self._validator = validator
        self._fitted = fitted
        self._resized: dict[Size, PrunedModel] = {}
        self.trials: list[PrunedModel] = []
        # Of all distillations together.
        self.steps = 0

    def _note(self, trial: PrunedModel, how: str) -> PrunedModel:
        self.trials.append(trial)
        log.info(
            "%dx%d, %.1f times fewer FLOPs, %s: expected change in AP50 %+.4f ± %.4f%s",
            *(*trial.model.spec.size, self._validator.original.flops / trial.flops, how, -trial.drop),
            trial.loss.expected.reach,
            f", and {some(excesses)}" if (excesses := trial.loss.other_excesses) else "",
        )
        return trial

    def _at_size(self, size: Size) -> PrunedModel:
        if size not in self._resized:
            self._resized[size] = self._note(self._validator(self._model.at_size(size)), "resized")
        return self._resized[size]

    def _smallest_input(self) -> PrunedModel:
        """Try ever smaller inputs, and return the last that costs little. The others that pass are candidates too.

        On few images one size may fail by chance, so only two in a row end it.
        """
        best = self._at_size(self._sizes[0])
        failures = 0
        for trial in map(self._at_size, self._sizes[1:]):
            best = trial if trial.passed and trial.drop <= _SHARE_FOR_RESIZING * self._validator.max_drop else best
            failures = 0 if trial.passed else failures + 1
            if failures == 2:
                break
        return best

    def _narrowest_by_refitting(self, whole: PrunedModel, shrinker: Shrinker) -> PrunedModel:
        trials = {0: whole}

        def passes(rung: int) -> bool:
            if rung not in trials:
                trials[rung] = self._note(self._validator(shrinker.at_rung(rung)), "refitted")
            return trials[rung].passed

        good = 0
        bad = shrinker.rungs
        while bad - good > 1:
            rung = (good + bad) // 2
            good, bad = (rung, bad) if passes(rung) else (good, rung)
        # The narrowest is next to the limits, so further images may refuse it. Wider ones then stand in.
        for rung in (good * 2 // 3, good // 3):
            passes(rung)
        return trials[good]

    def _course(self, student: Model) -> Course:
        trust = 1 - self._at_size(student.spec.size).loss.ap50 / _USELESS_TUTOR
        return Course(self._lessons, self._model, float(np.clip(trust, 0, 1)))

    def _trained(self, student: Model, seconds: float) -> Model:
        course = self._course(student)
        steps = range(self.steps, self.steps + course.steps_in(seconds, student))
        self.steps = steps.stop
        return distil(student, course, steps)

    def _cut(self, shrinker: Shrinker, size: Size, work: float, seconds: float) -> Model:
        """Cut by widths alone, and by size as well. Train both briefly, and go on with the one that loses less."""
        smaller = [one for one in self._sizes if math.prod(one) <= _SLIGHTEST_CUT * math.prod(size)]
        cuts = [shrinker.nearest(work, one) for one in (size, *smaller[:1])]
        if len(cuts) == 1:
            return self._trained(cuts[0], seconds)
        probes = [self._validator(self._trained(cut, _PROBE_SHARE * seconds)) for cut in cuts]
        # Widths have a least value, so a cut by them alone may fall short.
        deep_enough = [one for one in probes if one.work * _SLIGHTEST_CUT <= work] or probes[-1:]
        # What a smaller input loses counts twice, since further training mends less of that than of lost channels.
        best = min(deep_enough, key=lambda probe: probe.drop + self._at_size(probe.model.spec.size).drop)
        return self._trained(best.model, (1 - 2 * _PROBE_SHARE) * seconds)

    def _descend(self, start: PrunedModel, whole: Shrinker, seconds: float) -> None:
        path = [start]
        saved = 0.0
        for number, (share, mendable) in enumerate(_ROUNDS, 1):
            saved += share * seconds
            last = path[-1].model
            if number < len(_ROUNDS) and self._course(last).steps_in(saved, last) < _FEWEST_STEPS:
                continue
            time, saved = saved, 0
            move = next_move(path, mendable)
            if move is None:
                return
            before = self.steps
            model = move.start.model
            if move.work is None:
                model = self._trained(model, time)
            else:
                shrinker = whole if move.start is start else Shrinker(model, self._lessons)
                model = self._cut(shrinker, model.spec.size, move.work, time)
            model = with_raised_scores(model, self._fitted.measure(model))
            trial = self._note(self._validator(model, on_copies=True), f"distilled for {self.steps - before} steps")
            path = [start, *(one for one in path[1:] if one.work > trial.work), trial]

    def run(self, seconds: float) -> None:
        """Search, with as many steps of distillation as take about that long."""
        resized = self._smallest_input()
        shrinker = Shrinker(resized.model, self._lessons)
        refitted = self._narrowest_by_refitting(resized, shrinker)
        if seconds:
            self._descend(refitted, shrinker, seconds)

"""The one search: try recipes, each as the file that would be used, and hold every one to the user's original."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from yolotiny.arrays import evenly_spaced
from yolotiny.concurrency.children import in_child
from yolotiny.datasets.dataset import Sample
from yolotiny.errors import YolotinyError, log, some
from yolotiny.measuring.accuracy import Accuracy, for_scoring
from yolotiny.measuring.image_sets import ImageSet, divide
from yolotiny.measuring.intervals import Interval
from yolotiny.measuring.timing import images_per_second
from yolotiny.network.model import AnyModel, Model
from yolotiny.optimizing.recipes import Recipe, Size, Space, can_reduce, larger_sizes, own_aspect, smaller_sizes
from yolotiny.predicting.engine import Engine
from yolotiny.runtimes.choices import NumberFormat, Precision
from yolotiny.verifying.accuracy_gate import Gate, Loss
from yolotiny.verifying.stress_gate import STRESSES, Copies, StressGate, measure_copies

Opener = Callable[[], Engine]
_MOST_TIMED = 32
_SPOILED_EVERY = 12
_FIRST_ROUNDS = 3
# Those that reach this share of the best speed in the first rounds are timed in more.
_CLOSE = 0.75
_FINAL_ROUNDS = 11
# So many of the cheapest shapes that pass in fp32 are tried in each other number format.
_MOST_SHAPES = 3
# With no more than this share of its FLOPs in float, an int8 model is about as fast as with none.
_CHEAP_FLOAT_SHARE = 0.05
# About how many times as long a FLOP takes in float as in int8.
_FLOAT_COST = 4
# If int8 itself takes less than this share of the budget, leaving tensors in float has little to win.
_SLIGHT = 0.25


@dataclass(frozen=True, eq=False)
class Trial:
    """A recipe, and how it did."""

    recipe: Recipe
    # For an average one of the images.
    flops: int
    loss: Loss
    ap50_interval: Interval
    images_per_second: float
    # With those that int8 is calibrated on, which the `loss` leaves out.
    ap50_on_all_images: float

    @property
    def number_format(self) -> NumberFormat:
        return self.recipe.precision.number_format

    @property
    def cost(self) -> tuple[float, bool]:
        """Sorts the trials of one number format, fastest first. Unlike a time, it is the same on every run."""
        in_float = self.recipe.quantized.float_share if self.recipe.quantized else 0
        return self.flops * (1 + (_FLOAT_COST - 1) * in_float), not self.recipe.precision.reduced

    @property
    def drop(self) -> float:
        """The larger of the two drops that `--max-drop` limits."""
        return max(self.loss.spent.ap50, self.loss.spent.f1)

    @property
    def objection(self) -> str:
        """Say why it is not safe. Empty if it is."""
        loss = self.loss
        if loss.is_safe():
            return ""
        return some(loss.excesses) or f"AP50 may fall by {loss.spent.ap50 + loss.expected.reach:.3f}"


def _scored_and_timed(
    opener: Opener,
    samples: Sequence[Sample],
    copies: Mapping[str, Sequence[Sample]],
    timed: Sequence[Path],
    sizes: Sequence[Size],
    as_used: bool,
) -> tuple[Accuracy, dict[str, Accuracy], float, list[Size]]:
    engine = opener()
    accuracy = Accuracy.measure(engine, samples, for_scoring(engine.spec, as_used=as_used))
    (speed,) = images_per_second([engine], timed, _FIRST_ROUNDS)
    return accuracy, measure_copies(engine, copies), speed, [engine.canvas_size(*size) for size in sizes]


class Search:
    """Tries shapes and shortcuts in fp32, and then the best of those in each narrower number format."""

    def __init__(
        self,
        model: AnyModel,
        images: ImageSet,
        gates: Sequence[Gate],
        space: Space,
        opener_of: Callable[[Recipe], Opener],
        *,
        isolated: bool = False,
        stress: StressGate | None = None,
    ) -> None:
        """Each of the `gates` is on all the `images`. The first is the model's own, and any other an earlier one's.

        `opener_of` makes a recipe's file. If it must be `isolated`, that runs in a child process.
        A model that was just pruned comes with its original's `stress` gate.
        """
        self.model = model
        self.space = space
        self.trials: list[Trial] = []
        # The input size that the other shapes are derived from.
        self._size = model.spec.size
        # Why a number format could not be tried.
        self.refusals: dict[NumberFormat, YolotinyError] = {}
        self._images = images
        self._opener_of = opener_of
        self._isolated = isolated
        self._stress = stress
        count = len(images.samples)
        is_calibrated = NumberFormat.INT8 in space.number_formats
        calibration, self._held_out = divide(images.samples, images.seed) if is_calibrated else ([], list(range(count)))
        self.calibration = images.part(calibration).paths
        if stress:
            # Ranges that were measured on clean images alone would cut off what a glaring day brings.
            self._spoiled = Copies(images.part(calibration[::_SPOILED_EVERY]).samples, STRESSES)
            self.calibration += [one.path for copies in self._spoiled.by_kind.values() for one in copies]
        self.validation = images.part(self._held_out)
        self._gate = gates[0].on_images(self._held_out) if calibration else gates[0]
        # `verify --baseline` will look at all the images.
        self._other_gates = [gate for gate in gates if gate is not self._gate]
        self.timed_paths = evenly_spaced(images.paths, _MOST_TIMED)

    @cached_property
    def _graph_flops(self) -> int:
        from yolotiny.exporting.onnx_writer import float_graph
        from yolotiny.optimizing.quantization.convolutions import flops_of

        return sum(flops_of(float_graph(self.model), self.model.spec).values())

    def _mean_flops(self, canvases: Sequence[Size]) -> int:
        if not isinstance(self.model, Model):
            return self._graph_flops
        counted = Counter(canvases).items()
        return sum(count * self.model.network.flops(*canvas) for canvas, count in counted) // len(canvases)

    def attempt(self, recipe: Recipe) -> Trial:
        """Make a recipe's file, and score and time it, unless that was done before."""
        if earlier := [trial for trial in self.trials if trial.recipe == recipe]:
            return earlier[0]
        samples = (self._other_gates or [self._gate])[0].reference.outcomes.samples
        images = samples, self._stress.copies if self._stress else {}, self.timed_paths, self._images.sizes
        arguments = self._opener_of(recipe), *images, self.space.scores_as_used
        accuracy, on_copies, speed, canvases = (
            in_child(_scored_and_timed, *arguments) if self._isolated else _scored_and_timed(*arguments)
        )
        held_out = accuracy.on_images(self._held_out) if self.calibration else accuracy
        loss = self._gate.loss(held_out)
        if loss.passed:
            on_all = (gate.loss(accuracy) for gate in self._other_gates)
            loss = next((other for other in on_all if not other.passed), loss)
        loss = self._stress.added_to(loss, on_copies) if self._stress else loss
        trial = Trial(recipe, self._mean_flops(canvases), loss, held_out.ap50_interval(), speed, accuracy.scores.ap50)
        self.trials.append(trial)
        log.info(
            "%dx%d %s: %.3g images/s, expected drop in AP50 %.4f ± %.4f%s",
            *(*recipe.size, recipe.precision, speed, loss.spent.ap50, loss.expected.reach),
            f"; {trial.objection}" if trial.objection else "",
        )
        return trial

    def _safe(self, number_format: NumberFormat) -> list[Trial]:
        """Return a number format's safe trials, the cheapest first."""
        safe = (trial for trial in self.trials if trial.number_format is number_format and not trial.objection)
        return sorted(safe, key=lambda trial: trial.cost)

    def _grow(self) -> None:
        """Go on from the larger input that loses least, if any passes."""
        log.info("In a letterbox, this model loses too much at its own size. Trying larger inputs.")
        trials = [self.attempt(Recipe(size)) for size in larger_sizes(self._size, self.model.spec.size_step)]
        if passed := [trial for trial in trials if trial.loss.passed]:
            self._size = min(passed, key=lambda trial: trial.drop).recipe.size

    def _try_shapes(self) -> None:
        spec = self.model.spec.at_size(self._size)
        space = self.space
        plain = [Precision(NumberFormat.FP32, trim, space.reductions[0]) for trim in space.trims]
        for precision in plain:
            self.attempt(Recipe(spec.size, precision))
        if space.reshapes and (size := own_aspect(spec, self._images.sizes)):
            self.attempt(Recipe(size, plain[0]))
        if space.shrinks and (safe := self._safe(NumberFormat.FP32)):
            for size in smaller_sizes(safe[0].recipe.size, spec.size_step):
                if self.attempt(Recipe(size, plain[-1])).objection:
                    break
        for trial in self._safe(NumberFormat.FP32)[:2] if len(space.reductions) > 1 else ():
            if can_reduce(spec.at_size(trial.recipe.size), self._images):
                self.attempt(trial.recipe.reduced())

    def _best_shapes(self) -> list[Recipe]:
        """Return the recipes in fp32 to go on from: the cheapest that are safe, and last the plainest."""
        plainest = Recipe(self._size, Precision(NumberFormat.FP32, self.space.trims[0], self.space.reductions[0]))
        safe = [trial.recipe for trial in self._safe(NumberFormat.FP32) if trial.recipe != plainest]
        allowed = [one for one in safe if self.space.holds(one.in_format(self.space.number_formats[0]))]
        return [*allowed[:_MOST_SHAPES], plainest] if self.attempt(plainest).loss.passed else []

    def _try_int8(self, shapes: Sequence[Recipe]) -> None:
        """Leave ever more in float, until the cheapest shape is safe or nothing more can be won."""
        from yolotiny.exporting.onnx_writer import float_graph
        from yolotiny.optimizing.quantization.recipe import int8_attempts

        spec = self.model.spec.at_size(shapes[0].size)
        for quantized in int8_attempts(float_graph(self.model), spec, self.calibration, self.space.int8_rules):
            if self._safe(NumberFormat.INT8) and quantized.float_share > _CHEAP_FLOAT_SHARE:
                log.info("That would do %.0f%% of the FLOPs in float, so it is not tried.", 100 * quantized.float_share)
                return
            trials = [self.attempt(shape.in_format(NumberFormat.INT8, quantized)) for shape in shapes]
            plainest = trials[-1].loss
            is_slight = plainest.is_safe() and plainest.expected.drop <= _SLIGHT * plainest.limits.ap50
            if not trials[0].objection or is_slight or not self.space.mixes_formats:
                return

    def run(self) -> None:
        """Try all that is worth it. The first trial is the model as it came."""
        if not self.attempt(Recipe(self._size)).loss.passed and self.space.grows:
            self._grow()
        self._try_shapes()
        shapes = self._best_shapes()
        for number_format in self.space.number_formats if shapes else ():
            try:
                if number_format is NumberFormat.INT8:
                    self._try_int8(shapes)
                else:
                    for shape in shapes:
                        self.attempt(shape.in_format(number_format))
            except YolotinyError as error:
                self.refusals[number_format] = error

    def best_in(self, number_format: NumberFormat) -> Trial | None:
        """Return a number format's cheapest trial that is safe."""
        return next((trial for trial in self._safe(number_format) if self.space.holds(trial.recipe)), None)

    def nearest(self) -> Trial:
        """Return the allowed trial that lost least, for when none is safe. It may still have passed."""
        allowed = [trial for trial in self.trials if self.space.holds(trial.recipe)]
        # With none, the search ended at fp32, and the failures there are what the user must hear of.
        allowed = allowed or [trial for trial in self.trials if not trial.loss.passed] or self.trials[-1:]
        return min(allowed, key=lambda trial: (len(trial.loss.excesses), trial.drop))

    def speeds(self, contenders: Sequence[Trial]) -> dict[Trial, float]:
        """Return each trial's images per second, after timing in turns those of the `contenders` that lie close."""
        speeds = {trial: trial.images_per_second for trial in self.trials}
        leader = max(contenders, key=speeds.__getitem__)
        close = [trial for trial in contenders if speeds[trial] >= _CLOSE * speeds[leader]]
        if len(close) == 1:
            return speeds
        engines = [self._opener_of(trial.recipe)() for trial in close]
        final = dict(zip(close, images_per_second(engines, self.timed_paths, _FINAL_ROUNDS), strict=True))
        # The machine's pace may have changed meanwhile, so they all go by the leader's first time.
        return speeds | {trial: speed * speeds[leader] / final[leader] for trial, speed in final.items()}

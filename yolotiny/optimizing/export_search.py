"""The search for `export`: each candidate is a file of the target's, and the fastest on the device is chosen."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from yolotiny.bundle.bundle import Bundle
from yolotiny.exporting.targets.description import file_spec
from yolotiny.exporting.targets.target import ExportRequest, Outputs, Target
from yolotiny.exporting.targets.trade_off import Candidate
from yolotiny.measuring.image_sets import ImageSet
from yolotiny.measuring.timing import images_per_second
from yolotiny.optimizing.export_outputs import warn_of_other_layout
from yolotiny.optimizing.export_plan import ExportPlan
from yolotiny.optimizing.recipes import WORTHWHILE, Recipe, own_aspect
from yolotiny.optimizing.search import Opener, Search, Trial
from yolotiny.predicting.engine import Engine
from yolotiny.runtimes.artifact import Artifact
from yolotiny.runtimes.choices import NumberFormat, Precision, Runtime
from yolotiny.runtimes.table import open_session
from yolotiny.verifying.accuracy_gate import Gate
from yolotiny.verifying.stress_gate import StressGate

Speeds = Mapping[Trial, float]
_LAYOUT_ROUNDS = 5


def _engine(artifact: Artifact, reduced: bool) -> Engine:
    return Engine([open_session(artifact)], reduced=reduced)


def opener_of(target: Target, request: ExportRequest, folder: Path) -> Opener:
    """Write a request's model into a folder, unless it is there, and return the function that loads it."""
    if request.outputs is Outputs.BOXES:
        # A graph that selects its boxes has a threshold, which would hide most of what AP counts.
        request = replace(request, outputs=request.own_outputs)
    if not folder.exists():
        folder.mkdir(parents=True)
        target.write(request, folder)
    number_format = target.computes_in(request.number_format)
    spec = file_spec(target, request)
    artifact = Artifact(folder / target.file, target.runtimes[0], spec, number_format, batch=request.batch)
    return partial(_engine, artifact, request.reduced)


def keeps_pace(with_layout: Opener, without: Opener, paths: Sequence[Path]) -> bool:
    """Say whether a file in the layout that the model came in is about as fast as the tuned one. Tell the user."""
    kept, tuned = images_per_second([with_layout(), without()], paths, _LAYOUT_ROUNDS)
    if kept < WORTHWHILE * tuned:
        warn_of_other_layout(f"that runs at {kept / tuned:.0%} of the speed here")
    return kept >= WORTHWHILE * tuned


def fastest(finalists: Sequence[Trial], speeds: Speeds, *, by_time: bool) -> Trial:
    """Choose among one trial of each number format, in the order in which the device is known to prefer them.

    None may measure slower than fp32. `by_time`, a narrower one must be clearly faster, and about the fastest of all.
    """
    exact = max((speeds[one] for one in finalists if one.number_format is NumberFormat.FP32), default=0)
    least = WORTHWHILE * max(speeds[one] for one in finalists) if by_time else 0
    to_beat = exact / WORTHWHILE if by_time else exact
    gaining = [one for one in finalists if one.number_format is NumberFormat.FP32 or speeds[one] > to_beat]
    return next((one for one in gaining if speeds[one] >= least), gaining[0])


class ExportSearch(Search):
    """Writes each recipe's model into a folder of its own under `scratch`."""

    def __init__(
        self,
        bundle: Bundle,
        plan: ExportPlan,
        images: ImageSet,
        gates: Sequence[Gate],
        scratch: Path,
        stress: StressGate | None = None,
    ) -> None:
        self.bundle = bundle
        self.plan = plan
        self._sizes = images.sizes
        self._scratch = scratch
        self._folders: dict[Recipe, Path] = {}
        # Paddle Lite aborts on whatever it cannot take.
        isolated = Runtime.PADDLE_LITE in plan.target.runtimes
        space = plan.space(images.sizes)
        # Pruning has searched the sizes. A model that has learnt these images would pass on them at too small a one.
        space = replace(space, shrinks=False) if bundle.manifest.slimmed and bundle.manifest.slimmed.steps else space
        super().__init__(plan.request.model, images, gates, space, self._written, isolated=isolated, stress=stress)

    def request_for(self, recipe: Recipe) -> ExportRequest:
        return replace(self.plan.request_for(recipe, self._sizes), calibration=self.calibration)

    def _written(self, recipe: Recipe) -> Opener:
        folder = self._folders.setdefault(recipe, self._scratch / str(len(self._folders)))
        return opener_of(self.plan.target, self.request_for(recipe), folder)

    def in_own_layout(self, tuned: Trial) -> Trial:
        """Return the like of a trial in the layout that the model came in, unless that is slower or less accurate."""
        recipe = tuned.recipe
        # That layout has one shape, and its readers decode every JPEG in full.
        filled = own_aspect(self.model.spec.at_size(recipe.size), self._sizes) if recipe.precision.trim else None
        number_format = NumberFormat.FP32 if tuned.number_format is NumberFormat.BF16 else tuned.number_format
        kept = self.attempt(
            Recipe(filled or recipe.size, Precision(number_format), recipe.quantized, keeps_layout=True)
        )
        if kept.objection and not (tuned.objection and kept.loss.passed):
            warn_of_other_layout(f"in that, {kept.objection}")
            return tuned
        return kept if keeps_pace(self._written(kept.recipe), self._written(recipe), self.timed_paths) else tuned

    def finalists(self) -> list[Trial]:
        """Return the best of each number format. If none is safe, there is just the one that came nearest."""
        best = [trial for trial in map(self.best_in, self.space.number_formats) if trial]
        if not best and self.refusals:
            raise next(iter(self.refusals.values()))
        return best or [self.nearest()]

    def candidate(self, trial: Trial, speed: float, *, on_device: bool = False, chosen: bool = False) -> Candidate:
        recipe = trial.recipe
        precision = recipe.precision
        shortcuts = str(precision).split("+")[1:]
        shortcuts += ["headroom"] if recipe.quantized and recipe.quantized.has_headroom else []
        shortcuts += ["ultralytics"] if recipe.keeps_layout else []
        shortcuts += ["pruned"] if self.bundle.manifest.slimmed else []
        return Candidate(
            size=recipe.size,
            flops=trial.flops,
            number_format=precision.number_format.value,
            shortcuts=tuple(shortcuts),
            layers_in_float=len(recipe.quantized.in_float) if recipe.quantized else 0,
            megabytes=sum(file.stat().st_size for file in self._folders[recipe].glob("model.*")) / 1e6,
            ap50=trial.loss.after.ap50,
            ap50_interval=trial.ap50_interval,
            drop=trial.loss.spent.ap50,
            drop_reach=trial.loss.expected.reach,
            images_per_second=speed,
            timed_on="device" if on_device else "here",
            objection=trial.objection,
            chosen=chosen,
        )

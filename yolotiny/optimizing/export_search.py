"""The search for `export`: each candidate is a file of the target's, and the fastest on the device is chosen."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from yolotiny.bundle.bundle import Bundle
from yolotiny.exporting.targets.description import file_spec
from yolotiny.exporting.targets.target import ExportRequest
from yolotiny.exporting.targets.trade_off import Candidate
from yolotiny.measuring.image_sets import ImageSet
from yolotiny.optimizing.export_plan import ExportPlan
from yolotiny.optimizing.recipes import WORTHWHILE, Recipe
from yolotiny.optimizing.search import Opener, Search, Trial
from yolotiny.predicting.engine import Engine
from yolotiny.runtimes.artifact import Artifact
from yolotiny.runtimes.choices import NumberFormat, Runtime
from yolotiny.runtimes.table import open_session
from yolotiny.verifying.accuracy_gate import Gate

Speeds = Mapping[Trial, float]


def _engine(artifact: Artifact, reduced: bool) -> Engine:
    return Engine([open_session(artifact)], reduced=reduced)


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
        self, bundle: Bundle, plan: ExportPlan, images: ImageSet, gates: Sequence[Gate], scratch: Path
    ) -> None:
        self.bundle = bundle
        self.plan = plan
        self._sizes = images.sizes
        self._scratch = scratch
        self._folders: dict[Recipe, Path] = {}
        # Paddle Lite aborts on whatever it cannot take.
        isolated = Runtime.PADDLE_LITE in plan.target.runtimes
        super().__init__(plan.request.model, images, gates, plan.space(images.sizes), self._written, isolated=isolated)

    def request_for(self, recipe: Recipe) -> ExportRequest:
        return replace(self.plan.request_for(recipe, self._sizes), calibration=self.calibration)

    def _written(self, recipe: Recipe) -> Opener:
        target = self.plan.target
        request = self.request_for(recipe)
        # A graph that selects its boxes has a threshold, which would hide most of what AP counts.
        request = replace(request, outputs=request.own_outputs)
        if recipe not in self._folders:
            self._folders[recipe] = self._scratch / str(len(self._folders))
            self._folders[recipe].mkdir(parents=True)
            target.write(request, self._folders[recipe])
        artifact = Artifact(
            self._folders[recipe] / target.file,
            target.runtimes[0],
            file_spec(target, request),
            target.computes_in(request.number_format),
            batch=request.batch,
        )
        return partial(_engine, artifact, request.reduced)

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

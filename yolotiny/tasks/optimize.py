"""Quantization: try faster ways to run a bundle, and keep those that stay accurate."""

import shutil
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from yolotiny.arguments import checks_arguments
from yolotiny.bundle.bundle import Bundle, open_bundle
from yolotiny.bundle.names import INT8_MODEL
from yolotiny.bundle.variants import Variant, with_choice
from yolotiny.bundle.writing import finish_bundle, replacing_bundle
from yolotiny.errors import YolotinyError, some
from yolotiny.exporting.targets.target import Int8Rules, Quantized
from yolotiny.files.disk import PathLike
from yolotiny.files.outputs import locked
from yolotiny.measuring.image_sets import ImageSet
from yolotiny.measuring.timing import is_faster_on_one_core
from yolotiny.optimizing.recipes import Recipe, Space, useful_trims
from yolotiny.optimizing.search import Search, Trial
from yolotiny.predicting.engine import Engine
from yolotiny.predicting.opening import EngineChoices, open_engine
from yolotiny.predicting.selection import reference_error
from yolotiny.results import Result, Table
from yolotiny.runtimes import machine
from yolotiny.runtimes.choices import FP32, NumberFormat, Precision, Runtime, Trim
from yolotiny.verifying.accuracy_gate import Gate, Limits

_MOST_COMPILED_AHEAD = 6


@dataclass(frozen=True)
class PrecisionResult:
    """One number format, named by `precision`. `drop` is the AP50 lost against fp32.

    The figures are None if it could not be tried.
    """

    precision: str
    backend: str
    kept: bool
    ap50: float | None
    drop: float | None
    images_per_second: float | None
    detail: str


class Optimization(Result, list[PrecisionResult]):
    """What `optimize` tried: a list with a row for each number format and its shortcuts."""

    def _headline(self) -> str:
        kept = sorted((row for row in self if row.kept), key=lambda row: -(row.images_per_second or 0))
        speeds = (f"{row.precision} ({row.images_per_second:.0f} images/s)" for row in kept)
        return f"kept {some(speeds, 3)}"

    def _table(self) -> Table:
        return Table.of(PrecisionResult, self)


class _BundleSearch(Search):
    """Runs each recipe from a draft of the bundle, as a Predictor would."""

    def __init__(self, draft: Bundle, base: Engine, images: ImageSet, gate: Gate) -> None:
        self.draft = draft
        self.plan = plan = base.plan
        self._stored: Quantized | None = None
        spec = draft.spec
        lower = (NumberFormat.BF16, NumberFormat.FP16, NumberFormat.INT8)
        trims = (
            (*useful_trims(spec, images.sizes), Trim.TIGHT)
            if spec.preprocessing.keeps_aspect and spec.size_step
            else ()
        )
        space = Space(
            (NumberFormat.FP32, *((NumberFormat.TF32,) if plan.device.gpus else ()), *lower),
            (Trim.NONE, *dict.fromkeys(trims)),
            (False,) if plan.device.is_gpu else (False, True),
            # It serves both runtimes. OpenVINO gains by a range for each channel, which ONNX Runtime runs in float.
            int8_rules=Int8Rules(per_tensor=plan.backend is Runtime.ONNXRUNTIME, results=True),
        )
        if reason := replace(plan, precision=Precision(NumberFormat.INT8)).unsupported:
            space = replace(space, number_formats=space.number_formats[:-1])
        super().__init__(draft.read_any_model(), images, [gate], space, lambda recipe: partial(self.open, recipe))
        if reason:
            self.refusals[NumberFormat.INT8] = YolotinyError(reason)

    def store(self, quantized: Quantized | None) -> None:
        """Make this the draft's int8 model."""
        import onnx

        from yolotiny.exporting.onnx_writer import save_onnx

        if quantized and quantized is not self._stored:
            save_onnx(onnx.load_from_string(quantized.graph), self.draft.locate(INT8_MODEL), self.draft.spec)
            self.draft = finish_bundle(self.draft.path, self.draft.manifest)
            self._stored = quantized

    def open(self, recipe: Recipe, threads: int | None = None) -> Engine:
        self.store(recipe.quantized)
        choices = EngineChoices(self.plan.backend, str(self.plan.device), str(recipe.precision), threads)
        return open_engine(self.draft, choices)

    def final_trials(self) -> list[Trial]:
        """Return the trials, but those of other int8 models than the best. A bundle holds only one."""
        in_int8 = [trial for trial in self.trials if trial.recipe.quantized]
        best = self.best_in(NumberFormat.INT8) or min(in_int8, key=lambda trial: trial.loss.spent.ap50, default=None)
        return [trial for trial in self.trials if trial.recipe.quantized in (None, best and best.recipe.quantized)]

    def variants(
        self, kept: Sequence[Trial], speeds: Mapping[Trial, float], earlier: Sequence[Variant]
    ) -> list[Variant]:
        """Record the trials that are kept, and mark the one that `auto` is to use."""
        recipes = {trial.number_format: trial.recipe for trial in kept}
        errors = {one: reference_error(self.draft, self.open(recipes[one]).sessions[0]) for one in recipes}
        variants = [
            Variant(
                trial.recipe.precision,
                self.plan.backend,
                self.plan.device.kind,
                images_per_second=speeds[trial],
                ap50=trial.loss.after.ap50,
                drop=trial.loss.ap50,
                reference_error=errors[trial.number_format],
                judged_by=self.validation.measured_by("fp32"),
                cpu_features=machine.features(),
            )
            for trial in kept
        ]
        return [
            replace(one, single_core=is_faster_on_one_core(partial(self.open, trial.recipe), self.timed_paths))
            if one.chosen
            else one
            for one, trial in zip(with_choice(variants, earlier), kept, strict=True)
        ]


def _has_int8(variants: Sequence[Variant]) -> bool:
    return any(variant.precision.number_format is NumberFormat.INT8 for variant in variants)


def _report(search: _BundleSearch, speeds: Mapping[Trial, float], kept: Sequence[Variant]) -> Optimization:
    verdicts = {variant.precision: "; `auto` uses this" if variant.chosen else "" for variant in kept}
    backend = search.plan.backend.value
    rows = Optimization()
    for trial in search.final_trials():
        precision = trial.recipe.precision
        verdict = verdicts.get(precision, f"; loses too much: {trial.objection}")
        figures = trial.loss.after.ap50, trial.loss.ap50, speeds[trial]
        detail = f"by {search.validation.measured_by('fp32')}; expected drop {trial.loss.spent.ap50:.4f}{verdict}"
        rows.append(PrecisionResult(str(precision), backend, precision in verdicts, *figures, detail))
    for number_format, error in search.refusals.items():
        reason = str(error).replace(str(search.draft.path), "the bundle")
        rows.append(PrecisionResult(number_format.value, backend, False, None, None, None, f"not tried: {reason}"))
    return rows


@checks_arguments
def optimize(
    bundle: PathLike,
    *,
    data: PathLike | None = None,
    images: PathLike | None = None,
    split: str | None = None,
    max_drop: float | None = None,
    backend: str = "auto",
    device: str | int = "cpu",
    max_ap_drop: float | None = None,
    seed: int = 0,
) -> Optimization:
    """Quantize a bundle, and keep in it the number formats that pass the accuracy gate.

    Each is also tried with trimmed padding and reduced decoding. With `images` and no `data`, accuracy is agreement
    with fp32. The arguments are the flags of `yolotiny optimize`.
    """
    if open_bundle(bundle).require_sealed().lone:
        raise YolotinyError(f"{bundle} is a lone ONNX file, with no place for the results. Give its bundle folder.")
    with locked(bundle):
        # Another command may have replaced the bundle while this one waited.
        original = open_bundle(bundle).require_sealed()
        limits = Limits.after(original.manifest.slimmed, max_drop, max_ap_drop)
        limits.require_room(original.name)
        given = ImageSet.read(original.spec.labels, data, images, split, "optimize", seed=seed).at_most()
        report = _optimize(original, given, limits, EngineChoices(backend, device, str(FP32)))
        _compile_ahead(open_bundle(bundle), given)
        return report


def _compile_ahead(bundle: Bundle, images: ImageSet) -> None:
    """Run an int8 choice on the images' usual shapes, so that even its first start here finds them in the cache."""
    choices = {(one.backend, one.precision.number_format) for one in bundle.manifest.variants if one.chosen}
    if (Runtime.OPENVINO, NumberFormat.INT8) not in choices:
        return
    engine = open_engine(bundle, EngineChoices(device="cpu"))
    usual = Counter(engine.canvas_size(*size) for size in images.sizes).most_common(_MOST_COMPILED_AHEAD)
    for (width, height), _ in usual:
        engine.likely(np.zeros((height, width, 3), np.uint8), engine.spec.score)


def _optimize(original: Bundle, given: ImageSet, limits: Limits, choices: EngineChoices) -> Optimization:
    for name in original.manifest.files.keys() - {INT8_MODEL}:
        original.checked(name)
    # A damaged int8 model is what this makes anew.
    with replacing_bundle(original.path, original, overwrite=True) as draft:
        for name in original.manifest.files.keys() - {INT8_MODEL}:
            shutil.copyfile(original.checked(name), draft / name)
        copy = finish_bundle(draft, replace(original.manifest, variants=()))
        base = open_engine(copy, choices)
        search = _BundleSearch(copy, base, given, Gate.on(base, given, limits, original.path))
        search.run()
        accurate = [trial for trial in search.final_trials() if not trial.objection]
        speeds = search.speeds(accurate)
        earlier = [variant for variant in original.manifest.variants if variant.device is base.plan.device.kind]
        kept = search.variants(accurate, speeds, earlier)
        # What was validated on the other kind of device still holds.
        others = [variant for variant in original.manifest.variants if variant.device is not base.plan.device.kind]
        if _has_int8(others):
            shutil.copyfile(original.checked(INT8_MODEL), draft / INT8_MODEL)
        elif not _has_int8(kept):
            (draft / INT8_MODEL).unlink(missing_ok=True)
        finish_bundle(draft, replace(original.manifest, variants=(*kept, *others)))
    return _report(search, speeds, kept)

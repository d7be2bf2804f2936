"""Quantization: try faster ways to run a bundle, and keep those that stay accurate."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from yolotiny.arguments import checks_arguments
from yolotiny.arrays import evenly_spaced
from yolotiny.bundle.bundle import Bundle, open_bundle
from yolotiny.bundle.names import INT8_MODEL
from yolotiny.bundle.variants import Variant, with_choice
from yolotiny.bundle.writing import finish_bundle, replacing_bundle
from yolotiny.errors import YolotinyError, log, some
from yolotiny.exporting.targets.target import Int8Rules, Quantized
from yolotiny.files.disk import PathLike
from yolotiny.files.outputs import locked
from yolotiny.images.loading import load_with_size
from yolotiny.measuring.image_sets import ImageSet, divide
from yolotiny.measuring.timing import images_per_second, is_faster_on_one_core
from yolotiny.predicting.engine import Engine
from yolotiny.predicting.opening import EngineChoices, open_engine
from yolotiny.predicting.selection import reference_error
from yolotiny.results import Result, Table
from yolotiny.runtimes import machine
from yolotiny.runtimes.choices import FP32, NumberFormat, Precision
from yolotiny.verifying.accuracy_gate import Gate, Limits, Loss

_MOST_TIMED = 48
_FEWEST_RUNS = 12
_SECONDS_A_ROUND = 0.2
_FIRST_ROUNDS = 3
# Those that reach this share of the best speed in the first rounds are timed in more.
_CLOSE = 0.75
_FINAL_ROUNDS = 15
# With no more than this share of its FLOPs in float, an int8 model is about as fast as with none.
_CHEAP_FLOAT_SHARE = 0.05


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


class _PrecisionRuns:
    """Opens each precision on a draft of the bundle, and measures its accuracy."""

    def __init__(self, bundle: Bundle, base: Engine, gate: Gate) -> None:
        self.bundle = bundle
        self.plan = base.plan
        self.gate = gate
        self.samples = gate.reference.samples
        self.engines = {FP32: base}
        self.losses = {FP32: self.gate.loss(self.gate.scores)}
        self.refusals: dict[NumberFormat, str] = {}

    def is_kept(self, precision: Precision) -> bool:
        return self.losses[precision].passed

    def _open(self, precision: Precision, threads: int | None = None) -> Engine:
        return open_engine(
            self.bundle, EngineChoices(self.plan.backend, str(self.plan.device), str(precision), threads)
        )

    def _measure_one(self, precision: Precision) -> None:
        if precision in self.engines:
            return
        engine = self._open(precision)
        self.losses[precision] = self.gate.loss_of(engine)
        # Only now, since a backend that compiles at first use may yet refuse it.
        self.engines[precision] = engine

    @cached_property
    def _can_reduce(self) -> bool:
        """Say whether most of the images are JPEGs that can be reduced. Others would show nothing about its cost."""
        needed = self.bundle.spec.preprocessing.scaled_size
        images = (load_with_size(sample.path, needed) for sample in evenly_spaced(self.samples, _MOST_TIMED))
        is_reduced = (one.pixels.shape[1] < one.width for one in images)
        return not self.plan.device.is_gpu and bool(np.mean(list(is_reduced)) > 0.5)

    def measure(self, number_format: NumberFormat) -> list[Precision]:
        """Measure a number format, alone and with each shortcut that can apply. Return what was measured."""
        tried = [Precision(number_format)]
        if self.bundle.spec.preprocessing.keeps_aspect and self.bundle.spec.size_step:
            tried.append(Precision(number_format, trim=True))
        for precision in tried:
            self._measure_one(precision)
        if self._can_reduce:
            trim = tried[-1].trim and self.is_kept(tried[-1])
            tried.append(Precision(number_format, trim, reduced=True))
            self._measure_one(tried[-1])
        return tried

    def _measure_int8_model(self, quantized: Quantized) -> list[Loss]:
        """Make this the bundle's int8 model, and return its loss alone and with each shortcut that fp32 bears."""
        import onnx

        from yolotiny.exporting.onnx_writer import save_onnx

        save_onnx(onnx.load_from_string(quantized.graph), self.bundle.locate(INT8_MODEL), self.bundle.spec)
        self.bundle = finish_bundle(self.bundle.path, self.bundle.manifest)
        # What was measured on an earlier file says nothing of this one.
        self.engines = {
            one: engine for one, engine in self.engines.items() if one.number_format is not NumberFormat.INT8
        }
        hopeful = {(one.trim, one.reduced) for one in self.engines if self.is_kept(one)}
        return [self.losses[one] for one in self.measure(NumberFormat.INT8) if (one.trim, one.reduced) in hopeful]

    def measure_int8(self, calibration: Sequence[Path]) -> None:
        """Leave ever more in float until int8 passes with every shortcut. Failing that, take the attempt with most.

        Once an attempt has passed in some way, no later one is worth much time in float.
        """
        from yolotiny.exporting.onnx_writer import float_graph
        from yolotiny.optimizing.quantization.recipe import int8_attempts

        model = self.bundle.read_any_model()
        tried: list[tuple[int, Quantized]] = []
        for quantized in int8_attempts(float_graph(model), model.spec, calibration, Int8Rules()):
            has_passed = any(passes for passes, _ in tried)
            if has_passed and (share := quantized.float_share) > _CHEAP_FLOAT_SHARE:
                log.info("That would do %.0f%% of the FLOPs in float, so a faster attempt is kept.", 100 * share)
                break
            losses = self._measure_int8_model(quantized)
            # A narrow pass may be chance, which is reason enough to try the first step towards float.
            has_margin = bool(tried) or all(loss.ap50 <= self.gate.limits.ap50 / 2 for loss in losses)
            if has_margin and all(loss.passed for loss in losses):
                return
            log.info("In int8, %s.", some(losses[-1].excesses) or f"AP50 changed by {-losses[-1].ap50:+.4f}")
            tried.append((sum(loss.passed for loss in losses), quantized))
        passes, best = max(tried, key=lambda attempt: attempt[0])
        if passes and best is not tried[-1][1]:
            self._measure_int8_model(best)

    def try_lower_precisions(self, calibration: Sequence[Path]) -> None:
        lower = [NumberFormat.BF16, NumberFormat.FP16, NumberFormat.INT8]
        for number_format in [NumberFormat.TF32, *lower] if self.plan.device.gpus else lower:
            try:
                if number_format is NumberFormat.INT8 and number_format in self.plan.number_formats:
                    self.measure_int8(calibration)
                else:
                    self.measure(number_format)
            except YolotinyError as error:
                self.refusals[number_format] = str(error).replace(str(self.bundle.path), "the bundle")

    @property
    def _timed_paths(self) -> list[Path]:
        return [sample.path for sample in self.samples[:_MOST_TIMED]]

    def _time(self, precisions: Sequence[Precision], expected: float, rounds: int) -> dict[Precision, float]:
        # A fast model gets more runs, or chance would decide between its precisions.
        runs = max(_FEWEST_RUNS, round(expected * _SECONDS_A_ROUND))
        engines = [self.engines[precision] for precision in precisions]
        speeds = images_per_second(engines, self._timed_paths, runs, rounds)
        return dict(zip(precisions, speeds, strict=True))

    def _speeds(self) -> dict[Precision, float]:
        """Time all precisions briefly, and then at length those between which the choice lies."""
        speeds = self._time(list(self.engines), self._time([FP32], 0, 1)[FP32], _FIRST_ROUNDS)
        kept = list(filter(self.is_kept, speeds))
        leader = max(kept, key=speeds.__getitem__)
        close = [precision for precision in kept if speeds[precision] >= _CLOSE * speeds[leader]]
        if len(close) == 1:
            return speeds
        final = self._time(close, speeds[leader], _FINAL_ROUNDS)
        # The machine's pace may have changed meanwhile, so the others move with the leader.
        return {precision: speed * final[leader] / speeds[leader] for precision, speed in speeds.items()} | final

    def with_core_choice(self, variant: Variant) -> Variant:
        """Record in the chosen variant whether one image at a time is faster on a single core."""
        if not variant.chosen:
            return variant
        return replace(
            variant, single_core=is_faster_on_one_core(partial(self._open, variant.precision), self._timed_paths)
        )

    def timed(self, measured_by: str) -> list[Variant]:
        speeds = self._speeds()
        return [
            Variant(
                precision,
                self.plan.backend,
                self.plan.device.kind,
                images_per_second=speeds[precision],
                ap50=self.losses[precision].after.ap50,
                drop=self.losses[precision].ap50,
                reference_error=reference_error(self.bundle, engine.sessions[0]),
                judged_by=measured_by,
                cpu_features=machine.features(),
            )
            for precision, engine in self.engines.items()
        ]


def _has_int8(variants: Sequence[Variant]) -> bool:
    return any(variant.precision.number_format is NumberFormat.INT8 for variant in variants)


def _report(measured: Sequence[Variant], kept: Sequence[Variant], trials: _PrecisionRuns) -> Optimization:
    verdicts = {variant.precision: "; `auto` uses this" if variant.chosen else "" for variant in kept}
    rows = Optimization()
    for variant in measured:
        excesses = trials.losses[variant.precision].excesses
        verdict = verdicts.get(variant.precision, f"; loses too much: {some(excesses)}")
        figures = variant.ap50, variant.drop, variant.images_per_second
        detail = f"by {variant.judged_by}{verdict}"
        rows.append(
            PrecisionResult(
                str(variant.precision), variant.backend.value, variant.precision in verdicts, *figures, detail
            )
        )
    for number_format, reason in trials.refusals.items():
        rows.append(
            PrecisionResult(
                number_format.value, trials.plan.backend.value, False, None, None, None, f"not tried: {reason}"
            )
        )
    return rows


@checks_arguments
def optimize(
    bundle: PathLike,
    *,
    data: PathLike | None = None,
    images: PathLike | None = None,
    split: str | None = None,
    max_drop: float = 0.01,
    backend: str = "auto",
    device: str | int = "cpu",
    max_ap_drop: float | None = None,
) -> Optimization:
    """Quantize a bundle, and keep in it the number formats that pass the accuracy gate.

    Each is also tried with trimmed padding and reduced decoding. With `images` and no `data`, accuracy is agreement
    with fp32. The arguments are the flags of `yolotiny optimize`.
    """
    limits = Limits.of(max_drop, max_ap_drop)
    if open_bundle(bundle).require_sealed().lone:
        raise YolotinyError(f"{bundle} is a lone ONNX file, with no place for the results. Give its bundle folder.")
    with locked(bundle):
        # Another command may have replaced the bundle while this one waited.
        original = open_bundle(bundle).require_sealed()
        given = ImageSet.read(original.spec.labels, data, images, split, "optimize")
        return _optimize(original, given, limits, EngineChoices(backend, device, str(FP32)))


def _optimize(original: Bundle, given: ImageSet, limits: Limits, choices: EngineChoices) -> Optimization:
    calibration, validation = map(given.part, divide(len(given.samples)))
    for name in original.manifest.files.keys() - {INT8_MODEL}:
        original.checked(name)
    # A damaged int8 model is what this makes anew.
    with replacing_bundle(original.path, original, overwrite=True) as draft:
        for name in original.manifest.files.keys() - {INT8_MODEL}:
            shutil.copyfile(original.checked(name), draft / name)
        copy = finish_bundle(draft, replace(original.manifest, variants=()))
        base = open_engine(copy, choices)
        trials = _PrecisionRuns(copy, base, Gate.on(base, validation, limits, original.path))
        trials.measure(NumberFormat.FP32)
        trials.try_lower_precisions(calibration.paths)
        measured = trials.timed(validation.measured_by("fp32"))
        earlier = [variant for variant in original.manifest.variants if variant.device is base.plan.device.kind]
        accurate = [variant for variant in measured if trials.is_kept(variant.precision)]
        kept = [trials.with_core_choice(variant) for variant in with_choice(accurate, earlier)]
        # What was validated on the other kind of device still holds.
        others = [variant for variant in original.manifest.variants if variant.device is not base.plan.device.kind]
        if _has_int8(others):
            shutil.copyfile(original.checked(INT8_MODEL), draft / INT8_MODEL)
        elif not _has_int8(kept):
            (draft / INT8_MODEL).unlink(missing_ok=True)
        finish_bundle(draft, replace(original.manifest, variants=(*kept, *others)))
    return _report(measured, kept, trials)

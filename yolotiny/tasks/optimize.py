"""Try faster ways to run a bundle, and keep those that stay accurate."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from yolotiny.backends.selection import TRIM, precisions_of, reference_error
from yolotiny.bundle.bundle import Bundle, finish_bundle, open_bundle, replacing_bundle
from yolotiny.bundle.manifest import INT8_MODEL, Variant
from yolotiny.datasets.dataset import Sample
from yolotiny.datasets.reading import read_dataset
from yolotiny.errors import YolotinyError, fraction, log
from yolotiny.importing.normalization import find_images
from yolotiny.measuring import scoring
from yolotiny.measuring.timing import images_per_second
from yolotiny.predicting.engine import Engine, EngineChoices
from yolotiny.support import machine
from yolotiny.support.extras import require
from yolotiny.support.files import PathLike
from yolotiny.tasks.evaluate import detect_all, for_scoring
from yolotiny.tasks.features import bundle_arrays

_FEWEST_IMAGES = 8
_MOST_CALIBRATED = 100
_MOST_JUDGED = 2000
_MOST_TIMED = 64


@dataclass(frozen=True)
class Trial:
    """`drop` is the AP50 lost against fp32. The figures are None for a precision that could not be tried."""

    precision: str
    backend: str
    kept: bool
    ap50: float | None
    drop: float | None
    images_per_second: float | None
    detail: str


def divide(count: int) -> tuple[list[int], list[int]]:
    """Indices to calibrate on, and other indices to judge on."""
    order = np.random.default_rng(0).permutation(count).tolist()
    cut = min(count // 4, _MOST_CALIBRATED)
    return order[:cut], sorted(order[cut : cut + _MOST_JUDGED])


def _as_seen_by(engine: Engine, paths: Sequence[Path]) -> list[Sample]:
    """Without labels, fp32's detections stand in for the truth. Its near misses count neither way."""
    score = engine.settings.score
    found = detect_all(engine, paths, engine.settings.with_thresholds(score / 2, None, scoring.EVAL_MAX_BOXES), "fp32")
    return [Sample(path, one.boxes, one.class_ids, one.scores <= score) for path, one in zip(paths, found, strict=True)]


def _measure(engine: Engine, samples: Sequence[Sample], judged_by: str) -> Variant:
    plan = engine.plan
    paths = [sample.path for sample in samples]
    settings = engine.settings
    ap50 = scoring.score(
        samples, detect_all(engine, paths, for_scoring(settings), plan.precision), len(settings.labels)
    ).ap50
    # Other work on the machine can only slow a round down.
    speed = max(images_per_second(engine, paths[:_MOST_TIMED], _MOST_TIMED) for _ in range(2))
    error = reference_error(engine.bundle, engine.backends[0])
    device = "cuda" if plan.gpus else "cpu"
    return Variant(plan.precision, plan.backend, device, speed, ap50, 0.0, error, judged_by, machine.features())


def _with_int8(draft: Path, bundle: Bundle, calibration: Sequence[Path]) -> Bundle:
    from yolotiny.exporting.quantization import write_int8

    log.info("Calibrating int8 on %d images.", len(calibration))
    write_int8(bundle.manifest.settings, bundle_arrays(bundle), calibration, draft / INT8_MODEL)
    return finish_bundle(draft, bundle.manifest)


def _try_all(
    draft: Path, base: Engine, calibration: Sequence[Path], samples: Sequence[Sample], judged_by: str
) -> dict[str, Variant | str]:
    """Each precision's figures, or the reason that it has none."""
    bundle = base.bundle
    plan = base.plan
    results = dict[str, Variant | str]()
    trims = ("", TRIM) if base.settings.preprocessing.resize == "letterbox" else ("",)
    for arithmetic in ("fp32", "bf16", "fp16", "int8"):
        try:
            if arithmetic == "int8" and arithmetic in precisions_of(plan.backend, plan.gpus):
                bundle = _with_int8(draft, bundle, calibration)
            engines = [Engine(bundle, EngineChoices(plan.backend, plan.device, arithmetic + trim)) for trim in trims]
        except YolotinyError as error:
            results[arithmetic] = str(error).replace(str(draft), "the bundle")
            continue
        results |= {engine.plan.precision: _measure(engine, samples, judged_by) for engine in engines}
    return results


def optimize(
    bundle: PathLike,
    *,
    data: PathLike | None = None,
    images: PathLike | None = None,
    split: str | None = None,
    max_drop: float = 0.01,
    backend: str = "auto",
    device: str | int = "cpu",
) -> list[Trial]:
    """Try each precision, also with trimmed padding, and keep those that lose at most `max_drop` AP50.

    With `images` and no `data`, accuracy is agreement with fp32.
    """
    fraction("--max-drop", max_drop)
    original = open_bundle(bundle).require_sealed()
    if original.lone:
        raise YolotinyError(f"{bundle} is a lone ONNX file, with no place for the results. Give its bundle folder.")
    if data is None and images is None:
        raise YolotinyError("optimize needs pictures to judge by. Give --data, or unlabelled ones with --images.")
    require("faster_coco_eval", "Measuring accuracy")
    labelled = (
        None if data is None else read_dataset(data, images, split).matched(original.manifest.settings.labels).samples
    )
    paths = [sample.path for sample in labelled] if labelled else find_images(images or "")
    if len(paths) < _FEWEST_IMAGES:
        raise YolotinyError(
            f"{data or images} has {len(paths)} images. Give at least {_FEWEST_IMAGES}; a few hundred are better."
        )
    calibrated, judged = divide(len(paths))
    with replacing_bundle(original.path) as draft:
        for name in original.manifest.files.keys() - {INT8_MODEL}:
            shutil.copyfile(original.checked(name), draft / name)
        base = Engine(
            finish_bundle(draft, replace(original.manifest, variants=())), EngineChoices(backend, device, "fp32")
        )
        samples = (
            [labelled[place] for place in judged] if labelled else _as_seen_by(base, [paths[place] for place in judged])
        )
        judged_by = f"{'labels' if labelled else 'agreement with fp32'} on {len(samples)} images"
        results = _try_all(draft, base, [paths[place] for place in calibrated], samples, judged_by)
        fp32 = results["fp32"]
        if isinstance(fp32, str) or fp32.ap50 == 0:
            raise YolotinyError(
                f"{bundle} finds nothing right in {data or images} to judge by. Run `yolotiny diagnose`."
            )
        measured = {
            name: replace(one, drop=fp32.ap50 - one.ap50) for name, one in results.items() if isinstance(one, Variant)
        }
        kept = [variant for variant in measured.values() if variant.drop <= max_drop]
        # What was judged on the other kind of device still holds.
        others = [variant for variant in original.manifest.variants if variant.device != fp32.device]
        if any(variant.precision.startswith("int8") for variant in others):
            shutil.copyfile(original.checked(INT8_MODEL), draft / INT8_MODEL)
        elif not any(variant.precision.startswith("int8") for variant in kept):
            (draft / INT8_MODEL).unlink(missing_ok=True)
        finish_bundle(draft, replace(original.manifest, variants=(*kept, *others)))
    fastest = max(kept, key=lambda variant: variant.images_per_second)

    def trial(name: str) -> Trial:
        if (one := measured.get(name)) is None:
            return Trial(name, fp32.backend, False, None, None, None, f"not tried: {results[name]}")
        detail = f"by {judged_by}" + (
            "; `auto` uses this" if one is fastest else "" if one in kept else "; loses too much"
        )
        return Trial(name, one.backend, one in kept, one.ap50, one.drop, one.images_per_second, detail)

    return [trial(name) for name in results]

"""Find the settings that weights do not store."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import cv2
import numpy as np

from yolotiny.arguments import checks_arguments
from yolotiny.arrays import evenly_spaced
from yolotiny.bundle.bundle import Bundle, open_bundle
from yolotiny.bundle.manifest import Soundness
from yolotiny.concurrency.progress import track
from yolotiny.datasets.dataset import Sample
from yolotiny.datasets.reading import read_dataset
from yolotiny.errors import YolotinyError
from yolotiny.exporting.model_formats import ONNX, ONNX_END_TO_END, PIR, formats_of
from yolotiny.files.disk import PathLike
from yolotiny.files.outputs import OutputFile
from yolotiny.grids import image_grid
from yolotiny.images.finding import find_images
from yolotiny.images.loading import encode_image, image_suffix, load_image
from yolotiny.importing.normalization import Inference, infer_normalization
from yolotiny.measuring.accuracy import agreement_score
from yolotiny.measuring.guesses import (
    Guess,
    GuessEvaluator,
    common_anchors,
    other_formulas,
    other_inputs,
    other_masks,
    scaled_anchors,
)
from yolotiny.predicting.engine import Engine
from yolotiny.predicting.opening import EngineChoices, open_engine
from yolotiny.results import Result, Table
from yolotiny.spec.spec import Spec

_MOST_IMAGES = 256
_MOST_ROUNDS = 5
_LEAST_GAIN = 0.02
# What nothing here tests.
_NEVER_TRIED = ("size", "interpolation")
_SHEET_IMAGES = 4
_SHEET_SIDE = 320


@dataclass(frozen=True, repr=False)
class Diagnosis(Result):
    """What `diagnose` found.

    `suggested` holds only the settings to change, keyed and spelled as `freeze`'s flags, and `command` applies them.
    `untested` names the settings that it did not try, or could not tell from another value.
    """

    suggested: dict[str, str]
    command: str | None
    notes: list[str]
    untested: list[str]

    def _headline(self) -> str:
        return f"Run: {self.command}" if self.command else "Nothing to change"

    def _table(self) -> Table:
        rows = [(name, "change", value) for name, value in self.suggested.items()]
        return Table(("setting", "finding", "value"), [*rows, *((name, "untested", None) for name in self.untested)])


def _needing_labels(spec: Spec) -> list[str]:
    """Name the settings of a model that only labelled images can test."""
    anchors = ["anchors", "masks"] if spec.heads and spec.heads.anchors else []
    formula = ["formula"] if "formula" in spec.assumed else []
    padding = ["padding"] if "padding" in spec.assumed else []
    return [*anchors, *formula, "resize", *padding, "labels"]


def _rivals(evaluator: GuessEvaluator, guess: Guess, inferred: Inference) -> list[Guess]:
    """List every single change to a guess."""
    spec = guess.spec
    others = [
        *other_inputs(spec, inferred.normalize),
        *other_formulas(spec),
        *other_masks(spec),
        *common_anchors(spec),
        *scaled_anchors(spec),
    ]
    moved = evaluator.likely_classes(guess)
    reordered = replace(guess, meaning=tuple(moved[current] for current in guess.meaning))
    return [rival for rival in (*(replace(guess, spec=other) for other in others), reordered) if rival != guess]


def _search(evaluator: GuessEvaluator, guess: Guess, inferred: Inference, notes: list[str]) -> tuple[Guess, list[str]]:
    """Take the best single change for as long as its gain is beyond noise. Also list the settings left in doubt."""
    for _ in range(_MOST_ROUNDS):
        found = evaluator.detections(guess)
        merit = evaluator.merit(found)
        rivals = _rivals(evaluator, guess, inferred)
        gains = [
            evaluator.merit(evaluator.detections(rival)) - merit
            for rival in track(rivals, "Trying settings", len(rivals))
        ]
        by_gain = sorted(zip(gains, rivals, strict=True), key=lambda pair: -pair[0])
        better = (
            pair
            for pair in by_gain
            if pair[0] > _LEAST_GAIN and evaluator.beyond_noise(found, evaluator.detections(pair[1]))
        )
        gain, best = next(better, (0.0, None))
        if best is None:
            notes.append(
                f"On {len(found)} labelled images, the mean of AP and AP50 is {merit:.3f}; "
                "no other change gains beyond noise."
            )
            return guess, _in_doubt(evaluator, guess, by_gain)
        change = ", ".join(f"{name}={value}" for name, value in best.changes_from(guess).items())
        notes.append(f"{change} raises the mean of AP and AP50 from {merit:.3f} to {merit + gain:.3f}.")
        guess = best
    return guess, _needing_labels(guess.spec)


def _in_doubt(evaluator: GuessEvaluator, guess: Guess, by_gain: Sequence[tuple[float, Guess]]) -> list[str]:
    """Name each setting whose best other value is not clearly worse."""
    found = evaluator.detections(guess)
    nearest: dict[str, tuple[float, Guess]] = {}
    for gain, rival in by_gain:
        nearest.setdefault(next(iter(rival.changes_from(guess))), (gain, rival))
    return [
        name
        for name, (gain, rival) in nearest.items()
        if gain > -_LEAST_GAIN or not evaluator.beyond_noise(evaluator.detections(rival), found)
    ]


def _command(bundle: Bundle, suggested: dict[str, str]) -> str:
    """Spell the `freeze` that applies the suggestions, and writes the same files beside the bundle."""
    path = bundle.path if bundle.path.name == bundle.path.resolve().name else bundle.path.resolve()
    out = path.with_name(f"{path.stem if bundle.lone else path.name}-fixed")
    words = ["yolotiny-freeze", "--weights", str(bundle.path), "--out", str(out)]
    for name, value in suggested.items():
        words += [f"--{name}", value]
    formats = formats_of(bundle)
    if ONNX in formats:
        words.append("--onnx" if bundle.paddle_graph else "--onnx-only")
    if ONNX_END_TO_END in formats:
        words.append("--end-to-end")
    if PIR in formats:
        words += ["--paddle-format", "pir"]
    if bundle.manifest.audit and bundle.manifest.audit.result is Soundness.SUSPECT:
        words.append("--accept-suspect")
    return shlex.join(words)


def _sheet(engine: Engine, guess: Guess, inferred: Inference, paths: Sequence[Path]) -> np.ndarray:
    """Draw the same few images under the guess and under each likely other one, a row for each."""
    spec = guess.spec
    own = spec.heads.masks if spec.heads else ()
    by_masks = {other.heads.masks: other for other in other_masks(spec) if other.heads}
    masks = [other for key, other in by_masks.items() if key[0] == own[0]][:1]
    masks += [other for key, other in by_masks.items() if key == own[::-1]]
    others = [*other_formulas(spec), *common_anchors(spec), *masks, *other_inputs(spec, inferred.normalize)]
    evaluator = GuessEvaluator(engine, [Sample.of(path, []) for path in evenly_spaced(paths, _SHEET_IMAGES)])
    images = []
    for sample in evaluator.samples:
        pixels = load_image(sample.path)
        width = max(1, round(_SHEET_SIDE * pixels.shape[1] / pixels.shape[0]))
        images.append(cv2.resize(pixels, (min(width, 3 * _SHEET_SIDE), _SHEET_SIDE), interpolation=cv2.INTER_AREA))
    start = Guess(engine.spec, guess.meaning)
    rows = []
    captions = []
    for rival in (replace(guess, spec=other) for other in (spec, *others)):
        sure = [one[one.scores > agreement_score(spec)] for one in evaluator.detections(rival)]
        drawn = [one.plot(image) for image, one in zip(images, sure, strict=True)]
        rows.append(image_grid(drawn, columns=len(drawn)))
        captions.append(
            " ".join(f'--{name} "{value}"' for name, value in rival.changes_from(start).items()) or "as frozen"
        )
    return image_grid(rows, captions, columns=1)


@checks_arguments
def diagnose(
    bundle: PathLike,
    *,
    images: PathLike | None = None,
    data: PathLike | None = None,
    split: str | None = None,
    sheet: PathLike | None = None,
    overwrite: bool = False,
) -> Diagnosis:
    """Test a bundle's settings. Unlabelled `images` test the normalisation; labelled `data` tests the others too.

    With `sheet`, also draw a few of the images there under each likely setting, to choose from by eye.
    """
    opened = open_bundle(bundle).require_sealed()
    spec = opened.spec
    if data is None and images is None:
        raise YolotinyError("diagnose needs images. Give a few with --images, or labelled ones with --data.")
    samples = () if data is None else read_dataset(data, images, split).matched(spec.labels).samples
    paths = [sample.path for sample in samples] or find_images(images or "")
    if sheet is not None:
        suffix = image_suffix(sheet)
        sheet_file = OutputFile(sheet, overwrite, "--sheet").checked(data, images, *paths)
    inferred = infer_normalization(opened.read_any_model(), paths)
    notes = [note.text for note in inferred.notes]
    start = Guess(spec, tuple(range(len(spec.labels))))
    engine = cache(partial(open_engine, opened, EngineChoices(precision="fp32")))
    if samples:
        best, untested = _search(GuessEvaluator(engine(), evenly_spaced(samples, _MOST_IMAGES)), start, inferred, notes)
    else:
        best = replace(start, spec=inferred.applied_to(spec))
        unclear = {"normalize": inferred.normalize, "channels": inferred.channels}
        untested = [*(name for name, value in unclear.items() if value is None), *_needing_labels(spec)]
        notes.append("Decoding, resizing and label order need --data; --sheet shows them for you to compare.")
    if sheet is not None:
        sheet_file.write(encode_image(_sheet(engine(), best, inferred, paths), suffix))
        notes.append(f"Wrote {sheet}: freeze again with the flags of the row whose boxes fit best.")
    suggested = best.changes_from(start)
    return Diagnosis(suggested, _command(opened, suggested) if suggested else None, notes, [*untested, *_NEVER_TRIED])

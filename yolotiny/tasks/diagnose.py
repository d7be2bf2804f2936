"""Find the settings that weights do not store."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import permutations

import numpy as np

from yolotiny.backends.backend import Heads
from yolotiny.boxes import iou
from yolotiny.bundle.bundle import Bundle, open_bundle
from yolotiny.bundle.manifest import END_TO_END_ONNX, ONNX_MODEL, PADDLE_GRAPHS
from yolotiny.datasets.dataset import Sample
from yolotiny.datasets.reading import read_dataset
from yolotiny.errors import YolotinyError
from yolotiny.importing.normalization import Inference, evenly_spaced, find_images, infer_normalization
from yolotiny.measuring import scoring
from yolotiny.model.preprocessing import CHANNEL_ORDERS, NORMALIZATIONS, RESIZE_MODES, Placement, Preprocessing
from yolotiny.model.settings import Settings
from yolotiny.predicting.decoding import detect
from yolotiny.predicting.detections import Detections
from yolotiny.predicting.engine import Engine, EngineChoices
from yolotiny.support.files import PathLike
from yolotiny.support.images import load_image
from yolotiny.support.overlap import ordered_map
from yolotiny.support.progress import track
from yolotiny.support.text import spell_labels
from yolotiny.tasks.evaluate import for_scoring
from yolotiny.tasks.features import bundle_arrays

_MOST_IMAGES = 256
_MOST_ROUNDS = 5
# A gain counts when it is this large, and this many standard errors above zero across disjoint parts of the data.
_LEAST_GAIN = 0.02
_STANDARD_ERRORS = 3
_PARTS = 8
# Anchors made for one usual input size and used at another are off by about these factors.
_ANCHOR_SCALES = (1 / 4, 1 / 2, 256 / 416, 320 / 416, 416 / 320, 416 / 256, 2, 4, 16, 32)


@dataclass(frozen=True)
class Diagnosis:
    """`suggested` holds only the settings to change, keyed and spelled as `freeze`'s flags; `command` applies them."""

    suggested: dict[str, str]
    command: str | None
    notes: list[str]


@dataclass(frozen=True)
class _Guess:
    settings: Settings
    # For each of the model's outputs, the class that it really stands for.
    meaning: tuple[int, ...]

    def spelled(self) -> dict[str, str]:
        return {
            **self.settings.spelled(),
            "labels": spell_labels([self.settings.labels[true] for true in self.meaning]),
        }


class _Judge:
    def __init__(self, engine: Engine, samples: Sequence[Sample]) -> None:
        self.engine = engine
        self.samples = samples
        self._heads: dict[Preprocessing, list[tuple[Heads, Placement, int, int]]] = {}

    def _run(self, steps: Preprocessing) -> list[tuple[Heads, Placement, int, int]]:
        def one(sample: Sample) -> tuple[Heads, Placement, int, int]:
            pixels = load_image(sample.path)
            canvas, placement = steps.fit(pixels)
            heads = self.engine.next_backend().raw(steps.to_input(canvas[None]), streaming=True)
            return [head[0] for head in heads], placement, pixels.shape[1], pixels.shape[0]

        # Anchors and labels change only the decoding, so the network runs once for each kind of input.
        if steps not in self._heads:
            self._heads[steps] = list(ordered_map(one, self.samples, self.engine.workers))
        return self._heads[steps]

    def detections(self, guess: _Guess) -> list[Detections]:
        settings = for_scoring(guess.settings)
        meaning = np.array(guess.meaning)
        found = (detect(heads, settings, *where) for heads, *where in self._run(settings.preprocessing))  # type: ignore[arg-type]
        return [replace(one, class_ids=meaning[one.class_ids]) for one in found]

    def merit(self, found: list[Detections], part: slice = slice(None)) -> float:
        """AP rewards tight boxes, and AP50 finding them at all."""
        scores = scoring.score(self.samples[part], found[part], len(self.engine.settings.labels))
        return (scores.ap + scores.ap50) / 2

    def beyond_noise(self, before: list[Detections], after: list[Detections]) -> bool:
        count = min(_PARTS, len(self.samples))
        gains = [
            self.merit(after, slice(i, None, count)) - self.merit(before, slice(i, None, count)) for i in range(count)
        ]
        return count > 2 and bool(np.mean(gains) > _STANDARD_ERRORS * np.std(gains, ddof=1) / np.sqrt(count))


def _likely_meaning(guess: _Guess, samples: Sequence[Sample], found: list[Detections]) -> tuple[int, ...]:
    """Pair each class with the true class that its boxes most often lie on."""
    count = len(guess.meaning)
    votes = np.eye(count) * 1e-6
    for sample, one in zip(samples, found, strict=True):
        guessed, true = np.nonzero(iou(one.boxes[:, None], sample.boxes) > 0.5)
        np.add.at(votes, (one.class_ids[guessed], sample.class_ids[true]), one.scores[guessed])
    moved = [0] * count
    for _ in range(count):
        row, column = divmod(int(votes.argmax()), count)
        moved[row] = column
        votes[row] = -1
        votes[:, column] = -1
    return tuple(moved[current] for current in guess.meaning)


def _neighbours(guess: _Guess, inferred: Inference) -> Iterator[Settings]:
    """Every single change to the settings."""
    settings = guess.settings
    network = settings.network
    masks = settings.masks
    steps = settings.preprocessing
    # Where the batch norm has settled the normalisation, the others need no run of their own.
    options = {"normalize": [inferred.normalize] if inferred.normalize else NORMALIZATIONS, "resize": RESIZE_MODES}
    for name, values in {**options, "channels": CHANNEL_ORDERS if steps.planes == 3 else ()}.items():
        yield from (settings.with_preprocessing(**{name: value}) for value in values if value != getattr(steps, name))
    choices = list(permutations(masks)) if len(masks) <= 3 and len(set(map(len, masks))) == 1 else []
    for place, mask in enumerate(masks):
        runs = (tuple(range(start, start + len(mask))) for start in range(len(settings.anchors) - len(mask) + 1))
        choices += [(*masks[:place], run, *masks[place + 1 :]) for run in runs]
    yield from (replace(settings, network=network.with_anchors(masks=other)) for other in set(choices) - {masks})
    for scale in _ANCHOR_SCALES:
        anchors = tuple((max(round(w * scale, 1), 0.1), max(round(h * scale, 1), 0.1)) for w, h in settings.anchors)
        if max(map(max, anchors)) <= 3 * max(settings.size):
            yield replace(settings, network=network.with_anchors(anchors))


def _changes(before: _Guess, after: _Guess) -> dict[str, str]:
    return {name: value for name, value in after.spelled().items() if value != before.spelled()[name]}


def _search(judge: _Judge, guess: _Guess, inferred: Inference, notes: list[str]) -> _Guess:
    """Take the best single change for as long as its gain is beyond noise."""
    for _ in range(_MOST_ROUNDS):
        found = judge.detections(guess)
        merit = judge.merit(found)
        rivals = [replace(guess, settings=settings) for settings in _neighbours(guess, inferred)]
        rivals.append(replace(guess, meaning=_likely_meaning(guess, judge.samples, found)))
        gains = [
            judge.merit(judge.detections(rival)) - merit for rival in track(rivals, "Trying settings", len(rivals))
        ]
        ranked = sorted(
            (place for place, gain in enumerate(gains) if gain > _LEAST_GAIN), key=lambda place: -gains[place]
        )
        best = next((place for place in ranked if judge.beyond_noise(found, judge.detections(rivals[place]))), None)
        if best is None:
            notes.append(
                f"On {len(found)} labelled images, the mean of AP and AP50 is {merit:.3f}; "
                "no other change gains beyond noise."
            )
            break
        change = ", ".join(f"{name}={value}" for name, value in _changes(guess, rivals[best]).items())
        notes.append(f"{change} raises the mean of AP and AP50 from {merit:.3f} to {merit + gains[best]:.3f}.")
        guess = rivals[best]
    return guess


def _command(bundle: Bundle, suggested: dict[str, str]) -> str:
    files = bundle.manifest.files
    path = bundle.path
    out = path.resolve().with_name(f"{path.resolve().stem if bundle.lone else path.resolve().name}-fixed")
    words = [
        "yolotiny-freeze",
        "--weights",
        str(path),
        "--out",
        str(path.parent / out.name if path.name == path.resolve().name else out),
    ]
    words += [word for name, value in suggested.items() for word in (f"--{name}", value)]
    words += ["--onnx" if bundle.paddle_graph else "--onnx-only"] * (ONNX_MODEL in files) + ["--end-to-end"] * (
        END_TO_END_ONNX in files
    )
    return shlex.join(words + ["--paddle-format", "pir"] * (PADDLE_GRAPHS["pir"] in files))


def diagnose(
    bundle: PathLike, *, images: PathLike | None = None, data: PathLike | None = None, split: str | None = None
) -> Diagnosis:
    """Unlabelled `images` test the normalisation; labelled `data` tests the other settings too."""
    opened = open_bundle(bundle).require_sealed()
    settings = opened.manifest.settings
    if data is None and images is None:
        raise YolotinyError("diagnose needs pictures. Give a few with --images, or labelled ones with --data.")
    samples = () if data is None else read_dataset(data, images, split).matched(settings.labels).samples
    inferred = infer_normalization(
        settings, bundle_arrays(opened), [sample.path for sample in samples] or find_images(images or "")
    )
    notes = list(inferred.notes)
    start = _Guess(settings, tuple(range(len(settings.labels))))
    if samples:
        judge = _Judge(Engine(opened, EngineChoices(precision="fp32")), evenly_spaced(samples, _MOST_IMAGES))
        best = _search(judge, start, inferred, notes)
    else:
        clear = {
            name: value for name, value in (("normalize", inferred.normalize), ("channels", inferred.channels)) if value
        }
        best = replace(start, settings=settings.with_preprocessing(**clear))
        notes.append("Masks, anchors, resizing and label order were not tested: they need --data.")
    suggested = _changes(start, best)
    return Diagnosis(suggested, _command(opened, suggested) if suggested else None, notes)

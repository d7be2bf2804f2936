"""The other settings that a model may have been trained with, and how well each does on labelled images."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import permutations

import numpy as np

from yolotiny.concurrency.overlap import ordered_map
from yolotiny.datasets.dataset import Sample
from yolotiny.files.labels import spell_labels
from yolotiny.measuring import scoring
from yolotiny.measuring.accuracy import for_scoring
from yolotiny.measuring.data_fit import likely_classes
from yolotiny.measuring.outcomes import Outcomes
from yolotiny.measuring.tables import FoundBoxes
from yolotiny.predicting.detections import Detections
from yolotiny.predicting.engine import Engine
from yolotiny.predicting.pipeline import RawResult
from yolotiny.spec.partial_settings import parse_anchors
from yolotiny.spec.preprocessing import NORMALIZATIONS, Channels, Normalization, Preprocessing, Resize
from yolotiny.spec.spec import Spec

_COMMON_ANCHORS = (
    # YOLOv3-tiny; most Paddle 1.x tutorials; Yolo-Fastest.
    "10,14,23,27,37,58,81,82,135,169,344,319",
    "6,8,13,15,22,34,48,50,81,100,205,191",
    "12,18,37,49,52,132,115,73,119,199,242,238",
    # YOLOv3; YOLOv4; PP-YOLO tiny; YOLOv3-tiny with three heads.
    "10,13,16,30,33,23,30,61,62,45,59,119,116,90,156,198,373,326",
    "12,16,19,36,40,28,36,75,76,55,72,146,142,110,192,243,459,401",
    "10,15,24,36,72,42,35,87,102,96,60,170,220,125,128,222,264,266",
    "4,7,7,15,13,25,25,42,41,67,75,94,91,162,158,205,250,332",
)
# Anchors made for one usual input size and used at another are off by about these factors.
_ANCHOR_SCALES = (1 / 4, 1 / 2, 256 / 416, 320 / 416, 416 / 320, 416 / 256, 2, 4, 16, 32)
_COMMON_PADDINGS = (0, 114)
# A gain counts when it is this many standard errors above zero across disjoint parts of the data.
_STANDARD_ERRORS = 3
_PARTS = 8


@dataclass(frozen=True)
class Guess:
    """Settings to try, and for each of the model's classes the one that it really stands for."""

    spec: Spec
    meaning: tuple[int, ...]

    def spelled(self) -> dict[str, str]:
        labels = [self.spec.labels[true] for true in self.meaning]
        return {**self.spec.spelled(), "labels": spell_labels(labels)}

    def changes_from(self, other: "Guess") -> dict[str, str]:
        """Return the flags that turn `other` into this guess."""
        before = other.spelled()
        return {name: value for name, value in self.spelled().items() if value != before.get(name)}


def other_inputs(spec: Spec, settled: Normalization | None) -> Iterator[Spec]:
    """Yield each single change to the preprocessing. A `settled` normalisation leaves out the others."""
    steps = spec.preprocessing
    # Where a family's habits were assumed, so were the place of the image on the canvas and the grey around it.
    modes = list(Resize) if spec.family or not spec.heads else [Resize.LETTERBOX, Resize.STRETCH]
    paddings = _COMMON_PADDINGS if "padding" in spec.assumed and steps.keeps_aspect else ()
    changed = [
        *(replace(steps, normalize=one) for one in ([settled] if settled else NORMALIZATIONS.values())),
        *(replace(steps, resize=mode) for mode in modes),
        *(replace(steps, padding=value) for value in paddings),
        *(replace(steps, channels=order) for order in Channels if steps.planes == 3),
    ]
    yield from (replace(spec, preprocessing=other) for other in changed if other != steps)


def other_masks(spec: Spec) -> Iterator[Spec]:
    """Yield the heads' masks in each other order, and each mask moved along the anchors."""
    if (heads := spec.heads) is None:
        return
    masks = heads.masks
    choices = list(permutations(masks)) if 0 < len(masks) <= 3 and len(set(map(len, masks))) == 1 else []
    for place, mask in enumerate(masks):
        for start in range(len(heads.anchors) - len(mask) + 1):
            choices.append((*masks[:place], tuple(range(start, start + len(mask))), *masks[place + 1 :]))
    for other in dict.fromkeys(choices):
        if other != masks:
            yield replace(spec, layout=heads.with_anchors(masks=other))


def common_anchors(spec: Spec) -> Iterator[Spec]:
    """Yield each set of anchors in common use that has as many as the model's."""
    heads = spec.heads
    for anchors in map(parse_anchors, _COMMON_ANCHORS):
        if heads and len(anchors) == len(heads.anchors) and anchors != heads.anchors:
            yield replace(spec, layout=heads.with_anchors(anchors))


def scaled_anchors(spec: Spec) -> Iterator[Spec]:
    """Yield the model's anchors as they would be for other input sizes."""
    heads = spec.heads
    if heads is None or not heads.anchors:
        return
    for scale in _ANCHOR_SCALES:
        anchors = np.maximum(np.round(np.array(heads.anchors) * scale, 1), 0.1)
        if anchors.max() <= 3 * max(spec.size):
            yield replace(spec, layout=heads.with_anchors(parse_anchors(anchors.tolist())))


def other_formulas(spec: Spec) -> Iterator[Spec]:
    """Yield each other formula for this kind of head, if the model's own was only assumed."""
    heads = spec.heads
    if heads is None or "formula" not in spec.assumed:
        return
    for name in heads.first_head.formulas:
        if name != heads.formula:
            yield replace(spec, layout=heads.with_formula(name))


class GuessEvaluator:
    """Detects and scores under any guess."""

    def __init__(self, engine: Engine, samples: Sequence[Sample]) -> None:
        self.engine = engine
        self.samples = samples
        # Anchors and labels change only the decoding, so the network runs once for each kind of input.
        self._runs: dict[Preprocessing, list[RawResult]] = {}

    def _run(self, steps: Preprocessing, sample: Sample) -> RawResult:
        return RawResult.of(sample.path, steps, partial(self.engine.next_session().run_one, streaming=True))

    def detections(self, guess: Guess) -> list[Detections]:
        spec = for_scoring(guess.spec)
        steps = spec.preprocessing
        if steps not in self._runs:
            self._runs[steps] = list(ordered_map(partial(self._run, steps), self.samples, self.engine.workers))
        meaning = np.array(guess.meaning)
        found = (run.detections(spec) for run in self._runs[steps])
        return [replace(one, class_ids=meaning[one.class_ids]) for one in found]

    def likely_classes(self, guess: Guess) -> list[int]:
        """Pair each class that a guess detects with the true class that its boxes most often lie on."""
        found = FoundBoxes.of(self.detections(guess))
        return likely_classes(Outcomes.of(self.samples, guess.spec.labels, found))

    def merit(self, found: list[Detections], part: slice = slice(None)) -> float:
        """Return the mean of AP, which rewards tight boxes, and AP50, which rewards finding them at all."""
        scores = scoring.score(self.samples[part], found[part], self.engine.spec.labels)
        return (scores.ap + scores.ap50) / 2

    def beyond_noise(self, before: list[Detections], after: list[Detections]) -> bool:
        """Say whether `after` is better by more than chance would make it."""
        count = min(_PARTS, len(self.samples))
        parts = [slice(start, None, count) for start in range(count)]
        gains = [self.merit(after, part) - self.merit(before, part) for part in parts]
        return count > 2 and bool(np.mean(gains) > _STANDARD_ERRORS * np.std(gains, ddof=1) / np.sqrt(count))

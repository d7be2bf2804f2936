"""Hold a model to its original on copies of the images as another day might show them, so that it is not brittle."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from yolotiny.arrays import evenly_spaced
from yolotiny.datasets.dataset import Sample, is_footage
from yolotiny.files.disk import write_file
from yolotiny.files.scratch import Scratch
from yolotiny.images.loading import load_image
from yolotiny.images.spoiling import repainted
from yolotiny.measuring.accuracy import Accuracy
from yolotiny.measuring.stress import BAD_DAYS, Alteration, changed_copy
from yolotiny.predicting.engine import Engine
from yolotiny.verifying.accuracy_gate import Loss
from yolotiny.verifying.evidence import MOST_EXCUSED, drop_in_ap50

_USUAL_DROP = 0.05
# Where the original keeps less than this share of its AP50, it has failed itself, and there is nothing to protect.
_STILL_USEFUL = 0.5
_MOST_COPIED = 24
_SEAMS = 16


def moved(pixels: np.ndarray, sample: Sample, rng: np.random.Generator) -> tuple[np.ndarray, Sample]:
    """Swap the image's left and right parts, at a seam that cuts few objects. What it does cut counts neither way."""
    width = pixels.shape[1]
    seams = (rng.uniform(0.2, 0.8, _SEAMS) * width).astype(int)
    left, _, right, _ = sample.boxes.T
    seam = seams[((left < seams[:, None]) & (seams[:, None] < right)).sum(1).argmin()]
    # An object that the image's edge has cut now ends in the middle, as no real one does.
    is_cut = ((left < seam) & (seam < right)) | (left < 1) | (right > width - 1)
    shifts = np.repeat([-seam, width - seam], len(left))[:, None] * [1, 0, 1, 0]
    boxes = (np.tile(sample.boxes, (2, 1)) + shifts).clip(0, [width, np.inf] * 2)
    both = sample.with_labels(boxes, np.tile(sample.class_ids, 2), np.tile(sample.ignored | is_cut, 2))
    return np.roll(pixels, -seam, 1), both.only(boxes[:, 2] > boxes[:, 0])


def with_other_paint(pixels: np.ndarray, sample: Sample, rng: np.random.Generator) -> tuple[np.ndarray, Sample]:
    """Repaint one of the objects, of which there must be some."""
    return repainted(pixels, rng.choice(sample.boxes[~sample.ignored]), rng), sample


STRESSES: Mapping[str, Alteration] = {**BAD_DAYS, "moved": moved}


class Copies:
    """Changed copies of some images, as JPEG files that last for as long as this does."""

    def __init__(self, samples: Sequence[Sample], changes: Mapping[str, Alteration]) -> None:
        self._scratch = Scratch()
        self.by_kind: dict[str, list[Sample]] = {name: [] for name in changes}
        for number, sample in enumerate(samples):
            clean = load_image(sample.path)
            for name, change in changes.items():
                jpeg, copy = changed_copy(change, clean, sample, number)
                path = self._scratch.path / f"{name}-{number}.jpg"
                write_file(path, jpeg)
                self.by_kind[name].append(replace(copy, path=path))


def measure_copies(engine: Engine, copies: Mapping[str, Sequence[Sample]]) -> dict[str, Accuracy]:
    """Run a model on each kind of copy."""
    return {name: Accuracy.measure(engine, samples) for name, samples in copies.items()}


class StressGate:
    """The original's results on copies of some images, whose true boxes are those of the clean ones."""

    def __init__(self, original: Engine, samples: Sequence[Sample], max_drop: float) -> None:
        self._limit = max(_USUAL_DROP, max_drop)
        with_objects = [sample for sample in samples if not sample.ignored.all()]
        # A video shows the same few objects again and again, whose colours a model could learn by heart.
        of_footage = {"repainted": with_other_paint} if is_footage(samples) else {}
        self._files = Copies(evenly_spaced(with_objects, _MOST_COPIED), {**STRESSES, **of_footage})
        # Another model is to be measured on these.
        self.copies = {
            name: copies for name, copies in self._files.by_kind.items() if not all(one.ignored.all() for one in copies)
        }
        self._references = measure_copies(original, self.copies)
        figures = {name: result.scores.ap50 for name, result in self._references.items()}
        self._held = [name for name, ap50 in figures.items() if ap50 >= _STILL_USEFUL * max(figures.values())]

    def added_to(self, loss: Loss, results: Mapping[str, Accuracy]) -> Loss:
        """Add a model's results on the copies to its loss. The noise of so few images excuses a little."""
        drops = {name: drop_in_ap50(self._references[name], results[name]) for name in self._held}
        return replace(
            loss,
            on_copies={name: (one.scores.ap50, results[name].scores.ap50) for name, one in self._references.items()},
            lost_copies=[name for name, one in drops.items() if one.drop - min(one.error, MOST_EXCUSED) > self._limit],
        )

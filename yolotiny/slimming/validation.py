"""Judge a candidate against the original, on pictures that it was not fitted to."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from yolotiny.errors import YolotinyError
from yolotiny.measuring.accuracy import agreement_score, as_truth
from yolotiny.measuring.image_sets import ImageSet
from yolotiny.measuring.scoring import score
from yolotiny.model.settings import Model
from yolotiny.predicting.detections import Detections
from yolotiny.slimming.running import Runner

# A class has collapsed when it loses more than this, or than three times what the mean may lose.
_CLASS_DROP = 0.1
_LARGEST_CLASS_DROP = 0.5
# One missed box would be a collapse of a class with fewer, so there only the loss of half its AP counts.
_ENOUGH_BOXES = 10
_RESAMPLES = 30


@dataclass(frozen=True)
class PrunedModel:
    """A candidate, and how it did."""

    model: Model
    found: Sequence[Detections]
    ap50: float
    drop: float
    collapsed: tuple[str, ...]
    passed: bool

    @property
    def flops(self) -> int:
        return self.model.network.flops(*self.model.settings.size)


class Validator:
    """Holds the original's results on the judged pictures."""

    def __init__(self, original: Model, pictures: ImageSet, max_drop: float) -> None:
        self.max_drop = max_drop
        self._paths = pictures.paths
        self._labels = original.settings.labels
        found = self._detect(original)
        agreed = as_truth(self._paths, found, agreement_score(original.settings))
        self._truth = pictures.samples if pictures.labelled else agreed
        self._scores = score(self._truth, found, len(self._labels))
        if self._scores.ap50 == 0:
            raise YolotinyError(
                f"The model finds nothing right in {pictures.source} to judge by. Run `yolotiny diagnose`."
            )
        self.original = PrunedModel(original, found, self._scores.ap50, drop=0, collapsed=(), passed=True)
        class_ids = np.concatenate([sample.class_ids[~sample.ignored] for sample in self._truth])
        self._box_counts = np.bincount(class_ids, minlength=len(self._labels))

    def _detect(self, model: Model) -> list[Detections]:
        return list(map(Runner(model).detect, self._paths))

    def _has_collapsed(self, class_id: int, ap50: float) -> bool:
        before = self._scores.of_class(class_id).ap50
        allowed = min(max(_CLASS_DROP, 3 * self.max_drop), _LARGEST_CLASS_DROP)
        if self._box_counts[class_id] < _ENOUGH_BOXES:
            allowed = max(allowed, before / 2)
        return before - ap50 > allowed

    def __call__(self, model: Model) -> PrunedModel:
        found = self._detect(model)
        scores = score(self._truth, found, len(self._labels))
        drop = self._scores.ap50 - scores.ap50
        collapsed = tuple(
            label for place, label in enumerate(self._labels) if self._has_collapsed(place, scores.of_class(place).ap50)
        )
        return PrunedModel(model, found, scores.ap50, drop, collapsed, passed=drop <= self.max_drop and not collapsed)

    @property
    def unjudged(self) -> list[str]:
        """The classes of which the judged pictures show no box."""
        return [label for label, count in zip(self._labels, self._box_counts, strict=True) if not count]

    def uncertainty(self, trial: PrunedModel) -> float:
        """Return two standard errors of the drop, by drawing the pictures again with replacement."""
        drops = []
        for drawn in np.random.default_rng(0).integers(len(self._truth), size=(_RESAMPLES, len(self._truth))):
            truth = [self._truth[place] for place in drawn]
            before, after = (
                score(truth, [one.found[place] for place in drawn], len(self._labels)).ap50
                for one in (self.original, trial)
            )
            drops.append(before - after)
        return 2 * float(np.std(drops, ddof=1))

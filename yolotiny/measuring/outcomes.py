"""The table of outcomes, a row for each true box and each detection. Every figure of accuracy is read from it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from yolotiny.datasets.dataset import Sample, group_numbers
from yolotiny.measuring.matching import NO_BOX, Matches, match
from yolotiny.measuring.tables import FoundBoxes, TrueBoxes


@dataclass(frozen=True, eq=False)
class Outcomes:
    """Detections matched to the true boxes of `samples`, whose classes are numbered as `labels` has them."""

    samples: Sequence[Sample]
    labels: tuple[str, ...]
    truth: TrueBoxes
    found: FoundBoxes
    matches: Matches

    @classmethod
    def of(cls, samples: Sequence[Sample], labels: Sequence[str], found: FoundBoxes) -> "Outcomes":
        truth = TrueBoxes.of(samples)
        return cls(samples, tuple(labels), truth, found, match(found, truth))

    def with_found(self, found: FoundBoxes) -> "Outcomes":
        """Match other detections to the same true boxes."""
        if found is self.found:
            return self
        return Outcomes(self.samples, self.labels, self.truth, found, match(found, self.truth))

    def on_images(self, places: Sequence[int]) -> "Outcomes":
        """Return the outcomes on some of the images, whose places must be in order."""
        return Outcomes.of([self.samples[place] for place in places], self.labels, self.found.on_images(places))

    @cached_property
    def groups(self) -> np.ndarray:
        """For each image, a number that it shares only with its near copies."""
        return group_numbers(self.samples)

    @cached_property
    def is_hit(self) -> np.ndarray:
        """For each detection, whether it took a true box at an IoU of 0.5."""
        return (self.matches.hits & 1).astype(bool)

    @cached_property
    def is_false(self) -> np.ndarray:
        """For each detection, whether it lies on no free true box and on no ignored region."""
        return self.matches.partners == NO_BOX

    @cached_property
    def finders(self) -> np.ndarray:
        """For each true box, the row of the detection that took it, or NO_BOX."""
        rows = np.full(len(self.truth), NO_BOX)
        rows[self.matches.partners[self.is_hit]] = np.flatnonzero(self.is_hit)
        return rows

    @cached_property
    def is_missed(self) -> np.ndarray:
        """For each true box, whether it counts and no detection took it."""
        return (self.finders == NO_BOX) & ~self.truth.ignored

    @cached_property
    def box_counts(self) -> np.ndarray:
        """The number of true boxes that count, in each class."""
        return np.bincount(self.truth.class_ids[~self.truth.ignored], minlength=len(self.labels))

    @cached_property
    def ranked_by_class(self) -> list[np.ndarray]:
        """For each class, the rows of its detections, best first."""
        order = np.lexsort((-self.found.scores, self.found.class_ids)).astype(np.int32)
        return np.split(order, np.bincount(self.found.class_ids, minlength=len(self.labels)).cumsum()[:-1])

"""The table of outcomes, a row for each true box and each detection. Every figure of accuracy is read from it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from yolotiny.boxes import iou
from yolotiny.datasets.dataset import Sample, group_numbers
from yolotiny.measuring.matching import IOU_LEVELS, NO_BOX, Matches, match, match_pairs
from yolotiny.measuring.tables import BoxTable, FoundBoxes, TrueBoxes

# COCO's sizes of objects, as the least and the greatest area in the image's pixels. Both ends belong to a size.
SIZES = {"small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, np.inf)}
_AT_ALL_LEVELS = (1 << len(IOU_LEVELS)) - 1


def _is_of_size(table: BoxTable, size: str) -> np.ndarray:
    least, greatest = SIZES[size]
    # An area that is worked out from corners is this inexact.
    rounding = 1e-5 if table.boxes.dtype == np.float32 else 1e-9
    areas = table.areas
    return (areas >= least * (1 - rounding)) & (areas <= greatest * (1 + rounding))


class ImageCounts(NamedTuple):
    """Outcomes, counted for each image."""

    hits: np.ndarray
    misses: np.ndarray
    false: np.ndarray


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

    def of_size(self, size: str) -> "Outcomes":
        """Return the outcomes for AP on objects of one size. A detection of another size counts only as a hit."""
        uncounted = self.truth.ignored | ~_is_of_size(self.truth, size)
        all_of = match_pairs(self.matches.pairs, len(self.found), self.truth, uncounted)
        fits = _is_of_size(self.found, size)
        excused = np.where(fits, all_of.excused, _AT_ALL_LEVELS & ~all_of.hits)
        counts = fits | (all_of.hits > 0)
        no_pairs = all_of.pairs[np.zeros(0, int)]
        matches = Matches(all_of.hits[counts], excused[counts], all_of.partners[counts], no_pairs)
        return Outcomes(self.samples, self.labels, replace(self.truth, ignored=uncounted), self.found[counts], matches)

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

    def counts_by_image(self, class_id: int | None = None) -> ImageCounts:
        """Count each image's hits, misses and false boxes, of one class or of all."""

        def count(table: BoxTable, chosen: np.ndarray) -> np.ndarray:
            chosen = chosen if class_id is None else chosen & (table.class_ids == class_id)
            return np.bincount(table.images[chosen], minlength=len(self.samples))

        return ImageCounts(
            count(self.found, self.is_hit), count(self.truth, self.is_missed), count(self.found, self.is_false)
        )

    def mean_iou(self, image: int, class_id: int | None = None) -> float | None:
        """Say how well an image's hits fit their true boxes."""
        rows = np.r_[self.found.rows_of(image)]
        rows = rows[self.is_hit[rows] & (class_id is None or self.found.class_ids[rows] == class_id)]
        ious = iou(self.found.boxes[rows], self.truth.boxes[self.matches.partners[rows]])
        return float(ious.mean()) if len(rows) else None

    @cached_property
    def shown_classes(self) -> list[int]:
        """The classes that have a true box or a false detection."""
        return np.union1d(np.flatnonzero(self.box_counts), self.found.class_ids[self.is_false]).tolist()

    @cached_property
    def box_counts(self) -> np.ndarray:
        """The number of true boxes that count, in each class."""
        return np.bincount(self.truth.class_ids[~self.truth.ignored], minlength=len(self.labels))

    @cached_property
    def ranked_by_class(self) -> list[np.ndarray]:
        """For each class, the rows of its detections, best first."""
        order = np.lexsort((-self.found.scores, self.found.class_ids)).astype(np.int32)
        return np.split(order, np.bincount(self.found.class_ids, minlength=len(self.labels)).cumsum()[:-1])

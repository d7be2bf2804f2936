"""The true boxes and the detections of a whole data set, as parallel arrays with a row for each box."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from typing_extensions import Self

from yolotiny.arrays import places_in_groups
from yolotiny.datasets.dataset import Sample
from yolotiny.predicting.detections import Detections


@dataclass(frozen=True, eq=False)
class BoxTable:
    """Boxes in the order of their images. `images` holds each one's place in the data set."""

    images: np.ndarray
    class_ids: np.ndarray
    boxes: np.ndarray

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, rows: np.ndarray | slice) -> Self:
        if isinstance(rows, np.ndarray) and rows.dtype == bool and rows.all():
            # A table may take hundreds of megabytes.
            return self
        return replace(self, **{name: column[rows] for name, column in vars(self).items()})

    @property
    def areas(self) -> np.ndarray:
        return np.prod(self.boxes[:, 2:] - self.boxes[:, :2], 1, float)

    @property
    def image_and_class(self) -> np.ndarray:
        """For each box, a number that it shares with the others of its image and class."""
        return (self.images.astype(np.int64) << 32) + self.class_ids

    def rows_of(self, image: int) -> slice:
        """Return the rows of one image."""
        start, stop = np.searchsorted(self.images, np.array([image, image + 1], self.images.dtype))
        return slice(int(start), int(stop))

    def on_images(self, places: Sequence[int]) -> Self:
        """Keep the boxes of some images, whose places must be in order, and number those anew."""
        kept = self[np.isin(self.images, places)]
        return replace(kept, images=np.searchsorted(places, kept.images).astype(np.int32))

    def renumbered(self, class_ids: Sequence[int]) -> Self:
        """Give each class its number in `class_ids`, and leave out those that have -1."""
        changed = replace(self, class_ids=np.array(class_ids, np.int32)[self.class_ids])
        return changed[changed.class_ids >= 0]


def _image_column(counts: Sequence[int]) -> np.ndarray:
    return np.repeat(np.arange(len(counts), dtype=np.int32), counts)


@dataclass(frozen=True, eq=False)
class TrueBoxes(BoxTable):
    """A data set's labels. An `ignored` region counts neither for nor against a detector."""

    ignored: np.ndarray
    filled: np.ndarray

    @classmethod
    def of(cls, samples: Sequence[Sample]) -> "TrueBoxes":
        return cls(
            _image_column([len(sample.boxes) for sample in samples]),
            np.concatenate([sample.class_ids for sample in samples]).astype(np.int32),
            np.concatenate([sample.boxes for sample in samples]),
            np.concatenate([sample.ignored for sample in samples]),
            np.concatenate([np.ones(len(one.boxes)) if one.filled is None else one.filled for one in samples]),
        )

    @property
    def areas(self) -> np.ndarray:
        """The objects' own areas."""
        return super().areas * self.filled


@dataclass(frozen=True, eq=False)
class FoundBoxes(BoxTable):
    """A detector's detections. Within an image, the best comes first."""

    scores: np.ndarray

    @classmethod
    def of(cls, found: Iterable[Detections]) -> "FoundBoxes":
        class_ids, boxes, scores = zip(*((one.class_ids, one.boxes, one.scores) for one in found), strict=True)
        return cls(
            _image_column([len(column) for column in scores]),
            np.concatenate(class_ids).astype(np.int32),
            np.concatenate(boxes).astype(np.float32),
            np.concatenate(scores).astype(np.float32),
        )

    def above(self, score: float) -> "FoundBoxes":
        return self[self.scores > score]

    def best(self, most: int) -> "FoundBoxes":
        """Keep the best detections of each image."""
        # A row is past the limit when the one that many rows earlier belongs to the same image.
        is_within = np.ones(len(self), bool)
        is_within[most:] = self.images[most:] != self.images[: max(len(self) - most, 0)]
        return self[is_within]

    def best_of_each_class(self, most: int) -> "FoundBoxes":
        """Keep the best detections of each image and class, as pycocotools does."""
        if len(self.best(most)) == len(self):
            return self
        return self[places_in_groups(self.image_and_class) < most]

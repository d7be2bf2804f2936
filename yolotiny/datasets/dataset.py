"""Labelled images in memory, and the matching of their classes to a model's."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from yolotiny.datasets.class_matching import match_classes
from yolotiny.errors import YolotinyError, log, some

# x1, y1, x2, y2, class, and 1 for a region that counts neither for nor against a detector.
BoxRow = tuple[float, float, float, float, int, int]


@dataclass(frozen=True, eq=False)
class Sample:
    """One image, with its true boxes in its upright pixels."""

    path: Path
    boxes: np.ndarray
    class_ids: np.ndarray
    ignored: np.ndarray
    # Its upright width and height where reading it showed them, and its id in a COCO file.
    size: tuple[float, float] | None = None
    coco_id: str | None = None
    # For a frame of a video, the stretch of time that it shares with its near copies.
    stretch: int | None = None
    # The share of each box that its object fills. COCO tells small objects from large ones by their outlines.
    filled: np.ndarray | None = None

    @classmethod
    def of(cls, path: Path, rows: Sequence[BoxRow]) -> "Sample":
        table = np.array(rows, float).reshape(-1, 6)
        return cls(path, table[:, :4], table[:, 4].astype(int), table[:, 5] > 0)

    def only(self, keep: np.ndarray) -> "Sample":
        filled = None if self.filled is None else self.filled[keep]
        return self.with_labels(self.boxes[keep], self.class_ids[keep], self.ignored[keep], filled)

    def with_labels(
        self, boxes: np.ndarray, class_ids: np.ndarray, ignored: np.ndarray, filled: np.ndarray | None = None
    ) -> "Sample":
        return replace(self, boxes=boxes, class_ids=class_ids, ignored=ignored, filled=filled)


def is_footage(samples: Sequence[Sample]) -> bool:
    """Say whether the images are frames of videos, which come before any stills."""
    return samples[0].stretch is not None


def group_numbers(samples: Sequence[Sample]) -> np.ndarray:
    """Number what is independent, from 0: each image, but the frames of a stretch together."""
    keys = [(place, None) if one.stretch is None else (None, one.stretch) for place, one in enumerate(samples)]
    numbers = {key: number for number, key in enumerate(dict.fromkeys(keys))}
    return np.array([numbers[key] for key in keys], int)


@dataclass(frozen=True)
class Dataset:
    """Labelled images, and the names of their classes."""

    source: str
    # None where the files only number their classes.
    names: tuple[str, ...] | None
    samples: tuple[Sample, ...]
    skipped_boxes: int = 0
    # For a COCO file, each class's category id.
    coco_ids: tuple[str, ...] = ()
    # Once it is `matched`: for each class as the files number it, its number now, or -1.
    places: tuple[int, ...] = ()
    # Likewise: the classes that have boxes, and that the model lacks.
    unscored: tuple[str, ...] = ()

    @property
    def class_count(self) -> int:
        used = max((int(sample.class_ids.max(initial=-1)) for sample in self.samples), default=-1) + 1
        return max(used, len(self.names or ()))

    def matched(self, labels: Sequence[str]) -> "Dataset":
        """Renumber the classes as `labels` has them."""
        if self.names is None:
            if self.class_count > len(labels):
                raise YolotinyError(
                    f"{self.source} uses class {self.class_count - 1}, but the model has {len(labels)} classes. "
                    "Class numbers count from 0: check that the data suits this model."
                )
            log.warning(
                "%s has no list of class names, so the model's order is assumed: %s.", self.source, some(labels)
            )
            return replace(self, names=tuple(labels), places=tuple(range(self.class_count)))
        used = set(np.concatenate([[], *(sample.class_ids for sample in self.samples)]).tolist())
        places = match_classes(self.names, labels, self.source, used)
        unscored = tuple(name for own, name in enumerate(self.names) if places[own] < 0 and own in used)
        return replace(self.renumbered(places, labels), unscored=unscored)

    def renumbered(self, places: Sequence[int], labels: Sequence[str]) -> "Dataset":
        """Move each class to its place among `labels`, and leave out those whose place is -1."""
        samples = self.samples
        if list(places) != list(range(len(places))):
            table = np.array(places, int)
            moved = (replace(sample, class_ids=table[sample.class_ids]) for sample in samples)
            samples = tuple(sample.only(sample.class_ids >= 0) for sample in moved)
        return replace(self, names=tuple(labels), samples=samples, places=tuple(places))

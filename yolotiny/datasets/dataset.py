"""Labelled pictures in memory, and the matching of their classes to a model's."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from yolotiny.errors import YolotinyError, log, some
from yolotiny.support.text import read_labels

MAX_ANNOTATION_BYTES = 1 << 30
MAX_CLASS_ID = 65535
NAME_FILES = ("labels.txt", "classes.txt", "label_list.txt")

# x1, y1, x2, y2, class, and 1 for a region that counts neither for nor against a detector.
Row = tuple[float, float, float, float, int, int]


@dataclass(frozen=True, eq=False)
class Sample:
    path: Path
    boxes: np.ndarray
    class_ids: np.ndarray
    ignored: np.ndarray

    @classmethod
    def of(cls, path: Path, rows: Sequence[Row]) -> "Sample":
        table = np.array(rows, float).reshape(-1, 6)
        return cls(path, table[:, :4], table[:, 4].astype(int), table[:, 5] > 0)

    def only(self, keep: np.ndarray) -> "Sample":
        return Sample(self.path, self.boxes[keep], self.class_ids[keep], self.ignored[keep])

    def with_area(self) -> "Sample":
        return self.only((self.boxes[:, 2] > self.boxes[:, 0]) & (self.boxes[:, 3] > self.boxes[:, 1]))


@dataclass(frozen=True)
class Dataset:
    source: str
    # None where the files only number their classes.
    names: tuple[str, ...] | None
    samples: tuple[Sample, ...]
    skipped_boxes: int = 0

    @property
    def class_count(self) -> int:
        used = max((int(sample.class_ids.max(initial=-1)) for sample in self.samples), default=-1) + 1
        return max(used, len(self.names or ()))

    def subset(self, samples: Sequence[Sample]) -> "Dataset":
        return replace(self, samples=tuple(samples))

    def matched(self, labels: Sequence[str]) -> "Dataset":
        """Renumber the classes as `labels` has them."""
        if self.names is None:
            if self.class_count > len(labels):
                raise YolotinyError(
                    f"{self.source} uses class {self.class_count - 1}, but the model has {len(labels)} classes. "
                    "Class numbers count from 0: check that the data suits this model."
                )
            return replace(self, names=tuple(labels))
        table = np.array(_match(self.names, labels, self.source), int)
        renumbered = (replace(sample, class_ids=table[sample.class_ids]) for sample in self.samples)
        return replace(self, names=tuple(labels), samples=tuple(one.only(one.class_ids >= 0) for one in renumbered))


def name_key(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name.casefold())


def _match(names: Sequence[str], labels: Sequence[str], source: str) -> list[int]:
    if tuple(names) == tuple(labels):
        return list(range(len(labels)))
    exact, loose = ({key(label): place for place, label in enumerate(labels)} for key in (str, name_key))
    table = [exact.get(name, loose.get(name_key(name), -1)) for name in names]
    strangers = [name for name, place in zip(names, table, strict=True) if place < 0]
    free = [place for place in range(len(labels)) if place not in table]
    if strangers and len(names) == len(labels):
        pairs = some(f"{name} = {labels[place]}" for name, place in zip(strangers, free, strict=False))
        log.warning("%s names some classes differently from the model; they are matched by order: %s.", source, pairs)
        return [place if place >= 0 else free.pop(0) for place in table]
    if strangers and free:
        raise YolotinyError(
            f"{source} has {len(names)} classes and the model {len(labels)}; the model knows no {some(strangers)}. "
            f"Its labels are {some(labels)}: freeze it with the right --labels, or use its own data."
        )
    if strangers:
        log.warning("%s has classes that the model lacks, which are left out: %s.", source, some(strangers))
    return table


def number(text: object) -> float:
    """Raises ValueError for anything but a finite number."""
    value = float(str(text).strip())
    if not math.isfinite(value):
        raise ValueError(f"{text} is not a finite number")
    return value


def class_number(text: object) -> int:
    value = number(text)
    if not value.is_integer() or not 0 <= value <= MAX_CLASS_ID:
        raise ValueError(f"{text} is not a class number")
    return int(value)


def child(folder: Path, *names: str) -> Path | None:
    """The first of `names` in `folder`, in any letter case."""
    present = {path.name.lower(): path for path in folder.iterdir()} if folder.is_dir() else {}
    return next((present[name.lower()] for name in names if name.lower() in present), None)


def names_beside(*folders: Path) -> tuple[str, ...] | None:
    for folder in folders:
        if path := child(folder, *NAME_FILES) or next(iter(sorted(folder.glob("*.names"))), None):
            return read_labels(path)
    return None


def local_path(text: str) -> Path:
    """A path as another system may have written it."""
    return Path(text.strip().strip('"').replace("\\", "/"))

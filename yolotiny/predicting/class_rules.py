"""Which classes to report, from which score on, and whether boxes of different classes suppress each other."""

import difflib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from yolotiny.errors import YolotinyError, fraction, some
from yolotiny.model.settings import Settings
from yolotiny.support.text import clean_name

# Names or numbers, as a list or with commas between them.
ClassesLike = str | int | Sequence[str | int]
# A mapping, or entries such as "person=0.6".
ClassScoresLike = str | Sequence[str] | Mapping[str, float] | Mapping[int, float]


@dataclass(frozen=True, eq=False)
class ClassRules:
    """The rules for one call."""

    # For each class, the score that it must exceed: infinite for one that is not wanted. None leaves all to `score`.
    floors: np.ndarray | None = None
    agnostic: bool = False

    def lowest_score(self, settings: Settings) -> float:
        return settings.score if self.floors is None else float(self.floors.min())


ANY_CLASS = ClassRules()


def _class_ids(name: str | int, labels: Sequence[str]) -> list[int]:
    """Find a class by its label, by that in another letter case, or by its number."""
    text = clean_name(str(name))
    for spelled in (str, str.casefold) if isinstance(name, str) else ():
        if found := [place for place, label in enumerate(labels) if spelled(label) == spelled(text)]:
            return found
    if text.isdecimal() and len(text) < 9 and int(text) < len(labels):
        return [int(text)]
    nearest = difflib.get_close_matches(text, labels, 1, cutoff=0)[0]
    raise YolotinyError(f"The model has no class {text!r}. The nearest is {nearest!r}; it has {some(labels, 10)}.")


def _entries(given: ClassesLike, labels: Sequence[str]) -> list[str | int]:
    """Split at commas, except in a name that is a label as it stands."""
    entries: list[str | int] = []
    for item in [given] if isinstance(given, str | int) else given:
        if not isinstance(item, str):
            entries.append(int(item))
        elif item in labels or item.rpartition("=")[0] in labels:
            entries.append(item)
        else:
            entries += [part for part in item.split(",") if part.strip()]
    return entries


def _scores(given: ClassScoresLike, labels: Sequence[str]) -> list[tuple[str | int, float]]:
    if isinstance(given, Mapping):
        return list(given.items())
    pairs: list[tuple[str | int, float]] = []
    for entry in _entries(given, labels):
        name, _, score = str(entry).rpartition("=")
        try:
            pairs.append((name, float(score if name else "")))
        except ValueError:
            raise YolotinyError(f"A class's score cannot be {entry!r}. Write it as {labels[0]}=0.5.") from None
    return pairs


def class_rules(
    settings: Settings, classes: ClassesLike | None, class_score: ClassScoresLike | None, agnostic: bool
) -> ClassRules:
    """Parse the user's choices. An unknown class is refused with the nearest name."""
    if classes is None and not class_score:
        return ClassRules(None, agnostic=True) if agnostic else ANY_CLASS
    labels = settings.labels
    floors = np.full(len(labels), settings.score, np.float32)
    for name, score in _scores(class_score or (), labels):
        floors[_class_ids(name, labels)] = fraction(f"The score of {name}", score)
    if classes is not None:
        wanted = [class_id for name in _entries(classes, labels) for class_id in _class_ids(name, labels)]
        if not wanted:
            raise YolotinyError("The list of classes is empty. Name at least one, or leave it out.")
        floors[np.setdiff1d(np.arange(len(labels)), wanted)] = math.inf
    return ClassRules(floors, agnostic)

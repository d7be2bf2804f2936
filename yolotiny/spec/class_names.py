"""Classes as a user names them, and a confidence threshold for some of them."""

import difflib
from collections.abc import Mapping, Sequence
from typing import SupportsInt

from yolotiny.errors import YolotinyError, fraction, some
from yolotiny.files.text import clean_name

# Names or numbers, as a list or with commas between them.
ClassesLike = str | int | Sequence[str | int]
# A mapping, or entries such as "person=0.6".
ClassScoresLike = str | Sequence[str] | Mapping[str, float] | Mapping[int, float]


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
            if not isinstance(item, SupportsInt) or int(item) != item:
                raise YolotinyError(f"A class cannot be {item!r}. Give its name or its number.")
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
            raise YolotinyError(f"A class's threshold cannot be {entry!r}. Write it as {labels[0]}=0.5.") from None
    return pairs


def parse_classes(given: ClassesLike, labels: Sequence[str]) -> list[int]:
    """Return the number of each class that is named. An unknown one is refused with the nearest name."""
    return [class_id for name in _entries(given, labels) for class_id in _class_ids(name, labels)]


def parse_class_scores(given: ClassScoresLike, labels: Sequence[str]) -> dict[int, float]:
    """Return the threshold of each class that is named, by its number."""
    return {
        class_id: fraction(f"The score of {name}", score)
        for name, score in _scores(given, labels)
        for class_id in _class_ids(name, labels)
    }


def spell_class_scores(scores: Mapping[int, float], labels: Sequence[str]) -> list[str]:
    """Return thresholds as `--class-score` takes them. A class goes by its number where its name would not do."""

    def name(class_id: int) -> str:
        label = labels[class_id]
        return label if labels.count(label) == 1 and not label.startswith("-") else str(class_id)

    return [f"{name(class_id)}={score:g}" for class_id, score in scores.items()]

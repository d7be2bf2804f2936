"""Say which of a model's classes each class of a data set is: by name, or by order where one side has only numbers."""

import re
import shlex
from collections.abc import Collection, Sequence

from yolotiny.errors import YolotinyError, log, some
from yolotiny.files.labels import spell_labels

# Darknet and Pascal VOC spell these classes otherwise than COCO does.
_SYNONYMS = {"motorbike": "motorcycle", "aeroplane": "airplane", "sofa": "couch", "tvmonitor": "tv"}
_PLACEHOLDER = re.compile(r"(?:class)?(\d{1,9})")
_MOST_SPELLED_OUT = 12


def name_key(name: str) -> str:
    """Spell a class name so that letter case, spaces, `_`, `-` and the usual synonyms make no difference."""
    key = re.sub(r"[\s_-]+", "", name.casefold())
    return _SYNONYMS.get(key, key)


def number_in(name: str) -> int | None:
    """Return the number in what tools write for lack of a name, such as `2` or `class_2`."""
    found = _PLACEHOLDER.fullmatch(name_key(name))
    return int(found[1]) if found else None


def are_numbers(names: Sequence[str]) -> bool:
    return all(number_in(name) is not None for name in names)


def places_by_name(names: Sequence[str], labels: Sequence[str]) -> list[int]:
    """Return each name's place among `labels`, or -1."""
    exact, loose = ({key(label): place for place, label in enumerate(labels)} for key in (str, name_key))
    return [exact.get(name, loose.get(name_key(name), -1)) for name in names]


def _by_order(names: Sequence[str], labels: Sequence[str]) -> list[int] | None:
    """Pair the classes in their order, if one side has only numbers and the counts allow it."""
    if are_numbers(names):
        numbers = [number_in(name) or 0 for name in names]
        if len(names) == len(labels):
            return list(map(sorted(numbers).index, numbers))
        return numbers if max(numbers) < len(labels) else None
    return list(range(len(names))) if are_numbers(labels) and len(names) == len(labels) else None


def _cure(names: Sequence[str], labels: Sequence[str]) -> str:
    is_short = len(names) == len(labels) <= _MOST_SPELLED_OUT
    given = shlex.quote(spell_labels(names)) if is_short else "FILE"
    return (
        f"If the model is for this data, give it these names in its own order: --labels {given}. "
        "Or rename the classes in the data, or use the model's own data."
    )


def match_classes(names: Sequence[str], labels: Sequence[str], source: str, used: Collection[int]) -> list[int]:
    """Return the model's number for each of the data set's classes, or -1. Those in `used` have boxes."""
    if tuple(names) == tuple(labels):
        return list(range(len(labels)))
    places = places_by_name(names, labels)
    # A class that has no box, such as a `background` at the head of the list, needs no place.
    strangers = [name for own, name in enumerate(names) if places[own] < 0 and own in used]
    if not strangers:
        return places
    if by_order := _by_order(names, labels):
        pairs = some(f"{name} = {labels[place]}" for name, place in zip(names, by_order, strict=True))
        log.warning(
            "%s and the model do not both name their classes, so those are matched by order: %s.", source, pairs
        )
        return by_order
    if free := [label for place, label in enumerate(labels) if place not in places]:
        raise YolotinyError(
            f"{source} has {len(names)} classes and the model {len(labels)}. The model knows no {some(strangers)}, "
            f"and the data no {some(free)}. {_cure(names, labels)}"
        )
    log.warning("%s has classes that the model lacks, which are left out: %s.", source, some(strangers))
    return places

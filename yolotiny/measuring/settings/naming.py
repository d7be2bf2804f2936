"""Name a model's classes after the true boxes that its detections lie on."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from yolotiny.datasets.class_matching import are_numbers, places_by_name
from yolotiny.datasets.dataset import Sample
from yolotiny.files.disk import packaged
from yolotiny.files.labels import COCO_FILE, read_labels
from yolotiny.measuring.matching import IOU_LEVELS
from yolotiny.measuring.overlaps import overlaps
from yolotiny.measuring.tables import FoundBoxes, TrueBoxes

_SURE_SCORE = 0.3
# A class is paired with a name if this share of its sure detections lies on boxes of that name.
_LEAST_SHARE = 0.4
# The images on which it must do so: to get a name, and to lose one that a file or a list gave it.
_IMAGES_TO_NAME = 2
_IMAGES_TO_RENAME = 3


@dataclass(frozen=True)
class Pair:
    """The data's class that one of the model's stands for, and the number of images that show it."""

    name: int
    images: int


def _pairs(found: FoundBoxes, truth: TrueBoxes, classes: int, names: int) -> dict[int, Pair]:
    """Pair each class that is detected with at most one of the data's, the best supported first."""
    found = found.above(min(_SURE_SCORE, float(found.scores.max(initial=0)) / 2))
    truth = truth[~truth.ignored]
    near = overlaps(found, truth, IOU_LEVELS[0], any_class=True)
    own, true, scores = found.class_ids[near.rows], truth.class_ids[near.true_rows], found.scores[near.rows]
    votes = np.zeros((classes, names))
    np.add.at(votes, (own, true), scores)
    totals = np.bincount(found.class_ids, found.scores, classes)
    votes[votes < _LEAST_SHARE * totals[:, None]] = 0
    pairs = {}
    while votes.any():
        place, name = map(int, np.unravel_index(votes.argmax(), votes.shape))
        pairs[place] = Pair(name, len(np.unique(found.images[near.rows][(own == place) & (true == name)])))
        votes[place] = votes[:, name] = 0
    return pairs


def _with_exchanges(labels: Sequence[str], names: Sequence[str], pairs: dict[int, Pair]) -> tuple[str, ...]:
    """Move the names of classes that take one another's places. A weak model only takes one class for another."""
    holders = places_by_name(names, labels)
    moves = {place: holders[pair.name] for place, pair in pairs.items() if pair.images >= _IMAGES_TO_RENAME}
    while open_ended := [place for place, holder in moves.items() if holder not in moves]:
        for place in open_ended:
            del moves[place]
    return tuple(labels[moves.get(place, place)] for place in range(len(labels)))


def _by_pairs(labels: Sequence[str], names: Sequence[str], pairs: dict[int, Pair]) -> tuple[str, ...]:
    """Name only the classes that the images show, and one that is the last left. The others get their numbers."""
    holders = places_by_name(names, labels)
    spelled = [name if holder < 0 else labels[holder] for name, holder in zip(names, holders, strict=True)]
    named = {place: spelled[pair.name] for place, pair in pairs.items() if pair.images >= _IMAGES_TO_NAME}
    pool = labels if max(holders) >= 0 else spelled
    left = [name for name in pool if name not in named.values()]
    last = left[0] if len(left) == 1 and len(named) == len(labels) - 1 else None
    return tuple(named.get(place) or last or str(place) for place in range(len(labels)))


def likely_labels(
    labels: Sequence[str], names: Sequence[str], found: FoundBoxes, samples: Sequence[Sample]
) -> tuple[str, ...]:
    """Return the model's labels as the data shows them. The samples' classes are numbered as `names` has them."""
    pairs = _pairs(found, TrueBoxes.of(samples), len(labels), len(names))
    is_named = not are_numbers(labels) and max(places_by_name(names, labels)) >= 0
    # Few data sets show every class, so a whole list is taken where those that are shown bear it out.
    lists = [labels] if is_named else []
    coco = read_labels(packaged(COCO_FILE))
    for known in (names, sorted(names), coco):
        places = places_by_name(known, labels if is_named else names)
        if len(known) == len(labels) and (min(places) >= 0 or (known is coco and not is_named)):
            spelled = labels if is_named else names
            lists.append([spelled[place] if place >= 0 else name for place, name in zip(places, known, strict=True)])

    def agreeing(candidate: Sequence[str]) -> int:
        places = places_by_name(candidate, names)
        return sum(places[place] == pair.name for place, pair in pairs.items())

    best = max(lists, key=agreeing, default=None)
    # One class in its place says little about 79 others that the data does not even list.
    needed = 1 if is_named or len(names) == len(labels) else _IMAGES_TO_RENAME
    if best and 2 * agreeing(best) > len(pairs) and agreeing(best) >= needed:
        return _with_exchanges(best, names, pairs)
    sure = [pair for pair in pairs.values() if pair.images >= (_IMAGES_TO_RENAME if is_named else _IMAGES_TO_NAME)]
    return _by_pairs(labels, names, pairs) if len(sure) > is_named else tuple(labels)

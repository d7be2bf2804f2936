"""Labels that are likely to be wrong, found where a detector disagrees with them."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from yolotiny.boxes import iou
from yolotiny.measuring.matching import IOU_LEVELS, NO_BOX
from yolotiny.measuring.outcomes import Outcomes
from yolotiny.measuring.overlaps import Overlaps, overlaps
from yolotiny.string_enum import StringEnum

MOST_SUSPECTS = 100
_LEAST_TELLING_SCORE = 0.05
# Weak detections beyond this many for each true box would cost memory, and never make the list.
_MOST_FOR_A_BOX = 3
_ALWAYS_AFFORDABLE = 100_000
_ALWAYS_TELLING_SCORE = 0.5
_LEAST_SUSPICION = 0.1
# A detection that overlaps a true box by less than this is about another object.
_LEAST_IOU = 0.1
_DUPLICATE_IOU = 0.7
_FITTING_IOU = 0.6
# The detections on either side of one, by score, from which its class's reliability there is taken.
_NEIGHBOURS = 10
# Where a fault repeats within a class, it is how the data set was labelled. After this many, the next counts half.
_REPEATS_TO_HALVE = 5
# A box within this share of an image's side from its edge may be cut by it.
_EDGE = 0.01


class Fault(StringEnum):
    """What may be wrong with a label."""

    WRONG_CLASS = "wrong class"
    MISSING_BOX = "missing box"
    DUPLICATE = "duplicate"
    BADLY_PLACED = "badly placed box"
    EMPTIED_FILE = "emptied file"


@dataclass(frozen=True)
class Suspect:
    """A doubt about a label, with a `score` from 0 to 1, and the rows of the outcomes that raise it, or NO_BOX."""

    kind: Fault
    score: float
    image: int
    true_row: int
    row: int


def telling_score(scores: np.ndarray, true_boxes: int) -> float:
    """Return the score above which a detection is sure enough to cast doubt on a label."""
    surplus = len(scores) - max(_MOST_FOR_A_BOX * true_boxes, _ALWAYS_AFFORDABLE)
    if surplus <= 0:
        return _LEAST_TELLING_SCORE
    return float(np.clip(np.partition(scores, surplus)[surplus], _LEAST_TELLING_SCORE, _ALWAYS_TELLING_SCORE))


def _is_at_edge(outcomes: Outcomes) -> np.ndarray:
    found = outcomes.found
    sizes = np.array([sample.size or (np.nan, np.nan) for sample in outcomes.samples], np.float32)[found.images]
    return ((found.boxes[:, :2] < _EDGE * sizes) | (found.boxes[:, 2:] > (1 - _EDGE) * sizes)).any(1)


def _trust(outcomes: Outcomes) -> np.ndarray:
    """Say how far each detection can be believed: by its score, and by how often detections like it are right.

    Those are of its class and about its score. Objects at an image's edge count apart, since many sets leave them out.
    """
    trust = np.zeros(len(outcomes.found))
    window = np.ones(2 * _NEIGHBOURS + 1)
    is_at_edge = _is_at_edge(outcomes)
    groups = (rows[is_at_edge[rows] == edge] for rows in outcomes.ranked_by_class for edge in (False, True))
    for rows in filter(len, groups):
        middle = slice(_NEIGHBOURS, _NEIGHBOURS + len(rows))
        hits, neighbours = (np.convolve(one, window)[middle] for one in (outcomes.is_hit[rows], np.ones(len(rows))))
        scores = outcomes.found.scores[rows]
        # The score itself counts as one more neighbour, for a class that has few.
        trust[rows] = np.sqrt(scores * (hits + scores) / (neighbours + 1))
    return trust


def _strongest(groups: np.ndarray, strengths: np.ndarray) -> np.ndarray:
    """Return the place of the strongest entry in each group."""
    order = np.argsort(-strengths, kind="stable")
    return order[np.unique(groups[order], return_index=True)[1]]


class _Evidence:
    """The disagreements between labels and confident detections. Each method yields the suspects of some kinds."""

    def __init__(self, outcomes: Outcomes) -> None:
        self.outcomes = outcomes
        self.trust = _trust(outcomes)
        self.false_rows = np.flatnonzero(outcomes.is_false)
        pairs = overlaps(outcomes.found[self.false_rows], outcomes.truth, _LEAST_IOU, any_class=True)
        # False detections, and the true boxes that they touch.
        self.near = Overlaps(self.false_rows[pairs.rows], pairs.true_rows, pairs.ious)
        # For each true box, the trust in the detection that confirms it.
        self.support = np.append(self.trust, 0)[outcomes.finders]

    def _ranked(
        self, kind: Fault, scores: np.ndarray, true_rows: np.ndarray | None, rows: np.ndarray | None
    ) -> Iterator[Suspect]:
        for place in np.argsort(-scores, kind="stable")[:MOST_SUSPECTS].tolist():
            true_row = NO_BOX if true_rows is None else int(true_rows[place])
            row = NO_BOX if rows is None else int(rows[place])
            image = self.outcomes.found.images[row] if true_rows is None else self.outcomes.truth.images[true_row]
            yield Suspect(kind, float(scores[place]), int(image), true_row, row)

    def contradicted(self) -> Iterator[Suspect]:
        """An unconfirmed true box, with a false detection of another class on it, or of its own beside it."""
        truth = self.outcomes.truth
        near = self.near
        is_same_class = self.outcomes.found.class_ids[near.rows] == truth.class_ids[near.true_rows]
        lies_on_it = near.ious >= IOU_LEVELS[0]
        doubt = (self.trust[near.rows] - self.support[near.true_rows]) * ~truth.ignored[near.true_rows]
        # A miss and a false box in one place are two signs, where a missing box has one. The root weighs them up.
        doubt = np.cbrt(doubt.clip(0))
        for kind, chosen in (
            (Fault.WRONG_CLASS, ~is_same_class & lies_on_it),
            (Fault.BADLY_PLACED, is_same_class & ~lies_on_it & self.outcomes.is_missed[near.true_rows]),
        ):
            best = np.flatnonzero(chosen)[_strongest(near.true_rows[chosen], doubt[chosen])]
            yield from self._ranked(kind, doubt[best], near.true_rows[best], near.rows[best])

    def loose(self) -> Iterator[Suspect]:
        """A true box that a sure detection only just overlaps enough."""
        outcomes = self.outcomes
        rows = np.flatnonzero(outcomes.is_hit)
        true_rows = outcomes.matches.partners[rows]
        ious = iou(outcomes.found.boxes[rows], outcomes.truth.boxes[true_rows])
        looseness = ((_FITTING_IOU - ious) / (_FITTING_IOU - IOU_LEVELS[0])).clip(0)
        yield from self._ranked(Fault.BADLY_PLACED, self.trust[rows] * looseness, true_rows, rows)

    def _share_labelled(self, rows: np.ndarray) -> np.ndarray:
        """For some false detections, say how much else in their images has a label. There, one without stands out."""
        outcomes = self.outcomes
        images = outcomes.found.images
        seen = np.bincount(images, self.trust, len(outcomes.samples))
        labelled = np.bincount(images, self.trust * outcomes.is_hit, len(outcomes.samples))
        return (labelled[images[rows]] + self.trust[rows] + 1) / (seen[images[rows]] + 1)

    def unlabelled(self) -> Iterator[Suspect]:
        """A false detection that lies on no true box. In an image without any, they all count as one."""
        outcomes = self.outcomes
        rows = np.setdiff1d(self.false_rows, self.near.rows[self.near.ious >= IOU_LEVELS[0]])
        images = outcomes.found.images[rows]
        is_empty = ~np.isin(images, outcomes.truth.images)
        doubt = self.trust[rows] * np.sqrt(self._share_labelled(rows))
        yield from self._ranked(Fault.MISSING_BOX, doubt[~is_empty], None, rows[~is_empty])
        rows = rows[is_empty]
        images = images[is_empty]
        all_wrong = np.ones(len(outcomes.samples))
        np.multiply.at(all_wrong, images, 1 - self.trust[rows])
        best = _strongest(images, self.trust[rows])
        yield from self._ranked(Fault.EMPTIED_FILE, 1 - all_wrong[images[best]], None, rows[best])

    def doubled(self) -> Iterator[Suspect]:
        """Two true boxes in nearly the same place, of which the detector finds at most one."""
        truth = self.outcomes.truth
        pairs = overlaps(truth, truth, _DUPLICATE_IOU, any_class=False)
        is_missed = self.outcomes.is_missed
        is_spare = is_missed[pairs.rows] & (~is_missed[pairs.true_rows] | (pairs.rows > pairs.true_rows))
        pairs = pairs[is_spare & ~truth.ignored[pairs.true_rows]]
        pairs = pairs[_strongest(pairs.rows, pairs.ious)]
        yield from self._ranked(Fault.DUPLICATE, pairs.ious, pairs.rows, None)


def find_suspects(outcomes: Outcomes) -> list[Suspect]:
    """Rank the labels to look at, the most suspect first. No true box and no detection appears twice."""
    evidence = _Evidence(outcomes)
    everything = [*evidence.contradicted(), *evidence.loose(), *evidence.unlabelled(), *evidence.doubled()]
    suspects = []
    repeats: Counter[tuple[Fault, int]] = Counter()
    seen: set[tuple[str, int]] = set()
    for suspect in sorted(everything, key=lambda one: -one.score):
        boxes = {entry for entry in (("truth", suspect.true_row), ("found", suspect.row)) if entry[1] != NO_BOX}
        if suspect.score < _LEAST_SUSPICION or boxes & seen:
            continue
        seen |= boxes
        kind_and_class = suspect.kind, int(suspect.row == NO_BOX or outcomes.found.class_ids[suspect.row])
        suspects.append(replace(suspect, score=suspect.score / (1 + repeats[kind_and_class] / _REPEATS_TO_HALVE)))
        repeats[kind_and_class] += 1
    return sorted(suspects, key=lambda one: -one.score)[:MOST_SUSPECTS]

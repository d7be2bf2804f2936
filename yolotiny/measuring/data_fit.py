"""Does a data set fit a detector? On one that does not, every score is near zero, and a relative gate cannot fail."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from yolotiny.arrays import evenly_spaced
from yolotiny.datasets.yolo import LARGEST_SHARE
from yolotiny.errors import some
from yolotiny.measuring.accuracy import Accuracy
from yolotiny.measuring.intervals import images_with_boxes
from yolotiny.measuring.matching import IOU_LEVELS
from yolotiny.measuring.outcomes import Outcomes
from yolotiny.measuring.overlaps import overlaps
from yolotiny.measuring.scoring import Scores

NEAR_NOTHING = 0.05
_CLEAR_GAIN = 0.15
# One class, or a handful of images, may gain more by chance: a single herd of cows can be taken for sheep.
_CLEAR_CLASS_GAIN = 0.25
_ENOUGH_IMAGES = 3
_MANY_IMAGES = 10
_MOST_IMAGES = 2000
# A hard class may be found this much less often than the others. One whose silence is then still so unlikely is dead.
_HARD_CLASS = 0.8
_BY_CHANCE = 0.01
# A detector that reports scores this low was not cut at a threshold.
_FAINT_SCORE = 0.02


def likely_classes(outcomes: Outcomes) -> list[int]:
    """Pair each detected class with the true class that its boxes most often lie on."""
    found = outcomes.found
    truth = outcomes.truth[~outcomes.truth.ignored]
    pairs = overlaps(found, truth, IOU_LEVELS[0], any_class=True)
    votes: dict[tuple[int, int], float] = defaultdict(float)
    columns = (found.class_ids[pairs.rows], truth.class_ids[pairs.true_rows], found.scores[pairs.rows])
    for detected, true, score in zip(*(column.tolist() for column in columns), strict=True):
        votes[detected, true] += score
    classes = range(len(outcomes.labels))
    meaning: dict[int, int] = {}
    free = set(classes)
    # A class without evidence keeps its place if it can, and else takes any that is left.
    for detected, true in [*sorted(votes, key=votes.__getitem__, reverse=True), *zip(classes, classes, strict=True)]:
        if detected not in meaning and true in free:
            meaning[detected] = true
            free.remove(true)
    left = iter(sorted(free))
    return [meaning[detected] if detected in meaning else next(left) for detected in classes]


def _rings(meaning: Sequence[int]) -> Iterator[list[int]]:
    """Yield each group of classes that take one another's places."""
    seen: set[int] = set()
    for start in range(len(meaning)):
        ring = []
        place = start
        while place not in seen:
            seen.add(place)
            ring.append(place)
            place = meaning[place]
        if len(ring) > 1:
            yield ring


def _is_far_better(after: float, before: float, gain: float) -> bool:
    return after > max(2 * before, before + gain)


def _on_fewer_images(outcomes: Outcomes) -> Outcomes:
    if len(outcomes.samples) <= _MOST_IMAGES:
        return outcomes
    return outcomes.on_images(evenly_spaced(range(len(outcomes.samples)), _MOST_IMAGES))


def other_class_order(outcomes: Outcomes, source: str) -> str | None:
    """Describe an order of the classes under which all of them, or some that show often enough, score far better."""
    outcomes = _on_fewer_images(outcomes)
    meaning = likely_classes(outcomes)
    rings = list(_rings(meaning))
    if not rings:
        return None
    before = Scores.of(outcomes)
    after = Scores.of(outcomes.with_found(outcomes.found.renumbered(meaning)))

    def gains_alone(ring: list[int]) -> bool:
        """A weak model may take one class for another. Only a wrong order makes it take each for the next."""
        shown = [place for place in ring if outcomes.box_counts[place]]
        return len(shown) > 1 and all(
            images_with_boxes(outcomes, place) >= _ENOUGH_IMAGES
            and _is_far_better(after.class_ap50[place], before.class_ap50[place], _CLEAR_CLASS_GAIN)
            for place in shown
        )

    is_few = images_with_boxes(outcomes) < _MANY_IMAGES
    if not _is_far_better(after.ap50, before.ap50, _CLEAR_CLASS_GAIN if is_few else _CLEAR_GAIN):
        rings = list(filter(gains_alone, rings))
    labels = outcomes.labels
    moves = [f"{labels[place]} on {labels[meaning[place]]}" for ring in rings for place in ring]
    if not moves:
        return None
    return (
        f"AP50 is {before.ap50:.3f}, and would be {after.ap50:.3f} with the classes in another order: the model says "
        f"{some(moves)}. Check the order of the names in {source}, and of the --labels that the model was frozen with."
    )


def mismatch(outcomes: Outcomes, ap50: float, source: str) -> str | None:
    """Name the likely cause if the labels do not fit what a detector finds. `ap50` is its score on them."""
    if reordered := other_class_order(outcomes, source):
        return reordered
    if ap50 >= NEAR_NOTHING:
        return None
    if len(outcomes.truth) and outcomes.truth.boxes.max() <= LARGEST_SHARE:
        cause = "its boxes are fractions of the image, from 0 to 1, where this format has pixels. Convert them."
    elif not len(outcomes.truth) or not len(outcomes.found):
        cause = "the model finds nothing there. Check that the images suit it, and run `yolotiny diagnose`."
    else:
        cause = (
            "the model's boxes lie elsewhere. Its boxes may be in another convention or belong to other images, "
            "which `eval --report` shows, or the model has wrong settings, which `diagnose` finds."
        )
    return f"AP50 is {ap50:.3f} on {source}: {cause}"


def silent_classes(accuracy: Accuracy) -> dict[int, bool]:
    """Return the labelled classes that never pass their threshold, each with whether that is more than chance."""
    outcomes = accuracy.outcomes
    passing = accuracy.thresholded
    labelled = set(np.flatnonzero(outcomes.box_counts).tolist())
    silent = sorted(labelled - set(passing.found.class_ids.tolist()))
    others_boxes = outcomes.box_counts.sum() - outcomes.box_counts[silent].sum()
    # Where no class fires, there is no recall to go by, and no excuse.
    recall = passing.is_hit.sum() / others_boxes if others_boxes else 1
    faint = accuracy.unthresholded
    has_faint_scores = faint.scores.min(initial=1) < _FAINT_SCORE

    def is_dead(class_id: int) -> bool:
        images = images_with_boxes(outcomes, class_id)
        is_not_even_faint = has_faint_scores and images >= _ENOUGH_IMAGES and class_id not in faint.class_ids
        return bool(is_not_even_faint or (1 - _HARD_CLASS * recall) ** images < _BY_CHANCE)

    return {class_id: is_dead(class_id) for class_id in silent}

"""What changed from one detector to another on the same images, and whether that is more than chance."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from yolotiny.concurrency.overlap import ordered_map
from yolotiny.errors import log
from yolotiny.measuring.accuracy import Accuracy
from yolotiny.measuring.intervals import (
    Interval,
    Resampled,
    change_interval,
    images_with_boxes,
    resampled_point,
    weights_by_group,
)
from yolotiny.measuring.matching import IOU_LEVELS
from yolotiny.measuring.outcomes import Outcomes
from yolotiny.string_enum import StringEnum

MOST_CHANGED_IMAGES = 20
LIST_ALL = "Store the detections as JSON lines, which tell an image that shows nothing from one that was not run."
# Runtimes differ by this much through rounding alone, however sure that difference is.
LEAST_CHANGE = 1e-4
# One of three sizes looks clear by chance too often, so it must also have moved this far to bear on the verdict.
_NOTABLE_FOR_A_SIZE = 0.05


class Direction(StringEnum):
    """How the new detector stands to the old."""

    BETTER = "better"
    WORSE = "worse"
    UNCLEAR = "unclear"


@dataclass(frozen=True)
class Change:
    """A figure of both detectors, their difference, and its 95% interval."""

    old: float
    new: float
    change: float
    interval: Interval

    @classmethod
    def of(cls, old: float, new: float, drawn_changes: np.ndarray, images: int) -> "Change":
        change = float(new - old)
        return cls(float(old), float(new), change, change_interval(change, drawn_changes, images))

    @property
    def direction(self) -> Direction:
        low, high = self.interval
        if low <= 0 <= high or abs(self.change) < LEAST_CHANGE:
            return Direction.UNCLEAR
        return Direction.BETTER if low > 0 else Direction.WORSE

    def told(self, figure: str) -> str:
        if f"{self.old:.3f}" == f"{self.new:.3f}":
            return f"{figure} stayed at {self.new:.3f}"
        return f"{figure} {'rose' if self.change > 0 else 'fell'} from {self.old:.3f} to {self.new:.3f}"


def _mistakes_at_all_levels(outcomes: Outcomes, class_id: int | None) -> np.ndarray:
    """Count each image's missed and false boxes, averaged over the IoU levels, so that a looser box counts in part."""
    rows = slice(None) if class_id is None else outcomes.ranked_by_class[class_id]
    levels = range(len(IOU_LEVELS))
    hits, excused = (
        sum(bits[rows] >> level & 1 for level in levels) / len(levels)
        for bits in (outcomes.matches.hits, outcomes.matches.excused)
    )
    # A hit is one false box less, and one miss less.
    false_less_found = np.bincount(outcomes.found.images[rows], 1 - excused - 2 * hits, len(outcomes.samples))
    counts = outcomes.counts_by_image(class_id)
    return counts.hits + counts.misses + false_less_found


def _resampled(old: Outcomes, new: Outcomes) -> list[Resampled]:
    return list(ordered_map(Resampled.of, (old, new), workers=2))


@dataclass(frozen=True)
class Changes:
    """What changed from one result to another, on the same images and classes. Both see the same draws of images."""

    old: Accuracy
    new: Accuracy
    # Where stored detections do not mention some images: the others.
    listed: Sequence[int] | None = None

    @cached_property
    def _draws(self) -> list[Resampled]:
        return _resampled(self.old.outcomes, self.new.outcomes)

    @cached_property
    def ap50(self) -> Change:
        old, new = self._draws
        images = images_with_boxes(self.old.outcomes)
        return Change.of(self.old.scores.ap50, self.new.scores.ap50, new.ap50 - old.ap50, images)

    @cached_property
    def ap(self) -> Change:
        old, new = self._draws
        return Change.of(self.old.scores.ap, self.new.scores.ap, new.ap - old.ap, images_with_boxes(self.old.outcomes))

    @cached_property
    def classes(self) -> dict[int, Change]:
        """The change in AP50 of each class that has a true box."""
        old, new = self._draws
        return {
            class_id: Change.of(
                self.old.scores.class_ap50[class_id],
                self.new.scores.class_ap50[class_id],
                new.class_ap50[:, class_id] - old.class_ap50[:, class_id],
                images_with_boxes(self.old.outcomes, class_id),
            )
            for class_id in np.flatnonzero(self.old.outcomes.box_counts).tolist()
        }

    @cached_property
    def sizes(self) -> dict[str, Change]:
        """The change in AP of each size of object that has a true box."""
        changes = {}
        for size, outcomes in self.old.by_size.items():
            old, new = _resampled(outcomes, self.new.by_size[size])
            was, now = (side.scores_by_size[size].ap for side in (self.old, self.new))
            changes[size] = Change.of(was, now, new.ap - old.ap, images_with_boxes(outcomes))
        return changes

    @cached_property
    def at_threshold(self) -> dict[str, Change]:
        """The change in precision, recall and F1, each detector at its own confidence threshold."""
        old, new = (resampled_point(side.thresholded) for side in (self.old, self.new))
        was, now = (vars(side.at_threshold()) for side in (self.old, self.new))
        images = images_with_boxes(self.old.outcomes)
        return {name: Change.of(was[name], now[name], new[name] - old[name], images) for name in old}

    def gains(self, class_id: int | None = None) -> np.ndarray:
        """Return how many mistakes fewer each image has now, at the threshold. A looser box counts in part."""
        old, new = (_mistakes_at_all_levels(side.thresholded, class_id) for side in (self.old, self.new))
        return (old - new).round(1)

    @cached_property
    def _in_use(self) -> tuple[Direction, str]:
        """Say how the boxes changed that users get: by F1, and where that is unclear, by how well they fit."""
        f1, recall, precision = (self.at_threshold[name] for name in ("f1", "recall", "precision"))
        if f1.direction is not Direction.UNCLEAR:
            words = f"{f1.told('F1')}, {recall.told('recall')}, and {precision.told('precision')}"
            return f1.direction, f"at the threshold, {words}"
        outcomes = self.old.outcomes
        for_a_box = self.gains() / max(outcomes.box_counts.sum(), 1)
        fit = Change.of(0, for_a_box.sum(), weights_by_group(outcomes) @ for_a_box, images_with_boxes(outcomes))
        amount = "fewer" if fit.change > 0 else "more"
        return fit.direction, f"at the threshold, it makes {amount} mistakes, if a loose box counts in part"

    @cached_property
    def clear(self) -> list[tuple[Direction, str]]:
        """The changes that bear on the verdict and are more than chance, each in words."""
        # AP also sees how well boxes fit. Where its change may be chance, AP50 is asked.
        name, overall = ("AP50", self.ap50) if self.ap.direction is Direction.UNCLEAR else ("AP", self.ap)
        sizes = {size: one for size, one in self.sizes.items() if abs(one.change) >= _NOTABLE_FOR_A_SIZE}
        found = [
            self._in_use,
            (overall.direction, overall.told(name)),
            *((one.direction, one.told(f"AP on {size} objects")) for size, one in sizes.items()),
        ]
        return [(direction, words) for direction, words in found if direction is not Direction.UNCLEAR]

    @property
    def is_mixed(self) -> bool:
        """Whether one figure clearly rose and another clearly fell."""
        return len({direction for direction, _ in self.clear}) > 1

    @cached_property
    def verdict(self) -> Direction:
        """A loss at the threshold decides, since that is what users get. Otherwise all clear changes must agree."""
        if self._in_use[0] is Direction.WORSE:
            verdict = Direction.WORSE
        else:
            verdict = self.clear[0][0] if self.clear and not self.is_mixed else Direction.UNCLEAR
        if self.listed is None or verdict is Direction.UNCLEAR:
            return verdict
        if (on_listed := Changes(self.old.on_images(self.listed), self.new.on_images(self.listed)).verdict) is verdict:
            return verdict
        log.warning(
            "On the %d images that both detectors mention, the verdict is %s. %s", len(self.listed), on_listed, LIST_ALL
        )
        return Direction.UNCLEAR

    def summary(self, old: str, new: str) -> str:
        """State the verdict for two detectors of these names."""
        if self.verdict is not Direction.UNCLEAR:
            return f"{new} is {self.verdict} than {old}"
        if self.is_mixed:
            return f"{new} is better than {old} in one way, and worse in another"
        return f"the overall difference between {old} and {new} may be chance"

    @property
    def reasons(self) -> list[str]:
        """What the verdict rests on, as sentences."""
        sentences = [f"{words[0].upper()}{words[1:]}." for _, words in self.clear]
        recall, precision = self.at_threshold["recall"], self.at_threshold["precision"]
        is_traded = {recall.direction, precision.direction} != {Direction.UNCLEAR}
        if is_traded and self.at_threshold["f1"].direction is Direction.UNCLEAR:
            sentences.append(f"At the threshold, {recall.told('recall')}, and {precision.told('precision')}.")
        if self.is_mixed and self._in_use[0] is Direction.WORSE:
            sentences.append("Another confidence threshold may suit the new detector better: see `eval`.")
        return sentences

    def most_changed(self, class_id: int | None = None, most: int = MOST_CHANGED_IMAGES) -> dict[int, float]:
        """Return the places of the images that changed most, with their gains.

        The better and the worse get room by their share of all change, and those that bear the verdict out come first.
        """
        gains = self.gains(class_id)
        sign = {Direction.BETTER: 1, Direction.WORSE: -1}.get(self.verdict if class_id is None else Direction.UNCLEAR)
        gains_along = gains * (sign or (1 if gains.sum() > 0 else -1))
        order = np.argsort(-np.abs(gains), kind="stable")
        along, against = order[gains_along[order] > 0], order[gains_along[order] < 0]
        share = np.abs(gains[against]).sum() / max(np.abs(gains).sum(), LEAST_CHANGE)
        along = along[: max(most - min(round(most * share), len(against)), 1)]
        return {place: float(gains[place]) for place in [*along.tolist(), *against.tolist()][:most]}

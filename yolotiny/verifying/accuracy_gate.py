"""The accuracy gate of `verify`, `optimize`, `export` and `slim`: has a model lost too much against a reference?"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from yolotiny.bundle.manifest import Slimmed, Spent
from yolotiny.errors import YolotinyError, fraction, some
from yolotiny.measuring.accuracy import Accuracy, for_scoring
from yolotiny.measuring.data_fit import mismatch
from yolotiny.measuring.image_sets import ImageSet
from yolotiny.measuring.intervals import images_with_boxes
from yolotiny.measuring.operating_points import OperatingPoint
from yolotiny.measuring.outcomes import Outcomes
from yolotiny.measuring.scoring import Scores
from yolotiny.predicting.engine import Engine
from yolotiny.verifying.checks import Measurement
from yolotiny.verifying.evidence import Drops, Estimate, Evidence, allowed_disagreement

USUAL_DROP = 0.01
_USUAL_AP_DROP = 0.05
# A class has fewer boxes than the whole, and so more noise.
_USUAL_CLASS_DROP = 0.1
# Unless the user sets a limit, a class may also lose what this many of its boxes are worth.
_BOXES_BY_CHANCE = 2
# The boxes of one image are lost together, as a herd is. So the same goes for a class's images, up to half of its AP50.
_IMAGES_BY_CHANCE = 2
_MOST_BY_IMAGES = 0.5
# What honest int8 files lose against fp32's own detections stays within these.
_AGREEMENT_DROP = 0.08
_AGREEMENT_AP_DROP = 0.35
# Equal models differ by this much in their sums.
_ROUNDING = 1e-9


def describe_change(figure: str, before: float, after: float, allowed_drop: float) -> str:
    """Say how a figure moved, and how far it may fall."""
    moved = f"{'rose' if after > before else 'fell'} by {abs(after - before):.4f}, from {before:.4f} to {after:.4f}"
    change = f"stayed at {after:.4f}" if f"{before:.4f}" == f"{after:.4f}" else moved
    return f"{figure} {change} (a drop of up to {allowed_drop:g} is allowed)"


@dataclass(frozen=True)
class Limits:
    """What a model may lose: in AP50, in AP, and in any one class's AP50."""

    ap50: float
    # None where the user left it to the default.
    given_ap_drop: float | None = None
    given_class_drop: float | None = None
    usual_ap_drop: float = _USUAL_AP_DROP
    # What the reference itself has lost against the user's original.
    spent: Spent = field(default_factory=Spent)

    @classmethod
    def of(cls, max_drop: float, max_ap_drop: float | None = None, max_class_drop: float | None = None) -> "Limits":
        """Check the user's flags."""
        fraction("--max-ap-drop", max_ap_drop or 0)
        fraction("--max-class-drop", max_class_drop or 0)
        return cls(fraction("--max-drop", max_drop), max_ap_drop, max_class_drop)

    @classmethod
    def after(cls, slimmed: Slimmed | None, max_drop: float | None, max_ap_drop: float | None) -> "Limits":
        """Check the user's flags for a further step. A pruned model remembers its budget, and what is spent."""
        if max_drop is None:
            max_drop = USUAL_DROP if slimmed is None or slimmed.max_drop is None else slimmed.max_drop
        return replace(cls.of(max_drop, max_ap_drop), spent=slimmed.spent if slimmed else Spent())

    def require_room(self, name: object) -> None:
        """Refuse a model that is past the limit before anything is done to it."""
        if (spent := max(self.spent.ap50, self.spent.f1)) > self.ap50 + _ROUNDING:
            raise YolotinyError(
                f"Pruning {name} has cost {spent:.3f} against its original, which is more than --max-drop "
                f"{self.ap50:g} allows for all steps together. Give a larger --max-drop, or start from the original."
            )

    @property
    def ap(self) -> float:
        return max(self.usual_ap_drop, 2 * self.ap50) if self.given_ap_drop is None else self.given_ap_drop

    def without_labels(self) -> "Limits":
        """Return the limits where a model's own detections stand in for labels. AP then measures agreement."""
        return replace(self, usual_ap_drop=max(self.usual_ap_drop, allowed_disagreement(self.ap50)))

    def for_other_converters(self) -> "Limits":
        """Return the limits that, without labels, tell another tool's honest file from a wrong one."""
        return replace(self, ap50=max(self.ap50, _AGREEMENT_DROP), usual_ap_drop=_AGREEMENT_AP_DROP)

    def of_classes(self, box_counts: np.ndarray, image_counts: np.ndarray) -> np.ndarray:
        """Return what each class may lose. One with too few boxes to tell gets a limit that it cannot exceed."""
        if self.given_class_drop is not None:
            return np.where(box_counts, self.given_class_drop, np.inf)
        return self._or_by_chance(box_counts, image_counts)

    def of_size(self, outcomes: Outcomes) -> float:
        """Return what the objects of one size may lose: as much as a class, but never less than by default."""
        usual = self._or_by_chance(outcomes.box_counts.sum(), np.array(images_with_boxes(outcomes)))
        return max(float(usual), self.given_class_drop or 0)

    def _or_by_chance(self, box_counts: np.ndarray, image_counts: np.ndarray) -> np.ndarray:
        by_boxes = _BOXES_BY_CHANCE / np.maximum(box_counts, 1)
        by_images = np.minimum(_IMAGES_BY_CHANCE / np.maximum(image_counts, 1), _MOST_BY_IMAGES)
        by_chance = np.maximum(by_boxes, by_images)
        return np.maximum(by_chance, max(_USUAL_CLASS_DROP, self.ap50))


@dataclass(frozen=True)
class Loss:
    """What a model lost against the reference."""

    before: Scores
    after: Scores
    limits: Limits
    # The drop in AP50 by labels alone; and the drops in AP50 and in F1 that the limit holds, by all the evidence.
    by_labels: Estimate
    expected: Estimate
    expected_f1: Estimate
    # The figures at the confidence threshold, before and after. Without labels there are none.
    points: tuple[OperatingPoint, OperatingPoint] | None
    # Each class that lost too much, with its AP50 before and after; and the same for F1.
    classes: dict[str, tuple[float, float]]
    classes_by_f1: dict[str, tuple[float, float]]
    # The classes that have too few boxes for any loss to show.
    unwatched: Sequence[str]
    # Each size of object that lost too much, with its AP50 before and after.
    sizes: dict[str, tuple[float, float]] = field(default_factory=dict)
    # From the stress gate: AP50 before and after on each kind of copy, and the kinds that lost too much.
    on_copies: dict[str, tuple[float, float]] = field(default_factory=dict)
    lost_copies: Sequence[str] = ()

    @property
    def ap50(self) -> float:
        return self.before.ap50 - self.after.ap50

    @property
    def ap(self) -> float:
        return self.before.ap - self.after.ap

    @property
    def spent(self) -> Spent:
        """All that is lost against the user's original, with the earlier steps."""
        earlier = self.limits.spent
        return Spent(earlier.ap50 + self.expected.drop, earlier.ap + self.ap, earlier.f1 + self.expected_f1.drop)

    @property
    def _lost_sizes(self) -> list[str]:
        return [f"AP50 on {size} objects fell from {was:.3f} to {now:.3f}" for size, (was, now) in self.sizes.items()]

    @property
    def excesses_by_class_or_ap(self) -> list[str]:
        drop = self.spent.ap
        return [
            *([f"AP fell by {drop:.3f}"] if drop > self.limits.ap + _ROUNDING else []),
            *(f"{label} fell from {was:.3f} to {now:.3f}" for label, (was, now) in self.classes.items()),
            *(f"{label}'s F1 fell from {was:.3f} to {now:.3f}" for label, (was, now) in self.classes_by_f1.items()),
            *self._lost_sizes,
            *(
                f"AP50 on {kind} copies fell from {was:.3f} to {now:.3f}"
                for kind, (was, now) in self.on_copies.items()
                if kind in self.lost_copies
            ),
        ]

    @property
    def other_excesses(self) -> list[str]:
        """Describe each figure that lost too much, AP50 aside."""
        drop = self.spent.f1
        return (
            [f"F1 fell by {drop:.3f}"] if drop > self.limits.ap50 + _ROUNDING else []
        ) + self.excesses_by_class_or_ap

    @property
    def excesses(self) -> list[str]:
        """Describe each figure that lost too much."""
        drop = self.spent.ap50
        return ([f"AP50 fell by {drop:.3f}"] if drop > self.limits.ap50 + _ROUNDING else []) + self.other_excesses

    @property
    def passed(self) -> bool:
        """The one rule."""
        return not self.excesses

    def is_safe(self) -> bool:
        """Say whether it passed, and its 95% interval ends within the limit too. A search asks this much."""
        return self.passed and self.spent.ap50 + self.expected.reach <= self.limits.ap50 + _ROUNDING

    def _sentences(self) -> list[str]:
        before, after, limits = self.before, self.after, self.limits
        expected = self.expected
        sentences = [describe_change("AP50", before.ap50, after.ap50, limits.ap50)]
        if expected.error:
            sentences.append(
                f"By that and by agreement, the drop on other images is {expected.drop:.4f} ± {expected.reach:.4f}"
            )
        if limits.spent.ap50:
            sentences.append(f"Pruning has spent {limits.spent.ap50:.4f} already")
        sentences.append(describe_change("AP", before.ap, after.ap, limits.ap))
        lost = some(f"{label} (AP50 {now:.3f} against {was:.3f})" for label, (was, now) in self.classes.items())
        unwatched = f"; too few boxes to tell for {some(self.unwatched, 3)}" if self.unwatched else ""
        sentences.append((f"These classes lost too much: {lost}" if lost else "No class lost too much") + unwatched)
        sentences += [f"{words}, which is too much" for words in self._lost_sizes]
        if self.on_copies:
            pairs = (f"{kind} {now:.3f} against {was:.3f}" for kind, (was, now) in self.on_copies.items())
            sentences.append(f"AP50 on copies, with the original's: {', '.join(pairs)}")
        if self.points:
            old, new = self.points
            weighed = f", with {self.expected_f1.drop:.4f} expected on other images" if self.expected_f1.error else ""
            sentences.append(
                f"At the confidence threshold, {describe_change('F1', old.f1, new.f1, limits.ap50)}{weighed}, "
                f"and recall went from {old.recall:.3f} to {new.recall:.3f}"
            )
        lost = some(f"{label} (F1 {now:.3f} against {was:.3f})" for label, (was, now) in self.classes_by_f1.items())
        return [*sentences, f"These classes lost too much F1: {lost}"] if lost else sentences

    def measurement(self, reference: str, measured_by: str) -> Measurement:
        """State the result as a check's. `reference` names what the model is held to."""
        values = {
            "ap50": self.after.ap50,
            "baseline_ap50": self.before.ap50,
            "ap50_drop": self.ap50,
            "expected_drop": self.spent.ap50,
            "max_drop": self.limits.ap50,
            "ap": self.after.ap,
            "baseline_ap": self.before.ap,
            "ap_drop": self.ap,
            "max_ap_drop": self.limits.ap,
            "classes_lost": len(self.classes),
            "sizes_lost": len(self.sizes),
        }
        if self.points:
            values |= {"baseline_f1": self.points[0].f1, "f1": self.points[1].f1}
        values |= {f"ap50_{kind}": now for kind, (_, now) in self.on_copies.items()}
        detail = f"Against {reference}, by {measured_by}: {'. '.join(self._sentences())}"
        return Measurement(detail, values, holds=self.passed)


class Gate:
    """Holds models to a reference's results. It refuses data that the reference does not fit."""

    def __init__(
        self,
        reference: Accuracy,
        limits: Limits,
        name: object,
        source: str,
        *,
        labelled: bool = True,
        has_margin: bool = False,
    ) -> None:
        """Unless it is `labelled`, the reference's own detections stand in for labels.

        If it `has_margin`, those lie well above the threshold, so that missing one there is a loss.
        """
        self._has_margin = has_margin
        self.reference = reference
        self.labelled = labelled
        self._names = name, source
        self.limits = limits if labelled else limits.without_labels()
        outcomes = reference.outcomes
        if cause := mismatch(outcomes, reference.scores.ap50, source):
            raise YolotinyError(f"The data does not fit {name}, so no loss could be seen on it. {cause}")
        image_counts = [images_with_boxes(outcomes, class_id) for class_id in range(len(reference.labels))]
        self._class_limits = limits.of_classes(outcomes.box_counts, np.array(image_counts))
        self._evidence = Evidence(reference)

    @classmethod
    def on(cls, original: Engine, images: ImageSet, limits: Limits, name: object, *, as_used: bool = False) -> "Gate":
        """Hold models to an original on some images. `as_used` is that of `for_scoring`."""
        reference = Accuracy.measure(original, images.samples, for_scoring(original.spec, as_used=as_used))
        reference = reference if images.labelled else reference.against_itself()
        return cls(reference, limits, name, images.source, labelled=images.labelled)

    def on_images(self, places: Sequence[int]) -> "Gate":
        """Return this gate on some of its images, whose places must be in order."""
        reference = self.reference.on_images(places)
        return Gate(reference, self.limits, *self._names, labelled=self.labelled, has_margin=self._has_margin)

    def measure(self, engine: Engine) -> Accuracy:
        """Run any artifact on the reference's images."""
        return Accuracy.measure(engine, self.reference.outcomes.samples)

    @property
    def unwatched(self) -> list[str]:
        """The classes that have too few boxes for any loss to show."""
        return [self.reference.labels[class_id] for class_id in np.flatnonzero(self._class_limits >= 1)]

    def _lost_classes(self, before: np.ndarray, after: np.ndarray, drops: Drops) -> dict[str, tuple[float, float]]:
        is_excused = drops.is_steady & (self.limits.given_class_drop is None)
        lost = np.flatnonzero(before - after > self._class_limits * np.where(is_excused, 2, 1) + _ROUNDING)
        return {self.reference.labels[place]: (float(before[place]), float(after[place])) for place in lost}

    def _lost_sizes(self, result: Accuracy) -> dict[str, tuple[float, float]]:
        """Return the sizes of object that lost too much. A smaller input costs the small ones first."""
        lost = {}
        for size, outcomes in self.reference.by_size.items():
            # Most classes have few boxes of one size, so a plain mean of the classes would be mostly noise.
            was, now = (
                float(np.average(np.nan_to_num(one.scores_by_size[size].class_ap50), weights=outcomes.box_counts))
                for one in (self.reference, result)
            )
            if was - now > self.limits.of_size(outcomes) + _ROUNDING:
                lost[size] = was, now
        return lost

    def loss(self, result: Accuracy, *, derived: bool = True) -> Loss:
        """Return what a model lost, from its result on the reference's images.

        Agreement counts only for a model that is `derived` from the reference: another may be unlike it and as good.
        """
        before, after = self.reference.scores, result.scores
        points = self.reference.at_threshold(), result.at_threshold()
        if derived:
            drops = self._evidence.drops(result)
        else:
            measured = Estimate(before.ap50 - after.ap50)
            drops = Drops(measured, measured, Estimate(points[0].f1 - points[1].f1))
        classes = self._lost_classes(before.class_ap50, after.class_ap50, drops)
        ap50 = before, after, self.limits, drops.by_labels, drops.ap50
        classes_by_f1 = self._lost_classes(_class_f1(self.reference), _class_f1(result), drops)
        rest = self.unwatched, self._lost_sizes(result)
        if not self.labelled:
            # Against a model's own detections, each box that crosses the threshold either way would count as a loss.
            return Loss(*ap50, Estimate(0), None, classes, classes_by_f1 if self._has_margin else {}, *rest)
        return Loss(*ap50, drops.f1, points, classes, classes_by_f1, *rest)


def _class_f1(result: Accuracy) -> np.ndarray:
    return np.array([result.at_threshold(class_id).f1 for class_id in range(len(result.labels))])

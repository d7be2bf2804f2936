"""The accuracy gate of `verify`, `optimize`, `export` and `slim`: has a model lost too much against a reference?"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from yolotiny.errors import YolotinyError, fraction, some
from yolotiny.measuring.accuracy import Accuracy
from yolotiny.measuring.data_fit import misfit
from yolotiny.measuring.image_sets import ImageSet
from yolotiny.measuring.intervals import images_with_boxes
from yolotiny.measuring.outcomes import Outcomes
from yolotiny.measuring.scoring import Scores
from yolotiny.predicting.engine import Engine
from yolotiny.verifying.checks import Measurement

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

    @classmethod
    def of(cls, max_drop: float, max_ap_drop: float | None = None, max_class_drop: float | None = None) -> "Limits":
        """Check the user's flags."""
        fraction("--max-ap-drop", max_ap_drop or 0)
        fraction("--max-class-drop", max_class_drop or 0)
        return cls(fraction("--max-drop", max_drop), max_ap_drop, max_class_drop)

    @property
    def ap(self) -> float:
        return max(self.usual_ap_drop, 2 * self.ap50) if self.given_ap_drop is None else self.given_ap_drop

    def for_agreement(self) -> "Limits":
        """Return the limits where a model's own detections stand in for labels."""
        return replace(self, ap50=max(self.ap50, _AGREEMENT_DROP), usual_ap_drop=_AGREEMENT_AP_DROP)

    def of_classes(self, box_counts: np.ndarray, image_counts: np.ndarray) -> np.ndarray:
        """Return what each class may lose. One with too few boxes to tell gets a limit that it cannot exceed."""
        if self.given_class_drop is not None:
            return np.where(box_counts, self.given_class_drop, np.inf)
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
    # Each class that lost too much, with its AP50 before and after.
    classes: dict[str, tuple[float, float]]
    # The classes that have too few boxes for any loss to show.
    unwatched: Sequence[str]

    @property
    def ap50(self) -> float:
        return self.before.ap50 - self.after.ap50

    @property
    def ap(self) -> float:
        return self.before.ap - self.after.ap

    @property
    def other_excesses(self) -> list[str]:
        """Describe each figure that lost too much, AP50 aside."""
        beyond = [f"AP fell by {self.ap:.3f}"] if self.ap > self.limits.ap + _ROUNDING else []
        return beyond + [f"{label} fell from {was:.3f} to {now:.3f}" for label, (was, now) in self.classes.items()]

    @property
    def excesses(self) -> list[str]:
        """Describe each figure that lost too much."""
        beyond = [f"AP50 fell by {self.ap50:.3f}"] if self.ap50 > self.limits.ap50 + _ROUNDING else []
        return beyond + self.other_excesses

    @property
    def passed(self) -> bool:
        return not self.excesses

    def measurement(self, reference: str, measured_by: str) -> Measurement:
        """State the result as a check's. `reference` names what the model is held to."""

        before = self.before
        after = self.after
        lost = some(f"{label} (AP50 {now:.3f} against {was:.3f})" for label, (was, now) in self.classes.items())
        detail = (
            f"Against {reference}, by {measured_by}: "
            f"{describe_change('AP50', before.ap50, after.ap50, self.limits.ap50)}. "
            f"{describe_change('AP', before.ap, after.ap, self.limits.ap)}. "
            + (f"These classes lost too much: {lost}" if lost else "No class lost too much")
            + (f"; too few boxes to tell for {some(self.unwatched, 3)}" if self.unwatched else "")
        )
        values = {
            "ap50": after.ap50,
            "baseline_ap50": before.ap50,
            "ap50_drop": self.ap50,
            "max_drop": self.limits.ap50,
            "ap": after.ap,
            "baseline_ap": before.ap,
            "ap_drop": self.ap,
            "max_ap_drop": self.limits.ap,
            "classes_lost": len(self.classes),
        }
        return Measurement(detail, values, holds=self.passed)


class Gate:
    """Holds models to a reference's outcomes. It refuses data that the reference does not fit."""

    def __init__(self, reference: Outcomes, limits: Limits, name: object, source: str) -> None:
        self.reference = reference
        self.limits = limits
        self.scores = Scores.of(reference)
        if cause := misfit(reference, self.scores.ap50, source):
            raise YolotinyError(f"The data does not fit {name}, so no loss could be seen on it. {cause}")
        image_counts = [images_with_boxes(reference, class_id) for class_id in range(len(reference.labels))]
        self.class_limits = limits.of_classes(reference.box_counts, np.array(image_counts))

    @classmethod
    def on(cls, original: Engine, images: ImageSet, limits: Limits, name: object) -> "Gate":
        """Hold models to an original on some images. Without labels, its own detections stand in for them."""
        return cls(Accuracy.measure(original, images.truth(original)).outcomes, limits, name, images.source)

    def loss_of(self, engine: Engine) -> Loss:
        """Run any artifact on the reference's images, and return what it lost."""
        return self.loss(Accuracy.measure(engine, self.reference.samples).scores)

    @property
    def unwatched(self) -> list[str]:
        """The classes that have too few boxes for any loss to show."""
        return [self.reference.labels[class_id] for class_id in np.flatnonzero(self.class_limits >= 1)]

    def loss(self, scores: Scores) -> Loss:
        """Return what a model lost, from its scores on the reference's images."""
        before = self.scores.class_ap50
        lost = np.flatnonzero(before - scores.class_ap50 > self.class_limits + _ROUNDING)
        labels = self.reference.labels
        classes = {labels[place]: (float(before[place]), float(scores.class_ap50[place])) for place in lost}
        return Loss(self.scores, scores, self.limits, classes, self.unwatched)

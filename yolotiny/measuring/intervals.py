"""How much a figure would differ on other images of the same kind: 95% intervals, by the bootstrap over images."""

import math
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from yolotiny.arrays import sigmoid
from yolotiny.measuring.matching import IOU_LEVELS
from yolotiny.measuring.outcomes import Outcomes
from yolotiny.measuring.scoring import average_precisions, mean_of_classes

DRAWS = 200
NORMAL_REACH = NormalDist().inv_cdf(0.975)
Interval = tuple[float, float]


def image_weights(images: int, draws: int = DRAWS) -> np.ndarray:
    """Draw as many images as there are, with replacement, and count each. The seed makes two detectors' draws pair."""
    random = np.random.default_rng(0)
    drawn = (random.integers(images, size=images) for _ in range(draws))
    return np.array([np.bincount(one, minlength=images).astype(np.uint8) for one in drawn])


def weights_by_group(outcomes: Outcomes) -> np.ndarray:
    """Do the same for some outcomes. The frames of a stretch of video are near copies, and are drawn as one."""
    return image_weights(len(np.unique(outcomes.groups)))[:, outcomes.groups]


@dataclass(frozen=True)
class Resampled:
    """Each class's AP on each draw of the images, as [draws, classes, IoU levels]."""

    values: np.ndarray

    @classmethod
    def of(cls, outcomes: Outcomes, *, only_ap50: bool = False) -> "Resampled":
        weights = weights_by_group(outcomes)
        return cls(average_precisions(outcomes, weights, 1 if only_ap50 else len(IOU_LEVELS)))

    @property
    def class_ap50(self) -> np.ndarray:
        return self.values[..., 0]

    @property
    def ap50(self) -> np.ndarray:
        return mean_of_classes(self.class_ap50)

    @property
    def ap(self) -> np.ndarray:
        return mean_of_classes(self.values.mean(2))


def resampled_point(outcomes: Outcomes) -> dict[str, np.ndarray]:
    """Return precision, recall and F1 on each draw of the images, by the names that an OperatingPoint has."""
    weights = weights_by_group(outcomes)
    hits, misses, false = (weights @ counts for counts in outcomes.counts_by_image())
    return {
        "precision": hits / np.maximum(hits + false, 1),
        "recall": hits / np.maximum(hits + misses, 1),
        "f1": 2 * hits / np.maximum(2 * hits + misses + false, 1),
    }


def images_with_boxes(outcomes: Outcomes, class_id: int | None = None) -> int:
    """Count the images that show a class, or any class. A stretch of video counts as one."""
    truth = outcomes.truth
    chosen = ~truth.ignored if class_id is None else ~truth.ignored & (truth.class_ids == class_id)
    return len(np.unique(outcomes.groups[truth.images[chosen]]))


def standard_error(draws: np.ndarray) -> float:
    """Return the spread of a figure over the draws in which it exists."""
    return float(np.nanstd(draws, ddof=1))


def _reach(draws: np.ndarray, images: int) -> float:
    """Return half the width of a 95% interval. Few images understate the spread, and leave it unsure."""
    freedom = images - 1
    z = NORMAL_REACH
    # Student's t, to the second order.
    student = z + (z**3 + z) / (4 * freedom) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * freedom**2)
    return student * standard_error(draws) * math.sqrt(images / freedom)


def change_interval(change: float, draws: np.ndarray, images: int) -> Interval:
    """Return the 95% interval of a change in AP, from its draws and the number of images that bear on it.

    It is centred on the change. The draws' own percentiles are not, since AP comes out higher on repeated images.
    """
    if images < 2:
        return -1, 1
    reach = _reach(draws, images)
    return max(change - reach, -1), min(change + reach, 1)


def ap_interval(value: float, draws: np.ndarray, images: int) -> Interval:
    """Return the 95% interval of an AP. One that is 0 or 1 is so in every draw, which says little on few images."""
    if images and value in (0, 1):
        # The share of images that could go the other way, with none of them among these.
        unseen = 1 - 0.05 ** (1 / images)
        return max(value - unseen, 0), min(value + unseen, 1)
    if images < 2:
        return 0, 1
    # Near 1 an AP can fall further than it can rise, so the interval is even in the logit.
    logit = math.log(value / (1 - value))
    reach = _reach(draws, images) / (value * (1 - value))
    low, high = sigmoid(np.array([logit - reach, logit + reach])).tolist()
    return low, high

"""The one comparison of outputs and of boxes: are two runs the same, within a tolerance?"""

from dataclasses import dataclass

import numpy as np

from yolotiny.spec.layout import Layout, Named, ScoredBoxes, part_of

# ONNX Runtime's sigmoid is good to this in absolute terms.
ONNXRUNTIME_SIGMOID_STEP = 3e-7
_TOLERANCE = 1e-3
# Above this magnitude float32 rounding alone nears the tolerance, which then grows in proportion.
_USUAL_PEAK = 50
# A model whose sums nearly cancel may be off by this many times its own noise, up to this many times the tolerance.
_NOISE_MARGIN = 4
_MOST_FOR_NOISE = 10
_BOXES_WANTED = 20
_UNLIKE_SHARE = 0.05


def difference(found: np.ndarray, expected: np.ndarray) -> tuple[float, float]:
    """Return the largest difference, and the most that is allowed."""
    allowed = _TOLERANCE * max(1.0, float(np.abs(expected).max()) / _USUAL_PEAK)
    if found.shape != expected.shape or not np.isfinite(found).all():
        return float("inf"), allowed
    return float(np.abs(found - expected).max()), allowed


def allowed_with_noise(allowed: float, noise: float) -> float:
    """Return the tolerance for a model that differs from itself by `noise` when it is rounded otherwise."""
    return float(np.clip(np.nan_to_num(_NOISE_MARGIN * noise), allowed, _MOST_FOR_NOISE * allowed))


@dataclass(frozen=True)
class BoxTolerance:
    """How far a box may be from the expected one. A corner may move by `pixels` plus a share of the longer side."""

    pixels: float
    share_of_size: float
    share_of_score: float
    # A score may also be off by this much, however small it is.
    score_step: float = 0

    def halved(self) -> "BoxTolerance":
        return BoxTolerance(self.pixels / 2, self.share_of_size / 2, self.share_of_score / 2)

    def alike(self, wanted: ScoredBoxes, found: ScoredBoxes) -> np.ndarray:
        """Say for each wanted box and each found one whether they are the same detection."""
        boxes, scores, class_ids = wanted
        reach = self.pixels + self.share_of_size * (boxes[:, 2:] - boxes[:, :2]).max(1)
        is_like = class_ids[:, None] == found[2]
        is_like &= np.abs(scores[:, None] - found[1]) <= self.score_step + self.share_of_score * scores[:, None]
        return is_like & (np.abs(boxes[:, None] - found[0]).max(2) <= reach[:, None])

    def unmatched(self, wanted: ScoredBoxes, found: ScoredBoxes, size: tuple[int, int] | None = None) -> int:
        """Count the boxes on either side that the other lacks, after clipping both to an image of any `size`."""
        if size:
            wanted, found = ((one[0].clip(0, size * 2), one[1], one[2]) for one in (wanted, found))
        is_like = self.alike(wanted, found)
        return int((~is_like.any(0)).sum() + (~is_like.any(1)).sum())


# What two runtimes differ by in fp32.
ROUNDING = BoxTolerance(pixels=0.5, share_of_size=0, share_of_score=2e-3, score_step=ONNXRUNTIME_SIGMOID_STEP)


def revealing_score(scores: np.ndarray) -> float:
    """Find a threshold that lets some of these scores through. A test image shows nothing, and empty lists agree."""
    best = np.sort(scores[scores > 0])[::-1][:_BOXES_WANTED].astype(float)
    if len(best) < _BOXES_WANTED:
        return float(best.min(initial=1)) / 2
    # The widest gap among the lower half keeps rounding from moving a box across the threshold.
    half = len(best) // 2
    cut = half + int(np.argmin(best[half + 1 :] / best[half:-1]))
    return float(best[cut] + best[cut + 1]) / 2


def unlike_best(
    layout: Layout, expected: Named, outputs: Named, size: tuple[int, int], read_as: Layout | None = None
) -> tuple[int, int]:
    """Count the best boxes that two runs do not share, and those expected. `outputs` may have another layout."""
    score = revealing_score(layout.read(expected, 0)[1])
    wanted = layout.read(expected, score)
    found = (read_as or layout).read(outputs, score)
    # A wrong model may pass every row.
    best = part_of(found, np.argsort(-found[1])[: 2 * _BOXES_WANTED])
    return ROUNDING.unmatched(wanted, best, size), len(wanted[1])


def is_too_many(unlike: int, count: int) -> bool:
    """Say whether more of `count` boxes differ than rounding explains, which may change what a selection keeps."""
    return unlike > _UNLIKE_SHARE * count

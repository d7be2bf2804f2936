"""Tell damage from the noise of quantization, by each channel and by the boxes.

One error over all channels cannot: the class logits outweigh the rest. Noise leaves each channel following the
reference's, and each box centred on the reference's. Damage breaks one of those. The limits lie beyond what honest int8
files of the real models reach, which `benchmarks/candidate_sweep.py` checks.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from yolotiny.boxes import iou
from yolotiny.errors import some
from yolotiny.spec.heads.anchors import AnchorHead
from yolotiny.verifying.candidates.rows import GEOMETRY, Rows

# A channel that varies less than this, or than a third of a quantization step, may round to one value.
_LEAST_SPREAD = 0.15
_LEAST_SPREAD_IN_STEPS = 1 / 3
# How much a box's centre and the logarithms of its sides move with their raw values.
_GEOMETRY_SLOPES = np.array([0.25, 0.25, 1, 1])
# Values further apart than this are no steps of a working file.
_LARGEST_STEP = 1.0
_DEAD_SHARE = 0.1
# Where two channels are exchanged, their difference runs against the reference's.
_REVERSED = -0.4
_FULLY_REVERSED = -0.7
_MOST_EXCHANGES = 5
_LEAST_DIFFERENCE = 0.1
_FOLLOWS = 0.5
_FOLLOWS_CLOSELY = 0.8
# The boxes of the most confident rows are compared: this share of all, and at least so many.
_CONFIDENT_SHARE = 0.05
_FEWEST_ROWS = 30
# How far boxes may be off throughout, as a share of their sides.
MOST_BIAS = 0.07
LEAST_IOU = 0.75
_CLOSE_IOU = 0.82
# A head that never scores this much may be one that training left unused, whose boxes are mostly noise.
_AWAKE_SCORE = 0.03
# How far the logarithm of a class's best scores may move, and that of all classes together.
_BEST_SCORES = 100
_MOST_CLASS_SHIFT = 2.5
_MOST_COMMON_SHIFT = 1.2


def _centred(rows: Rows) -> np.ndarray:
    """Return each channel of each slot about its mean, as [slots * channels, images * cells]."""
    values = np.concatenate([rows.geometry, rows.logits], -1).transpose(1, 3, 0, 2)
    flat = values.reshape(values.shape[0] * values.shape[1], -1)
    return flat - flat.mean(1, keepdims=True)


def _middle_half(values: np.ndarray) -> np.ndarray:
    """Return the width of the middle half of each column."""
    return np.subtract(*np.percentile(values, [75, 25], axis=0))


def _of_differences(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """For each pair of channels, return the covariance of their difference in `first` with that in `second`."""
    products = first @ second.T / first.shape[1]
    own = np.diag(products)
    return own[:, None] + own - products - products.T


@dataclass(frozen=True)
class _HeadPair:
    """One head of the reference, and of the file."""

    ours: Rows
    theirs: Rows

    @cached_property
    def channels(self) -> tuple[np.ndarray, np.ndarray]:
        return _centred(self.ours), _centred(self.theirs)

    @cached_property
    def names(self) -> list[str]:
        return [*(f"box {name}" for name in GEOMETRY), *self.ours.names] * self.ours.boxes.shape[1]

    @cached_property
    def is_box(self) -> np.ndarray:
        return np.arange(len(self.names)) % (len(GEOMETRY) + len(self.ours.names)) < len(GEOMETRY)

    @cached_property
    def step(self) -> float:
        """The distance between the levels of a quantized output, which is next to nothing for any other."""
        step = float(np.diff(np.unique(self.theirs.logits[0])).min(initial=np.inf))
        return step if step < _LARGEST_STEP else 0

    @cached_property
    def is_alive(self) -> np.ndarray:
        """Which channels vary enough in the reference to be compared."""
        slopes = np.append(_GEOMETRY_SLOPES, np.ones(len(self.ours.names)))
        least = max(_LEAST_SPREAD, _LEAST_SPREAD_IN_STEPS * self.step) * slopes
        return self.channels[0].std(1) > np.tile(least, self.ours.boxes.shape[1])

    def correlations(self) -> np.ndarray:
        ours, theirs = self.channels
        return (ours * theirs).mean(1) / (ours.std(1) * theirs.std(1) + 1e-12)

    def dead(self) -> list[str]:
        ours, theirs = self.channels
        is_dead = self.is_alive & (theirs.std(1) < _DEAD_SHARE * ours.std(1))
        return [self.names[place] for place in np.flatnonzero(is_dead)]

    def _may_be_exchanged(self) -> np.ndarray:
        """Pair the box channels of a row, its score channels, and the same box channel of two anchors."""
        slots, places = np.divmod(np.arange(len(self.names)), len(GEOMETRY) + len(self.ours.names))
        within_row = (slots[:, None] == slots) & (self.is_box[:, None] == self.is_box)
        return within_row | ((places[:, None] == places) & self.is_box)

    def reversed_pairs(self) -> Iterator[tuple[str, str, float]]:
        """Yield pairs of channels whose difference runs against the reference's, with that correlation."""
        ours, theirs = self.channels
        our_spread = _of_differences(ours, ours).clip(0) ** 0.5
        their_spread = _of_differences(theirs, theirs).clip(0) ** 0.5
        correlations = _of_differences(theirs, ours) / (our_spread * their_spread + 1e-12)
        is_clear = (np.minimum(our_spread, their_spread) > _LEAST_DIFFERENCE) & (correlations < _REVERSED)
        firsts, seconds = np.triu(is_clear & self._may_be_exchanged()).nonzero()
        taken: set[int] = set()
        for place in np.argsort(correlations[firsts, seconds]):
            first, second = firsts[place], seconds[place]
            if not taken & {first, second}:
                taken |= {first, second}
                yield self.names[first], self.names[second], correlations[first, second]

    def _confident(self, slots: slice) -> np.ndarray:
        """Return the places of the reference's most confident rows among some slots of each cell."""
        best = self.ours.scores[:, slots].max(-1).ravel()
        return np.argsort(-best)[: max(_FEWEST_ROWS, round(_CONFIDENT_SHARE * len(best)))]

    def biases(self) -> Iterator[tuple[str, float]]:
        """Yield each way in which an anchor's boxes are off throughout, and by more than they scatter."""
        stride = self.ours.head.stride
        for slot in range(self.ours.boxes.shape[1]):
            rows = self._confident(slice(slot, slot + 1))
            ours, theirs = (one.geometry[:, slot].reshape(-1, 4)[rows] for one in (self.ours, self.theirs))
            # Rounding evens out over values that vary by a step, and may move all of those that do not.
            steps = self.step * _GEOMETRY_SLOPES
            rounding = np.where(_middle_half(ours) < steps, steps / 2, 0)
            # A centre's move counts as a share of its box.
            units = np.column_stack([stride / np.exp(ours[:, 2:]), np.ones((len(ours), 2))])
            gaps = (theirs - ours) * units
            limits = np.maximum(MOST_BIAS + rounding * np.median(units, 0), _middle_half(gaps))
            for name, bias, limit in zip(GEOMETRY, np.median(gaps, 0).tolist(), limits, strict=True):
                if abs(bias) > limit:
                    yield name, bias

    def box_iou(self) -> float | None:
        """Return the median IoU of the confident rows' boxes, or None for a head that stays silent."""
        if self.ours.scores.max() < _AWAKE_SCORE:
            return None
        rows = self._confident(slice(None))
        ours, theirs = (np.nan_to_num(one.boxes.reshape(-1, 4)[rows]) for one in (self.ours, self.theirs))
        return float(np.median(iou(ours, theirs)))


class Differences:
    """How a file's rows differ from the reference's on the same images."""

    def __init__(self, ours: Sequence[Rows], theirs: Sequence[Rows]) -> None:
        self._pairs = [_HeadPair(*pair) for pair in zip(ours, theirs, strict=True)]
        self._labels = ours[0].names[-ours[0].scores.shape[-1] :]

    @cached_property
    def _correlations(self) -> list[float]:
        """The median correlation with the reference: of the box channels, and of the score channels."""
        by_kind = (
            np.concatenate([pair.correlations()[pair.is_alive & (pair.is_box == kind)] for pair in self._pairs])
            for kind in (True, False)
        )
        return [float(np.median(values)) for values in by_kind if len(values)] or [0.0]

    @property
    def is_related(self) -> bool:
        """Whether its boxes or its scores follow the reference's at all."""
        return max(self._correlations) > _FOLLOWS

    @property
    def is_telling(self) -> bool:
        """Whether enough of it follows the reference closely for a single channel's fault to be more than noise."""
        return max(self._correlations) > _FOLLOWS_CLOSELY

    @property
    def is_noisy(self) -> bool:
        """Whether it is noisier throughout than honest files are, so that only real images can tell what that costs."""
        return self.box_iou < _CLOSE_IOU or min(self._correlations) < _FOLLOWS_CLOSELY

    @cached_property
    def box_iou(self) -> float:
        """The median IoU of confident boxes in the worst head."""
        return min((value for pair in self._pairs if (value := pair.box_iou()) is not None), default=1.0)

    def _dead(self) -> Iterator[str]:
        dead = {pair.ours.head.stride: names for pair in self._pairs if (names := pair.dead())}
        if dead:
            everywhere = dict.fromkeys(name for names in dead.values() for name in names)
            yield f"these channels are dead at stride {' and '.join(map(str, dead))}: {some(everywhere, 6)}"

    def _exchanged(self) -> Iterator[str]:
        pairs = [entry for pair in self._pairs for entry in pair.reversed_pairs()]
        clear = dict.fromkeys((first, second) for first, second, correlation in pairs if correlation < _FULLY_REVERSED)
        names = [name for first, second in clear for name in {first, second}]
        # In a longer ring, neighbours look reversed too, and each has two of them.
        if clear and len(set(names)) == len(names) and len(clear) <= _MOST_EXCHANGES:
            listed = (f"the anchors' {one} channels" if one == other else f"{one} and {other}" for one, other in clear)
            yield f"these channels are exchanged: {some(listed)}"
        elif pairs:
            moved = dict.fromkeys(name for first, second, _ in pairs for name in (first, second))
            yield f"these channels are in another order: {some(moved)}"

    def _moved_boxes(self) -> Iterator[str]:
        biases = [
            (abs(bias), name, bias, pair.ours.head.stride) for pair in self._pairs for name, bias in pair.biases()
        ]
        if biases:
            _, name, bias, stride = max(biases)
            if name in GEOMETRY[:2]:
                yield f"its boxes at stride {stride} are moved in {name} by {abs(bias):.0%} of their size"
            else:
                hint = ", as with other anchors" if isinstance(self._pairs[0].ours.head.layer, AnchorHead) else ""
                yield f"its boxes at stride {stride} have {np.exp(bias):.2f} times the {name}{hint}"
        elif self.box_iou < LEAST_IOU:
            yield f"its boxes overlap the reference's by a median IoU of {self.box_iou:.2f}, and {LEAST_IOU} is needed"

    def _of_all_rows(self, column: Callable[[Rows], np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """Return the reference's and the file's values for each class, as [rows of all heads, classes]."""
        classes = len(self._labels)
        ours, theirs = (
            np.concatenate([column(rows)[..., -classes:].reshape(-1, classes) for rows in heads])
            for heads in zip(*((pair.ours, pair.theirs) for pair in self._pairs), strict=True)
        )
        return ours, theirs

    def _shifted_scores(self) -> Iterator[str]:
        scores = self._of_all_rows(lambda rows: rows.scores)
        ours, theirs = (np.log(np.sort(one, 0)[-_BEST_SCORES:] + 1e-30).mean(0) for one in scores)
        shifts = theirs - ours
        if abs(common := float(np.median(shifts))) > _MOST_COMMON_SHIFT:
            yield f"its best scores are {np.exp(common):.2g} times the reference's"
        # A score near 1 hides how far its logit has fallen.
        ours, theirs = self._of_all_rows(lambda rows: rows.logits)
        best_rows = np.argsort(scores[0], 0)[-_BEST_SCORES:]
        logit_shifts = np.take_along_axis(theirs - ours, best_rows, 0).mean(0)
        is_far = np.maximum(np.abs(shifts), np.abs(logit_shifts - np.median(logit_shifts))) > _MOST_CLASS_SHIFT
        if far := np.flatnonzero(is_far).tolist():
            classes = some(f"{self._labels[place]} ({np.exp(shifts[place]):.2g} times)" for place in far)
            yield f"these classes score far from the reference's: {classes}"

    def _merged_classes(self) -> Iterator[str]:
        """Find two classes that the reference tells apart, and the file does not."""
        ours, theirs = (one.T.astype(float) for one in self._of_all_rows(lambda rows: rows.logits))
        apart = _of_differences(ours, ours)
        is_merged = (apart > _LEAST_SPREAD**2) & (_of_differences(theirs, theirs) < _DEAD_SHARE**2 * apart)
        if pairs := [
            f"{self._labels[one]} and {self._labels[other]}" for one, other in np.argwhere(np.triu(is_merged))
        ]:
            yield f"these classes get the same scores: {some(pairs, 3)}"

    @cached_property
    def finding(self) -> str | None:
        """The most telling difference, in words. Those after it in this order would only follow from it."""
        for test in (self._dead, self._merged_classes, self._exchanged, self._moved_boxes, self._shifted_scores):
            for text in test():
                return text
        return None

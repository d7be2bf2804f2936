"""Tell damage from the noise of quantization, by each channel and by the boxes.

One error over all channels cannot: the class logits outweigh the rest. Noise leaves each channel following the
reference's, and each box centred on the reference's. Damage breaks one of those. The limits lie beyond what honest int8
files of the real models reach, which `benchmarks/candidate_sweep.py` checks.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from yolotiny.boxes import iou
from yolotiny.errors import some
from yolotiny.verifying.candidates.rows import GEOMETRY, Rows

# A channel that varies less than this may round to one value. A centre varies a quarter as much as its logit.
_LEAST_SPREAD = 0.15
_LEAST_CENTRE_SPREAD = 0.04
_DEAD_SHARE = 0.1
# Where two channels are exchanged, their difference runs against the reference's.
_REVERSED = -0.4
_FULLY_REVERSED = -0.7
_LEAST_DIFFERENCE = 0.1
_FOLLOWS = 0.5
# The boxes of the most confident rows are judged: this share of all, and at least so many.
_CONFIDENT_SHARE = 0.05
_FEWEST_ROWS = 30
# How far boxes may be off throughout, as a share of their sides.
MOST_BIAS = 0.07
LEAST_IOU = 0.75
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
    def is_alive(self) -> np.ndarray:
        """Which channels vary enough in the reference to be judged."""
        least = [_LEAST_CENTRE_SPREAD] * 2 + [_LEAST_SPREAD] * (2 + len(self.ours.names))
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
            gaps = theirs - ours
            gaps[:, :2] *= stride / np.exp(ours[:, 2:])
            low, middle, high = np.percentile(gaps, [25, 50, 75], axis=0)
            for name, bias, scatter in zip(GEOMETRY, middle.tolist(), (high - low).tolist(), strict=True):
                if abs(bias) > max(MOST_BIAS, scatter):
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

    @property
    def is_related(self) -> bool:
        """Whether its boxes or its scores follow the reference's at all. If not, single channels say nothing."""
        boxes, scores = (
            np.concatenate([pair.correlations()[pair.is_alive & (pair.is_box == kind)] for pair in self._pairs])
            for kind in (True, False)
        )
        return any(len(values) and np.median(values) > _FOLLOWS for values in (boxes, scores))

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
        whole = dict.fromkeys(
            f"the anchors' {first} channels" if first == second else f"{first} and {second}"
            for first, second, correlation in pairs
            if correlation < _FULLY_REVERSED
        )
        if whole:
            yield f"these channels are exchanged: {some(whole, 4)}"
        elif pairs:
            names = dict.fromkeys(name for first, second, _ in pairs for name in (first, second))
            yield f"these channels are in another order: {some(names)}"

    def _moved_boxes(self) -> Iterator[str]:
        biases = [
            (abs(bias), name, bias, pair.ours.head.stride) for pair in self._pairs for name, bias in pair.biases()
        ]
        if biases:
            _, name, bias, stride = max(biases)
            if name in GEOMETRY[:2]:
                yield f"its boxes at stride {stride} are moved in {name} by {abs(bias):.0%} of their size"
            else:
                yield f"its boxes at stride {stride} have {np.exp(bias):.2f} times the {name}, as with other anchors"
        elif self.box_iou < LEAST_IOU:
            yield f"its boxes overlap the reference's by a median IoU of {self.box_iou:.2f}, and {LEAST_IOU} is needed"

    def _best_scores(self, heads: Sequence[Rows]) -> np.ndarray:
        scores = np.concatenate([rows.scores.reshape(-1, len(self._labels)) for rows in heads])
        return np.log(np.sort(scores, 0)[-_BEST_SCORES:] + 1e-30).mean(0)

    def _shifted_scores(self) -> Iterator[str]:
        shifts = self._best_scores([pair.theirs for pair in self._pairs])
        shifts -= self._best_scores([pair.ours for pair in self._pairs])
        common = float(np.median(shifts))
        if abs(common) > _MOST_COMMON_SHIFT:
            yield f"its best scores are {np.exp(common):.2g} times the reference's"
        elif far := np.flatnonzero(np.abs(shifts) > _MOST_CLASS_SHIFT).tolist():
            classes = some(f"{self._labels[place]} ({np.exp(shifts[place]):.2g} times)" for place in far)
            yield f"these classes score far from the reference's: {classes}"

    def _merged_classes(self) -> Iterator[str]:
        """Find two classes that the reference tells apart, and the file does not."""
        classes = len(self._labels)
        ours, theirs = (
            np.concatenate([one.logits[..., -classes:].reshape(-1, classes) for one in heads]).T.astype(float)
            for heads in zip(*((pair.ours, pair.theirs) for pair in self._pairs), strict=True)
        )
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

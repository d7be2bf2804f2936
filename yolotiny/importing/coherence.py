"""Choose between readings by their values.

A batch norm's running mean records what its convolution made of the layer before. That layer's own batch norm tells
what it put out, so the mean can be predicted from the weights alone, and wrong wiring spoils the prediction.
"""

import math
from collections.abc import Sequence

import numpy as np

from yolotiny.errors import some
from yolotiny.formats.checkpoint import MisfitError, Reading
from yolotiny.importing.fitting import Fit
from yolotiny.model.layers import IMAGE, LEAKY_SLOPE, Block, MaxPool
from yolotiny.model.walk import Operations, walk

# One wrongly wired layer costs most of a unit of correlation.
_CLEAR_MARGIN = 0.5
_MOST_COMPARED = 64


class _Moments(Operations[np.ndarray]):
    """Values are [2, channels]: each channel's mean and standard deviation, taken as normal."""

    def __init__(self, reading: Reading) -> None:
        self.reading = reading
        self.score = 0.0

    def conv(self, x: np.ndarray, block: Block) -> np.ndarray:
        if block.norm is None or any(name not in self.reading for name in block.names.values()):
            return np.ones((2, block.conv.filters))
        part = {part: self.reading[name].array.real for part, name in block.names.items()}
        if block.conv.sources != (IMAGE,):
            gains = part["kernel"].sum((2, 3)).reshape(block.conv.groups, -1, part["kernel"].shape[1])
            predicted = (gains @ x[0].reshape(block.conv.groups, -1, 1)).ravel()
            one = predicted - predicted.mean()
            other = part["mean"] - part["mean"].mean()
            self.score += float(np.nan_to_num(one @ other / np.sqrt((one @ one) * (other @ other)), posinf=0, neginf=0))
        return np.stack([part["offset"], np.abs(part["scale"]) + 1e-12]).astype(np.float64)

    def relu(self, x: np.ndarray) -> np.ndarray:
        z = x[0] / x[1]
        above = np.array([math.erfc(-value / math.sqrt(2)) / 2 for value in z])
        return np.stack([x[0] * above + x[1] * np.exp(-z * z / 2) / math.sqrt(2 * math.pi), x[1] * above + 1e-12])

    def leaky(self, x: np.ndarray) -> np.ndarray:
        return LEAKY_SLOPE * x + (1 - LEAKY_SLOPE) * self.relu(x)

    def max_pool(self, x: np.ndarray, pool: MaxPool) -> np.ndarray:
        return np.stack([x[0] + x[1] / 2, x[1]])

    def upsample(self, x: np.ndarray, factor: int) -> np.ndarray:
        return x

    def concat(self, parts: list[np.ndarray]) -> np.ndarray:
        return np.concatenate(parts, 1)

    def channels(self, x: np.ndarray, start: int, stop: int) -> np.ndarray:
        return x[:, start:stop]

    def add(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return np.stack([x[0] + y[0], np.hypot(x[1], y[1])])


def coherence(fit: Fit) -> float:
    moments = _Moments(fit.reading)
    with np.errstate(all="ignore"):
        walk(fit.network, moments, np.ones((2, fit.network.planes)))
    return moments.score


def settle(fits: Sequence[Fit], in_order: Sequence[Fit], path: str, advice: str) -> Fit:
    """Take the reading that the values single out, or else the only one that the file's order supports."""
    if len(fits) == 1:
        return fits[0]
    if len(fits) <= _MOST_COMPARED:
        scores = [coherence(fit) for fit in fits]
        fits = [fit for fit, score in zip(fits, scores, strict=True) if score > max(scores) - _CLEAR_MARGIN]
    supported = [fit for fit in fits if any(fit is other for other in in_order)]
    if len(fits) == 1 or len(supported) == 1:
        return (supported or fits)[0]
    unsettled = [
        name for name, tensor in fits[0].reading.items() if any(f.reading.get(name) is not tensor for f in fits)
    ]
    raise MisfitError(
        f"{path} is ambiguous: it has {len(fits)} readings, which differ in {some(unsettled)}, "
        f"and neither shapes, order nor values tell them apart. {advice}"
    )

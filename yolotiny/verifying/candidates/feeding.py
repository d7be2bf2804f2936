"""Work out how a model file is to be fed, and name the cause if it matches the model only under another input."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from yolotiny.errors import CheckFailedError
from yolotiny.runtimes.artifact import Axes, Port, StoredAs
from yolotiny.spec.preprocessing import NORMALIZATIONS, Channels, Normalization, Preprocessing
from yolotiny.spec.spec import Spec

PIXELS = NORMALIZATIONS["none"]
# Another input explains a file when it leaves at most this share of the error.
_CLEARLY_BETTER = 0.8
# It must also leave no more than this relative error, or it is only the least bad of many.
_EXPLAINED = 0.25
# A first quantizer is miscalibrated when it spans this many times the model's input, or that share of it.
_WIDE = 4
_NARROW = 0.55
_NEARLY = 0.1
# From some preprocessing to a model's outputs for the same few images, in one flat array.
Respond = Callable[[Preprocessing], np.ndarray]


def input_size(port: Port, spec: Spec) -> tuple[int, int]:
    """Return a file's input width and height. Whatever it leaves free is taken from the bundle."""
    planes = spec.preprocessing.planes
    if not port.shape:
        return spec.size
    if len(port.shape) != 4 or (planes not in port.shape[1::2] and port.shape[1] != -1):
        raise CheckFailedError(f"its input has the shape {list(port.shape)}, which is no image of {planes} channels.")
    height, width = port.shape[1:3] if port.axes is Axes.NHWC else port.shape[2:]
    return width if width > 0 else spec.size[0], height if height > 0 else spec.size[1]


def _formula(normalize: Normalization) -> str:
    if len(set(normalize.mean)) > 1 or len(set(normalize.std)) > 1:
        return normalize.name
    mean, std = normalize.mean[0], normalize.std[0]
    return f"(x - {mean:g}) / {std:g}" if mean else f"x / {std:g}" if std != 1 else "x"


@dataclass(frozen=True)
class _Explanation:
    """The file, given images normalised as `fed`, responds as the model does to images prepared as `seen`."""

    fed: Normalization
    seen: Preprocessing

    def describe(self, own: Preprocessing) -> str:
        inner = self.seen.normalize
        if inner != own.normalize:
            how = (
                "a built-in normalisation of" if self.fed == PIXELS else "another normalisation inside it, which makes"
            )
            swapped = ", and exchanged channels" if self.seen.channels != own.channels else ""
            return (
                f"It has the right weights, but {how} {_formula(inner)}, where this model needs "
                f"{_formula(own.normalize)}{swapped}. Convert it again with that mean and scale."
            )
        causes = []
        if self.seen.channels != own.channels:
            causes.append(f"exchanged channels ({self.seen.channels}, not {own.channels})")
        if self.fed not in (own.normalize, PIXELS):
            causes.append(f"another normalisation ({self.fed.name}, not {own.normalize.name})")
        return f"It is the model only with {' and '.join(causes)}: convert it again, or feed it so."


def other_input(own: Preprocessing, theirs: Respond, ours: Respond, *, share: float = _CLEARLY_BETTER) -> str | None:
    """Describe another normalisation or channel order, if one leaves at most that `share` of a file's error."""
    theirs = cache(theirs)
    ours = cache(ours)
    usual = list(dict.fromkeys([own.normalize, *NORMALIZATIONS.values()]))
    right = [_Explanation(fed, own) for fed in (own.normalize, PIXELS)]
    # A converter may put the normalisation into the graph, which then takes plain pixel values.
    pairs = [(fed, own.normalize) for fed in usual]
    pairs += [(fed, seen) for fed in (own.normalize, PIXELS) for seen in usual if seen not in (fed, own.normalize)]
    orders = list(Channels) if own.planes == 3 else [own.channels]
    others = [
        _Explanation(fed, replace(own, normalize=seen, channels=order))
        for (fed, seen), order in itertools.product(pairs, orders)
    ]

    def error(explanation: _Explanation) -> float:
        expected = ours(explanation.seen)
        gap = np.linalg.norm(theirs(replace(own, normalize=explanation.fed)) - expected)
        return float(np.nan_to_num(gap / np.linalg.norm(expected), nan=np.inf))

    best = min((one for one in others if one not in right), key=error)
    is_clear = error(best) < min(share * min(map(error, right)), _EXPLAINED)
    return best.describe(own) if is_clear else None


def _input_range(steps: Preprocessing) -> tuple[float, float]:
    mean, divisor = steps.mean_and_divisor
    return float((-mean / divisor).min()), float(((255 - mean) / divisor).max())


def miscalibration(stored: StoredAs, steps: Preprocessing, *, only_if_plain: bool = False) -> str | None:
    """Say so if a file's first quantizer covers another range than the model's input has.

    Dull images give a narrow range too. With `only_if_plain`, it must be just that of another normalisation.
    """
    if stored.quantized_range is None:
        return None
    low, high = _input_range(steps)
    start, stop = stored.quantized_range
    covered = (min(stop, high) - max(start, low)) / (high - low)
    others = (_input_range(replace(steps, normalize=one)) for one in NORMALIZATIONS.values())
    is_plain = any(np.allclose((start, stop), other, rtol=0, atol=_NEARLY * (stop - start)) for other in others)
    if (stop - start < _WIDE * (high - low) and covered > _NARROW) or (only_if_plain and not is_plain):
        return None
    return (
        f"Its calibration is wrong: its first quantizer covers {start:.3g} to {stop:.3g}, and the model's input is "
        f"{low:.3g} to {high:.3g}. Calibrate it again, on images that are normalised as the model takes them."
    )

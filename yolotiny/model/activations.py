"""The activations. Each is a small value that carries its own numbers.

Whatever handles them matches on `Activation` and ends in `assert_never`, so a new one fails mypy until it is handled.
"""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Linear:
    """x"""


@dataclass(frozen=True)
class Relu:
    """max(x, 0)"""


@dataclass(frozen=True)
class Leaky:
    """x where it is positive, and slope * x elsewhere"""

    slope: float = 0.1


@dataclass(frozen=True)
class Relu6:
    """clip(x, 0, 6)"""


@dataclass(frozen=True)
class HardSigmoid:
    """clip(slope * x + offset, 0, 1)"""

    slope: float
    offset: float


@dataclass(frozen=True)
class HardSwish:
    """x * clip(x / 6 + 0.5, 0, 1)"""


@dataclass(frozen=True)
class Sigmoid:
    """1 / (1 + exp(-x))"""


@dataclass(frozen=True)
class Swish:
    """x * sigmoid(x)"""


@dataclass(frozen=True)
class Mish:
    """x * tanh(log(1 + exp(x)))"""


@dataclass(frozen=True)
class Scaled:
    """gain * x + shift"""

    gain: float
    shift: float


Activation = Linear | Relu | Leaky | Relu6 | HardSigmoid | HardSwish | Sigmoid | Swish | Mish | Scaled

LINEAR = Linear()


def tidy(number: float) -> float:
    """Return the shortest decimal with the same float32 value, so that a graph's 0.10000000149 equals a cfg's 0.1."""
    return float(str(np.float32(number)))

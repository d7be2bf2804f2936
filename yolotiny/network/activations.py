"""The activations. Each is a small value that carries its own numbers.

Whatever handles them matches on `Activation` and ends in `assert_never`, so a new one fails mypy until it is handled.
"""

import msgspec


class _Activation(msgspec.Struct, frozen=True, tag_field="kind", tag=str.lower):
    """Stored with its class's name as its `kind`."""


class Linear(_Activation, frozen=True):
    """x"""


class Relu(_Activation, frozen=True):
    """max(x, 0)"""


class Leaky(_Activation, frozen=True):
    """x where it is positive, and slope * x elsewhere"""

    slope: float = 0.1


class Relu6(_Activation, frozen=True):
    """clip(x, 0, 6)"""


class HardSigmoid(_Activation, frozen=True):
    """clip(slope * x + offset, 0, 1)"""

    slope: float
    offset: float


class HardSwish(_Activation, frozen=True):
    """x * clip(x / 6 + 0.5, 0, 1)"""


class Sigmoid(_Activation, frozen=True):
    """1 / (1 + exp(-x))"""


class Swish(_Activation, frozen=True):
    """x * sigmoid(x)"""


class Mish(_Activation, frozen=True):
    """x * tanh(log(1 + exp(x)))"""


class Scaled(_Activation, frozen=True):
    """gain * x + shift"""

    gain: float
    shift: float


Activation = Linear | Relu | Leaky | Relu6 | HardSigmoid | HardSwish | Sigmoid | Swish | Mish | Scaled

LINEAR = Linear()

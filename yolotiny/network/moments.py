"""Estimate what each layer puts out from the weights alone.

A batch norm says what its own output looks like: each channel has the offset as its mean and the scale as its spread.
From that follows the mean of what the next convolution makes of it, which that one's batch norm has also recorded.
Where the two disagree, the layers were not trained together.
"""

from dataclasses import dataclass

import numpy as np

from yolotiny.network.activations import Activation
from yolotiny.network.blocks import Block, Part, Weights
from yolotiny.network.layers import AveragePool, Bilinear, MaxPool
from yolotiny.network.network import Network
from yolotiny.network.numpy_ops import activate
from yolotiny.network.operations import Analysis, Composite
from yolotiny.network.walk import walk

# Points and weights for integrating over a standard normal distribution.
_POINTS = np.linspace(-4, 4, 41)[:, None]
_DENSITY = np.exp(-(_POINTS**2) / 2) / np.exp(-(_POINTS**2) / 2).sum()


@dataclass(frozen=True)
class Moments:
    """Each channel's mean and standard deviation, taken as normal. They are NaN where nothing is known."""

    mean: np.ndarray
    spread: np.ndarray

    @classmethod
    def unknown(cls, width: int) -> "Moments":
        return cls(np.full(width, np.nan), np.full(width, np.nan))


def summed_kernel(kernel: np.ndarray, groups: int, inputs: np.ndarray) -> np.ndarray:
    """Return what a kernel makes of an input in which each channel has one value everywhere."""
    gains = kernel.sum((2, 3), dtype=np.float64).reshape(groups, -1, kernel.shape[1])
    return (gains @ inputs.reshape(groups, -1, 1)).ravel()


def correlation(first: np.ndarray, second: np.ndarray) -> float:
    """Return Pearson's correlation, or NaN where it is not defined."""
    first = first - first.mean()
    second = second - second.mean()
    with np.errstate(all="ignore"):
        return float(first @ second / np.sqrt((first @ first) * (second @ second)))


class _MomentOperations(Analysis[Moments]):
    def __init__(self, weights: Weights) -> None:
        self.weights = weights
        self.inputs: dict[str, Moments] = {}

    def conv(self, x: Moments, block: Block) -> Moments:
        if any(name not in self.weights for name in block.shapes):
            return Moments.unknown(block.conv.filters)
        self.inputs[block.name] = x
        parts = block.parts(self.weights)
        if block.norm:
            variance = parts[Part.VARIANCE]
            # A dead channel's variance is small beside epsilon, so it comes out narrower than its scale says.
            spread = np.abs(parts[Part.SCALE]) * np.sqrt(np.abs(variance / (variance + block.conv.epsilon)))
            return Moments(parts[Part.OFFSET].astype(float), spread.astype(float))
        kernel = parts[Part.KERNEL]
        mean = summed_kernel(kernel, block.conv.groups, x.mean) + parts.get(Part.BIAS, 0)
        return Moments(mean, np.sqrt(summed_kernel(kernel**2, block.conv.groups, x.spread**2)))

    def activate(self, x: Moments, activation: Activation) -> Moments:
        values = activate(x.mean + _POINTS * x.spread, activation)
        mean = (values * _DENSITY).sum(0)
        return Moments(mean, np.sqrt(((values - mean) ** 2 * _DENSITY).sum(0)))

    def max_pool(self, x: Moments, pool: MaxPool) -> Moments:
        # Neighbouring cells are alike, so their largest lies only a little above the mean.
        return Moments(x.mean + x.spread * np.log(pool.size) * 0.6, x.spread)

    def average_pool(self, x: Moments, pool: AveragePool) -> Moments:
        return x

    def global_pool(self, x: Moments) -> Moments:
        return Moments(x.mean, 0 * x.spread)

    def upsample(self, x: Moments, factor: int) -> Moments:
        return x

    def bilinear(self, x: Moments, layer: Bilinear) -> Moments:
        return x

    def composite(self, x: Moments, layer: Composite, width: int, stride: int) -> Moments:
        return Moments.unknown(layer.output_width([width]))

    def tile(self, x: Moments, factor: int) -> Moments:
        return x

    def concat(self, parts: list[Moments]) -> Moments:
        return Moments(np.concatenate([x.mean for x in parts]), np.concatenate([x.spread for x in parts]))

    def channels(self, x: Moments, start: int, stop: int) -> Moments:
        return Moments(x.mean[start:stop], x.spread[start:stop])

    def add(self, x: Moments, y: Moments) -> Moments:
        return Moments(x.mean + y.mean, np.hypot(x.spread, y.spread))

    def multiply(self, x: Moments, y: Moments) -> Moments:
        return Moments(x.mean * y.mean, np.hypot(x.spread * y.mean, y.spread * x.mean))


def input_moments(network: Network, weights: Weights) -> dict[str, Moments]:
    """Estimate the input of each block whose tensors are all there, by the block's name."""
    operations = _MomentOperations(weights)
    with np.errstate(all="ignore"):
        walk(network, operations, Moments.unknown(network.planes))
    return operations.inputs

"""The forward pass in plain NumPy: the reference that every framework is held to."""

from collections.abc import Callable, Iterator, Sequence
from functools import reduce

import numpy as np
from typing_extensions import assert_never

from yolotiny.arrays import sigmoid, softmax
from yolotiny.network.activations import (
    Activation,
    HardSigmoid,
    HardSwish,
    Leaky,
    Linear,
    Mish,
    Relu,
    Relu6,
    Scaled,
    Sigmoid,
    Swish,
)
from yolotiny.network.blocks import Block, Part, Weights
from yolotiny.network.layers import AveragePool, Bilinear, Conv, MaxPool, Window
from yolotiny.network.network import Network
from yolotiny.network.operations import Operations, Sides, fixed_sides
from yolotiny.network.walk import walk

# Is shown a block, and its output before the activation.
Observer = Callable[[Block, np.ndarray], None]


def window_cells(x: np.ndarray, window: Window, fill: float = 0) -> Iterator[np.ndarray]:
    """Yield, for each cell of the window, its values at every position of the window."""
    pads = window.pads
    padded = np.pad(x, ((0, 0), (0, 0), pads, pads), constant_values=fill) if any(pads) else x
    height, width = x.shape[2:]
    for row in range(window.size):
        for column in range(window.size):
            yield padded[:, :, row : row + height : window.stride, column : column + width : window.stride]


def convolve(x: np.ndarray, kernel: np.ndarray, conv: Conv) -> np.ndarray:
    """Apply a kernel to [N, C, H, W], as one matrix product for each group."""
    columns = np.stack(list(window_cells(x, conv)), axis=2)
    batch, *_, height, width = columns.shape
    filters = kernel.reshape(conv.groups, conv.filters // conv.groups, -1)
    product = filters @ columns.reshape(batch, conv.groups, -1, height * width)
    return product.reshape(batch, -1, height, width)


def activate(x: np.ndarray, activation: Activation) -> np.ndarray:
    """Apply an activation."""
    match activation:
        case Linear():
            return x
        case Relu():
            return np.maximum(x, 0)
        case Leaky(slope):
            return np.maximum(x, x * slope) if slope <= 1 else np.minimum(x, x * slope)
        case Relu6():
            return np.clip(x, 0, 6)
        case HardSigmoid(slope, offset):
            return np.clip(x * slope + offset, 0, 1)
        case HardSwish():
            return x * np.clip(x + 3, 0, 6) / 6
        case Sigmoid():
            return sigmoid(x)
        case Swish():
            return x * sigmoid(x)
        case Mish():
            return x * np.tanh(np.logaddexp(x, 0))
        case Scaled(gain, shift):
            return x * gain + shift
        case _:
            assert_never(activation)


def _interpolation_matrix(cells: int, layer: Bilinear) -> np.ndarray:
    """Return the weight of each of a side's cells in each cell of the enlarged side."""
    count = cells * layer.factor
    places = np.linspace(0, cells - 1, count) if layer.align_corners else (np.arange(count) + 0.5) / layer.factor - 0.5
    distances = np.abs(places.clip(0, cells - 1)[:, None] - np.arange(cells))
    return np.maximum(1 - distances, 0).astype(np.float32)


class NumpyOperations(Operations[np.ndarray]):
    """Computes on arrays of shape [N, C, H, W]."""

    def __init__(self, weights: Weights, observe: Observer | None = None) -> None:
        self.weights = weights
        self.observe = observe

    def conv(self, x: np.ndarray, block: Block) -> np.ndarray:
        parts = block.parts(self.weights)
        y = convolve(x, parts.pop(Part.KERNEL), block.conv)
        vectors = {part: array.reshape(-1, 1, 1) for part, array in parts.items()}
        if block.conv.bias:
            y += vectors[Part.BIAS]
        if block.norm:
            y -= vectors[Part.MEAN]
            y *= vectors[Part.SCALE] / np.sqrt(vectors[Part.VARIANCE] + np.float32(block.conv.epsilon))
            y += vectors[Part.OFFSET]
        if self.observe:
            self.observe(block, y)
        return y

    def activate(self, x: np.ndarray, activation: Activation) -> np.ndarray:
        return activate(x, activation)

    def max_pool(self, x: np.ndarray, pool: MaxPool) -> np.ndarray:
        return reduce(np.maximum, window_cells(x, pool, 0 if pool.zero_padded else -np.inf))

    def average_pool(self, x: np.ndarray, pool: AveragePool) -> np.ndarray:
        total = reduce(np.add, window_cells(x, pool))
        counts = reduce(np.add, window_cells(np.ones_like(x[:1, :1]), pool, fill=pool.zero_padded))
        return total / counts

    def global_pool(self, x: np.ndarray) -> np.ndarray:
        return x.mean((2, 3), keepdims=True)

    def upsample(self, x: np.ndarray, factor: int) -> np.ndarray:
        return x.repeat(factor, 2).repeat(factor, 3)

    def bilinear(self, x: np.ndarray, layer: Bilinear) -> np.ndarray:
        down, across = (_interpolation_matrix(cells, layer) for cells in x.shape[2:])
        return down @ x @ across.T

    def tile(self, x: np.ndarray, factor: int) -> np.ndarray:
        return np.tile(x, (1, 1, factor, factor))

    def concat(self, parts: list[np.ndarray]) -> np.ndarray:
        return np.concatenate(parts, 1)

    def channels(self, x: np.ndarray, start: int, stop: int) -> np.ndarray:
        return x[:, start:stop]

    def add(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return x + y

    def multiply(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return x * y

    def reshape(self, x: np.ndarray, shape: Sides, like: np.ndarray | None = None) -> np.ndarray:
        return x.reshape(len(x), *fixed_sides(shape, () if like is None else like.shape))

    def transpose(self, x: np.ndarray, axes: Sequence[int]) -> np.ndarray:
        return x.transpose(0, *(axis + 1 for axis in axes))

    def matmul(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return x @ y

    def softmax(self, x: np.ndarray) -> np.ndarray:
        return softmax(x)


def forward(
    network: Network,
    weights: Weights,
    image: np.ndarray,
    outputs: Sequence[int] | None = None,
    observe: Observer | None = None,
) -> list[np.ndarray]:
    """Run the network on normalised input. `observe` sees each block's output before its activation."""
    # Callers check the result, and name the cause better than a warning does.
    with np.errstate(all="ignore"):
        return walk(network, NumpyOperations(weights, observe), image, outputs)

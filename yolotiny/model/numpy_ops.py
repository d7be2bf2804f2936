"""The forward pass in plain NumPy: the reference that every framework is held to."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from yolotiny.model.layers import LEAKY_SLOPE, NORM_EPSILON, Block, Conv, MaxPool
from yolotiny.model.network import Network
from yolotiny.model.walk import Operations, walk

Arrays = Mapping[str, np.ndarray]


def _windows(x: np.ndarray, size: int, stride: int, pads: tuple[int, int], fill: float) -> Iterator[np.ndarray]:
    """Yield, for each cell of the window, its values at every position of the window."""
    padded = np.pad(x, ((0, 0), (0, 0), pads, pads), constant_values=fill) if any(pads) else x
    for row in range(size):
        for column in range(size):
            yield padded[:, :, row : row + x.shape[2] : stride, column : column + x.shape[3] : stride]


def convolve(x: np.ndarray, kernel: np.ndarray, conv: Conv) -> np.ndarray:
    columns = np.stack(list(_windows(x, conv.size, conv.stride, (conv.padding, conv.padding), 0)), axis=2)
    batch, *_, height, width = columns.shape
    filters = kernel.reshape(conv.groups, conv.filters // conv.groups, -1)
    return (filters @ columns.reshape(batch, conv.groups, -1, height * width)).reshape(batch, -1, height, width)


class NumpyOperations(Operations[np.ndarray]):
    def __init__(self, arrays: Arrays, observe: Callable[[Block, np.ndarray], None] | None = None) -> None:
        self.arrays = arrays
        self.observe = observe

    def conv(self, x: np.ndarray, block: Block) -> np.ndarray:
        y = convolve(x, self.arrays[block.kernel], block.conv)
        vector = {part: self.arrays[name].reshape(-1, 1, 1) for part, name in block.names.items() if part != "kernel"}
        if block.norm:
            y -= vector["mean"]
            y *= vector["scale"] / np.sqrt(vector["variance"] + np.float32(NORM_EPSILON))
        y += vector["offset" if block.norm else "bias"]
        if self.observe:
            self.observe(block, y)
        return y

    def relu(self, x: np.ndarray) -> np.ndarray:
        return np.maximum(x, 0)

    def leaky(self, x: np.ndarray) -> np.ndarray:
        return np.maximum(x, x * np.float32(LEAKY_SLOPE))

    def max_pool(self, x: np.ndarray, pool: MaxPool) -> np.ndarray:
        # Padded cells never win: they act as minus infinity, not zero.
        cells = _windows(x, pool.size, pool.stride, pool.pads, -np.inf)
        best = next(cells).copy()
        for cell in cells:
            np.maximum(best, cell, out=best)
        return best

    def upsample(self, x: np.ndarray, factor: int) -> np.ndarray:
        return x.repeat(factor, 2).repeat(factor, 3)

    def concat(self, parts: list[np.ndarray]) -> np.ndarray:
        return np.concatenate(parts, 1)

    def channels(self, x: np.ndarray, start: int, stop: int) -> np.ndarray:
        return x[:, start:stop]

    def add(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return x + y


def forward(
    network: Network,
    arrays: Arrays,
    image: np.ndarray,
    outputs: Sequence[int] | None = None,
    observe: Callable[[Block, np.ndarray], None] | None = None,
) -> list[np.ndarray]:
    """Run the network. `observe` sees each block's output before its activation."""
    with np.errstate(all="ignore"):  # Callers check the result, and name the cause better than a warning does.
        return walk(network, NumpyOperations(arrays, observe), image, outputs)

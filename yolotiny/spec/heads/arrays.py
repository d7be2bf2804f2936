"""The few array operations in which decoding is written, and NumPy's version of them.

Arrays also add, subtract and multiply, with each other and with numbers, and broadcast as NumPy's do.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

# An array of NumPy, or what stands for one in an ONNX or a Paddle graph.
Array = Any


class ArrayOps(ABC):
    """What a head needs in order to decode. Those that work along an axis work along the last."""

    @abstractmethod
    def columns(self, x: Array, start: int, stop: int) -> Array: ...

    @abstractmethod
    def join(self, parts: Sequence[Array]) -> Array: ...

    @abstractmethod
    def sigmoid(self, x: Array) -> Array: ...

    @abstractmethod
    def exp(self, x: Array) -> Array: ...

    @abstractmethod
    def sqrt(self, x: Array) -> Array: ...

    @abstractmethod
    def largest(self, x: Array) -> Array:
        """Return the largest value, and keep its axis."""

    @abstractmethod
    def expectation(self, logits: Array, values: Sequence[float]) -> Array:
        """Cut the axis into groups as long as `values`, and for each return the mean of those under its softmax."""


class GraphOps(ArrayOps):
    """What decoding every cell of a batch needs beside that."""

    @abstractmethod
    def constant(self, values: np.ndarray) -> Array: ...

    @abstractmethod
    def rows(self, output: Array, per_cell: int, width: int) -> Array:
        """Turn [N, per_cell * width, H, W] into [N, H * W, per_cell, width]."""

    @abstractmethod
    def cells(self, output: Array) -> Array:
        """Return the column and the row of each cell of [N, C, H, W], as [N, 2, H, W]."""

    @abstractmethod
    def table(self, parts: Sequence[Array], width: int) -> Array:
        """List the rows of each [N, cells, per_cell, width] one after another, as [N, rows, width]."""


class NumpyArrays(ArrayOps):
    """Computes at once. An export's `run.py` gets a copy of these methods, so they use nothing but `np`."""

    def columns(self, x: Array, start: int, stop: int) -> Array:
        return x[..., start:stop]

    def join(self, parts: Sequence[Array]) -> Array:
        return np.concatenate(parts, -1)

    def sigmoid(self, x: Array) -> Array:
        return 1 / (1 + np.exp(np.minimum(-x, 80)))

    def exp(self, x: Array) -> Array:
        return np.exp(np.minimum(x, 30))

    def sqrt(self, x: Array) -> Array:
        return np.sqrt(x)

    def largest(self, x: Array) -> Array:
        return x.max(-1, keepdims=True)

    def expectation(self, logits: Array, values: Sequence[float]) -> Array:
        groups = logits.reshape(*logits.shape[:-1], logits.shape[-1] // len(values), len(values))
        weights = np.exp(groups - groups.max(-1, keepdims=True))
        return weights @ np.array(values, np.float32) / weights.sum(-1)


NUMPY = NumpyArrays()

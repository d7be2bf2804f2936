"""Recognise a layer by what it does to sample values, however a graph spells it.

Channel shuffle, space to depth and attention reach us as runs of reshapes, transposes, slices and products. A reader
follows such a run on random values. Where the result is a grid again, each composite layer is tried against it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from yolotiny.importing.nodes import Node, apply, joined, sliced
from yolotiny.model.composites import COMPOSITE_KINDS
from yolotiny.model.layers import WHOLE, LayerError, grid_of
from yolotiny.model.numpy_ops import NumpyOperations
from yolotiny.support.arrays import Shape

MAX_SAMPLE_VALUES = 64_000_000
# The width and height at which a graph of free size is followed. They differ, so that a swap of the two shows.
FREE_SIZE = (192, 128)
_MOST_SLICES = 32


@dataclass(frozen=True, eq=False)
class Sample:
    """What some operators make of the sample values of `sources`, while that is not yet a layer."""

    sources: frozenset[Node]
    values: np.ndarray
    # Where the run of operators began, for messages.
    place: str


def require_small(count: int) -> None:
    """Refuse to compute a tensor of so many values."""
    if count > MAX_SAMPLE_VALUES:
        raise LayerError(f"following it takes {count:,} values; the limit is {MAX_SAMPLE_VALUES:,}")


def _channel_ranges(inputs: np.ndarray, values: np.ndarray) -> list[tuple[int, int]] | None:
    """Return the ranges of the input's channels that `values` consists of, if it does."""
    places = {channel.tobytes(): place for place, channel in enumerate(inputs[0])}
    picked = [places.get(channel.tobytes(), -1) for channel in values[0]]
    if -1 in picked:
        return None
    runs = np.split(picked, np.flatnonzero(np.diff(picked) != 1) + 1)
    return [(int(run[0]), int(run[-1]) + 1) for run in runs]


class Sampler:
    """Holds the sample values of a graph's nodes, for one image of one size."""

    def __init__(self, size: tuple[int, int]) -> None:
        self.size = size
        self._random = np.random.default_rng(0)
        self._values: dict[Node, np.ndarray] = {}

    def shape(self, node: Node) -> Shape:
        """Return a node's [N, C, H, W]."""
        grid = (1, 1) if node.stride == WHOLE else grid_of(max(int(node.stride), 1), self.size)
        return 1, node.width, *grid

    def values(self, node: Node) -> np.ndarray:
        if node not in self._values:
            require_small(int(np.prod(self.shape(node))))
            self._values[node] = self._random.standard_normal(self.shape(node), np.float32)
        return self._values[node]

    def _layers(self, sources: Sequence[Node], values: np.ndarray, shrink: int) -> Iterator[Node]:
        inputs = np.concatenate([self.values(source) for source in sources], 1)
        width = inputs.shape[1]
        for kind in COMPOSITE_KINDS:
            for layer in kind.between(width, values.shape[1], shrink):
                if np.allclose(layer.lower(NumpyOperations({}), inputs, width), values, rtol=1e-3, atol=1e-4):
                    yield apply(layer, joined(sources))
        ranges = _channel_ranges(inputs, values)
        if ranges and len(ranges) <= _MOST_SLICES:
            whole = joined(sources)
            yield joined([sliced(whole, start, stop) for start, stop in ranges])

    def as_layer(self, sample: Sample) -> Node | None:
        """Return the layer that gives a sample's values, if there is one."""
        sources = sorted(sample.sources, key=lambda node: node.order)
        values = sample.values
        if len({source.stride for source in sources}) > 1 or sources[0].stride == WHOLE:
            return None
        _, _, rows, columns = self.shape(sources[0])
        if values.ndim != 4 or len(values) != 1 or not values.size:
            return None
        shrink = rows // values.shape[2]
        if (values.shape[2] * shrink, values.shape[3] * shrink) != (rows, columns):
            return None
        return next(self._layers(sources, values, shrink), None)

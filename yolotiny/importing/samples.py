"""Recognise a layer by what it does to sample values, however a graph spells it.

Channel shuffle, space to depth and attention reach us as runs of reshapes, transposes, slices and products. A reader
follows such a run on random values. Where the result is a grid again, each composite layer is tried against it.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from yolotiny.arrays import Shape
from yolotiny.importing.nodes import Node, apply, enlarged, joined, sliced
from yolotiny.network.composites import COMPOSITE_KINDS
from yolotiny.network.composites.channel_shuffle import ChannelShuffle
from yolotiny.network.layers import Upsample
from yolotiny.network.numpy_ops import NumpyOperations
from yolotiny.spec.layer import WHOLE, LayerError, grid_of

MAX_SAMPLE_VALUES = 64_000_000
# The width and height at which a graph of free size is followed. They differ, so that a swap of the two shows.
FREE_SIZE = (192, 128)
_MOST_SLICES = 32


@dataclass(frozen=True, eq=False)
class SampleValues:
    """What some operators make of the sample values of `sources`, while that is not yet a layer."""

    sources: frozenset[Node]
    values: np.ndarray
    # Where the run of operators began, for messages.
    place: str


def require_small(count: int) -> None:
    """Refuse to compute a tensor of so many values."""
    if count > MAX_SAMPLE_VALUES:
        raise LayerError(f"following it takes {count:,} values; the limit is {MAX_SAMPLE_VALUES:,}")


def _picked_channels(inputs: np.ndarray, values: np.ndarray) -> list[int] | None:
    """Return the input's channel that each channel of `values` is a copy of, if all are copies."""
    places = {channel.tobytes(): place for place, channel in enumerate(inputs.swapaxes(0, 1))}
    picked = [places.get(channel.tobytes(), -1) for channel in values.swapaxes(0, 1)]
    return None if -1 in picked else picked


def _ranges(channels: Sequence[int]) -> list[tuple[int, int]]:
    """Cut a list of channels into runs that count up, each as its start and its stop."""
    runs = np.split(channels, np.flatnonzero(np.diff(channels) != 1) + 1)
    return [(int(run[0]), int(run[-1]) + 1) for run in runs]


class Sampler:
    """Holds the sample values of a graph's nodes, for one batch of one size."""

    def __init__(self, size: tuple[int, int], batch: int = 1) -> None:
        self.size = size
        self.batch = batch
        self._random = np.random.default_rng(0)
        self._values: dict[Node, np.ndarray] = {}
        # Both halves of a shuffle read the same one.
        self._shuffles: dict[tuple[Node | ChannelShuffle, ...], Node] = {}

    def shape(self, node: Node) -> Shape:
        """Return a node's [N, C, H, W]."""
        grid = (1, 1) if node.stride == WHOLE else grid_of(max(int(node.stride), 1), self.size)
        return self.batch, node.width, *grid

    def values(self, node: Node) -> np.ndarray:
        if node not in self._values:
            require_small(int(np.prod(self.shape(node))))
            self._values[node] = self._random.standard_normal(self.shape(node), np.float32)
        return self._values[node]

    def _reordered(self, sources: Sequence[Node], picked: Sequence[int]) -> Node | None:
        """Return these channels of the joined sources: as a range of a shuffle, or else as a few slices."""
        whole = joined(sources)
        ranges = _ranges(picked)
        numbers = np.arange(whole.width).reshape(1, -1, 1, 1)
        for shuffle in ChannelShuffle.between(whole.width, whole.width, 1) if len(ranges) > 1 else ():
            new_places = np.argsort(shuffle.lower(NumpyOperations({}), numbers, whole.width).ravel())
            first, *others = _ranges(new_places[picked].tolist())
            if not others:
                return sliced(self._shuffles.setdefault((shuffle, *sources), apply(shuffle, whole)), *first)
        return joined([sliced(whole, start, stop) for start, stop in ranges]) if len(ranges) <= _MOST_SLICES else None

    def _layer(self, sources: Sequence[Node], values: np.ndarray, shrink: int) -> Node | None:
        inputs = np.concatenate([self.values(source) for source in sources], 1)
        if picked := _picked_channels(inputs, values):
            return self._reordered(sources, picked)
        width = inputs.shape[1]
        errors = {}
        for layer in (layer for kind in COMPOSITE_KINDS for layer in kind.between(width, values.shape[1], shrink)):
            if layer.working_values(inputs.shape) > MAX_SAMPLE_VALUES:
                continue
            ours = layer.lower(NumpyOperations({}), inputs, width)
            if np.allclose(ours, values, rtol=1e-3, atol=1e-4):
                errors[layer] = float(np.abs(ours - values).max())
        return apply(min(errors, key=errors.__getitem__), joined(sources)) if errors else None

    def _repeated(self, sources: Sequence[Node], values: np.ndarray) -> Node | None:
        """Recognise nearest upsampling, which some exporters spell as a reshape and an expansion."""
        inputs = self.values(sources[0])
        factor = values.shape[2] // inputs.shape[2]
        if values.size != inputs.size * factor**2:
            return None
        is_repeated = np.array_equal(values, NumpyOperations({}).upsample(inputs, factor))
        return enlarged(sources[0], Upsample((), factor)) if is_repeated else None

    def _as_layer(self, sample: SampleValues) -> Node | None:
        """Return the layer that gives a sample's values, if there is one."""
        sources = sorted(sample.sources, key=lambda node: node.order)
        values = sample.values
        if len({source.stride for source in sources}) > 1 or sources[0].stride == WHOLE:
            return None
        _, _, rows, columns = self.shape(sources[0])
        if values.ndim != 4 or len(values) != self.batch or not values.size:
            return None
        if values.shape[2] > rows:
            return self._repeated(sources, values)
        shrink = rows // values.shape[2]
        if (values.shape[2] * shrink, values.shape[3] * shrink) != (rows, columns):
            return None
        return self._layer(sources, values, shrink)

    def results(
        self, operands: Sequence[object], arrays: Iterable[np.ndarray], place: str
    ) -> list[Node | SampleValues]:
        """Return what an operator made of some layers and samples: a layer where it is one, and else a sample."""
        samples = [operand for operand in operands if isinstance(operand, SampleValues)]
        nodes = [operand for operand in operands if isinstance(operand, Node)]
        sources = frozenset(nodes).union(*(sample.sources for sample in samples))
        start = samples[0].place if samples else place
        found = [SampleValues(sources, array.astype(np.float32, copy=False), start) for array in arrays]
        return [self._as_layer(sample) or sample for sample in found]

"""Take the channel shuffles out of a model, which would tie channels together, without changing what it computes.

A shuffle only reorders, and a convolution can read and write in any order. So each convolution puts side by side the
filters that go the same way, a split becomes the few ranges in which its channels now lie, and each kernel is reordered
to match.
"""

from dataclasses import replace

import numpy as np

from yolotiny.network.composites.channel_shuffle import ChannelShuffle
from yolotiny.network.kinds import Layer
from yolotiny.network.layers import (
    IMAGE,
    Activate,
    AveragePool,
    Bilinear,
    Conv,
    Dropout,
    GlobalPool,
    MaxPool,
    Multiply,
    Route,
    Shortcut,
    Slice,
    Tile,
    Upsample,
)
from yolotiny.network.model import Model
from yolotiny.network.network import MAX_LAYERS, Network
from yolotiny.optimizing.pruning.channels import find_spaces


class _NeedsItsOrderError(Exception):
    """A layer reads shuffled channels, and cannot take them in another order."""


class _Unshuffled:
    """The layers of a network without its shuffles."""

    def __init__(self, network: Network) -> None:
        self._spaces = find_spaces(network, through_shuffles=True)
        self.layers: list[Layer] = []
        # For each old layer: the new one with its output, and which old channel each channel of that is.
        self._moved = {IMAGE: IMAGE}
        self.orders = {IMAGE: np.arange(network.planes)}
        for index, layer in enumerate(network.layers):
            self._moved[index], self.orders[index] = self._rewrite(index, layer)

    def _add(self, layer: Layer) -> int:
        self.layers.append(layer)
        return len(self.layers) - 1

    def _ranges(self, source: int, channels: np.ndarray) -> int:
        """Add the layers that pick these channels, which are in rising order."""
        runs = np.split(channels, np.flatnonzero(np.diff(channels) > 1) + 1)
        parts = tuple(self._add(Slice((source,), int(run[0]), int(run[-1]) + 1)) for run in runs)
        return parts[0] if len(parts) == 1 else self._add(Route(parts))

    def _filter_order(self, index: int) -> np.ndarray:
        """Order a convolution's filters space by space, unless some layer picks among them by number."""
        spaces, channels = zip(*self._spaces.places[index], strict=True)
        order = np.concatenate(channels)
        return order if set(spaces) <= set(self._spaces.free) else np.sort(order)

    def _rewrite(self, index: int, old: Layer) -> tuple[int, np.ndarray]:
        width = self._spaces.network.widths[index]
        orders = [self.orders[source] for source in old.sources]
        order = orders[0]
        layer = replace(old, sources=tuple(self._moved[source] for source in old.sources))
        match layer:
            case ChannelShuffle():
                group, place = np.divmod(order, width // layer.groups)
                return layer.sources[0], place * layer.groups + group
            case Slice():
                inside = np.flatnonzero((layer.start <= order) & (order < layer.stop))
                return self._ranges(layer.sources[0], inside), order[inside] - layer.start
            case Route(groups=1):
                starts = np.cumsum([0, *map(len, orders)])
                return self._add(layer), np.concatenate([one + starts[place] for place, one in enumerate(orders)])
            case Conv(groups=1):
                return self._add(layer), self._filter_order(index)
            case Shortcut() | Multiply() if all(np.array_equal(one, order) for one in orders):
                return self._add(layer), order
            case Conv() if layer.is_depthwise(len(order)):
                return self._add(layer), order
            case MaxPool() | AveragePool() | GlobalPool() | Upsample() | Bilinear() | Tile() | Activate() | Dropout():
                return self._add(layer), order
            case _ if any((np.diff(one) < 0).any() for one in orders):
                raise _NeedsItsOrderError
            case _:
                return self._add(layer), np.arange(width)


def without_shuffles(model: Model) -> Model:
    """Return the same function with no channel shuffle, or the model itself if that cannot be done."""
    if not any(isinstance(layer, ChannelShuffle) for layer in model.network.layers):
        return model
    try:
        new = _Unshuffled(model.network)
    except _NeedsItsOrderError:
        return model
    if len(new.layers) > MAX_LAYERS:
        return model
    weights = dict(model.weights)
    for block in model.network.live_blocks:
        weights |= {name: weights[name][new.orders[block.index]] for name in block.names.values()}
        if block.conv.groups == 1:
            weights[block.kernel] = np.ascontiguousarray(weights[block.kernel][:, new.orders[block.conv.sources[0]]])
    return replace(model, weights=weights).with_network(replace(model.network, layers=tuple(new.layers)))

"""Work out which channels of a network can be removed, and which must go together.

Each channel that a convolution makes gets a number, and is followed through the network. Pools, activations and
depthwise layers pass it on, a concat or a split moves it, and a shortcut or a product merges two into one. A *space* is
a set of channels that pass through the same layers, such as one half of a C2f block's split. Any of them can go.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from typing_extensions import assert_never

from yolotiny.network.composites.channel_shuffle import ChannelShuffle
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
from yolotiny.network.network import Network
from yolotiny.network.operations import Composite
from yolotiny.spec.heads.head import Head

# For some spaces, the places of the channels that stay. The others stay whole.
Kept = Mapping[int, np.ndarray]


@dataclass(frozen=True)
class Spaces:
    """A network's spaces, by number."""

    network: Network
    widths: Sequence[int]
    # For each layer, the spaces in its output, each with the channels that it takes up there. One may come twice.
    places: Mapping[int, Sequence[tuple[int, np.ndarray]]]
    # Those that may be narrowed.
    free: tuple[int, ...]

    def staying(self, layer: int, kept: Kept) -> np.ndarray:
        """Return the channels of a layer's output that stay."""
        parts = [channels[kept[space]] if space in kept else channels for space, channels in self.places[layer]]
        return np.sort(np.concatenate(parts))

    def narrowed(self, kept: Kept) -> Network:
        """Return the network with only the channels that stay."""
        layers = list(self.network.layers)
        for block in self.network.blocks:
            filters = len(self.staying(block.index, kept))
            groups = filters if block.depthwise else block.conv.groups
            layers[block.index] = replace(block.conv, filters=filters, groups=groups)
        for index, layer in enumerate(layers):
            if isinstance(layer, Slice):
                start, stop = np.searchsorted(self.staying(layer.sources[0], kept), [layer.start, layer.stop]).tolist()
                layers[index] = replace(layer, start=start, stop=stop)
        return replace(self.network, layers=tuple(layers))


class _Following:
    """The number of each channel in each layer's output."""

    def __init__(self, network: Network, through_shuffles: bool) -> None:
        self._through_shuffles = through_shuffles
        self.network = network
        self._count = 0
        self.channels = {IMAGE: self._new(network.planes)}
        # Layers whose channels must all stay.
        self.whole = {IMAGE}
        for index in range(len(network.layers)):
            self.channels[index] = self._follow(index)

    def _new(self, width: int) -> np.ndarray:
        self._count += width
        return np.arange(self._count - width, self._count)

    def _merge(self, rows: np.ndarray) -> None:
        """Give the channels in each column one number, everywhere."""
        numbers = np.arange(self._count)
        for column in rows.T:
            first, *others = numbers[column]
            for other in others:
                numbers[numbers == other] = first
        self.channels = {index: numbers[channels] for index, channels in self.channels.items()}

    def _follow(self, index: int) -> np.ndarray:
        layer = self.network.layers[index]
        first = layer.sources[0]
        inputs = [self.channels[source] for source in layer.sources]
        match layer:
            case Conv() if layer.is_depthwise(len(inputs[0])):
                return inputs[0]
            case Conv() if layer.groups == 1:
                return self._new(layer.filters)
            case Route() if layer.groups == 1:
                return np.concatenate(inputs)
            case Route():
                # Equal shares stay equal only if each loses the same places.
                for source in layer.sources:
                    self._merge(self.channels[source].reshape(layer.groups, -1))
                return np.concatenate([self.channels[source].reshape(layer.groups, -1)[0] for source in layer.sources])
            case ChannelShuffle() if self._through_shuffles:
                return inputs[0].reshape(layer.groups, -1).T.ravel()
            case Slice():
                return inputs[0][layer.start : layer.stop]
            case Shortcut() | Multiply() if len({len(channels) for channels in inputs}) == 1:
                self._merge(np.array(inputs))
                return self.channels[first]
            case MaxPool() | AveragePool() | GlobalPool() | Upsample() | Bilinear() | Tile() | Activate() | Dropout():
                return inputs[0]
            case Conv() | Shortcut() | Multiply() | Composite() | Head():
                self.whole.update((index, *layer.sources))
                return self._new(self.network.widths[index])
            case _:
                assert_never(layer)


def find_spaces(network: Network, *, through_shuffles: bool = False) -> Spaces:
    """Follow every convolution's channels through the network.

    A shuffle needs all its channels. `through_shuffles` finds the spaces that there would be without it.
    """
    followed = _Following(network, through_shuffles)
    # For each channel, every layer and place at which it is seen.
    seen: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for layer, channels in followed.channels.items():
        for place, channel in enumerate(channels.tolist()):
            seen[channel].append((layer, place))
    by_layers = defaultdict(list)
    for sightings in seen.values():
        layers, where = zip(*sightings, strict=True)
        by_layers[layers].append(where)
    read = {block.conv.sources[0] for block in network.live_blocks if block.conv.groups == 1}
    places = defaultdict(list)
    free = []
    for space, (layers, members) in enumerate(by_layers.items()):
        for layer, channels in zip(layers, np.array(members).T, strict=True):
            places[layer].append((space, channels))
        if followed.whole.isdisjoint(layers) and not read.isdisjoint(layers):
            free.append(space)
    return Spaces(network, [len(members) for members in by_layers.values()], dict(places), tuple(free))

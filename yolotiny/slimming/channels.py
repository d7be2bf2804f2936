"""Work out which channels of a network can be removed, and which must go together.

A *space* is the set of channels that one convolution makes. Depthwise layers, pools and activations pass a space on,
a concat lists several, and a shortcut or a product merges two into one. A space is named by its first convolution.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from typing_extensions import assert_never

from yolotiny.model.composites.composite import Composite
from yolotiny.model.heads.head import Head
from yolotiny.model.layers import (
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
from yolotiny.model.network import Network

# For some spaces, the channels that stay. The others stay whole.
Kept = Mapping[int, np.ndarray]


@dataclass(frozen=True)
class Spaces:
    """The spaces that make up each layer's output, and those that may be narrowed."""

    network: Network
    of_layer: Mapping[int, tuple[int, ...]]
    free: tuple[int, ...]

    def width(self, space: int) -> int:
        return self.network.widths[space]

    def places(self, layer: int) -> list[tuple[int, slice]]:
        """Return each space in a layer's output, with the channels that it takes up there."""
        found = []
        start = 0
        for space in self.of_layer[layer]:
            found.append((space, slice(start, start + self.width(space))))
            start += self.width(space)
        return found

    def staying(self, layer: int, kept: Kept) -> np.ndarray:
        """Return the channels of a layer's output that stay."""
        parts = [place.start + kept.get(space, np.arange(self.width(space))) for space, place in self.places(layer)]
        return np.concatenate(parts)

    def narrowed(self, kept: Kept) -> Network:
        """Return the network with only the channels that stay."""
        return self.network.resized(
            {block.index: len(self.staying(block.index, kept)) for block in self.network.blocks}
        )


def find_spaces(network: Network) -> Spaces:
    """Follow every convolution's channels through the network."""
    of_layer: dict[int, tuple[int, ...]] = {IMAGE: (IMAGE,)}
    # Layers whose channels must all stay, because something picks among them by number.
    whole = {IMAGE}
    for index, layer in enumerate(network.layers):
        inputs = [of_layer[source] for source in layer.sources]
        widths = {tuple(network.widths[space] for space in spaces) for spaces in inputs}
        match layer:
            case Conv() if layer.is_depthwise(network.widths[layer.sources[0]]):
                of_layer[index] = inputs[0]
            case Conv() if layer.groups == 1:
                of_layer[index] = (index,)
            case Route() if layer.groups == 1:
                of_layer[index] = sum(inputs, ())
            case Shortcut() | Multiply() if len(widths) == 1:
                of_layer[index] = inputs[0]
                for place in range(len(inputs[0])):
                    joined = {of_layer[source][place] for source in layer.sources}
                    of_layer = {
                        key: tuple(min(joined) if space in joined else space for space in spaces)
                        for key, spaces in of_layer.items()
                    }
            case MaxPool() | AveragePool() | GlobalPool() | Upsample() | Bilinear() | Tile() | Activate() | Dropout():
                of_layer[index] = inputs[0]
            case Conv() | Route() | Shortcut() | Multiply() | Slice() | Composite() | Head():
                of_layer[index] = (index,)
                whole.update((index, *layer.sources))
            case _:
                assert_never(layer)
    pinned = {space for index in whole for space in of_layer[index]}
    live = {space for block in network.live_blocks for space in of_layer[block.index]}
    return Spaces(network, of_layer, tuple(sorted(live - pinned)))

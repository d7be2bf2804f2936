"""The one walk over a network."""

from collections.abc import Sequence
from typing import TypeVar

from typing_extensions import assert_never

from yolotiny.network.blocks import Block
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
from yolotiny.network.operations import Composite, Operations
from yolotiny.spec.heads.head import Head

T = TypeVar("T")


def _route(ops: Operations[T], route: Route, inputs: list[T], widths: list[int]) -> T:
    if route.groups > 1:
        shares = [width // route.groups for width in widths]
        inputs = [
            ops.channels(x, route.group * share, (route.group + 1) * share)
            for x, share in zip(inputs, shares, strict=True)
        ]
    return ops.concat(inputs) if len(inputs) > 1 else inputs[0]


def _shortcut(ops: Operations[T], inputs: list[T], widths: list[int]) -> T:
    """Add the channels that both have, and keep the width of the first, as Darknet does."""
    total = inputs[0]
    width = widths[0]
    for other, other_width in zip(inputs[1:], widths[1:], strict=True):
        if other_width < width:
            shared = ops.add(ops.channels(total, 0, other_width), other)
            total = ops.concat([shared, ops.channels(total, other_width, width)])
        elif other_width > width:
            total = ops.add(total, ops.channels(other, 0, width))
        else:
            total = ops.add(total, other)
    return total


def _apply(network: Network, ops: Operations[T], index: int, inputs: list[T], blocks: dict[int, Block]) -> T:
    layer = network.layers[index]
    widths = [network.widths[source] for source in layer.sources]
    x = inputs[0]
    match layer:
        case Conv():
            return ops.activate(ops.conv(x, blocks[index]), layer.activation)
        case MaxPool():
            return ops.max_pool(x, layer)
        case AveragePool():
            return ops.average_pool(x, layer)
        case GlobalPool():
            return ops.global_pool(x)
        case Upsample():
            return ops.upsample(x, layer.factor)
        case Bilinear():
            return ops.bilinear(x, layer)
        case Tile():
            return ops.tile(x, layer.factor)
        case Route():
            return _route(ops, layer, inputs, widths)
        case Slice():
            return ops.channels(x, layer.start, layer.stop)
        case Shortcut():
            return ops.activate(_shortcut(ops, inputs, widths), layer.activation)
        case Multiply():
            return ops.multiply(x, inputs[1])
        case Activate():
            return ops.activate(x, layer.activation)
        case Dropout():
            return ops.dropout(x, layer.probability)
        case Composite():
            return ops.composite(x, layer, widths[0], int(network.strides[layer.sources[0]]))
        case Head():
            return ops.concat(inputs) if len(inputs) > 1 else x
        case _:
            assert_never(layer)


def walk(network: Network, ops: Operations[T], image: T, outputs: Sequence[int] | None = None) -> list[T]:
    """Compute the layers `outputs`, by default the heads. Layers that they do not read are left out."""
    outputs = [head.index for head in network.heads] if outputs is None else outputs
    order = sorted(network.ancestors(outputs))
    last_reader = {source: index for index in order for source in network.layers[index].sources}
    blocks = {block.index: block for block in network.blocks}
    values = {IMAGE: image}
    for index in order:
        sources = network.layers[index].sources
        values[index] = _apply(network, ops, index, [values[source] for source in sources], blocks)
        # Letting go of what nothing reads any more bounds the memory.
        for source in set(sources):
            if last_reader[source] == index and source not in outputs:
                del values[source]
    return [values[index] for index in outputs]

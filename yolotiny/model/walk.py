"""The one walk over a network. NumPy, Paddle, ONNX and graph comparison each supply the operations."""

from collections.abc import Sequence
from typing import Protocol, TypeVar

from yolotiny.model.layers import IMAGE, Block, Conv, Dropout, MaxPool, Route, Shortcut, Upsample
from yolotiny.model.network import Network

T = TypeVar("T")


class Operations(Protocol[T]):
    def conv(self, x: T, block: Block) -> T:
        """The convolution with its bias or batch norm."""

    def relu(self, x: T) -> T: ...
    def leaky(self, x: T) -> T: ...
    def max_pool(self, x: T, pool: MaxPool) -> T: ...
    def upsample(self, x: T, factor: int) -> T: ...
    def concat(self, parts: list[T]) -> T: ...
    def channels(self, x: T, start: int, stop: int) -> T: ...
    def add(self, x: T, y: T) -> T: ...

    def dropout(self, x: T, probability: float) -> T:
        return x


def _activate(ops: Operations[T], x: T, activation: str) -> T:
    return ops.relu(x) if activation == "relu" else ops.leaky(x) if activation == "leaky" else x


def _add(ops: Operations[T], x: T, y: T, x_width: int, y_width: int) -> T:
    # Darknet adds the channels that both have, and keeps the width of the layer before.
    if y_width < x_width:
        return ops.concat([ops.add(ops.channels(x, 0, y_width), y), ops.channels(x, y_width, x_width)])
    return ops.add(x, ops.channels(y, 0, x_width) if y_width > x_width else y)


def walk(network: Network, ops: Operations[T], image: T, outputs: Sequence[int] | None = None) -> list[T]:
    """Compute the layers `outputs`, by default the heads. Layers that they do not read are left out."""
    outputs = [head.index for head in network.heads] if outputs is None else outputs
    order = sorted(network.ancestors(outputs))
    last_reader = {source: index for index in order for source in network.layers[index].sources}
    blocks = {block.index: block for block in network.blocks}
    values = {IMAGE: image}
    for index in order:
        layer = network.layers[index]
        inputs = [(values[source], network.widths[source]) for source in layer.sources]
        x, width = inputs[0]
        match layer:
            case Conv():
                x = _activate(ops, ops.conv(x, blocks[index]), layer.activation)
            case MaxPool():
                x = ops.max_pool(x, layer)
            case Upsample():
                x = ops.upsample(x, layer.factor)
            case Dropout():
                x = ops.dropout(x, layer.probability)
            case Route(groups=groups, group=group):
                parts = [
                    ops.channels(y, group * total // groups, (group + 1) * total // groups) if groups > 1 else y
                    for y, total in inputs
                ]
                x = ops.concat(parts) if len(parts) > 1 else parts[0]
            case Shortcut():
                for y, y_width in inputs[1:]:
                    x = _add(ops, x, y, width, y_width)
                x = _activate(ops, x, layer.activation)
        values[index] = x
        for source in set(layer.sources):
            if last_reader[source] == index and source not in outputs:
                del values[source]
    return [values[index] for index in outputs]

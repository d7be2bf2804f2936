"""The network in Paddle's functional API, for static graphs and for training."""

from collections.abc import Collection, Mapping
from typing import Any

from yolotiny.model.layers import LEAKY_SLOPE, NORM_EPSILON, Block, MaxPool
from yolotiny.model.walk import Operations
from yolotiny.support.extras import require

# Paddle's YOLO operators take whole anchors. They use only anchor / stride, so both are scaled up by this.
ANCHOR_UNITS = 1000


class PaddleOperations(Operations[Any]):
    def __init__(self, tensors: Mapping[str, Any], learning: Collection[str] = ()) -> None:
        """`learning` names the blocks whose batch norm uses, and records, the statistics of the batch."""
        self.paddle = require("paddle")
        self.functional = self.paddle.nn.functional
        self.tensors = tensors
        self.learning = learning

    def conv(self, x: Any, block: Block) -> Any:
        conv = block.conv
        part = {part: self.tensors[name] for part, name in block.names.items()}
        x = self.functional.conv2d(x, part["kernel"], part.get("bias"), conv.stride, conv.padding, groups=conv.groups)
        if block.norm is None:
            return x
        statistics = (part[name] for name in ("mean", "variance", "scale", "offset"))
        return self.functional.batch_norm(x, *statistics, training=block.name in self.learning, epsilon=NORM_EPSILON)

    def relu(self, x: Any) -> Any:
        return self.functional.relu(x)

    def leaky(self, x: Any) -> Any:
        return self.functional.leaky_relu(x, LEAKY_SLOPE)

    def max_pool(self, x: Any, pool: MaxPool) -> Any:
        before, after = pool.pads
        return self.functional.max_pool2d(x, pool.size, pool.stride, before if before == after else [before, after] * 2)

    def upsample(self, x: Any, factor: int) -> Any:
        return self.functional.interpolate(x, scale_factor=factor, mode="nearest")

    def concat(self, parts: list[Any]) -> Any:
        return self.paddle.concat(parts, 1)

    def channels(self, x: Any, start: int, stop: int) -> Any:
        return self.paddle.slice(x, [1], [start], [stop])

    def add(self, x: Any, y: Any) -> Any:
        return self.paddle.add(x, y)

    def dropout(self, x: Any, probability: float) -> Any:
        return self.functional.dropout(x, probability) if self.learning else x

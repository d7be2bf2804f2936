"""The network in Paddle's functional API, for static graphs and for training."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from typing_extensions import assert_never

from yolotiny.model.activations import (
    Activation,
    HardSigmoid,
    HardSwish,
    Leaky,
    Linear,
    Mish,
    Relu,
    Relu6,
    Scaled,
    Sigmoid,
    Swish,
)
from yolotiny.model.blocks import Block, Part
from yolotiny.model.layers import AveragePool, Head, MaxPool, Window
from yolotiny.model.walk import Operations
from yolotiny.support.extras import require

# A Paddle tensor, or a variable of a static graph.
PaddleTensor = Any
# Paddle's YOLO operators take whole anchors. They use only anchor / stride, so both are scaled up by this.
ANCHOR_UNITS = 1000


def whole_anchors(anchors: Sequence[tuple[float, float]]) -> list[int]:
    """Spell anchors for Paddle's YOLO operators, in `ANCHOR_UNITS`."""
    return [round(side * ANCHOR_UNITS) for anchor in anchors for side in anchor]


def _padding(window: Window) -> int | list[int]:
    before, after = window.pads
    return before if before == after else [before, after, before, after]


class PaddleOperations(Operations[PaddleTensor]):
    """Builds a static graph or computes at once, whichever mode Paddle is in."""

    def __init__(self, tensors: Mapping[str, PaddleTensor], learning: Collection[str] = ()) -> None:
        """`learning` names the blocks whose batch norm uses, and records, the statistics of the batch."""
        self.paddle = require("paddle")
        self.functional = self.paddle.nn.functional
        self.tensors = tensors
        self.learning = learning

    def _elementwise(self, function: Any, operator: str, *inputs: PaddleTensor, **attributes: float) -> PaddleTensor:
        """Call `function`, or append its operator to a ProgramDesc, for which Paddle 3.3 has dropped some functions."""
        if self.paddle.in_dynamic_mode() or self.paddle.framework.in_pir_mode():
            return function(*inputs)
        block = inputs[0].block
        result = block.create_var(name=self.paddle.utils.unique_name.generate(operator), dtype=inputs[0].dtype)
        slots = dict(zip(("X", "Y"), inputs, strict=False))
        block.append_op(type=operator, inputs=slots, outputs={"Out": result}, attrs=attributes)
        return result

    def _softplus(self, x: PaddleTensor) -> PaddleTensor:
        return self._elementwise(self.functional.softplus, "softplus", x, beta=1.0, threshold=20.0)

    def convolve(self, x: PaddleTensor, kernel: PaddleTensor, bias: PaddleTensor | None, block: Block) -> PaddleTensor:
        """Apply a block's kernel and bias."""
        conv = block.conv
        return self.functional.conv2d(x, kernel, bias, conv.stride, _padding(conv), groups=conv.groups)

    def conv(self, x: PaddleTensor, block: Block) -> PaddleTensor:
        parts = block.parts(self.tensors)
        x = self.convolve(x, parts[Part.KERNEL], parts.get(Part.BIAS), block)
        if block.norm is None:
            return x
        statistics = [parts[part] for part in (Part.MEAN, Part.VARIANCE, Part.SCALE, Part.OFFSET)]
        training = block.name in self.learning
        return self.functional.batch_norm(x, *statistics, training=training, epsilon=block.conv.epsilon)

    def activate(self, x: PaddleTensor, activation: Activation) -> PaddleTensor:
        functional = self.functional
        match activation:
            case Linear():
                return x
            case Relu():
                return functional.relu(x)
            case Leaky(slope):
                return functional.leaky_relu(x, slope)
            case Relu6():
                return functional.relu6(x)
            case HardSigmoid(slope, offset):
                return functional.hardsigmoid(x, slope, offset)
            case HardSwish():
                return functional.hardswish(x)
            case Sigmoid():
                return self._elementwise(functional.sigmoid, "sigmoid", x)
            case Swish():
                return functional.swish(x)
            case Mish():
                # Not every reader of Paddle's graphs has its `mish` operator.
                return self.multiply(x, self._elementwise(self.paddle.tanh, "tanh", self._softplus(x)))
            case Scaled(gain, shift):
                return self.paddle.scale(x, gain, shift)
            case _:
                assert_never(activation)

    def _padded(self, x: PaddleTensor, pool: MaxPool | AveragePool) -> tuple[PaddleTensor, int | list[int]]:
        """Return the pool's input, and the padding that is left for the pool itself."""
        if pool.zero_padded:
            return self.functional.pad(x, [*pool.pads, *pool.pads]), 0
        return x, _padding(pool)

    def max_pool(self, x: PaddleTensor, pool: MaxPool) -> PaddleTensor:
        x, padding = self._padded(x, pool)
        return self.functional.max_pool2d(x, pool.size, pool.stride, padding)

    def average_pool(self, x: PaddleTensor, pool: AveragePool) -> PaddleTensor:
        x, padding = self._padded(x, pool)
        return self.functional.avg_pool2d(x, pool.size, pool.stride, padding)

    def global_pool(self, x: PaddleTensor) -> PaddleTensor:
        return self.functional.adaptive_avg_pool2d(x, 1)

    def upsample(self, x: PaddleTensor, factor: int) -> PaddleTensor:
        return self.functional.interpolate(x, scale_factor=factor, mode="nearest")

    def tile(self, x: PaddleTensor, factor: int) -> PaddleTensor:
        return self.paddle.tile(x, [1, 1, factor, factor])

    def concat(self, parts: list[PaddleTensor]) -> PaddleTensor:
        return self.paddle.concat(parts, 1)

    def channels(self, x: PaddleTensor, start: int, stop: int) -> PaddleTensor:
        return self.paddle.slice(x, [1], [start], [stop])

    def add(self, x: PaddleTensor, y: PaddleTensor) -> PaddleTensor:
        return self.paddle.add(x, y)

    def multiply(self, x: PaddleTensor, y: PaddleTensor) -> PaddleTensor:
        return self._elementwise(self.paddle.multiply, "elementwise_mul", x, y, axis=-1)

    def dropout(self, x: PaddleTensor, probability: float) -> PaddleTensor:
        return self.functional.dropout(x, probability) if self.learning else x

    def with_exponent_sizes(self, output: PaddleTensor, head: Head) -> PaddleTensor:
        """Return a raw head as Paddle's YOLO operators expect it, with each side as anchor * exp(t)."""
        if not head.yolo.squared_sizes:
            return output
        per_anchor = 5 + head.yolo.classes
        parts = []
        for start in range(0, len(head.anchors) * per_anchor, per_anchor):
            sizes = self.channels(output, start + 2, start + 4)
            # log((2 * sigmoid(t))^2) = 2 * log(2) - 2 * softplus(-t)
            exponents = self.paddle.scale(self._softplus(self.paddle.scale(sizes, -1.0)), -2.0, 2 * math.log(2))
            centres = self.channels(output, start, start + 2)
            parts += [centres, exponents, self.channels(output, start + 4, start + per_anchor)]
        return self.concat(parts)

"""The network in Paddle's functional API, for static graphs and for training."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from typing_extensions import assert_never

from yolotiny.extras import require
from yolotiny.network.activations import (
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
from yolotiny.network.blocks import Block, Part
from yolotiny.network.layers import AveragePool, Bilinear, MaxPool, Side, Window
from yolotiny.network.operations import Operations, Sides

# A Paddle tensor, or a variable of a static graph.
PaddleTensor = Any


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

    def operator(self, function: Any, kind: str, *inputs: PaddleTensor, **attributes: object) -> PaddleTensor:
        """Call `function`, or append its operator to a ProgramDesc, for which Paddle 3.3 has dropped some functions."""
        if self.paddle.in_dynamic_mode() or self.paddle.framework.in_pir_mode():
            return function(*inputs)
        block = inputs[0].block
        result = block.create_var(name=self.paddle.utils.unique_name.generate(kind), dtype=inputs[0].dtype)
        slots = dict(zip(("X", "Y"), inputs, strict=False))
        block.append_op(type=kind, inputs=slots, outputs={"Out": result}, attrs=attributes)
        return result

    def _softplus(self, x: PaddleTensor) -> PaddleTensor:
        return self.operator(self.functional.softplus, "softplus", x, beta=1.0, threshold=20.0)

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
                return self.operator(functional.sigmoid, "sigmoid", x)
            case Swish():
                return functional.swish(x)
            case Mish():
                # Not every reader of Paddle's graphs has its `mish` operator.
                return self.multiply(x, self.operator(self.paddle.tanh, "tanh", self._softplus(x)))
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

    def bilinear(self, x: PaddleTensor, layer: Bilinear) -> PaddleTensor:
        return self.functional.interpolate(
            x, scale_factor=layer.factor, mode="bilinear", align_corners=layer.align_corners
        )

    def tile(self, x: PaddleTensor, factor: int) -> PaddleTensor:
        return self.paddle.tile(x, [1, 1, factor, factor])

    def concat(self, parts: list[PaddleTensor]) -> PaddleTensor:
        return self.paddle.concat(parts, 1)

    def channels(self, x: PaddleTensor, start: int, stop: int) -> PaddleTensor:
        return self.paddle.slice(x, [1], [start], [stop])

    def add(self, x: PaddleTensor, y: PaddleTensor) -> PaddleTensor:
        return self.paddle.add(x, y)

    def multiply(self, x: PaddleTensor, y: PaddleTensor) -> PaddleTensor:
        return self.operator(self.paddle.multiply, "elementwise_mul", x, y, axis=-1)

    def dropout(self, x: PaddleTensor, probability: float) -> PaddleTensor:
        return self.functional.dropout(x, probability) if self.learning else x

    def reshape(self, x: PaddleTensor, shape: Sides, like: PaddleTensor | None = None) -> PaddleTensor:
        def length(side: int | Side) -> int | PaddleTensor:
            if not isinstance(side, Side):
                return side
            assert like is not None
            if like.shape[side.axis] > 0:
                return like.shape[side.axis] // side.divisor
            cells = self.paddle.slice(self.paddle.shape(like), [0], [side.axis], [side.axis + 1])
            return cells // side.divisor if side.divisor > 1 else cells

        # A side of 0 keeps the batch.
        return self.paddle.reshape(x, [0, *map(length, shape)])

    def transpose(self, x: PaddleTensor, axes: Sequence[int]) -> PaddleTensor:
        return self.paddle.transpose(x, [0, *(axis + 1 for axis in axes)])

    def matmul(self, x: PaddleTensor, y: PaddleTensor) -> PaddleTensor:
        return self.operator(self.paddle.matmul, "matmul_v2", x, y, trans_x=False, trans_y=False)

    def softmax(self, x: PaddleTensor) -> PaddleTensor:
        return self.operator(self.functional.softmax, "softmax", x, axis=-1)

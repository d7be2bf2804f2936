"""The array operations of decoding, as operators of a static Paddle graph."""

from collections.abc import Sequence

import numpy as np

from yolotiny.network.activations import Sigmoid
from yolotiny.network.paddle_ops import PaddleOperations, PaddleTensor
from yolotiny.spec.heads.arrays import GraphOps

# Rows are [N, cells, rows per cell, width].
_LAST = 3


class PaddleArrays(GraphOps):
    """Paddle's variables already have arithmetic of their own."""

    def __init__(self, ops: PaddleOperations) -> None:
        self.ops = ops
        self.paddle = ops.paddle

    def columns(self, x: PaddleTensor, start: int, stop: int) -> PaddleTensor:
        return self.paddle.slice(x, [_LAST], [start], [stop])

    def join(self, parts: Sequence[PaddleTensor]) -> PaddleTensor:
        return self.paddle.concat(list(parts), _LAST)

    def sigmoid(self, x: PaddleTensor) -> PaddleTensor:
        return self.ops.activate(x, Sigmoid())

    def exp(self, x: PaddleTensor) -> PaddleTensor:
        return self.ops.operator(self.paddle.exp, "exp", x)

    def sqrt(self, x: PaddleTensor) -> PaddleTensor:
        return self.ops.operator(self.paddle.sqrt, "sqrt", x)

    def largest(self, x: PaddleTensor) -> PaddleTensor:
        axis = len(x.shape) - 1
        return self.ops.operator(
            lambda x: self.paddle.max(x, axis, keepdim=True), "reduce_max", x, dim=[axis], keep_dim=True
        )

    def expectation(self, logits: PaddleTensor, values: Sequence[float]) -> PaddleTensor:
        groups = logits.shape[_LAST] // len(values)
        chances = self.ops.softmax(self.paddle.reshape(logits, [0, 0, 0, groups, len(values)]))
        means = self.ops.matmul(chances, self.constant(np.reshape(values, (-1, 1))))
        return self.paddle.reshape(means, [0, 0, 0, groups])

    def constant(self, values: np.ndarray) -> PaddleTensor:
        return self.paddle.assign(values.astype(np.float32))

    def rows(self, output: PaddleTensor, per_cell: int, width: int) -> PaddleTensor:
        return self.paddle.reshape(self.paddle.transpose(output, [0, 2, 3, 1]), [0, -1, per_cell, width])

    def cells(self, output: PaddleTensor) -> PaddleTensor:
        ones = self.paddle.ones_like(self.ops.channels(output, 0, 1))
        counts = [self.paddle.cumsum(ones, axis) - 1.0 for axis in (3, 2)]
        return self.ops.concat(counts)

    def table(self, parts: Sequence[PaddleTensor], width: int) -> PaddleTensor:
        return self.paddle.concat([self.paddle.reshape(part, [0, -1, width]) for part in parts], 1)

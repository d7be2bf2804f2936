"""A network's tensors under AdamW. Parts of a batch run side by side, since Paddle's CPU kernels use one core each."""

import math
import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

import numpy as np

from yolotiny.concurrency.overlap import ordered_map
from yolotiny.extras import require
from yolotiny.network.blocks import Block, Weights
from yolotiny.network.paddle_ops import PaddleTensor
from yolotiny.runtimes.machine import usable_cores

Portion = TypeVar("Portion")
Result = TypeVar("Result")
Tensors = Mapping[str, PaddleTensor]

# About the size of a weight before a batch norm, for which the learning rates are meant.
_USUAL_WEIGHT = 1 / 32
_SMALLEST_SHARE = 1 / 16
# A part of about so many pixels stays in a core's cache, and is still worth the cost of each call.
_PIXELS_IN_A_PART = 110_000
# Each holds its layers' outputs for the backward pass, and Python's lock leaves little to win from more.
_MOST_THREADS = 4


def filter_scales(blocks: Iterable[Block], weights: Weights) -> dict[str, np.ndarray]:
    """Return how large each filter of these kernels is, against a usual one, as a power of two.

    Folding a batch norm leaves filters that differ a thousandfold. One step for all would ruin the small ones.
    """
    scales = {}
    for block in blocks:
        sizes = np.sqrt(np.square(weights[block.kernel]).mean((1, 2, 3), keepdims=True))
        sizes = np.maximum(sizes, _SMALLEST_SHARE * np.median(sizes) or _USUAL_WEIGHT)
        scales[block.kernel] = np.exp2(np.rint(np.log2(sizes / _USUAL_WEIGHT))).astype(np.float32)
    return scales


def side_by_side(work: Callable[[Portion], Result], parts: Sequence[Portion]) -> Iterator[Result]:
    """Like `map`, on a few threads if Paddle computes on the CPU. Only the main thread knows which GPU was chosen."""
    is_shared = len(parts) > 1 and require("paddle").get_device() == "cpu"
    return ordered_map(work, parts, min(usable_cores(), _MOST_THREADS)) if is_shared else map(work, parts)


def parts_of(count: int, size: tuple[int, int]) -> list[slice]:
    """Cut a batch of images of this size into two parts or more. The machine has no say, so results do not differ."""
    step = min(max(_PIXELS_IN_A_PART // math.prod(size), 1), math.ceil(count / 2))
    return [slice(start, start + step) for start in range(0, count, step)]


class Stepper:
    """Holds each tensor divided by its scale, which makes the optimizer's steps proportional to that."""

    def __init__(
        self, arrays: Weights, fixed: Collection[str], scales: Weights, weight_decay: float, *, is_brisk: bool = False
    ) -> None:
        """A run that `is_brisk` is short and has a high rate. Its gradients are clipped, so no batch derails it."""
        self._paddle = paddle = require("paddle")
        self._scales = {name: paddle.to_tensor(scale) for name, scale in scales.items()}
        self.stored = {}
        for name, array in arrays.items():
            attribute = paddle.ParamAttr(name, paddle.nn.initializer.Constant(), trainable=name not in fixed)
            self.stored[name] = paddle.create_parameter(array.shape, "float32", attr=attribute)
            self.stored[name].set_value(array / scales.get(name, np.float32(1)))
        self._trained = [name for name in arrays if name not in fixed]
        self.optimizer = paddle.optimizer.AdamW(
            beta2=0.99 if is_brisk else 0.999,
            grad_clip=paddle.nn.ClipGradByGlobalNorm(1.0) if is_brisk else None,
            parameters=[self.stored[name] for name in self._trained],
            weight_decay=float(weight_decay),
            # Batch norms and biases are the vectors.
            apply_decay_param_fun=lambda name: arrays[name].ndim > 1,
        )

    def tensors(self) -> dict[str, PaddleTensor]:
        """Return the tensors as the network uses them."""
        return self.stored | {name: self.stored[name] * scale for name, scale in self._scales.items()}

    def weights(self) -> dict[str, np.ndarray]:
        return {name: tensor.numpy() for name, tensor in self.tensors().items()}

    def _of_part(self, tensors: Tensors, loss_of: Callable[[Tensors], PaddleTensor]) -> list[PaddleTensor]:
        # Threads share the values, but each collects gradients of its own.
        own = {name: tensors[name].detach() for name in self._trained}
        for tensor in own.values():
            tensor.stop_gradient = False
        loss = loss_of({**tensors, **own})
        loss.backward()
        gradients = (self._paddle.zeros_like(one) if one.grad is None else one.grad.detach() for one in own.values())
        return [loss.detach().reshape([1]), *gradients]

    def step(
        self,
        loss_of: Callable[[Tensors, Portion], PaddleTensor],
        parts: Sequence[Portion],
        rate: float,
        share: Callable[[list[PaddleTensor]], list[PaddleTensor]] = list,
    ) -> float:
        """Take one step on the summed loss of the parts, and return that. `share` may add other ranks' to it."""
        paddle = self._paddle
        tensors = self.tensors()
        trained = [tensors[name] for name in self._trained]

        def of_part(part: Portion) -> list[PaddleTensor]:
            return self._of_part(tensors, lambda own: loss_of(own, part))

        results = side_by_side(of_part, parts)
        # A rank with no images still takes part in the sum.
        totals = next(results, None) or [paddle.zeros([1]), *map(paddle.zeros_like, trained)]
        for result in results:
            totals = list(map(operator.add, totals, result))
        loss, *gradients = share(totals)
        paddle.autograd.backward(trained, gradients)
        self.optimizer.set_lr(rate)
        self.optimizer.step()
        self.optimizer.clear_grad(set_to_zero=False)
        return float(loss.item())

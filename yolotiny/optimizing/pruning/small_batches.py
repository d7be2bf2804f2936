"""Convolutions for training on a few images at a time, as one NumPy matrix product.

Paddle's CPU kernel multiplies image by image, and takes about twice as long. This keeps every window of the batch
in memory, nine times the input for a 3x3 kernel, so it does not suit large batches.
"""

from functools import cache
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from yolotiny.arrays import Shape
from yolotiny.extras import require
from yolotiny.network.blocks import Block
from yolotiny.network.layers import Conv
from yolotiny.network.model import Model
from yolotiny.network.paddle_ops import PaddleTensor
from yolotiny.training.training_ops import TrainingOperations

_LARGEST_BATCH = 4
# What a batch may hold for its backward pass: the windows of each convolution, and a few copies of each output.
_MOST_BYTES = 800_000_000
_COPIES = 3


def batch_size(model: Model) -> int:
    """Return how many images a training step has memory for."""
    network = model.network
    values = sum(
        network.cells(block.index, *model.spec.size) * (block.window_values + _COPIES * block.conv.filters)
        for block in network.live_blocks
    )
    return min(max(_MOST_BYTES // (4 * values), 1), _LARGEST_BATCH)


def _windows(x: np.ndarray, conv: Conv) -> np.ndarray:
    """Return what the kernel sees of [N, C, H, W], as [C, size, size, N, rows, columns]."""
    padded = np.pad(x, ((0, 0), (0, 0), conv.pads, conv.pads))
    windows = sliding_window_view(padded, (conv.size, conv.size), (2, 3))[:, :, :: conv.stride, :: conv.stride]
    return np.ascontiguousarray(windows.transpose(1, 4, 5, 0, 2, 3))


def _summed_back(windows: np.ndarray, conv: Conv, shape: Shape) -> np.ndarray:
    """Add each window to the place where it was cut from an input of this shape."""
    images, channels, height, width = shape
    rows, columns = windows.shape[-2:]
    before, after = conv.pads
    padded = np.zeros((channels, images, before + height + after, before + width + after), windows.dtype)
    for down, across in np.ndindex(conv.size, conv.size):
        padded[:, :, down :: conv.stride, across :: conv.stride][:, :, :rows, :columns] += windows[:, down, across]
    return padded[:, :, before : before + height, before : before + width].swapaxes(0, 1)


@cache
def _convolution_layer() -> Any:
    paddle = require("paddle")

    def tensor(values: np.ndarray) -> PaddleTensor:
        return paddle.to_tensor(np.ascontiguousarray(values))

    class Convolution(paddle.autograd.PyLayer):  # type: ignore[misc,name-defined]
        @staticmethod
        def forward(context: Any, x: PaddleTensor, kernel: PaddleTensor, bias: PaddleTensor, conv: Conv) -> Any:
            context.conv = conv
            context.shape = tuple(x.shape)
            context.wanted = [not one.stop_gradient for one in (x, kernel, bias)]
            context.windows = _windows(x.numpy(), conv)
            context.filters = kernel.numpy().reshape(conv.filters, -1)
            output = context.filters @ context.windows.reshape(context.filters.shape[1], -1)
            output += bias.numpy()[:, None]
            return tensor(output.reshape(conv.filters, *context.windows.shape[3:]).swapaxes(0, 1))

        @staticmethod
        def backward(context: Any, gradient: PaddleTensor) -> tuple[PaddleTensor | None, ...]:
            conv = context.conv
            windows = context.windows
            by_output = gradient.numpy().swapaxes(0, 1).reshape(conv.filters, -1)

            def by_input() -> np.ndarray:
                return _summed_back((context.filters.T @ by_output).reshape(windows.shape), conv, context.shape)

            def by_kernel() -> np.ndarray:
                return (by_output @ windows.reshape(-1, by_output.shape[1]).T).reshape(-1, *windows.shape[:3])

            def by_bias() -> np.ndarray:
                return by_output.sum(1)

            pairs = zip((by_input, by_kernel, by_bias), context.wanted, strict=True)
            return tuple(tensor(compute()) if wanted else None for compute, wanted in pairs)

    return Convolution


class SmallBatchOperations(TrainingOperations):
    """Computes at once, with a faster convolution on a CPU."""

    def convolve(self, x: PaddleTensor, kernel: PaddleTensor, bias: PaddleTensor | None, block: Block) -> PaddleTensor:
        if block.conv.groups > 1 or not x.place.is_cpu_place():
            return super().convolve(x, kernel, bias, block)
        bias = self.paddle.zeros([block.conv.filters]) if bias is None else bias
        return _convolution_layer().apply(x, kernel, bias, block.conv)

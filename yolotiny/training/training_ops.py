"""Paddle's operations, as training on a CPU needs them."""

from functools import cache
from typing import Any

import cv2
import numpy as np

from yolotiny.extras import require
from yolotiny.network.blocks import Block
from yolotiny.network.layers import Conv
from yolotiny.network.paddle_ops import PaddleOperations, PaddleTensor


def _side_by_side(x: np.ndarray, before: int, after: int) -> np.ndarray:
    """Pad [N, C, H, W], and stack the images of each channel into one tall image: [C, N, H', W']."""
    return np.pad(x.transpose(1, 0, 2, 3), ((0, 0), (0, 0), (before, after), (before, after)))


def _filtered(images: np.ndarray, kernels: np.ndarray, anchor: int) -> np.ndarray:
    """Correlate each channel's tall image with its own kernel."""
    result = np.empty_like(images)
    width = images.shape[3]
    for image, kernel, target in zip(images, kernels, result, strict=True):
        cv2.filter2D(
            image.reshape(-1, width), -1, kernel, target.reshape(-1, width), (anchor, anchor), 0, cv2.BORDER_CONSTANT
        )
    return result


@cache
def _depthwise_layer() -> Any:
    """Return a depthwise convolution on OpenCV's filters. Paddle's own CPU kernel takes most of a training step."""
    paddle = require("paddle")

    class Depthwise(paddle.autograd.PyLayer):  # type: ignore[misc,name-defined]
        @staticmethod
        def forward(context: Any, x: PaddleTensor, kernel: PaddleTensor, conv: Conv) -> PaddleTensor:
            height, width = x.shape[2:]
            context.conv = conv
            context.size = height, width
            context.wanted = not x.stop_gradient, not kernel.stop_gradient
            context.padded = np.ascontiguousarray(_side_by_side(x.numpy(), *conv.pads))
            context.kernels = kernel.numpy()[:, 0]
            output = _filtered(context.padded, context.kernels, 0)[:, :, : height : conv.stride, : width : conv.stride]
            return paddle.to_tensor(np.ascontiguousarray(output.transpose(1, 0, 2, 3)))

        @staticmethod
        def backward(context: Any, gradient: PaddleTensor) -> tuple[PaddleTensor | None, ...]:
            conv = context.conv
            height, width = context.size
            spread = np.zeros_like(context.padded)
            spread[:, :, : height : conv.stride, : width : conv.stride] = gradient.numpy().transpose(1, 0, 2, 3)
            mirrored = np.ascontiguousarray(context.kernels[:, ::-1, ::-1])
            by_input = _filtered(spread, mirrored, conv.size - 1)
            by_input = by_input[:, :, conv.padding : conv.padding + height, conv.padding : conv.padding + width]
            # In a flat image, each cell of the window is a fixed distance further on.
            flat = context.padded.reshape(len(spread), -1, 1)
            shifts = [row * spread.shape[3] + column for row in range(conv.size) for column in range(conv.size)]
            length = flat.shape[1] - shifts[-1]
            rows = spread.reshape(len(spread), 1, -1)[:, :, :length]
            by_kernel = np.concatenate([rows @ flat[:, shift : shift + length] for shift in shifts], 2)
            results = (
                np.ascontiguousarray(by_input.transpose(1, 0, 2, 3)),
                by_kernel.reshape(-1, 1, conv.size, conv.size),
            )
            return tuple(
                paddle.to_tensor(one) if wanted else None for one, wanted in zip(results, context.wanted, strict=True)
            )

    return Depthwise


class TrainingOperations(PaddleOperations):
    """Computes at once, with a faster depthwise convolution on a CPU."""

    def convolve(self, x: PaddleTensor, kernel: PaddleTensor, bias: PaddleTensor | None, block: Block) -> PaddleTensor:
        if not block.depthwise or not x.place.is_cpu_place():
            return super().convolve(x, kernel, bias, block)
        y = _depthwise_layer().apply(x, kernel, block.conv)
        return y if bias is None else y + bias.reshape([1, -1, 1, 1])

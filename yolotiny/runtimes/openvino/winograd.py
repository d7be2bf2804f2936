"""Rewrite an OpenVINO model's wide 3x3 convolutions by Winograd's method, which takes a quarter to half the products.

In fp32 the plain convolutions already run at the processor's arithmetic limit, and OpenVINO has no Winograd on x86.
"""

import math
from typing import Any

import numpy as np

from yolotiny.extras import require
from yolotiny.runtimes.openvino.graphs import channels_first, channels_last, is_plain_3x3, nodes, upstream

# By the side of an output tile, largest first: the interpolation points that give the least rounding error.
_POINTS = {4: (0, 1, -1, 2, -0.5), 3: (0, 1, -1, 2), 2: (0, 1, -1)}
# With fewer tiles the enlarged kernels cost more to fetch than is saved; on a larger grid, the transforms do.
_FEWEST_TILES = 36
_LONGEST_SIDE = 52
_FEWEST_CHANNEL_PAIRS = 64 * 128


def _powers(tile: int, count: int) -> np.ndarray:
    """Evaluate a polynomial of `count` coefficients at each point, and at infinity."""
    return np.vstack([np.vander(_POINTS[tile], count, increasing=True), np.eye(count)[-1]])


def _input_transform(tile: int, side: int) -> np.ndarray:
    """[span * tiles, side]: cuts one axis into overlapping tiles, zero padding included, and transforms each."""
    span = tile + 2
    tiles = math.ceil(side / tile)
    matrix = np.zeros((span, tiles, tiles * tile + 2))
    for place in range(tiles):
        matrix[:, place, place * tile : place * tile + span] = np.linalg.inv(_powers(tile, span)).T
    return matrix[:, :, 1 : side + 1].reshape(-1, side)


def _convolution(x: Any, kernel: np.ndarray, height: int, width: int, tile: int) -> Any:
    op = require("openvino.opset13")

    def times(matrix: np.ndarray, y: Any) -> Any:
        return op.matmul(op.constant(matrix.astype(np.float32)), y, False, False)

    def shaped(y: Any, *shape: int) -> Any:
        return op.reshape(y, np.array(shape), False)

    def permuted(y: Any, *axes: int) -> Any:
        return op.transpose(y, np.array(axes))

    def on_both_axes(count: int) -> np.ndarray:
        return np.kron(_powers(tile, count), _powers(tile, count))

    filters, channels = kernel.shape[:2]
    span = tile + 2
    rows = math.ceil(height / tile)
    columns = math.ceil(width / tile)
    x = times(_input_transform(tile, width), channels_last(x, height, width, channels))
    x = times(_input_transform(tile, height), shaped(x, height, -1))
    x = shaped(permuted(shaped(x, span, rows, span, -1), 0, 2, 1, 3), span**2, rows * columns, channels)
    kernels = on_both_axes(3).astype(np.float32) @ kernel.reshape(-1, 9).T
    x = op.matmul(x, op.constant(kernels.reshape(span**2, filters, channels), shared_memory=True), False, True)
    x = times(on_both_axes(tile).T, shaped(x, span**2, -1))
    x = permuted(shaped(x, tile, tile, rows, columns, filters), 2, 0, 3, 1, 4)
    x = shaped(x, 1, rows * tile, columns * tile, filters)
    x = op.slice(x, np.array([0, 0]), np.array([height, width]), np.array([1, 1]), np.array([1, 2]))
    return channels_first(x, 1, height, width, filters)


def _tile_for(height: int, width: int, channel_pairs: int) -> int | None:
    """Return the largest tile that pays on this grid, if any does."""
    if max(height, width) > _LONGEST_SIDE or channel_pairs < _FEWEST_CHANNEL_PAIRS:
        return None
    return next((tile for tile in _POINTS if math.ceil(height / tile) * math.ceil(width / tile) >= _FEWEST_TILES), None)


def rewrite(model: Any) -> None:
    """Change `model`, which must have a fixed shape and a batch of one, in place."""
    for node in nodes(model, "Convolution"):
        weights = upstream(node, 1, "Constant")
        if not weights or not is_plain_3x3(node):
            continue
        kernel = weights[0].data
        _, channels, height, width = node.get_input_shape(0)
        if tile := _tile_for(height, width, channels * len(kernel)):
            node.output(0).replace(_convolution(node.input_value(0), kernel, height, width, tile).output(0))

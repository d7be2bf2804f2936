"""Rewrite an OpenVINO model's mid-sized 3x3 convolutions by Winograd's F(4x4, 3x3).

That takes a quarter of the products.
In fp32 the plain convolutions already run at the processor's arithmetic limit, and OpenVINO has no Winograd on x86.
"""

import math
from typing import Any

import numpy as np

from yolotiny.backends.openvino.graphs import is_plain_3x3, nodes, upstream
from yolotiny.support.extras import require

_TILE = 4
_SPAN = 6
# Of the usual interpolation points, these give the least rounding error.
_POINTS = (0, 1, -1, 2, -0.5)
# With fewer tiles the enlarged kernels cost more to fetch than is saved; on a larger grid, the transforms do.
_FEWEST_TILES = 36
_LONGEST_SIDE = 52
_FEWEST_CHANNEL_PAIRS = 128 * 256


def _powers(count: int) -> np.ndarray:
    """Evaluate a polynomial of `count` coefficients at each point, and at infinity."""
    return np.vstack([np.vander(_POINTS, count, increasing=True), np.eye(count)[-1]])


def _input_transform(side: int) -> np.ndarray:
    """[span * tiles, side]: cuts one axis into overlapping tiles, zero padding included, and transforms each."""
    tiles = math.ceil(side / _TILE)
    matrix = np.zeros((_SPAN, tiles, tiles * _TILE + 2))
    for tile in range(tiles):
        matrix[:, tile, tile * _TILE : tile * _TILE + _SPAN] = np.linalg.inv(_powers(_SPAN)).T
    return matrix[:, :, 1 : side + 1].reshape(-1, side)


def _convolution(x: Any, kernel: np.ndarray, height: int, width: int) -> Any:
    op = require("openvino.opset13")

    def times(matrix: np.ndarray, y: Any, *shape: int) -> Any:
        return op.matmul(op.constant(matrix.astype(np.float32)), shaped(y, *shape), False, False)

    def shaped(y: Any, *shape: int) -> Any:
        return op.reshape(y, np.array(shape), False)

    def permuted(y: Any, *axes: int) -> Any:
        return op.transpose(y, np.array(axes))

    filters, channels = kernel.shape[:2]
    rows = math.ceil(height / _TILE)
    columns = math.ceil(width / _TILE)
    x = times(_input_transform(width), permuted(x, 0, 2, 3, 1), height, width, channels)
    x = times(_input_transform(height), x, height, -1)
    x = shaped(permuted(shaped(x, _SPAN, rows, _SPAN, -1), 0, 2, 1, 3), _SPAN**2, rows * columns, channels)
    kernels = np.kron(_powers(3), _powers(3)).astype(np.float32) @ kernel.reshape(-1, 9).T
    x = op.matmul(x, op.constant(kernels.reshape(_SPAN**2, filters, channels)), False, True)
    x = times(np.kron(_powers(_TILE), _powers(_TILE)).T, x, _SPAN**2, -1)
    x = permuted(shaped(x, _TILE, _TILE, rows, columns, filters), 2, 0, 3, 1, 4)
    x = shaped(x, 1, rows * _TILE, columns * _TILE, filters)
    x = op.slice(x, np.array([0, 0]), np.array([height, width]), np.array([1, 1]), np.array([1, 2]))
    return permuted(x, 0, 3, 1, 2)


def rewrite(model: Any) -> None:
    """Change `model`, which must have a fixed shape and a batch of one, in place."""
    for node in nodes(model, "Convolution"):
        weights = upstream(node, 1, "Constant")
        if not weights or not is_plain_3x3(node):
            continue
        kernel = weights[0].data
        (_, channels, height, width) = node.get_input_shape(0)
        tiles = math.ceil(height / _TILE) * math.ceil(width / _TILE)
        pays = (
            tiles >= _FEWEST_TILES
            and max(height, width) <= _LONGEST_SIDE
            and channels * len(kernel) >= _FEWEST_CHANNEL_PAIRS
        )
        if pays:
            node.output(0).replace(_convolution(node.input_value(0), kernel, height, width).output(0))

"""Round a quantized model's weights so that their errors cancel, as GPTQ does (Frantar and others, 2022).

A convolution's inputs are strongly correlated. So once one weight is rounded, those that are still free can make up
for most of its error. The result has the same scales and the same speed.
"""

from collections.abc import Iterable

import numpy as np
import onnx
from onnx import numpy_helper

from yolotiny.exporting.onnx_writer import OnnxLayers
from yolotiny.formats.onnx.nodes import declare
from yolotiny.network.blocks import Block, sample_windows
from yolotiny.network.walk import walk
from yolotiny.optimizing.quantization.calibration_runs import calibration_session
from yolotiny.spec.layer import grid_of
from yolotiny.spec.spec import INPUT_NAME, Model

_CELLS_OF_AN_IMAGE = 400
# A share of the inputs' mean square. It keeps the weights from trusting what only the calibration images show.
_DAMPING = 0.02
_SEVEN_BITS = 63
# Errors reach the weights beyond so many in one matrix product.
_AT_ONCE = 64


def _input_products(model: Model, blocks: list[Block], inputs: Iterable[np.ndarray]) -> list[np.ndarray]:
    """Return for each block the summed products of all pairs of values that its kernel sees."""
    graph = OnnxLayers(model.weights)
    names = walk(model.network, graph, INPUT_NAME, [block.conv.sources[0] for block in blocks])
    outputs = [declare(graph.node("Identity", name), None) for name in names]
    session = calibration_session(graph.model([declare(INPUT_NAME, None)], outputs))
    random = np.random.default_rng(0)
    products = [np.zeros((block.window_values,) * 2, np.float32) for block in blocks]
    for image in inputs:
        for block, x, total in zip(blocks, session.run(None, {INPUT_NAME: image}), products, strict=True):
            grid = grid_of(block.conv.stride, (x.shape[3], x.shape[2]))
            cells = random.permutation(grid[0] * grid[1])[:_CELLS_OF_AN_IMAGE]
            windows = sample_windows(x, block, np.zeros_like(cells), *np.unravel_index(cells, grid))
            total += windows.T @ windows
    return products


def rounded(levels: np.ndarray, products: np.ndarray, most: int) -> np.ndarray:
    """Round [filters, inputs] to whole numbers up to `most`, with little error on inputs that have these products."""
    # The strongest inputs go first, while many weights are left to make up for them.
    order = np.argsort(-np.diag(products), kind="stable")
    damped = products[np.ix_(order, order)].astype(np.float64)
    damped[np.diag_indices_from(damped)] += _DAMPING * np.diag(damped).mean() + 1e-12
    # With products = U @ U.T and U upper triangular, column j of U says how earlier errors bear on weight j.
    upper = np.linalg.cholesky(damped[::-1, ::-1])[::-1, ::-1]
    bearing = (upper / np.diag(upper)).T.astype(np.float32)
    exact = np.ascontiguousarray(levels.T[order], np.float32)
    errors = np.zeros_like(exact)
    for start in range(0, len(exact), _AT_ONCE):
        targets = exact[start : start + _AT_ONCE] + bearing[start : start + _AT_ONCE, :start] @ errors[:start]
        for place, target in enumerate(targets, start):
            wanted = target + bearing[place, start:place] @ errors[start:place]
            errors[place] = exact[place] - np.rint(wanted).clip(-most, most)
    return np.rint(exact - errors)[np.argsort(order)].T


def round_with_feedback(quantized: onnx.ModelProto, model: Model, inputs: Iterable[np.ndarray]) -> None:
    """Round the 7-bit weights of `quantized` afresh, in place. `model` is its source, with its norms folded."""
    stored = {tensor.name: tensor for tensor in quantized.graph.initializer}
    makers = {node.output[0]: node for node in quantized.graph.node}
    kernels = {node.name: makers.get(node.input[1]) for node in quantized.graph.node if node.op_type == "Conv"}
    blocks = [block for block in model.network.live_blocks if block.conv.groups == 1 and kernels[block.name]]
    for block, products in zip(blocks, _input_products(model, blocks, inputs), strict=True):
        dequantize = kernels[block.name]
        assert dequantize is not None
        nearest, scales = (numpy_helper.to_array(stored[name]) for name in dequantize.input[:2])
        levels = model.weights[block.kernel].reshape(len(nearest), -1) / scales.reshape(-1, 1)
        better = rounded(levels, products, _SEVEN_BITS).reshape(nearest.shape)
        stored[dequantize.input[0]].CopyFrom(numpy_helper.from_array(better.astype(np.int8), dequantize.input[0]))

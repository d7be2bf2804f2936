"""Round a quantized model's weights so that their errors cancel, as GPTQ does (Frantar and others, 2022).

A convolution's inputs are strongly correlated. So once one weight is rounded, those that are still free can make up
for most of its error. The result has the same scales and the same speed.
"""

from collections.abc import Iterable

import numpy as np
import onnx
from onnx import numpy_helper

from yolotiny.optimizing.quantization.convolutions import convolutions_of, values_of

_CELLS_OF_AN_IMAGE = 400
# A share of the inputs' mean square. It keeps the weights from trusting what only the calibration images show.
_DAMPING = 0.02
# Errors reach the weights beyond so many in one matrix product.
_AT_ONCE = 64


def _input_products(model: onnx.ModelProto, inputs: Iterable[np.ndarray]) -> dict[str, np.ndarray]:
    """Return for each plain convolution the summed products of all pairs of values that its kernel sees."""
    convolutions = [one for one in convolutions_of(model) if one.is_plain]
    random = np.random.default_rng(0)
    products = {one.name: np.zeros((one.kernel[0].size,) * 2, np.float32) for one in convolutions}
    for values in values_of(model, [one.source for one in convolutions], inputs):
        for convolution, x in zip(convolutions, values, strict=True):
            windows = convolution.windows(x, _CELLS_OF_AN_IMAGE, random)
            products[convolution.name] += windows.T @ windows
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


def round_with_feedback(
    quantized: onnx.ModelProto, model: onnx.ModelProto, inputs: Iterable[np.ndarray], most: int
) -> dict[str, np.ndarray]:
    """Round the kernels of `quantized` afresh to levels up to `most`, in place, from those of the float `model`.

    Returns the real values of each kernel that was rounded, by its convolution's name.
    """
    stored = {tensor.name: tensor for tensor in quantized.graph.initializer}
    makers = {node.output[0]: node for node in quantized.graph.node}
    dequantizers = {node.name: makers.get(node.input[1]) for node in quantized.graph.node if node.op_type == "Conv"}
    exact = {one.name: one.kernel for one in convolutions_of(model)}
    kernels = {}
    for name, products in _input_products(model, inputs).items():
        if dequantize := dequantizers[name]:
            nearest, scales = (numpy_helper.to_array(stored[one]) for one in dequantize.input[:2])
            steps = scales.reshape(-1, 1)
            better = rounded(exact[name].reshape(len(nearest), -1) / steps, products, most)
            kernels[name] = (better * steps).reshape(nearest.shape).astype(np.float32)
            levels = better.reshape(nearest.shape).astype(np.int8)
            stored[dequantize.input[0]].CopyFrom(numpy_helper.from_array(levels, dequantize.input[0]))
    return kernels

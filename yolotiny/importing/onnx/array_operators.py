"""Compute ONNX's operators that reshape, pick and do arithmetic, by ONNX's own reference implementation.

They fold constants and shape arithmetic, and follow sample values through composite layers.
"""

import math
from collections.abc import Sequence

import numpy as np
from onnx import helper
from onnx.reference import ReferenceEvaluator

from yolotiny.errors import gist
from yolotiny.formats.onnx.graphs import Operator
from yolotiny.spec.layer import LayerError

# Those that only move values.
MOVING = frozenset(
    [
        "Identity",
        "Cast",
        "Reshape",
        "Flatten",
        "Squeeze",
        "Unsqueeze",
        "Transpose",
        "Slice",
        "Split",
        "Concat",
        "Gather",
    ]
)
# Those that a composite layer may be spelled in.
ON_SAMPLES = MOVING | frozenset(["SpaceToDepth", "Expand", "Tile", "Add", "Sub", "Mul", "Div", "MatMul", "Softmax"])
_ELEMENTWISE = frozenset(
    ["Add", "Sub", "Mul", "Div", "Mod", "Pow", "Min", "Max", "Where", "Equal", "Greater", "Less", "And", "Or"]
)
_ON_ONE_INPUT = frozenset(
    ["Neg", "Abs", "Not", "Sqrt", "Reciprocal", "Floor", "Ceil", "Round", "CastLike", "Shape", "Size", "ReduceProd"]
)
_MAKING = frozenset(["Constant", "ConstantOfShape", "Range", "Expand", "Tile"])
ON_CONSTANTS = ON_SAMPLES | _ELEMENTWISE | _ON_ONE_INPUT | _MAKING


def _count(shape: np.ndarray) -> int:
    return math.prod(abs(side) for side in shape.ravel().tolist())


def result_size(operator: Operator, inputs: Sequence[np.ndarray]) -> int:
    """Return at least the number of values that an operator will make, before it makes them."""
    match operator.kind, inputs:
        case "ConstantOfShape", [shape]:
            return _count(shape)
        case "Range", [start, limit, step]:
            return math.ceil(abs((limit.item() - start.item()) / step.item()))
        case "Expand", [x, shape]:
            return math.prod(np.broadcast_shapes(x.shape, shape.tolist()))
        case "Tile", [x, repeats]:
            return x.size * _count(repeats)
        case "Gather", [x, indices]:
            return x.size // x.shape[operator.attributes.get("axis", 0)] * indices.size
        case "MatMul", [x, y]:
            rows = math.prod(x.shape[-2:-1])
            return math.prod(np.broadcast_shapes(x.shape[:-2], y.shape[:-2])) * rows * y.shape[-1]
        case kind, _ if kind in _ELEMENTWISE:
            return math.prod(np.broadcast_shapes(*(array.shape for array in inputs)))
    return sum(array.size for array in inputs)


def compute(operator: Operator, inputs: Sequence[np.ndarray], opset: int) -> list[np.ndarray]:
    """Run one operator on the values of those inputs that it is given."""
    if operator.attributes.get("num_outputs", len(operator.outputs)) != len(operator.outputs):
        raise LayerError("it has another number of outputs than it says")
    feeds = dict(zip(filter(None, operator.inputs), inputs, strict=True))
    declare = helper.make_empty_tensor_value_info
    graph = helper.make_graph([operator.proto], "one", list(map(declare, feeds)), list(map(declare, operator.outputs)))
    try:
        with np.errstate(all="ignore"):
            results = ReferenceEvaluator(graph, opsets={"": opset}).run(None, feeds)
    except Exception as error:  # The library has error types of its own, and asserts too.
        raise LayerError(f"it cannot be computed ({gist(error)})") from error
    return [np.asarray(result) for result in results]

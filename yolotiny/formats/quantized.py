"""Paddle's weight-only quantization: integer kernels under a float graph, with their scales in its operators."""

from dataclasses import replace

import numpy as np

from yolotiny.errors import some
from yolotiny.formats.checkpoint import Checkpoint, Tensor
from yolotiny.formats.programs import Graph

_SUFFIX = "_quant_scale"
_LEVELS = ("int8", "int16")


def _in_float(tensor: Tensor, scales: np.ndarray) -> Tensor | None:
    """Multiply by one scale, or by one for each filter. None if the scales cannot be this tensor's."""
    # A fully connected layer has its filters on the last axis.
    shape = (-1,) if len(tensor.shape) <= 2 else (-1, *[1] * (len(tensor.shape) - 1))
    filters = tensor.shape[-1:] if len(shape) == 1 else tensor.shape[:1]
    if scales.shape not in ((1,), filters):
        return None
    array = (tensor.array * scales.reshape(shape)).astype(np.float32)
    # Only a filter of zeros has a scale of zero.
    is_whole = np.isfinite(array).all() and np.count_nonzero(array) == np.count_nonzero(tensor.array)
    return replace(tensor, array=array, dtype="float32") if is_whole else None


def dequantize(checkpoint: Checkpoint, graph: Graph) -> None:
    """Turn a checkpoint's quantized kernels into floats, or add the problem that their scales are lost."""
    scales = {
        name.removesuffix(_SUFFIX): np.array(value or [], np.float32, ndmin=1)
        for op in graph.ops
        for name, value in op.attributes.items()
        if name.endswith(_SUFFIX) and not isinstance(value, str)
    }
    restored = {
        tensor: _in_float(tensor, scales[tensor.name])
        for tensor in checkpoint.tensors
        if tensor.name in scales and tensor.dtype in _LEVELS
    }
    if lost := [tensor.name for tensor, result in restored.items() if result is None]:
        checkpoint.problems.append(
            f"{checkpoint.path} holds quantized weights, but their scales in {graph.path} are zero or do not fit "
            f"({some(lost, 3)}), so the weights cannot be restored. Freeze the float export that it was quantized from."
        )
    elif restored:
        checkpoint.tensors = [restored.get(tensor) or tensor for tensor in checkpoint.tensors]
        checkpoint.notes.append(f"{checkpoint.path} holds {len(restored)} quantized kernels, restored by their scales.")

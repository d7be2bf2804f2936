"""How far one model's heads are from another's, weighted by what matters to detections."""

import numpy as np

from yolotiny.model.layers import Head
from yolotiny.model.paddle_ops import PaddleOperations, PaddleTensor

# Of an anchor's values, these two are its sizes. All others pass through a sigmoid.
_SIZES = slice(2, 4)
_OBJECTNESS = 4
# An error in a size's logarithm moves a box's edges further than the same error in its centre's logit.
_SIZE_WEIGHT = 4.0


def _by_anchor(values: np.ndarray, head: Head) -> np.ndarray:
    return values.reshape(len(values), len(head.anchors), -1, *values.shape[2:])


def _chances(logits: np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(logits / 2)


def _weights(target: np.ndarray, head: Head) -> tuple[np.ndarray, np.ndarray]:
    """Return each value's weight in the cross entropy and in the squared error. Boxes count where objects are."""
    values = _by_anchor(target, head)
    entropy = np.repeat(_chances(values[:, :, _OBJECTNESS : _OBJECTNESS + 1]), values.shape[2], 2)
    squares = np.zeros_like(entropy)
    squares[:, :, _SIZES] = _SIZE_WEIGHT * entropy[:, :, _SIZES]
    entropy[:, :, _SIZES] = 0
    entropy[:, :, _OBJECTNESS] = 1
    return entropy.reshape(target.shape), squares.reshape(target.shape)


def distillation_loss(ops: PaddleOperations, output: PaddleTensor, target: np.ndarray, head: Head) -> PaddleTensor:
    """Return the loss of a raw head against the original's, summed over the batch."""
    tensor = ops.paddle.to_tensor
    entropy, squares = _weights(target, head)
    crossed = ops.functional.binary_cross_entropy_with_logits(output, tensor(_chances(target)), reduction="none")
    return (tensor(entropy) * crossed + tensor(squares / 2) * (output - tensor(target)).square()).sum()


def curvature(target: np.ndarray, head: Head) -> np.ndarray:
    """Return the second derivative of that loss by each value, where the two heads are equal."""
    entropy, squares = _weights(target, head)
    chances = _chances(target)
    return entropy * chances * (1 - chances) + squares

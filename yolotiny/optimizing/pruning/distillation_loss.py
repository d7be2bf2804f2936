"""How far one model's heads are from another's, weighted by what matters to detections."""

import numpy as np

from yolotiny.arrays import sigmoid
from yolotiny.network.paddle_ops import PaddleOperations, PaddleTensor
from yolotiny.spec.heads.head import Head


def distillation_loss(ops: PaddleOperations, output: PaddleTensor, target: np.ndarray, head: Head) -> PaddleTensor:
    """Return the loss of a raw head against the original's, summed over the batch."""
    tensor = ops.paddle.to_tensor
    entropy, squares = head.distillation_weights(target)
    crossed = ops.functional.binary_cross_entropy_with_logits(output, tensor(sigmoid(target)), reduction="none")
    return (tensor(entropy) * crossed + tensor(squares / 2) * (output - tensor(target)).square()).sum()

"""How far one model's heads are from another's, weighted by what matters to detections."""

import numpy as np

from yolotiny.model.heads.head import Head
from yolotiny.model.paddle_ops import PaddleOperations, PaddleTensor
from yolotiny.support.arrays import sigmoid


def distillation_loss(ops: PaddleOperations, output: PaddleTensor, target: np.ndarray, head: Head) -> PaddleTensor:
    """Return the loss of a raw head against the original's, summed over the batch."""
    tensor = ops.paddle.to_tensor
    entropy, squares = head.distillation_weights(target)
    crossed = ops.functional.binary_cross_entropy_with_logits(output, tensor(sigmoid(target)), reduction="none")
    return (tensor(entropy) * crossed + tensor(squares / 2) * (output - tensor(target)).square()).sum()

"""The loss of anchor heads: Paddle's own `yolo_loss`."""

import math
from collections.abc import Sequence

import numpy as np

from yolotiny.network.paddle_ops import PaddleOperations, PaddleTensor
from yolotiny.spec.heads.anchors import AnchorHead
from yolotiny.training.losses.truth import Truth

_IGNORE_IOU = 0.7
_NOTHING_HERE = -30.0
# Paddle's loss takes whole anchors. It uses only anchor / stride, so both are scaled up by this.
_ANCHOR_UNITS = 1000


def _with_exponent_sizes(ops: PaddleOperations, head: AnchorHead, output: PaddleTensor) -> PaddleTensor:
    """Return a raw output as Paddle's loss expects it, with each side as anchor * exp(t)."""
    if not head.squared_sizes:
        return output
    first, last = head.channels["size"]
    parts = []
    for start in range(0, head.width, head.row_width):
        sizes = ops.channels(output, start + first, start + last)
        # log((2 * sigmoid(t))^2) = 2 * log(2) - 2 * softplus(-t)
        exponents = 2 * math.log(2) - 2 * ops.functional.softplus(-sizes)
        before = ops.channels(output, start, start + first)
        parts += [before, exponents, ops.channels(output, start + last, start + head.row_width)]
    return ops.concat(parts)


def _as_square(ops: PaddleOperations, output: PaddleTensor) -> PaddleTensor:
    """Pad a grid, which Paddle's loss takes to be square. The new cells are surely empty, and so cost nothing."""
    rows, columns = output.shape[2:]
    pads = [0, max(rows - columns, 0), 0, max(columns - rows, 0)]
    return ops.functional.pad(output, pads, value=_NOTHING_HERE) if any(pads) else output


def _padded(truths: Sequence[Truth], side: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return centres and sizes as shares of `side`, class ids and certainties, with zeros after each image's own."""
    shape = len(truths), max(1, *(len(truth.boxes) for truth in truths))
    boxes = np.zeros((*shape, 4), np.float32)
    class_ids = np.zeros(shape, np.int32)
    certainties = np.zeros(shape, np.float32)
    for image, truth in enumerate(truths):
        low, high = np.split(truth.boxes, 2, 1)
        boxes[image, : len(low)] = np.hstack([(low + high) / 2, high - low]) / side
        class_ids[image, : len(low)] = truth.class_ids
        certainties[image, : len(low)] = truth.certainties
    return boxes, class_ids, certainties


def _with_unscaled_centres(boxes: np.ndarray, scale_x_y: float, cells: int) -> np.ndarray:
    """Move each centre to where the plain sigmoid must point, since Paddle's loss teaches that at any `scale_x_y`."""
    centres = boxes[..., :2] * cells
    middles = np.floor(centres) + 0.5
    shifts = (centres - middles) * (1 / scale_x_y - 1) / cells
    return np.concatenate([boxes[..., :2] + shifts, boxes[..., 2:]], -1)


def anchor_loss(
    ops: PaddleOperations,
    heads: Sequence[AnchorHead],
    outputs: Sequence[PaddleTensor],
    strides: Sequence[int],
    truths: Sequence[Truth],
) -> PaddleTensor:
    """Return the loss in which each object belongs to its own cell, and to the one anchor that is most like it."""
    side = max(outputs[0].shape[2:]) * strides[0]
    boxes, class_ids, certainties = _padded(truths, side)
    tensor = ops.paddle.to_tensor
    # An anchor that no head has would claim boxes that are then never learnt.
    used = sorted({anchor for head in heads for anchor in head.priors})
    return sum(
        ops.paddle.vision.ops.yolo_loss(
            _as_square(ops, _with_exponent_sizes(ops, head, output)),
            tensor(_with_unscaled_centres(boxes, head.scale_x_y, side // stride)),
            tensor(class_ids),
            anchors=[round(length * _ANCHOR_UNITS) for anchor in used for length in anchor],
            anchor_mask=[used.index(anchor) for anchor in head.priors],
            class_num=head.classes,
            ignore_thresh=_IGNORE_IOU,
            downsample_ratio=stride * _ANCHOR_UNITS,
            gt_score=tensor(certainties),
            use_label_smooth=False,
        ).sum()
        for head, output, stride in zip(heads, outputs, strides, strict=True)
    )

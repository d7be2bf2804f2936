"""Choose a model's loss by its kind of head."""

from collections.abc import Sequence

from yolotiny.network.model import Blueprint
from yolotiny.network.paddle_ops import PaddleOperations, PaddleTensor
from yolotiny.spec.heads.anchors import AnchorHead
from yolotiny.spec.heads.centre_size import CentreSizeHead
from yolotiny.spec.heads.distances import DistanceHead
from yolotiny.spec.spec import NO_NMS
from yolotiny.training.losses.anchor_free import centre_size_loss, distance_loss
from yolotiny.training.losses.anchored import anchor_loss
from yolotiny.training.losses.truth import Truth


def label_loss(
    ops: PaddleOperations, model: Blueprint, outputs: Sequence[PaddleTensor], truths: Sequence[Truth]
) -> PaddleTensor:
    """Return the loss of raw heads against each image's objects, summed over the batch."""
    placed = model.network.heads
    strides = [one.stride for one in placed]
    head = model.network.first_head
    if isinstance(head, DistanceHead):
        has_nms = model.spec.nms != NO_NMS or model.spec.rule.is_matrix
        return distance_loss(ops, head, outputs, strides, truths, has_nms=has_nms)
    if isinstance(head, CentreSizeHead):
        return centre_size_loss(ops, head, outputs, strides, truths)
    anchored = [one.layer for one in placed if isinstance(one.layer, AnchorHead)]
    return anchor_loss(ops, anchored, outputs, strides, truths)

"""Raise a student's scores to suit the confidence threshold. Hard lessons leave it less sure than the original."""

import math
from dataclasses import replace

import numpy as np

from yolotiny.measuring.accuracy import Accuracy
from yolotiny.network.blocks import Part
from yolotiny.network.model import Model
from yolotiny.spec.heads.arrays import NUMPY
from yolotiny.spec.heads.head import RowValues

_LARGEST_SHIFT = 1.5


def with_raised_scores(student: Model, result: Accuracy) -> Model:
    """Shift the logits so that the score with the best F1 in its `result` reaches the threshold. None is lowered."""
    network = student.network
    head = network.first_head
    shift = head.floor(student.spec.lowest_score) - head.floor(result.best_threshold().score)
    if not 0 < shift < math.inf:
        return student
    weights = dict(student.weights)
    for placed in network.heads:
        shifts = np.zeros((placed.layer.rows_per_cell, head.row_width), np.float32)
        RowValues(NUMPY, head, shifts)[head.bound_part][...] = min(shift, _LARGEST_SHIFT)
        for block, share in network.by_head_block(placed, shifts.ravel()):
            weights[block.names[Part.BIAS]] = weights[block.names[Part.BIAS]] + share
    return replace(student, weights=weights)

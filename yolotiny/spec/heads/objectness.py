"""The bound on scores that heads with an objectness share."""

import math
from dataclasses import dataclass

from yolotiny.spec.heads.arrays import Array, ArrayOps
from yolotiny.spec.heads.head import Head, Row

# An error in a size's logarithm moves a box's edges further than the same error in its centre.
SIZE_WEIGHT = 4.0


@dataclass(frozen=True)
class ObjectnessHead(Head):
    """A head whose rows have a part `objectness`: the logit of there being any object."""

    def confidence(self, ops: ArrayOps, row: Row) -> Array:
        return ops.sigmoid(row["objectness"])

    def bound(self, ops: ArrayOps, row: Row) -> Array:
        # Comparing logits spares a sigmoid for every cell.
        return row["objectness"]

    def floor(self, score: float) -> float:
        if not 0 < score < 1:
            return -math.inf if score <= 0 else math.inf
        return math.log(score / (1 - score)) - 1e-4

"""The bound on scores that heads with an objectness share."""

from dataclasses import dataclass
from typing import ClassVar

from yolotiny.spec.heads.arrays import Array, ArrayOps
from yolotiny.spec.heads.head import Head, Row

# An error in a size's logarithm moves a box's edges further than the same error in its centre.
SIZE_WEIGHT = 4.0


@dataclass(frozen=True)
class ObjectnessHead(Head):
    """A head whose rows have a part `objectness`: the logit of there being any object."""

    bound_part: ClassVar[str] = "objectness"

    def confidence(self, ops: ArrayOps, row: Row) -> Array:
        return ops.sigmoid(row["objectness"])

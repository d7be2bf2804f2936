"""What the comparison of a model file with the reference came to."""

import math
from dataclasses import dataclass, field
from pathlib import Path

from yolotiny.string_enum import StringEnum
from yolotiny.verifying.checks import Measurement


class Identity(StringEnum):
    """The words that follow the file's name."""

    SAME = "is this model"
    OTHER = "is not this model"
    UNKNOWN = "cannot be verified"
    # Nothing differs so far, and its detections on real images would settle it.
    NEEDS_IMAGES = "cannot be verified without images"


@dataclass(frozen=True)
class Conclusion:
    """An answer, with its evidence in words and in numbers."""

    identity: Identity
    detail: str
    values: dict[str, float] = field(default_factory=dict)

    def measurement(self, path: Path) -> Measurement:
        """State it as a check's result, which holds only if the file is known to be the model."""
        finite = {name: value for name, value in self.values.items() if math.isfinite(value)}
        return Measurement(f"{path} {self.identity}: {self.detail}", finite, holds=self.identity is Identity.SAME)

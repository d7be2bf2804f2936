"""What the comparison of a model file with the reference came to."""

import math
from dataclasses import dataclass, field
from pathlib import Path

from yolotiny.support.string_enum import StringEnum
from yolotiny.verifying.checks import Measurement


class Ruling(StringEnum):
    """The words that follow the file's name."""

    SAME = "is this model"
    OTHER = "is not this model"
    UNKNOWN = "cannot be judged"
    # Nothing differs so far, and its detections on real images would settle it.
    NEEDS_IMAGES = "cannot be judged without images"


@dataclass(frozen=True)
class Judgement:
    """A ruling, with its evidence in words and in numbers."""

    ruling: Ruling
    detail: str
    values: dict[str, float] = field(default_factory=dict)

    def measurement(self, path: Path) -> Measurement:
        """State it as a check's result, which holds only if the file is known to be the model."""
        finite = {name: value for name, value in self.values.items() if math.isfinite(value)}
        return Measurement(f"{path} {self.ruling}: {self.detail}", finite, holds=self.ruling is Ruling.SAME)

"""What a loss is given for one image."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class Truth:
    """An image's objects, in input pixels."""

    boxes: np.ndarray
    class_ids: np.ndarray
    # The highest score that each is to be taught: 1 for a label, and its own score for another model's detection.
    certainties: np.ndarray

"""A model's own rule for choosing among its boxes, where that is not plain NMS within each class."""

from dataclasses import dataclass

import numpy as np

# Matrix NMS compares every pair, so it looks at only the best boxes of an image.
MATRIX_CANDIDATES = 1000
# Keeps a copy of a box, whose IoU is 1, from causing a division by zero.
LEAST_DIVISOR = 1e-9


@dataclass(frozen=True)
class BoxRule:
    """The runners in export/ read these fields by name."""

    # Whether boxes of different classes suppress each other.
    agnostic: bool = False
    # A class that stands for no object, and is never reported.
    background: int | None = None
    # For Matrix NMS, which lowers the scores of overlapping boxes: 0 does so linearly, and more is a Gaussian's sigma.
    matrix_sigma: float | None = None

    @property
    def is_matrix(self) -> bool:
        return self.matrix_sigma is not None


PLAIN_RULE = BoxRule()


def matrix_decay(overlaps: np.ndarray, sigma: float) -> np.ndarray:
    """Return the factor by which Matrix NMS lowers each score. `overlaps` holds the IoU of all rivals, best first."""
    with_better = np.triu(overlaps, 1)
    # A box that is itself covered by a better one counts for less against those below it.
    covered = with_better.max(0, initial=0)[:, None]
    if sigma:
        factors = np.exp((covered**2 - with_better**2) * sigma)
    else:
        factors = (1 - with_better) / np.maximum(1 - covered, LEAST_DIVISOR)
    return np.asarray(factors.min(0, initial=1))

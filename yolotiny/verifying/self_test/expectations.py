"""What `check/expected.json` holds. The runners in export/ read these fields by name."""

import json
import math
import re
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from yolotiny.predicting.detections import Detections
from yolotiny.spec.agreement import BoxTolerance

# Enough to show a fault in any stage, and few enough for a person to open the file.
_VALUES_KEPT = 600


def rounded(values: np.ndarray) -> list[float]:
    """List values with the six digits that float32 is good for."""
    return [float(f"{value:.6g}") for value in np.ravel(values).tolist()]


@dataclass(frozen=True)
class SampledArray:
    """Every `step`th value of an array, and the root mean square by which a device's may differ."""

    shape: tuple[int, ...]
    tolerance: float
    step: int
    values: list[float]

    @classmethod
    def of(cls, array: np.ndarray, tolerance: float) -> "SampledArray":
        step = math.ceil(array.size / _VALUES_KEPT)
        # A step that shares a factor with a side would stay in some channels or columns.
        while math.gcd(step, array.size) > 1:
            step += 1
        return cls(array.shape, float(f"{tolerance:.3g}"), step, rounded(array.ravel()[::step]))


@dataclass(frozen=True)
class ExpectedBox:
    """A detection in an image's pixels. Its score keeps its digits however low it is."""

    class_id: int
    score: float
    box: list[float]

    @classmethod
    def each_of(cls, found: Detections) -> list["ExpectedBox"]:
        columns = found.class_ids.tolist(), rounded(found.scores), map(rounded, found.boxes)
        return [cls(*row) for row in zip(*columns, strict=True)]


@dataclass(frozen=True)
class ImageCase:
    """An image file, and what each stage must make of it."""

    file: str
    # The confidence threshold to detect at.
    score: float
    detections: list[ExpectedBox]
    # The decoded image in RGB, and the network's input.
    pixels: SampledArray
    input: SampledArray


@dataclass(frozen=True)
class SparseArray:
    """An array that holds `fill`, but for some places in its flat order."""

    shape: tuple[int, ...]
    fill: float
    places: list[int]
    values: list[float]

    @classmethod
    def of(cls, array: np.ndarray, fill: float) -> "SparseArray":
        places = np.flatnonzero(array != fill)
        return cls(array.shape, fill, places.tolist(), rounded(array.ravel()[places]))


@dataclass(frozen=True)
class PostprocessingCase:
    """Made-up outputs for an image of some size, and the detections that they hold at the stored thresholds."""

    width: int
    height: int
    tolerance: BoxTolerance
    detections: list[ExpectedBox]
    outputs: dict[str, SparseArray]


@dataclass(frozen=True)
class Expectations:
    """The whole file."""

    labels: tuple[str, ...]
    tolerance: BoxTolerance
    # The share of the images' boxes that a device may miss, since NMS can keep either of two that nearly tie.
    share_missing: float
    images: list[ImageCase]
    postprocessing: PostprocessingCase
    # What the network gives for `sample.npy`.
    outputs: dict[str, SampledArray]
    # Of each file of weights. No tolerance shows every changed weight, and this is short to compute in any language.
    crc32: dict[str, int]

    def write(self, path: Path) -> None:
        """Write JSON with each list of numbers on one line."""
        text = json.dumps(asdict(self), indent=1, allow_nan=False)
        path.write_bytes(re.sub(r'\[\n[^][{"]*]', lambda numbers: "".join(numbers[0].split()), text).encode() + b"\n")

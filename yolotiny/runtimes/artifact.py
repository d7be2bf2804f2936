"""A model file with all that running it needs: a bundle's, an export's, or one from any converter."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from yolotiny.arrays import Shape
from yolotiny.network.box_branches import BoxBranch
from yolotiny.runtimes.choices import NumberFormat, Runtime
from yolotiny.spec.heads.anchors import Anchors
from yolotiny.spec.spec import Spec
from yolotiny.string_enum import StringEnum

# In our int8 graphs: the end of a tensor's name before a quantizer that only ONNX Runtime needs.
UNROUNDED = "/unrounded"


class Axes(StringEnum):
    """The order of the axes: batch, channels, height and width."""

    NCHW = "NCHW"
    NHWC = "NHWC"


@dataclass(frozen=True)
class Port:
    """A model file's input or output. A quantised one stands for (value - zero_point) * scale."""

    name: str
    # A side of -1 is free. Empty where the file does not say.
    shape: Shape
    dtype: str
    scale: float = 0.0
    zero_point: int = 0

    def encoded(self, values: np.ndarray) -> np.ndarray:
        """Turn real numbers into what this input takes."""
        if not np.issubdtype(self.dtype, np.integer):
            return np.ascontiguousarray(values, self.dtype)
        limits = np.iinfo(self.dtype)
        levels = np.rint(values / (self.scale or 1) + self.zero_point)
        return np.ascontiguousarray(levels.clip(limits.min, limits.max), self.dtype)

    @property
    def takes_pixels(self) -> bool:
        """Whether it takes bytes as they lie in an image."""
        return self.dtype == "uint8" and not self.scale and self.axes is Axes.NHWC

    @property
    def axes(self) -> Axes:
        is_last = len(self.shape) == 4 and self.shape[3] in (1, 3) and self.shape[1] not in (1, 3)
        return Axes.NHWC if is_last else Axes.NCHW


@dataclass(frozen=True)
class StoredAs:
    """What a file from any converter shows of how it was made."""

    # The narrowest in which it stores its weights.
    number_format: NumberFormat = NumberFormat.FP32
    # The real values that a quantizer on its input covers, if it has one.
    quantized_range: tuple[float, float] | None = None
    # For each raw head that a last layer of the file decodes: that layer's anchors, and its input pixels for a cell.
    decoded_with: Mapping[str, tuple[Anchors, float]] = field(default_factory=dict)


def narrowest(has_int8: bool, has_half: bool) -> NumberFormat:
    return NumberFormat.INT8 if has_int8 else NumberFormat.FP16 if has_half else NumberFormat.FP32


def range_of(dtype: Any, scale: float, zero_point: int) -> tuple[float, float]:
    """Return the real values that a quantizer covers."""
    levels = np.iinfo(dtype)
    return (levels.min - zero_point) * scale, (levels.max - zero_point) * scale


@dataclass(frozen=True)
class Artifact:
    """A model file, its runtime, the number format to compute in, and its spec."""

    path: Path
    runtime: Runtime
    spec: Spec
    number_format: NumberFormat = NumberFormat.FP32
    # Of the manifest or the export's record, which covers every file.
    sha256: str = ""
    # Refuses a file that has changed. A session may load it again long after it was opened.
    check: Callable[[], object] = tuple
    # An ONNX model that is run in place of the file.
    graph: bytes | None = field(default=None, repr=False)
    # Whether it is a bundle's graph of raw heads. That takes any batch and size, and a runtime may rewrite it.
    is_flexible: bool = False
    box_branches: Sequence[BoxBranch] = ()
    # The fixed batch, for a runtime that cannot read it from the file.
    batch: int = 1
    # Of the file alone, where a manifest states it.
    file_sha256: str = ""

    def checked(self) -> Path:
        self.check()
        return self.path

    def source(self) -> Path | bytes:
        return self.graph or self.checked()

    def read_bytes(self) -> bytes:
        return self.graph or self.checked().read_bytes()

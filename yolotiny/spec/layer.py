"""What a head has in common with the layers of a network.

A layer's *width* is its number of channels. Its *stride* is how many input pixels one of its cells spans.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Annotated

from msgspec import Meta

# The stride of a single cell that spans the whole image, as after global pooling.
WHOLE = Fraction(0)


# A whole number that a stored layer must keep within these limits.
Count = Annotated[int, Meta(ge=1, le=65536)]


class LayerError(ValueError):
    """A layer does not suit its inputs."""


def grid_of(stride: int, size: tuple[int, int]) -> tuple[int, int]:
    """Return the rows and the columns of a grid, for an input's width and height. Its last cells may be partial."""
    return math.ceil(size[1] / stride), math.ceil(size[0] / stride)


@dataclass(frozen=True)
class BaseLayer:
    """What every layer has."""

    # The indices of the earlier layers that it reads.
    sources: tuple[int, ...]
    # Where it was written down, for messages: a line of a cfg, or an operator of a graph.
    place: str = field(default="", compare=False, kw_only=True)

    @classmethod
    def kind(cls) -> str:
        """Return the name under which this kind is stored, such as `max_pool`. Renaming a class changes the format."""
        return re.sub(r"(?<!^)(?=[A-Z])", "_", cls.__name__).lower()

    def output_width(self, widths: Sequence[int]) -> int:
        """Return the output's width, given that of each source."""
        return widths[0]

    def output_stride(self, strides: Sequence[Fraction]) -> Fraction:
        """Return the output's stride, given that of each source."""
        if len(set(strides)) > 1:
            raise LayerError(f"this joins layers of different sizes (strides {', '.join(map(str, strides))})")
        return strides[0]

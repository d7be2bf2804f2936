"""The candidates that a search has tried, as a table and as a plot."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

HEADER = ("", "size", "GFLOPs", "number format", "MB", "AP50", "95% interval", "drop", "images/s", "")
NUMBER_COLUMNS = (2, 4, 5, 7, 8)
# The left, top, right and bottom of the plot's area, in pixels.
_AREA = (60, 20, 560, 300)
_TICKS = 5


@dataclass(frozen=True)
class Candidate:
    """One file that was tried. `drop` is the AP50 that it is expected to lose against the user's original."""

    size: tuple[int, int]
    # For an average one of the user's images.
    flops: int
    number_format: str
    # Any of `trim`, `gridtrim`, `reduced`, `headroom` and `pruned`.
    shortcuts: tuple[str, ...]
    # How many convolutions int8 leaves in float.
    layers_in_float: int
    megabytes: float
    ap50: float
    ap50_interval: tuple[float, float]
    drop: float
    # Half the width of the drop's 95% interval.
    drop_reach: float
    images_per_second: float
    # Which machine that was timed on: `here`, or `device` for the one of --on.
    timed_on: str
    # Why it could not be chosen. Empty if it could.
    objection: str
    chosen: bool

    @property
    def name(self) -> str:
        name = "+".join([self.number_format, *self.shortcuts])
        return f"{name}, {self.layers_in_float} in float" if self.layers_in_float else name


def _scale(values: Sequence[float], start: float, stop: float, least_span: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the ticks of an axis that holds the values, and their places."""
    margin = max(np.ptp(values), least_span) / 10
    return np.linspace(max(min(values) - margin, 0), max(values) + margin, _TICKS), np.linspace(start, stop, _TICKS)


@dataclass(frozen=True)
class TradeOff:
    """All candidates, and the sentence that says how they were measured."""

    candidates: Sequence[Candidate]
    method: str

    @property
    def header(self) -> tuple[str, ...]:
        return HEADER

    @property
    def rows(self) -> list[tuple[str, ...]]:
        """Spell them without any text of the user's, so that an objection which names a class is cut short."""
        return [
            (
                f"{'* ' if one.chosen else ''}{number}",
                "{}x{}".format(*one.size),
                f"{one.flops / 1e9:.3g}",
                one.name,
                f"{one.megabytes:.1f}",
                f"{one.ap50:.3f}",
                "{:.3f} to {:.3f}".format(*one.ap50_interval),
                f"{one.drop:.4f} ± {one.drop_reach:.4f}",
                f"{one.images_per_second:.3g}{' on the device' if one.timed_on == 'device' else ''}",
                "chosen" if one.chosen else "may lose too much" if one.objection else "",
            )
            for number, one in enumerate(self.candidates, 1)
        ]

    def plot(self) -> dict[str, Any]:
        """Place AP50 against FLOPs, or against speed where all were timed on one machine."""
        left, top, right, bottom = _AREA
        is_timed_alike = len({one.timed_on for one in self.candidates}) == 1
        across = [one.images_per_second if is_timed_alike else one.flops / 1e9 for one in self.candidates]
        x_axis = _scale(across, left, right, max(across) / 10)
        y_axis = _scale([end for one in self.candidates for end in one.ap50_interval], bottom, top, 0.01)
        return {
            "area": _AREA,
            "title": "images per second" if is_timed_alike else "GFLOPs",
            "x_ticks": list(zip(*x_axis, strict=True)),
            "y_ticks": list(zip(*y_axis, strict=True)),
            "points": [
                (one, np.interp(value, *x_axis), *np.interp([one.ap50, *one.ap50_interval], *y_axis))
                for one, value in zip(self.candidates, across, strict=True)
            ],
        }

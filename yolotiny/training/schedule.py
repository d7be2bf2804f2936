"""The learning rate, as a pure function of the step."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Schedule:
    """`warmup`, `hold` and `restarts` are fractions of the run; `floor` is a fraction of `peak`."""

    steps: int
    peak: float
    warmup: float = 0.05
    hold: float = 0.0
    floor: float = 0.01
    restarts: tuple[float, ...] = ()

    def __call__(self, step: int) -> float:
        lowest = self.peak * self.floor
        if step >= self.steps:
            return lowest
        warm = int(self.warmup * self.steps)
        if step < warm:
            return self.peak * (step + 1) / warm
        starts = [warm, *(start for share in self.restarts if warm < (start := int(share * self.steps)) < self.steps)]
        begin = max(start for start in starts if start <= step)
        last = min((start for start in starts if start > step), default=self.steps) - 1
        # Each cycle holds for the same share of its length.
        decay_from = begin + int(self.hold * (last + 1 - (0 if begin == warm else begin)))
        if step <= decay_from:
            return self.peak
        return lowest + (self.peak - lowest) * (1 + math.cos(math.pi * (step - decay_from) / (last - decay_from))) / 2

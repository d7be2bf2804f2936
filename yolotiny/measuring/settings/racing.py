"""Pick the best of some specs, spending few images on those that are plainly worse."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache

from yolotiny.concurrency.progress import track
from yolotiny.measuring.settings.merits import Figure, Merit
from yolotiny.spec.spec import Spec

# A spec is plainly worse if it is behind by this much, and by this many standard errors.
_PLAIN_LOSS = 0.005
_STANDARD_ERRORS = 2
_STANDARD_ERRORS_TO_DROP = 2.5
# How many rivals go on after each stage.
_SURVIVORS = (3, 2)


@dataclass(frozen=True)
class Standing:
    """How a rival did against the winner, on the most images that both ran on."""

    rival: Spec
    winner: Spec
    gain: float
    # The same, with the handicaps of both.
    net_gain: float
    noise: float

    @property
    def is_plainly_worse(self) -> bool:
        return -self.gain > max(_PLAIN_LOSS, _STANDARD_ERRORS * self.noise)

    @property
    def may_still_win(self) -> bool:
        return -self.net_gain <= _STANDARD_ERRORS_TO_DROP * self.noise


class Race:
    """Scores specs on more and more images. A `handicap` is taken off the figure of one that is less likely."""

    def __init__(self, merit: Merit, stages: Sequence[int], handicap: Callable[[Spec], float]) -> None:
        self._merit = cache(merit)
        self._stages = sorted(set(stages))
        self._handicap = handicap

    def figure(self, spec: Spec) -> Figure:
        """Return a spec's figure on all the images."""
        return self._merit(spec, self._stages[-1])

    def _standing(self, rival: Spec, leader: Spec, count: int) -> Standing:
        ours, theirs = self._merit(leader, count), self._merit(rival, count)
        gain = theirs.value - ours.value
        net_gain = gain - self._handicap(rival) + self._handicap(leader)
        return Standing(rival, leader, gain, net_gain, theirs.noise_against(ours))

    def run(self, holder: Spec, rivals: Iterable[Spec], title: str) -> tuple[Spec, list[Standing]]:
        """Return the winner, and how each other did. The `holder` stays in to the end, and wins a tie."""
        field = list(dict.fromkeys([holder, *rivals]))
        reached: dict[Spec, int] = {}
        leader = holder
        for stage, count in enumerate(self._stages if len(field) > 1 else ()):
            tried = track(field, f"Trying {title} on {count} images", len(field))
            figures = {spec: self._merit(spec, count).value - self._handicap(spec) for spec in tried}
            reached |= dict.fromkeys(field, count)
            ranked = sorted(field, key=lambda spec: -figures[spec])
            leader = ranked[0]
            close = [one for one in ranked if one != holder and self._standing(one, leader, count).may_still_win]
            field = [holder, *close[: _SURVIVORS[min(stage, len(_SURVIVORS) - 1)]]]
        return leader, [self._standing(spec, leader, count) for spec, count in reached.items() if spec != leader]

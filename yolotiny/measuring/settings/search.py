"""Search the settings that are open: climb to the best, then take back each change that is not clear of noise."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from yolotiny.datasets.dataset import Sample
from yolotiny.measuring.settings.anchor_fitting import with_fitted_anchors
from yolotiny.measuring.settings.merits import Bar, Merit
from yolotiny.measuring.settings.racing import Race, Standing
from yolotiny.measuring.settings.rivals import (
    COMMON_ANCHORS,
    common_anchors,
    other_colours,
    other_formulas,
    other_masks,
    other_resizing,
    other_sizes,
)
from yolotiny.measuring.settings.trials import Trials
from yolotiny.spec.spec import Spec

_MOST_ROUNDS = 4
# A further round is run after a gain of this size.
_WORTH_A_ROUND = 0.005
# A larger input is slower, and the many small objects flatter it. Fitted anchors are flattered by their own images.
_HANDICAP_FOR_DOUBLING = 0.015
_HANDICAP_FOR_FITTING = 0.01
_OF_INPUT = ("normalize", "channels", "resize", "padding")
# For a value that was only assumed, and for one that a file or the user stated.
_BARS = (Bar(0.005, 2), Bar(0.02, 3))
# Most detectors gain a little from a larger input, which does not make theirs wrong.
_SIZE_BARS = (Bar(0.025, 2), Bar(0.05, 3))
_ANCHOR_BARS = (Bar(0.015, 2), Bar(0.02, 3))
# Defaults that have lost so clearly were not made for this model, so the rest of them are held to a lower bar.
_BAR_TO_DISCREDIT = Bar(0.03, 2)
# A wrong input that is close to the right one can make the detections slightly steadier.
_BAR_WITHOUT_LABELS = Bar(0.02, 2)


def values_of(spec: Spec) -> dict[str, object]:
    """Return the value of each setting that is searched. Anchors count as the heads use them, with their masks."""
    steps = spec.preprocessing
    values: dict[str, object] = {name: getattr(steps, name) for name in _OF_INPUT} | {"size": spec.size}
    if heads := spec.heads:
        values |= {"formula": heads.formula, "anchors": tuple(head.layer.priors for head in heads.heads)}
    return values


def differences(one: Spec, other: Spec) -> list[str]:
    theirs = values_of(other)
    return [name for name, value in values_of(one).items() if value != theirs[name]]


@dataclass
class Search:
    """One model's search. Only the settings in `names` may change. Without samples, anchors cannot be fitted."""

    trials: Trials
    start: Spec
    names: Collection[str]
    samples: Sequence[Sample] = ()
    # How each rival did in the last round.
    standings: list[Standing] = field(default_factory=list)
    # The share of its bar that a change to an assumed setting must clear.
    trust: float = 1

    @property
    def _fits_anchors(self) -> bool:
        return bool(self.samples and "anchors" in self.names and self.start.heads and self.start.heads.anchors)

    def fitted(self, spec: Spec, count: int | None = None) -> tuple[Spec, int]:
        """Return a spec with fitted anchors, if those are open, and the number that too few objects show."""
        if not self._fits_anchors:
            return spec, 0
        runs = self.trials.runs(spec.preprocessing, count or len(self.samples))
        return with_fitted_anchors(spec, runs, self.samples, keeps_masks="masks" not in self.names)

    def is_fitted(self, spec: Spec) -> bool:
        known = (*COMMON_ANCHORS, self.start.heads and self.start.heads.anchors)
        return spec.heads is not None and spec.heads.anchors not in known

    def handicap(self, spec: Spec) -> float:
        """Return what a spec must gain for all in which it is less likely, or slower."""
        for_changes = sum(self._bar(name).gain for name in differences(spec, self.start))
        for_size = self.trust * _HANDICAP_FOR_DOUBLING * math.log2(math.prod(spec.size))
        return for_changes + for_size + _HANDICAP_FOR_FITTING * self.is_fitted(spec)

    def _decodings(self, spec: Spec) -> Iterator[Spec]:
        """Yield other formulas, anchors and masks. A formula needs its own anchors, so those are tried together."""
        own = self._taken_back(spec, "anchors")
        for one in [own, *(other_formulas(own) if "formula" in self.names else ())]:
            yield one
            yield self.fitted(one)[0]
        yield from other_masks(own) if "masks" in self.names else ()
        yield from common_anchors(own) if "anchors" in self.names else ()

    def _rivals(self, spec: Spec, title: str) -> Iterable[Spec]:
        if title == "colours":
            return other_colours(spec, self.names)
        if title == "decodings":
            return self._decodings(spec) if spec.heads else ()
        if title == "sizes":
            return other_sizes(spec) if "size" in self.names else ()
        return other_resizing(spec, self.names)

    def roughly(self, merit: Merit, stages: Sequence[int]) -> Spec:
        """Find an input under which the model works at all. Wrong anchors would hide it, so each input gets its own."""
        race = Race(lambda spec, count: merit(self.fitted(spec, count)[0], count), stages, self.handicap)
        spec, _ = race.run(self.start, other_colours(self.start, self.names), "colours")
        if "size" in self.names:
            spec, _ = race.run(spec, other_sizes(spec, far=True), "sizes")
            spec, _ = race.run(spec, other_colours(spec, self.names), "colours")
        return self.fitted(spec)[0]

    def climb(self, spec: Spec, race: Race) -> Spec:
        """Take the best value of each setting in turn, for as long as that gains."""
        for _ in range(_MOST_ROUNDS):
            before = spec
            self.standings = []
            for title in ("decodings", "colours", "sizes", "resizing"):
                spec, standings = race.run(spec, self._rivals(spec, title), title)
                self.standings += standings
            if spec.size == before.size and race.figure(spec).value - race.figure(before).value < _WORTH_A_ROUND:
                break
        return spec

    def best(self, spec: Spec, race: Race) -> Spec:
        """Climb, and if that shows the assumed settings to be another model's, climb on with less regard for them."""
        spec = self.climb(spec, race)
        # A larger input helps right models too.
        start = replace(self.start, labels=spec.labels).at_size(spec.size)
        if not race.figure(spec).beats(race.figure(start), _BAR_TO_DISCREDIT):
            return spec
        self.trust = 0.5
        return self.climb(spec, race)

    def _taken_back(self, spec: Spec, name: str) -> Spec:
        """Return a spec with one setting as it was at the start."""
        start = self.start
        if name in _OF_INPUT:
            return spec.with_preprocessing(**{name: getattr(start.preprocessing, name)})
        if name == "size":
            return spec.at_size(start.size)
        assert spec.heads is not None and start.heads is not None
        pairs = [(now.layer, then.layer) for now, then in zip(spec.heads.heads, start.heads.heads, strict=True)]
        if name == "formula":
            heads = [replace(now, **then.formula_numbers) for now, then in pairs]
        else:
            heads = [replace(then, **now.formula_numbers) for now, then in pairs]
        return replace(spec, layout=spec.heads.with_heads(heads))

    def without(self, spec: Spec, name: str, race: Race) -> Spec:
        """Return the best that is left if one change is taken back."""
        back = self._taken_back(spec, name)
        others = [self._taken_back(back, "anchors"), self.fitted(back)[0]] if name == "formula" else []
        return max([back, *others], key=lambda one: race.figure(one).value - self.handicap(one))

    def _bar(self, name: str) -> Bar:
        if name in self.start.guesses:
            return Bar(0, 0)
        if not self.samples:
            return _BAR_WITHOUT_LABELS
        bars = {"size": _SIZE_BARS, "anchors": _ANCHOR_BARS}.get(name, _BARS)
        is_assumed = name in self.start.assumed or (name == "anchors" and "masks" in self.start.assumed)
        if not is_assumed and name in self.start.origins:
            return bars[1]
        share = 1 if name == "anchors" else self.trust
        return Bar(share * bars[0].gain, share * bars[0].standard_errors)

    def clear_changes_only(self, spec: Spec, race: Race) -> Spec:
        """Take back the changes that gain too little, the least first."""
        while True:
            figure = race.figure(spec)
            weak = []
            for name in differences(spec, self.start):
                back = self.without(spec, name, race)
                if not figure.beats(race.figure(back), self._bar(name)):
                    weak.append(back)
            if not weak:
                return spec
            spec = max(weak, key=lambda one: race.figure(one).value)

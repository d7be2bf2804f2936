"""Settle a model's settings on labelled images or on plain ones, and say what each is then known to be."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

import numpy as np

from yolotiny.datasets.class_matching import are_numbers, places_by_name
from yolotiny.datasets.dataset import Dataset, Sample
from yolotiny.errors import some
from yolotiny.importing.normalization import Inference
from yolotiny.measuring.accuracy import for_scoring
from yolotiny.measuring.data_fit import NEAR_NOTHING, mismatch
from yolotiny.measuring.operating_points import Ranking
from yolotiny.measuring.scoring import EVAL_SCORE, Scores
from yolotiny.measuring.settings.merits import FEWEST_IMAGES, Bar, ByLabels, f1_at, merit_of_boxes, merit_without_labels
from yolotiny.measuring.settings.naming import likely_labels
from yolotiny.measuring.settings.racing import Race, Standing
from yolotiny.measuring.settings.search import Search, differences, values_of
from yolotiny.measuring.settings.trials import Trials
from yolotiny.measuring.tables import FoundBoxes
from yolotiny.network.model import AnyModel
from yolotiny.spec.spec import Spec

T = TypeVar("T")
SEARCHED = ("labels", "size", "anchors", "masks", "formula", "normalize", "channels", "resize", "padding", "score")
MOST_LABELLED = 100
_ROUGH_STAGES = (8, 24)
_LABELLED_STAGES = (16, 48, MOST_LABELLED)
_UNLABELLED_STAGES = (4, 12, 32)
# Below this, the detections are too few or too unsteady to tell one input from another.
_LEAST_STEADINESS = 0.08
# A rival that cannot gain more than this, with its noise, is no reason for doubt.
_HARMLESS = 0.03
_LEAST_F1_GAIN = 0.03
# AP is a mean over classes, and on few images a rare one moves it by this much.
_AP_BY_CHANCE = 0.015


@dataclass
class Findings:
    """What images showed of a model's settings. Each setting goes by the name of its flag."""

    spec: Spec
    images: int
    # For each change, what it gains: in AP, the threshold in F1, and without labels in steadiness.
    gains: dict[str, float] = field(default_factory=dict)
    # The settings that stay as they were, and that every other value tried is worse than.
    confirmed: list[str] = field(default_factory=list)
    # Whether the model works, and no value that was tried may still be better by much.
    is_conclusive: bool = False
    notes: list[str] = field(default_factory=list)
    scores: Scores | None = None
    # Why the model finds next to nothing under any settings, if that is so.
    failure: str | None = None


def _sample(items: Sequence[T], most: int) -> list[T]:
    """Return some items in a fixed random order, so that the first few stand for all."""
    return [items[place] for place in np.random.default_rng(0).permutation(len(items))[:most]]


def _telling(samples: Sequence[Sample]) -> list[Sample]:
    """Choose the images to search on. Those without objects show only false alarms, so they are at most a fifth."""
    showing = [sample for sample in samples if not sample.ignored.all()]
    empty = [sample for sample in samples if sample.ignored.all()]
    return _sample([*showing, *_sample(empty, max(len(showing) // 4, 1))], MOST_LABELLED)


def _flags(name: str, spec: Spec, start: Spec) -> list[str]:
    """Name the flags that make a change. One to the heads' anchors may lie in their list, their masks or both."""
    if name != "anchors":
        return [name]
    return [flag for flag in ("anchors", "masks") if spec.spelled()[flag] != start.spelled()[flag]]


def _is_harmless(standing: Standing) -> bool:
    return standing.net_gain + 2 * standing.noise < _HARMLESS


def _confirmed(search: Search, spec: Spec) -> list[str]:
    """Name the settings that were left alone, and whose rivals all lost."""
    names = []
    for name in values_of(spec).keys() - differences(spec, search.start):
        rivals = [one for one in search.standings if differences(one.rival, one.winner) == [name]]
        # Fitted anchors are the right ones over again, so they need only be no better.
        have_lost = all(one.is_plainly_worse or (name == "anchors" and _is_harmless(one)) for one in rivals)
        is_winner = all(name not in differences(one.winner, spec) for one in rivals)
        # The best value is no longer a plain guess, even where the next is nearly as good.
        if rivals and (name in search.start.guesses or (have_lost and (is_winner or name == "anchors"))):
            names += ["anchors", "masks"] if name == "anchors" else [name]
    return [name for name in SEARCHED if name in names]


def _named(spec: Spec, trials: Trials, dataset: Dataset, is_open: bool) -> tuple[Spec, ByLabels]:
    """Name the classes, if they are open, and match the data's to them."""
    names = dataset.names
    if names and not are_numbers(names):
        if is_open:
            best_class = replace(for_scoring(spec), multilabel=False)
            found = FoundBoxes.of(trials.detections(best_class, len(dataset.samples)))
            spec = replace(spec, labels=likely_labels(spec.labels, names, found, dataset.samples))
        places = places_by_name(names, spec.labels)
        # Unlike `eval`, this needs only some of the classes.
        if max(places) >= 0 or (is_open and len(names) != len(spec.labels)):
            return spec, ByLabels(trials, dataset.renumbered(places, spec.labels), is_by_name=True)
    return spec, ByLabels(trials, dataset.matched(spec.labels), is_by_name=False)


def _with_best_threshold(found: Findings, by_labels: ByLabels) -> None:
    """Take the confidence threshold with the best F1, if that is clearly better than the model's own."""
    spec = found.spec
    outcomes = by_labels.outcomes(spec.with_thresholds(EVAL_SCORE, None, None))
    best = max(round(Ranking.of(outcomes).best(EVAL_SCORE).score, 2), 0.01, spec.built_in_score)
    before, after = f1_at(outcomes, spec.score), f1_at(outcomes, best)
    if after.beats(before, Bar(_LEAST_F1_GAIN, 2 if "score" in spec.assumed else 3)):
        found.spec = replace(spec, score=best)
        found.gains["score"] = after.value - before.value


def _note_labels(found: Findings, start: Spec, by_labels: ByLabels) -> None:
    """Say what new names gain: the AP of each class whose name was another."""
    assert found.scores is not None
    labels = found.spec.labels
    shown = found.scores.class_ap[np.isfinite(found.scores.class_ap)]
    if labels != start.labels:
        renamed = [old != new for old, new in zip(start.labels, labels, strict=True)]
        found.gains["labels"] = float(np.nansum(found.scores.class_ap[renamed])) / len(shown)
    elif by_labels.is_by_name and found.images >= FEWEST_IMAGES:
        found.confirmed.append("labels")
    if not are_numbers(labels) and (unnamed := [one for place, one in enumerate(labels) if one == str(place)]):
        found.notes.append(
            f"The images do not show what {len(unnamed)} classes are, so those keep their numbers: {some(unnamed)}. "
            "Name them with --labels."
        )


def _ap_gains(search: Search, spec: Spec, race: Race, by_labels: ByLabels) -> dict[str, float]:
    """Return the AP that would be lost without each change."""
    ap = by_labels.scores(spec).ap
    changes = differences(spec, search.start)
    return {name: ap - by_labels.scores(search.without(spec, name, race)).ap for name in changes}


def _paying_changes_only(search: Search, spec: Spec, race: Race, by_labels: ByLabels) -> tuple[Spec, dict[str, float]]:
    """The search ranks all classes together. What it chose must not lower AP.

    A model that may well be right as it is gets another size only if that raises AP.
    """
    least = {"size": _AP_BY_CHANCE} if search.trust == 1 else {}
    while True:
        gains = _ap_gains(search, spec, race, by_labels)
        futile = [name for name, gain in gains.items() if gain <= least.get(name, -_AP_BY_CHANCE)]
        if not futile:
            return spec, gains
        spec = search.without(spec, min(futile, key=gains.__getitem__), race)


def settle_with_labels(model: AnyModel, dataset: Dataset, names: Collection[str]) -> Findings:
    """Search the settings in `names` on labelled images."""
    start = model.spec
    dataset = replace(dataset, samples=tuple(_telling(dataset.samples)))
    count = len(dataset.samples)
    trials = Trials(model, [sample.path for sample in dataset.samples])
    search = Search(trials, start, names, dataset.samples)
    rough = search.roughly(merit_of_boxes(trials, dataset.samples), [min(one, count) for one in _ROUGH_STAGES])
    rough, by_labels = _named(rough, trials, dataset, "labels" in names)
    race = Race(by_labels, [min(stage, count) for stage in _LABELLED_STAGES], search.handicap)
    best = search.best(rough, race)
    spec, gains = _paying_changes_only(search, search.clear_changes_only(best, race), race, by_labels)
    scores = by_labels.scores(spec)
    if scores.ap50 < NEAR_NOTHING:
        cause = mismatch(by_labels.outcomes(for_scoring(spec)), scores.ap50, dataset.source)
        return Findings(start, count, scores=scores, failure=cause)
    by_flag = {flag: gain for name, gain in gains.items() for flag in _flags(name, spec, start)}
    found = Findings(spec, count, by_flag, _confirmed(search, spec), scores=scores)
    _note_labels(found, start, by_labels)
    if search.is_fitted(spec) and (unseen := search.fitted(spec)[1]):
        found.notes.append(f"{unseen} of the anchors fire on too few objects to be fitted, and stay as they were.")
    if "score" in names and not spec.class_scores:
        _with_best_threshold(found, by_labels)
    given_up = race.figure(best).value - race.figure(spec).value
    found.is_conclusive = given_up < _HARMLESS and all(map(_is_harmless, search.standings))
    return found


def settle_without_labels(
    model: AnyModel, paths: Sequence[Path], names: Collection[str], inferred: Inference
) -> Findings:
    """Search the input's settings in `names`. What the first batch norm makes clear needs no search."""
    start = model.spec
    clear = {name: value for name in ("normalize", "channels") if (value := getattr(inferred, name)) and name in names}
    spec = start.with_preprocessing(**clear)
    # More pixels show more objects, so this cannot tell a right size from a larger one. It only beats a plain guess.
    searched = {name for name in ("normalize", "channels", *start.guesses) if name in names and name not in clear}
    paths = _sample(paths, _UNLABELLED_STAGES[-1])
    found = Findings(spec, len(paths), confirmed=[name for name in clear if name not in differences(spec, start)])
    if not searched or len(paths) < FEWEST_IMAGES:
        return found
    search = Search(Trials(model, paths), spec, searched)
    race = Race(
        merit_without_labels(search.trials), [min(one, len(paths)) for one in _UNLABELLED_STAGES], search.handicap
    )
    best = search.climb(spec, race)
    steadiness = race.figure(best).value
    if steadiness < _LEAST_STEADINESS:
        found.failure = "it finds next to nothing in these images under any input. Give some that show its objects."
        return found
    found.spec = search.clear_changes_only(best, race)
    for name in differences(found.spec, spec):
        found.gains[name] = race.figure(found.spec).value - race.figure(search.without(found.spec, name, race)).value
    found.confirmed += _confirmed(search, found.spec)
    return found

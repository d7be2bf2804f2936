"""List each way in which a graph's outputs could be a table of boxes and scores."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from yolotiny.spec.layout import Named
from yolotiny.spec.tables import BoxColumns, BoxForm, Columns, ScoreColumns, ScoreForm, TableLayout

# A box, a score, a class and an image's number, with one to spare.
_WIDEST_FINAL_ROW = 8
# Quantization may take a chance a little past 0 or 1.
_CHANCE_ROOM = 0.02


def are_chances(values: np.ndarray) -> bool:
    return bool(((values > -_CHANCE_ROOM) & (values < 1 + _CHANCE_ROOM)).all())


def are_whole(values: np.ndarray) -> bool:
    return bool((values == np.round(values)).all())


def gathered(columns: Columns, runs: Sequence[Named]) -> np.ndarray:
    """Return some columns for the rows of all runs."""
    return np.concatenate([columns.of(outputs) for outputs in runs])


def _by_row_count(name: str, output: np.ndarray) -> dict[int, Columns]:
    """Return the ways to read one output as rows, by how many there then are."""
    first, second = [1, 1, *(side for side in output.shape if side != 1)][-2:]
    return {second: Columns(name, first, 0, first, transposed=first > 1), first: Columns.all_of(name, second)}


def _side_by_side(runs: Sequence[Named]) -> Iterator[list[Columns]]:
    """Yield each way to read the outputs as parts of one table. A count is left out, and so is a grid of raw values."""
    fullest = max(runs, key=lambda outputs: sum(output.size for output in outputs.values()))
    flat = {name: output for name, output in fullest.items() if output.size > 1 and output.squeeze().ndim <= 2}
    ways = [_by_row_count(name, output) for name, output in flat.items()]
    # A network that was trained with a second head, as YOLOv9 is, may put out both.
    are_twins = len(flat) > 1 and len({output.shape for output in flat.values()}) == 1
    for rows in sorted(set.intersection(*map(set, ways)) if ways else (), reverse=True):
        parts = [way[rows] for way in ways]
        if are_twins and parts[0].width > 4:
            del parts[1:]
        if len(parts) > 1 or parts[0].width <= max(rows, _WIDEST_FINAL_ROW):
            yield parts


def _box_places(parts: Sequence[Columns]) -> Iterator[tuple[Columns, list[Columns]]]:
    """Yield each four columns that may be the boxes, with all the others."""
    for part in parts:
        last = part.width - 4
        for start in range(last + 1) if part.width <= _WIDEST_FINAL_ROW else (0, last):
            others = [part.part(0, start), part.part(start + 4, part.width), *(one for one in parts if one != part)]
            yield part.part(start, start + 4), list(filter(len, others))


def _named_scores(others: Sequence[Columns], runs: Sequence[Named]) -> Iterator[ScoreColumns]:
    """Yield mappings as one score and its class. Any further column must hold whole numbers, such as the image's."""
    singles = [part.part(place, place + 1) for part in others for place in range(len(part))]
    if len(singles) > _WIDEST_FINAL_ROW - 4:
        return
    values = {one: gathered(one, runs) for one in singles}
    for score, class_ids in itertools.permutations(singles, 2):
        if are_chances(values[score]) and all(are_whole(values[one]) for one in singles if one != score):
            yield ScoreColumns(score, class_ids=class_ids)


def _class_scores(others: Sequence[Columns], runs: Sequence[Named]) -> Iterator[ScoreColumns]:
    """Yield mappings as a score for each class, perhaps after an objectness or beside a background class."""
    *objectness, columns = sorted(others, key=len)
    if objectness and (len(objectness) > 1 or len(objectness[0]) > 1):
        return
    kinds = {are_chances(column) for part in others for column in gathered(part, runs).T}
    count = len(columns)
    # Chances beside other numbers are the rows of a model of masks, keypoints or angles.
    for form in (
        () if len(kinds) > 1 else [ScoreForm.CHANCES] if kinds == {True} else [ScoreForm.SIGMOID, ScoreForm.SOFTMAX]
    ):
        yield ScoreColumns(columns, form, objectness[0] if objectness else None)
        if count > 1 and not objectness:
            yield ScoreColumns(columns.part(1, count), form, objectness=columns.part(0, 1))
            yield from (ScoreColumns(columns, form, background=place) for place in (0, count - 1))


def _box_mappings(columns: Columns, size: tuple[int, int]) -> list[BoxColumns]:
    ways = itertools.product((False, True), BoxForm, ((1, 1), size))
    return [BoxColumns(columns, form, y_first, scale) for y_first, form, scale in ways]


def possible_columns(
    runs: Sequence[Named], size: tuple[int, int]
) -> Iterator[tuple[list[BoxColumns], list[ScoreColumns]]]:
    """For each place that the boxes may have, yield the ways to read them and the scores, the usual ones first."""
    for parts in _side_by_side(runs):
        for boxes, others in _box_places(parts):
            if others and (scores := [*_named_scores(others, runs), *_class_scores(others, runs)]):
                yield _box_mappings(boxes, size), scores


def possible_tables(runs: Sequence[Named], size: tuple[int, int], classes: int) -> Iterator[TableLayout]:
    """Yield each layout that some runs' outputs could have, for a model of so many classes."""
    for boxes, scores in possible_columns(runs, size):
        fitting = [one for one in scores if one.classes in (None, classes)]
        yield from (TableLayout(*pair, classes) for pair in itertools.product(boxes, fitting))

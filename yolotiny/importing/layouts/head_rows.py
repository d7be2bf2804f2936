"""The ways in which graphs lay out the rows of their heads in an output."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Table:
    """One way to read an output."""

    # For some heads, by their number: the values as [runs, rows per cell, cells, columns].
    values: dict[int, np.ndarray]
    # Whether all cells of one anchor come before those of the next. None where a cell has one row.
    slot_first: bool | None
    # For an output of all heads: whether the coarsest comes first.
    coarsest_first: bool | None = None


def _tables_of_one_head(output: np.ndarray, number: int, slots: int, cells: int) -> Iterator[Table]:
    sides = (slots, cells, output.shape[1] // (slots * cells))
    for order in itertools.permutations(range(3)):
        # With one row for each cell, the place of that axis changes nothing.
        if slots > 1 or order[0] == 0:
            stored = output.reshape(len(output), *(sides[axis] for axis in order))
            slot_first = order.index(0) < order.index(1) if slots > 1 else None
            yield Table({number: stored.transpose(0, *(1 + np.argsort(order)))}, slot_first)


def _tables_of_all_heads(output: np.ndarray, shapes: Sequence[tuple[int, int]]) -> Iterator[Table]:
    runs = len(output)
    rows = sum(slots * cells for slots, cells in shapes)
    by_row = output.reshape(runs, rows, -1)
    by_column = output.reshape(runs, -1, rows).transpose(0, 2, 1)
    coarsest_first = list(range(len(shapes)))
    slot_orders = (True, False) if any(slots > 1 for slots, _ in shapes) else (None,)
    for values, numbers, slot_first in itertools.product(
        (by_row, by_column), (coarsest_first, coarsest_first[::-1]), slot_orders
    ):
        edges = np.cumsum([shapes[number][0] * shapes[number][1] for number in numbers])[:-1]
        table = {}
        for number, part in sorted(zip(numbers, np.split(values, edges, 1), strict=True), key=lambda pair: pair[0]):
            slots, cells = shapes[number]
            if slot_first:
                table[number] = part.reshape(runs, slots, cells, -1)
            else:
                table[number] = part.reshape(runs, cells, slots, -1).transpose(0, 2, 1, 3)
        yield Table(table, slot_first, numbers == coarsest_first)


def tables_in(output: np.ndarray, shapes: Sequence[tuple[int, int]]) -> Iterator[Table]:
    """Yield each way to read [runs, values] as the rows of all heads, or of one.

    `shapes` holds each head's rows per cell and its cells, coarsest head first.
    """
    count = output.shape[1]
    if count and len(shapes) > 1 and count % sum(slots * cells for slots, cells in shapes) == 0:
        yield from _tables_of_all_heads(output, shapes)
    for number, (slots, cells) in enumerate(shapes):
        if count and count % (slots * cells) == 0:
            yield from _tables_of_one_head(output, number, slots, cells)

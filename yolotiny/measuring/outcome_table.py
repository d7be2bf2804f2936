"""Outcomes as users get them: a DataFrame, or a CSV file."""

import csv
from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np

from yolotiny.arguments import checks_arguments
from yolotiny.boxes import iou
from yolotiny.extras import require
from yolotiny.files.disk import PathLike
from yolotiny.files.outputs import OutputFile
from yolotiny.files.private_paths import path_to_store
from yolotiny.files.text import spreadsheet_text
from yolotiny.measuring.matching import NO_BOX
from yolotiny.measuring.outcomes import Outcomes
from yolotiny.measuring.tables import BoxTable
from yolotiny.results import MOST_ROWS_SHOWN, Result, Table

_ROWS_AT_ONCE = 50_000
_Columns = dict[str, np.ndarray]


def outcomes_file(path: PathLike, overwrite: bool) -> OutputFile:
    return OutputFile(path, overwrite, "--outcomes", rb"\xef\xbb\xbfimage,kind,label,class_id,outcome,score,[\w,]+y2\r")


class OutcomeTable(Result):
    """A row for each true box, and then a row for each detection. The manual lists the columns."""

    def __init__(self, outcomes: Outcomes, thresholds: np.ndarray) -> None:
        self._outcomes = outcomes
        self._thresholds = thresholds

    def __len__(self) -> int:
        return len(self._outcomes.truth) + len(self._outcomes.found)

    def _headline(self) -> str:
        return f"{len(self._outcomes.truth)} true boxes, {len(self._outcomes.found)} detections"

    def _table(self) -> Table:
        # There may be millions, and one more than is shown tells the reader so.
        parts = list(islice(self._parts(), 2))
        rows = (row for part in parts for row in zip(*(column.tolist() for column in part.values()), strict=True))
        return Table(list(parts[0]), list(islice(rows, MOST_ROWS_SHOWN + 1)))

    @cached_property
    def _names(self) -> tuple[np.ndarray, np.ndarray]:
        outcomes = self._outcomes
        return np.array([str(sample.path) for sample in outcomes.samples], object), np.array(outcomes.labels, object)

    def _columns(self, kind: str, rows: np.ndarray) -> _Columns:
        """Return the columns for some true boxes, or for some detections."""
        outcomes = self._outcomes
        truth = outcomes.truth
        found = outcomes.found
        own: BoxTable
        others: BoxTable
        if kind == "truth":
            own, others, partners = truth[rows], found, outcomes.finders[rows]
            words = np.where(outcomes.is_missed[rows], "miss", np.where(partners == NO_BOX, "ignored", "hit"))
            detections = partners
            partner_rows = len(truth) + partners
        else:
            own, others, partners = found[rows], truth, outcomes.matches.partners[rows]
            words = np.where(outcomes.is_hit[rows], "hit", np.where(partners == NO_BOX, "false", "ignored"))
            detections = rows
            partner_rows = partners
        scores = np.full(len(rows), np.nan, np.float32)
        scores[detections != NO_BOX] = found.scores[detections[detections != NO_BOX]]
        ious = np.full(len(rows), np.nan)
        ious[partners != NO_BOX] = iou(own.boxes[partners != NO_BOX], others.boxes[partners[partners != NO_BOX]])
        images, labels = self._names
        return {
            "image": images[own.images],
            "kind": np.full(len(rows), kind),
            "label": labels[own.class_ids],
            "class_id": own.class_ids,
            "outcome": words,
            "score": scores.astype(float).round(6),
            "above_threshold": scores > self._thresholds[own.class_ids],
            "iou": ious.round(4),
            "match": np.where(partners == NO_BOX, NO_BOX, partner_rows),
            **dict(zip(("x1", "y1", "x2", "y2"), own.boxes.astype(float).round(2).T, strict=True)),
        }

    def _parts(self) -> Iterator[_Columns]:
        for kind, count in (("truth", len(self._outcomes.truth)), ("detection", len(self._outcomes.found))):
            for start in range(0, count, _ROWS_AT_ONCE):
                yield self._columns(kind, np.arange(start, min(start + _ROWS_AT_ONCE, count)))

    def to_pandas(self) -> Any:
        """Return the table as a DataFrame. It needs pandas."""
        pandas = require("pandas", "to_pandas")
        return pandas.concat(map(pandas.DataFrame, self._parts()), ignore_index=True)

    @checks_arguments
    def to_csv(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the table as CSV. It replaces only an earlier such table, unless told to `overwrite`."""
        stored = {name: path_to_store(name) for name in self._names[0]}
        with (
            outcomes_file(path, overwrite).writing() as draft,
            # The byte order mark makes Excel read the labels as UTF-8.
            draft.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file,
        ):
            writer = csv.writer(file)
            for number, part in enumerate(self._parts()):
                if not number:
                    writer.writerow(part)
                part["image"] = np.array([stored[name] for name in part["image"]], object)
                writer.writerows(zip(*map(_cells, part.values()), strict=True))


def _cells(column: np.ndarray) -> list[object]:
    """Spell a column for a spreadsheet: no text is run as a formula, and a missing number is left empty."""
    if column.dtype == object:
        return [spreadsheet_text(text) for text in column]
    return (np.where(np.isnan(column), None, column) if column.dtype.kind == "f" else column).tolist()  # type: ignore[call-overload]

"""The layout of a model that decodes in its graph. Its outputs form a *table*, with a row for each box."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from yolotiny.arrays import sigmoid, softmax
from yolotiny.spec.layout import Layout, Likely, Named, ScoredBoxes, part_of, passing_classes
from yolotiny.string_enum import StringEnum

ULTRALYTICS_OUTPUT = "output0"


class BoxForm(StringEnum):
    """What a box's four numbers are."""

    CORNERS = "corners"
    CENTRE = "a centre and a size"
    CORNER_AND_SIZE = "a corner and a size"


# For each form: how much the first and the second pair of numbers count in the low and the high corner.
_TO_CORNERS = {
    BoxForm.CORNERS: [[1, 0], [0, 1]],
    BoxForm.CENTRE: [[1, 1], [-0.5, 0.5]],
    BoxForm.CORNER_AND_SIZE: [[1, 1], [0, 1]],
}


class ScoreForm(StringEnum):
    """What must still be applied to a row's class columns."""

    CHANCES = "scores"
    SIGMOID = "logits for a sigmoid"
    SOFTMAX = "logits for a softmax"


@dataclass(frozen=True)
class Columns:
    """Some neighbouring columns of one output, which has `width` in all."""

    output: str
    width: int
    start: int
    stop: int
    # Whether the rows lie along the output's last axis.
    transposed: bool = False

    @classmethod
    def all_of(cls, output: str, width: int) -> "Columns":
        return cls(output, width, 0, width)

    def __len__(self) -> int:
        return self.stop - self.start

    def __str__(self) -> str:
        return self.output if len(self) == self.width else f"{self.output}[{self.start}:{self.stop}]"

    def part(self, start: int, stop: int) -> "Columns":
        return replace(self, start=self.start + start, stop=self.start + stop)

    def of(self, outputs: Named) -> np.ndarray:
        """Return them as [rows, columns]."""
        values = outputs[self.output].ravel()
        # With nothing to report, Paddle's NMS puts out a single -1.
        values = values[: values.size - values.size % self.width]
        table = values.reshape(self.width, -1).T if self.transposed else values.reshape(-1, self.width)
        return table[:, self.start : self.stop].astype(np.float32, copy=False)


@dataclass(frozen=True)
class BoxColumns:
    """Where the boxes are, and how they are written."""

    columns: Columns
    form: BoxForm = BoxForm.CORNERS
    y_first: bool = False
    # From their unit to input pixels, along x and y.
    scale: tuple[float, float] = (1, 1)

    @cached_property
    def to_corners(self) -> np.ndarray:
        """The matrix that turns the four numbers into x1, y1, x2, y2 in input pixels."""
        axes = np.diag(self.scale)[::-1] if self.y_first else np.diag(self.scale)
        return np.kron(_TO_CORNERS[self.form], axes).astype(np.float32)

    def of(self, outputs: Named, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        return self.columns.of(outputs)[rows] @ self.to_corners

    def __str__(self) -> str:
        unit = "pixels" if self.scale == (1, 1) else "shares of the input"
        return f"boxes in {self.columns}, as {self.form}{', y first,' if self.y_first else ''} in {unit}"


@dataclass(frozen=True)
class ScoreColumns:
    """Where the scores are: one for each class, or the best with the number of its class."""

    columns: Columns
    form: ScoreForm = ScoreForm.CHANCES
    # Every score is multiplied by it.
    objectness: Columns | None = None
    # The place among the columns of a class that stands for no object: the first or the last.
    background: int | None = None
    class_ids: Columns | None = None

    @property
    def wanted(self) -> slice:
        """The places of the real classes among the columns."""
        count = len(self.columns)
        return slice(int(self.background == 0), count - (self.background == count - 1))

    @property
    def classes(self) -> int | None:
        """How many classes there are. Rows that name their class do not say."""
        return None if self.class_ids else self.wanted.stop - self.wanted.start

    def of(self, outputs: Named) -> np.ndarray:
        """Return the final scores, as [rows, classes] or [rows, 1]."""
        values = self.columns.of(outputs)
        if self.form is not ScoreForm.CHANCES:
            values = sigmoid(values) if self.form is ScoreForm.SIGMOID else softmax(values)
        scores = values[:, self.wanted]
        return scores * ScoreColumns(self.objectness, self.form).of(outputs) if self.objectness else scores

    def __str__(self) -> str:
        parts = [
            f"{self.form} in {self.columns}",
            "" if self.background is None else f"the {'last' if self.background else 'first'} for the background",
            f"an objectness in {self.objectness}" if self.objectness else "",
            f"the class in {self.class_ids}" if self.class_ids else "",
        ]
        return ", ".join(filter(None, parts))


@dataclass(frozen=True)
class TableLayout(Layout):
    """Every row of the network, decoded; or only those that the graph has selected."""

    box_columns: BoxColumns
    score_columns: ScoreColumns
    classes: int
    # Whether the graph itself chooses among its boxes, by a top-k or an NMS.
    selected: bool = False
    # The score at which the graph drops boxes, so that no lower threshold can show them.
    built_in_score: float = 0

    @classmethod
    def decoded(cls, classes: int) -> "TableLayout":
        """Return the layout in which we write decoded rows."""
        return cls(BoxColumns(Columns.all_of("boxes", 4)), ScoreColumns(Columns.all_of("scores", classes)), classes)

    @classmethod
    def of_ultralytics(cls, classes: int, unit: tuple[float, float] = (1, 1)) -> "TableLayout":
        """Return the layout of one output, [1, 4 + classes, rows]: a centre, a size and the scores."""
        row = Columns(ULTRALYTICS_OUTPUT, 4 + classes, 0, 4 + classes, transposed=True)
        boxes = BoxColumns(row.part(0, 4), BoxForm.CENTRE, scale=unit)
        return cls(boxes, ScoreColumns(row.part(4, row.width)), classes)

    @classmethod
    def final(cls, classes: int, score: float) -> "TableLayout":
        """Return the layout in which we write boxes after NMS."""
        scores = ScoreColumns(Columns.all_of("scores", 1), class_ids=Columns.all_of("class_ids", 1))
        return cls(BoxColumns(Columns.all_of("boxes", 4)), scores, classes, selected=True, built_in_score=score)

    @classmethod
    def of_paddledetection(cls, classes: int, score: float) -> "TableLayout":
        """Return the layout of PaddleDetection's rows of class, score and box."""
        row = Columns.all_of("bbox", 6)
        scores = ScoreColumns(row.part(1, 2), class_ids=row.part(0, 1))
        return cls(BoxColumns(row.part(2, 6)), scores, classes, selected=True, built_in_score=score)

    @property
    def is_usual(self) -> bool:
        """Whether exporters write it so, and a decoder that was written for the model's family would expect it."""
        boxes = self.box_columns
        scores = self.score_columns
        has_usual_boxes = not boxes.y_first and boxes.form is not BoxForm.CORNER_AND_SIZE
        return has_usual_boxes and scores.form is ScoreForm.CHANCES and scores.background is None

    def likely(self, outputs: Named, score: float) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        scores = self.score_columns.of(outputs)
        (rows,) = (scores.max(1) > score).nonzero()
        named = self.score_columns.class_ids
        class_ids = named.of(outputs)[rows, 0].astype(np.intp) if named else None
        return self.box_columns.of(outputs, rows), scores[rows], class_ids

    def boxes(self, likely: Likely, score: float, *, multilabel: bool) -> ScoredBoxes:
        boxes, scores, named = likely
        rows, places = passing_classes(scores, score, multilabel)
        class_ids = places if named is None else named[rows]
        # A row that only pads the table has the class -1.
        return part_of((boxes[rows], scores[rows, places], class_ids), (class_ids >= 0) & (class_ids < self.classes))

    def __str__(self) -> str:
        return f"{self.box_columns}; {self.score_columns}"

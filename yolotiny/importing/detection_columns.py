"""The ways in which graphs lay out their final detections in one or more outputs."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from yolotiny.importing.outputs import InputScale, as_corners
from yolotiny.spec.heads.cells import ScoredBoxes

# A box, a score, a class and an image's number, with one to spare.
_WIDEST_ROW = 8


def _table(outputs: Mapping[str, np.ndarray], widths: Mapping[str, int]) -> np.ndarray | None:
    """Put outputs side by side, with a row for each detection. None if their lengths differ."""
    if any(outputs[name].size % width for name, width in widths.items()):
        return None
    parts = [outputs[name].reshape(-1, width).astype(float) for name, width in widths.items()]
    return np.concatenate(parts, 1) if len({len(part) for part in parts}) == 1 else None


@dataclass(frozen=True)
class DetectionColumns:
    """One way to read outputs as detections."""

    # The columns of each output that has a row for each detection.
    widths: Mapping[str, int]
    # Where the box starts, and where the score and the class are. A model of one class may leave that out.
    box: int
    score: int
    class_id: int | None
    centred: bool
    scale: tuple[float, float]

    def read(self, outputs: Mapping[str, np.ndarray]) -> ScoredBoxes | None:
        """Return the detections in input pixels, without padding, and without the copies that a fixed batch makes."""
        table = _table(outputs, self.widths)
        if table is None:
            return None
        boxes = table[:, self.box : self.box + 4] / (self.scale * 2)
        class_ids = np.zeros(len(table)) if self.class_id is None else table[:, self.class_id]
        rows = np.column_stack([as_corners(boxes) if self.centred else boxes, table[:, self.score], class_ids])
        rows = np.unique(rows[rows[:, 4] > 0], axis=0)
        return rows[:, :4], rows[:, 4], rows[:, 5]


def possible_columns(
    runs: Sequence[Mapping[str, np.ndarray]], frame: InputScale, batch: int
) -> Iterator[DetectionColumns]:
    """Yield each way to read outputs that hold many detections. Those with one number for each image are counts."""
    outputs = max(runs, key=lambda run: sum(output.size for output in run.values()))
    widths = {
        name: output.shape[-1] if output.ndim > 1 and output.shape[-1] <= _WIDEST_ROW else 1
        for name, output in outputs.items()
        if output.size > batch
    }
    table = _table(outputs, widths)
    if table is None:
        return
    columns = set(range(table.shape[1]))
    # Beside the box and the score, there may only be whole numbers, such as the class and the image's number.
    whole = set(np.flatnonzero((table == np.round(table)).all(0)).tolist())
    for box, score in itertools.product(range(table.shape[1] - 3), sorted(columns - whole)):
        corners = set(range(box, box + 4))
        others = columns - corners - {score}
        if score in corners or not others <= whole or table[:, score].max() > 1:
            continue
        for class_id, centred, scale in itertools.product([*sorted(others), None], (False, True), frame.scales):
            yield DetectionColumns(widths, box, score, class_id, centred, scale)

"""Hold a file that decodes every row in its graph to the reference, row by row."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from yolotiny.errors import some
from yolotiny.importing.layouts.head_rows import tables_in
from yolotiny.importing.layouts.tables import possible_tables
from yolotiny.importing.outputs import InputScale, account_for
from yolotiny.runtimes.choices import NumberFormat
from yolotiny.spec.layout import Named
from yolotiny.spec.preprocessing import Preprocessing
from yolotiny.spec.spec import MAX_SIDE
from yolotiny.spec.tables import TableLayout
from yolotiny.verifying.candidates.by_boxes import unusual_layout
from yolotiny.verifying.candidates.conclusion import Conclusion, Identity
from yolotiny.verifying.candidates.differences import Differences
from yolotiny.verifying.candidates.feeding import PIXELS, miscalibration, other_input
from yolotiny.verifying.candidates.rows import Rows
from yolotiny.verifying.candidates.side_by_side import SideBySide

# The lowest score that each number format still tells from zero.
_LEAST_SCORES = {NumberFormat.FP32: 1e-5, NumberFormat.FP16: 1e-4, NumberFormat.INT8: 1 / 128}
# A class has shown itself once it scores this many times that.
_CLEARLY_ABOVE = 8
_FEWEST_LEVELS = 4
_IMAGES_FOR_OTHER_INPUTS = 3


def reference_rows(pair: SideBySide, runs: Sequence[Sequence[np.ndarray]]) -> list[Rows]:
    """Decode the reference's heads of several images."""
    spec = pair.spec
    raws = map(np.concatenate, zip(*runs, strict=True))
    return [Rows.of(head, raw, spec.labels) for head, raw in zip(pair.heads, raws, strict=True)]


def _gap(theirs: Sequence[np.ndarray], ours: Sequence[np.ndarray]) -> float:
    pairs = zip(theirs, ours, strict=True)
    return float(np.nan_to_num(sum(np.abs(one - other).mean() for one, other in pairs), nan=np.inf))


@dataclass(frozen=True)
class DecodedRows:
    """A table with every row of the heads, and the place of each head's rows in it, as [1, rows per cell, cells]."""

    table: TableLayout
    places: Sequence[np.ndarray]

    @classmethod
    def find(cls, outputs: Named, expected: Sequence[Rows], size: tuple[int, int]) -> "DecodedRows | None":
        """Try each layout and each order of the rows, and take the nearest to the `expected` rows of one image."""
        shapes = [(rows.boxes.shape[1], rows.boxes.shape[2]) for rows in expected]
        count = sum(map(math.prod, shapes))
        orders = [
            [order.values[number][..., 0] for number in range(len(shapes))]
            for order in tables_in(np.arange(count)[None], shapes)
            if len(order.values) == len(shapes)
        ]
        tables = possible_tables([outputs], size, expected[0].scores.shape[-1])
        dense = [one for one in tables if not one.score_columns.class_ids and len(one.box_columns.of(outputs)) == count]
        readers = [cls(*pair) for pair in itertools.product(dense, orders)]
        if not readers:
            return None
        # Scores near zero hardly tell one order of the rows from another, so the boxes decide that.
        best = min(readers, key=lambda one: _gap(one.read_boxes(outputs), [rows.boxes for rows in expected]))
        readers = [replace(best, table=one) for one in dense if one.box_columns == best.table.box_columns]
        return min(readers, key=lambda one: _gap(one.read_scores(outputs), [rows.scores for rows in expected]))

    def read_boxes(self, outputs: Named) -> list[np.ndarray]:
        boxes = self.table.box_columns.of(outputs)
        return [boxes[places] for places in self.places]

    def read_scores(self, outputs: Named) -> list[np.ndarray]:
        scores = self.table.score_columns.of(outputs)
        return [scores[places] for places in self.places]


def _fault(pair: SideBySide, canvases: Sequence[np.ndarray], steps: Preprocessing) -> str | None:
    """Say what keeps a file's outputs, in whatever layout, from being the reference's boxes and scores."""
    heads = pair.heads
    frame = InputScale.of_onnx(pair.spec.size)
    for canvas in canvases:
        outputs = {name: output[None] for name, output in pair.theirs(canvas, steps).items()}
        raws = [(head.stride, raw) for head, raw in zip(heads, pair.ours(canvas), strict=True)]
        if fault := account_for(outputs, [head.layer for head in heads], raws, frame).fault:
            return fault
    return None


def _other_feedings(pair: SideBySide) -> list[Preprocessing]:
    """List how else a right file may have to be fed: with plain pixel values, or as its layout's readers do."""
    return list(filter(None, [replace(pair.fed, normalize=PIXELS), pair.as_for_ultralytics]))


def exact_fault(pair: SideBySide) -> str | None:
    """Hold every output of an fp32 file to the reference, fed as the model is or in another usual way."""
    first = pair.canvases[:1]
    if _fault(pair, first, pair.fed):
        pair.fed = next((steps for steps in _other_feedings(pair) if not _fault(pair, first, steps)), pair.fed)
    return _fault(pair, pair.canvases, pair.fed)


def _flat(boxes: Sequence[np.ndarray], pair: SideBySide) -> np.ndarray:
    """List the logarithms of the sides of each head's boxes, which respond to the input even where no score does."""
    sides = [(one[..., 2:] - one[..., :2]).clip(1, MAX_SIDE).ravel() for one in boxes]
    strides = [head.stride for head in pair.heads]
    return np.log(np.concatenate([one / stride for one, stride in zip(sides, strides, strict=True)]))


def _other_input(pair: SideBySide, reader: DecodedRows) -> str | None:
    canvases = pair.canvases[:_IMAGES_FOR_OTHER_INPUTS]

    def theirs(steps: Preprocessing) -> np.ndarray:
        return np.concatenate([_flat(reader.read_boxes(pair.theirs(canvas, steps)), pair) for canvas in canvases])

    def ours(steps: Preprocessing) -> np.ndarray:
        runs = (reference_rows(pair, [pair.ours(canvas, steps)]) for canvas in canvases)
        return np.concatenate([_flat([rows.boxes for rows in heads], pair) for heads in runs])

    return other_input(pair.own, theirs, ours)


def _choose_feeding(pair: SideBySide, reader: DecodedRows) -> None:
    expected = _flat([rows.boxes for rows in reference_rows(pair, [pair.first.heads])], pair)

    def error(steps: Preprocessing) -> float:
        found = _flat(reader.read_boxes(pair.theirs(pair.first_canvas, steps)), pair)
        return float(np.nan_to_num(np.abs(found - expected).mean(), nan=np.inf))

    other = min(_other_feedings(pair), key=error)
    if error(other) < error(pair.fed) / 2:
        pair.fed = other


def compare_rows(pair: SideBySide, reader: DecodedRows, fault: str | None) -> Conclusion:
    """Compare every row's box and scores. `fault` is what the exact comparison found, for a file in fp32."""
    _choose_feeding(pair, reader)
    number_format = pair.number_format
    least = _LEAST_SCORES[number_format]
    expected = reference_rows(pair, [pair.ours(canvas) for canvas in pair.canvases])
    outputs = [pair.theirs(canvas) for canvas in pair.canvases]
    boxes, scores = (
        map(np.concatenate, zip(*map(read, outputs), strict=True)) for read in (reader.read_boxes, reader.read_scores)
    )
    theirs = [rows.as_decoded(box, score, least) for rows, box, score in zip(expected, boxes, scores, strict=True)]
    differences = Differences([rows.as_decoded(rows.boxes, rows.scores, least) for rows in expected], theirs)
    values = {"box_iou": differences.box_iou}
    levels = np.unique(np.concatenate([np.unique(rows.scores) for rows in theirs]))
    if number_format is NumberFormat.INT8 and len(levels) < _FEWEST_LEVELS < len(np.unique(expected[-1].scores)):
        detail = "its scores are lost, as when they share one quantization range with boxes in pixels. "
        return Conclusion(Identity.OTHER, f"{detail}Quantize it again, with its decoding left in float.", values)
    if pair.fed != pair.as_for_ultralytics and (cause := _other_input(pair, reader)):
        return Conclusion(Identity.OTHER, f"its boxes differ from the reference's. {cause}", values)
    if not differences.is_related:
        return Conclusion(
            Identity.OTHER, "its boxes and scores do not follow the reference's: it holds other weights.", values
        )
    if not differences.finding and (cause := unusual_layout(reader.table, pair.spec)):
        return Conclusion(Identity.OTHER, cause, values)
    if cause := miscalibration(pair.session.stored_as, pair.fed, only_if_plain=True):
        return Conclusion(Identity.OTHER, f"it was quantized for another input. {cause}", values)
    if finding := differences.finding or fault:
        return Conclusion(Identity.OTHER, f"{finding}. Convert it again.", values)
    best = np.max([rows.scores.max((0, 1, 2)) for rows in expected], 0)
    labels = pair.spec.labels
    if unseen := [labels[place] for place in np.flatnonzero(best < _CLEARLY_ABOVE * least)]:
        detail = (
            f"its boxes follow the reference's, but {number_format} rounds the low scores of {some(unseen, 3)} away"
        )
        return Conclusion(Identity.NEEDS_IMAGES, detail, values)
    detail = f"each class follows the reference's, and its boxes do with a median IoU of {differences.box_iou:.2f}"
    return Conclusion(Identity.SAME, detail, values)

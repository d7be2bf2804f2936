"""Hold a file that decodes in its graph to the reference: row by row, or by its final boxes."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from yolotiny.bundle.variants import NumberFormat
from yolotiny.errors import some
from yolotiny.importing.outputs import InputScale, account_for
from yolotiny.predicting.decoding import decode_heads, suppress_overlaps
from yolotiny.runtimes.edge import Named
from yolotiny.spec.heads.cells import ScoredBoxes
from yolotiny.spec.preprocessing import Placement, Preprocessing
from yolotiny.spec.spec import MAX_SIDE
from yolotiny.verifying.candidates.conclusion import Conclusion, Identity
from yolotiny.verifying.candidates.differences import Differences
from yolotiny.verifying.candidates.feeding import PIXELS, other_input
from yolotiny.verifying.candidates.readers import DecodedRows, FinalBoxes
from yolotiny.verifying.candidates.rows import Rows
from yolotiny.verifying.candidates.side_by_side import SideBySide
from yolotiny.verifying.end_to_end_checks import unmatched_boxes

# The lowest score that each number format still tells from zero.
_LEAST_SCORES = {NumberFormat.FP32: 1e-5, NumberFormat.FP16: 1e-4, NumberFormat.INT8: 1 / 128}
# A class has shown itself once it scores this many times that.
_CLEARLY_ABOVE = 8
_FEWEST_LEVELS = 4
_IMAGES_FOR_OTHER_INPUTS = 3
# Rounding may move a box across a threshold, or change which of two an NMS keeps.
_UNLIKE_SHARE = 0.05


def reference_rows(pair: SideBySide, runs: Sequence[Sequence[np.ndarray]]) -> list[Rows]:
    """Decode the reference's heads of several images."""
    spec = pair.model.spec
    raws = map(np.concatenate, zip(*runs, strict=True))
    return [Rows.of(head, raw, spec.labels) for head, raw in zip(spec.network.heads, raws, strict=True)]


def _fault(pair: SideBySide, canvases: Sequence[np.ndarray], steps: Preprocessing) -> str | None:
    """Say what keeps a file's outputs, in whatever layout, from being the reference's boxes and scores."""
    heads = pair.model.network.heads
    frame = InputScale.of_onnx(pair.model.spec.size)
    for canvas in canvases:
        outputs = {name: output[-1:] for name, output in pair.theirs(canvas, steps).items()}
        raws = [(head.stride, raw) for head, raw in zip(heads, pair.ours(canvas), strict=True)]
        if fault := account_for(outputs, [head.layer for head in heads], raws, frame).fault:
            return fault
    return None


def exact_fault(pair: SideBySide) -> str | None:
    """Hold every output of an fp32 file to the reference, fed as the model is or with plain pixel values."""
    as_pixels = replace(pair.own, normalize=PIXELS)
    if _fault(pair, pair.canvases[:1], pair.own) and not _fault(pair, pair.canvases[:1], as_pixels):
        pair.fed = as_pixels
    return _fault(pair, pair.canvases, pair.fed)


def _flat(boxes: Sequence[np.ndarray], pair: SideBySide) -> np.ndarray:
    """List the logarithms of the sides of each head's boxes, which respond to the input even where no score does."""
    sides = [(one[..., 2:] - one[..., :2]).clip(1, MAX_SIDE).ravel() for one in boxes]
    strides = [head.stride for head in pair.model.network.heads]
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

    as_pixels = replace(pair.own, normalize=PIXELS)
    if error(as_pixels) < error(pair.own) / 2:
        pair.fed = as_pixels


def compare_rows(pair: SideBySide, reader: DecodedRows, fault: str | None) -> Conclusion:
    """Compare every row's box and scores. `fault` is what the exact comparison found, for a file in fp32."""
    _choose_feeding(pair, reader)
    number_format = pair.feed.file.number_format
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
    if cause := _other_input(pair, reader):
        return Conclusion(Identity.OTHER, f"its boxes differ from the reference's. {cause}", values)
    if not differences.is_related:
        return Conclusion(
            Identity.OTHER, "its boxes and scores do not follow the reference's: it holds other weights.", values
        )
    if finding := differences.finding or fault:
        return Conclusion(Identity.OTHER, f"{finding}. Convert it again.", values)
    best = np.max([rows.scores.max((0, 1, 2)) for rows in expected], 0)
    labels = pair.model.spec.labels
    if unseen := [labels[place] for place in np.flatnonzero(best < _CLEARLY_ABOVE * least)]:
        detail = (
            f"its boxes follow the reference's, but {number_format} rounds the low scores of {some(unseen, 3)} away"
        )
        return Conclusion(Identity.NEEDS_IMAGES, detail, values)
    detail = f"each class follows the reference's, and its boxes do with a median IoU of {differences.box_iou:.2f}"
    return Conclusion(Identity.SAME, detail, values)


def _of_class(found: ScoredBoxes, class_id: int) -> ScoredBoxes:
    boxes, scores, class_ids = found
    chosen = class_ids == class_id
    return boxes[chosen], scores[chosen], class_ids[chosen]


def compare_final_boxes(pair: SideBySide, reader: FinalBoxes) -> Conclusion:
    """Compare the final boxes. They show only the classes that occur above the threshold."""
    spec = pair.model.spec
    if pair.feed.file.number_format is not NumberFormat.FP32:
        return Conclusion(Identity.NEEDS_IMAGES, "it puts out only final boxes, which quantization moves")

    def selected(outputs: Named) -> ScoredBoxes:
        return suppress_overlaps(reader(outputs, spec, spec.lowest_score), spec, Placement(0, 0, *spec.size))

    expected = [decode_heads([raw[0] for raw in pair.ours(canvas)], spec, spec.size) for canvas in pair.canvases]

    labels = spec.labels

    def unlike(steps: Preprocessing) -> np.ndarray:
        """Count, for each class, the boxes on either side that the other lacks."""
        counts = np.zeros(len(labels), int)
        for canvas, wanted in zip(pair.canvases, expected, strict=True):
            found = selected(pair.theirs(canvas, steps))
            for class_id in np.union1d(found[2], wanted[2]):
                counts[class_id] += unmatched_boxes(
                    _of_class(found, class_id), _of_class(wanted, class_id), [*spec.size] * 2
                )
        return counts

    shown = np.bincount(np.concatenate([found[2] for found in expected]), minlength=len(labels))
    allowed = _UNLIKE_SHARE * shown.sum()
    wrong = unlike(pair.fed)
    as_pixels = replace(pair.own, normalize=PIXELS)
    if wrong.sum() > allowed and (fewer := unlike(as_pixels)).sum() < allowed:
        pair.fed = as_pixels
        wrong = fewer
    values = {"boxes": float(shown.sum()), "boxes_differing": float(wrong.sum())}
    if wrong.sum() > allowed:
        detail = (
            f"{wrong.sum()} of its boxes and the reference's {shown.sum()} differ, so its weights or thresholds do."
        )
        return Conclusion(Identity.OTHER, detail, values)
    detail = f"it gives the reference's {shown.sum()} boxes"
    if unsettled := [labels[place] for place in np.flatnonzero(2 * wrong >= shown)]:
        return Conclusion(Identity.NEEDS_IMAGES, f"{detail}, but too few of them show {some(unsettled, 3)}", values)
    return Conclusion(Identity.SAME, detail, values)

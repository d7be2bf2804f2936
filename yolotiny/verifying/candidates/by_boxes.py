"""Hold a file to the reference by its best boxes: one that selects them, or any for a model without a network."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np

from yolotiny.arrays import evenly_spaced
from yolotiny.boxes import iou
from yolotiny.errors import some
from yolotiny.importing.layouts.tables import possible_tables
from yolotiny.predicting.decoding import final_boxes
from yolotiny.runtimes.choices import NumberFormat
from yolotiny.spec.agreement import ROUNDING, is_too_many, revealing_score
from yolotiny.spec.layout import ScoredBoxes, part_of
from yolotiny.spec.preprocessing import Preprocessing
from yolotiny.spec.spec import Spec
from yolotiny.spec.tables import TableLayout
from yolotiny.verifying.candidates.conclusion import Conclusion, Identity
from yolotiny.verifying.candidates.feeding import PIXELS, miscalibration
from yolotiny.verifying.candidates.side_by_side import SideBySide

_MOST_DETECTIONS = 1000
_IMAGES_FOR_LAYOUT = 4
_BEST_BOXES = 20
_RIVALS = 300
# Each class's best score in an image may be off by this share, or by this much.
_SCORE_SHARE = 0.01
_SCORE_STEP = 1e-5


def unusual_layout(table: TableLayout, spec: Spec) -> str | None:
    """Name a layout that a decoder for this model would misread: not a usual one, and not that of its own source."""

    def traits(one: TableLayout) -> tuple[object, ...]:
        return one.box_columns.form, one.box_columns.y_first, one.score_columns.form, one.score_columns.background

    if table.is_usual or (spec.source_layout and traits(table) == traits(spec.source_layout)):
        return None
    return f"it has the model's boxes, but in a layout that its decoder would misread: {table}. Convert it again."


def _best(found: ScoredBoxes, count: int) -> ScoredBoxes:
    return part_of(found, np.argsort(-found[1], kind="stable")[:count])


def nearest_table(pair: SideBySide) -> TableLayout | None:
    """Return the layout under which a file's best boxes are nearest to the reference's."""
    spec = pair.spec
    canvases = evenly_spaced(pair.canvases, _IMAGES_FOR_LAYOUT)
    runs = list(map(pair.theirs, canvases))
    wanted = [_best(spec.layout.read(pair.our_outputs(canvas), 0), _BEST_BOXES) for canvas in canvases]

    def nearness(table: TableLayout) -> float:
        total = 0.0
        for outputs, (boxes, scores, class_ids) in zip(runs, wanted, strict=True):
            found = _best(table.read(outputs, 0), _RIVALS)
            alike = np.minimum(scores[:, None], found[1]) / np.maximum(scores[:, None], found[1])
            likeness = iou(boxes[:, None], found[0]) * (1 + alike * (1 + (class_ids[:, None] == found[2])))
            total += float(np.nan_to_num(likeness).max(1, initial=0).sum())
        return total

    tables = list(possible_tables(runs, spec.size, len(spec.labels)))
    if spec.heads:
        # The rows of a model with heads are compared one by one, so only a selection is looked for.
        tables = [
            one
            for one in tables
            if one.score_columns.classes in (None, 1) and len(one.box_columns.of(runs[0])) <= _MOST_DETECTIONS
        ]
    best = max(tables, key=nearness, default=None)
    return best and replace(best, selected=bool(best.score_columns.class_ids or spec.heads))


def _unlike_by_class(
    pair: SideBySide, table: TableLayout, expected: Sequence[ScoredBoxes], scores: Sequence[float], steps: Preprocessing
) -> np.ndarray:
    """Count, for each class, the boxes on either side that the other lacks. Each image has its own threshold."""
    counts = np.zeros(len(pair.spec.labels), int)
    for canvas, wanted, score in zip(pair.canvases, expected, scores, strict=True):
        found = final_boxes(pair.theirs(canvas, steps), replace(_at(pair.spec, score), layout=table))
        for class_id in np.union1d(found[2], wanted[2]):
            ours, theirs = (part_of(one, one[2] == class_id) for one in (wanted, found))
            counts[class_id] += ROUNDING.unmatched(ours, theirs, pair.spec.size)
    return counts


def _at(spec: Spec, score: float) -> Spec:
    return spec if score >= spec.lowest_score else spec.with_thresholds(score, None, None)


def _other_classes(pair: SideBySide, table: TableLayout) -> list[int]:
    """Return the classes whose best score in some image differs, where both put out every row."""
    ours = cast(TableLayout, pair.spec.layout).score_columns
    differs = np.zeros(table.classes, bool)
    for canvas in pair.canvases:
        found, wanted = table.score_columns.of(pair.theirs(canvas)).max(0), ours.of(pair.our_outputs(canvas)).max(0)
        differs |= ~np.isclose(found, wanted, rtol=_SCORE_SHARE, atol=_SCORE_STEP)
    return np.flatnonzero(differs).tolist()


def compare_boxes(pair: SideBySide, table: TableLayout) -> Conclusion:
    """Compare the final boxes. Where a graph selects them, they show only the classes that pass its threshold."""
    spec = pair.spec
    labels = spec.labels
    if pair.number_format is not NumberFormat.FP32:
        if cause := unusual_layout(table, spec) or miscalibration(pair.session.stored_as, pair.fed, only_if_plain=True):
            return Conclusion(Identity.OTHER, cause)
        return Conclusion(
            Identity.NEEDS_IMAGES, f"only its final boxes can be compared, which {pair.number_format} moves"
        )
    ours = list(map(pair.our_outputs, pair.canvases))
    # A file that was made from a network may have the bundle's threshold built in.
    is_cut = spec.heads or table.built_in_score > spec.built_in_score
    scores = [spec.lowest_score if is_cut else revealing_score(spec.layout.read(one, 0)[1]) for one in ours]
    expected = [final_boxes(outputs, _at(spec, score)) for outputs, score in zip(ours, scores, strict=True)]
    shown = np.bincount(np.concatenate([found[2] for found in expected]), minlength=len(labels))
    unlike = partial(_unlike_by_class, pair, table, expected, scores)
    wrong = unlike(pair.fed)
    as_pixels = replace(pair.own, normalize=PIXELS)
    if (
        is_too_many(wrong.sum(), shown.sum())
        and shown.any()
        and not is_too_many((fewer := unlike(as_pixels)).sum(), shown.sum())
    ):
        pair.fed = as_pixels
        wrong = fewer
    values = {"boxes": float(shown.sum()), "boxes_differing": float(wrong.sum())}
    if is_too_many(wrong.sum(), shown.sum()):
        detail = (
            f"{wrong.sum()} of its boxes and the reference's {shown.sum()} differ, so its weights or thresholds do."
        )
        return Conclusion(Identity.OTHER, detail, values)
    if cause := unusual_layout(table, spec):
        return Conclusion(Identity.OTHER, cause, values)
    detail = f"it gives the reference's {shown.sum()} boxes"
    if not table.score_columns.class_ids and not spec.heads and not cast(TableLayout, spec.layout).selected:
        if others := [labels[place] for place in _other_classes(pair, table)]:
            return Conclusion(
                Identity.OTHER, f"{detail}, but other scores for {some(others, 3)}. Convert it again.", values
            )
    elif unsettled := [labels[place] for place in np.flatnonzero(2 * wrong >= shown)]:
        return Conclusion(Identity.NEEDS_IMAGES, f"{detail}, but too few of them show {some(unsettled, 3)}", values)
    return Conclusion(Identity.SAME, detail, values)

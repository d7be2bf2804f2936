"""Make up a network's outputs, so that post-processing can be tested exactly, and without the network."""

from dataclasses import replace
from typing import cast

import numpy as np

from yolotiny.images.loading import LoadedImage
from yolotiny.predicting.decoding import suppress_overlaps
from yolotiny.predicting.pipeline import Framing, RawResult, fit_image
from yolotiny.spec.agreement import BoxTolerance
from yolotiny.spec.heads.arrays import NUMPY
from yolotiny.spec.heads.cells import rows_of
from yolotiny.spec.heads.head import CLASSES, Head, RowValues
from yolotiny.spec.layout import Layout, Named, ScoredBoxes
from yolotiny.spec.raw_heads import HeadLayout, Heads
from yolotiny.spec.spec import Spec
from yolotiny.spec.split_heads import SplitLayout
from yolotiny.spec.tables import ULTRALYTICS_OUTPUT, TableLayout
from yolotiny.verifying.self_test.expectations import ExpectedBox, PostprocessingCase, SparseArray

# As a logit or as a score, this passes no threshold.
_NOTHING = -200.0
# No score that is decoded from that is higher.
_FAINT = 1e-4
# Its box, its score and its class.
_UNUSED_ROW = (0, 0, -1)
_EXACT = BoxTolerance(pixels=0.05, share_of_size=0, share_of_score=0.001)
# Wider than it is high, and of no usual size, so that a wrong padding or scale shows.
_IMAGE_SIZE = (523, 389)
_PAIRS = 6


def _plant_objects(real: np.ndarray, head: Head, random: np.random.RandomState) -> np.ndarray:
    """Return a raw output, [C, H, W], that is empty but for a few neighbouring rows in each slot.

    Their boxes are the model's own, so they overlap as NMS expects, and their scores are drawn at random.
    """
    output = np.full(real.shape, _NOTHING, np.float32)
    for rows, real_rows in zip(rows_of(output, head), rows_of(real, head), strict=True):
        confidence = head.confidence(NUMPY, RowValues(NUMPY, head, real_rows))[..., 0]
        line, column = np.unravel_index(confidence.argmax(), confidence.shape)
        neighbours = np.s_[line, max(column - 1, 0) : column + 2]
        planted = RowValues(NUMPY, head, rows[neighbours])
        for part in head.channels:
            if part in head.box_parts:
                planted[part][...] = RowValues(NUMPY, head, real_rows[neighbours])[part].clip(-9, 9)
            elif part != CLASSES:
                planted[part][...] = random.uniform(0, 4, planted[part].shape)
        # A sure class and a doubtful one, which the thresholds and `multilabel` decide on.
        doubtful, sure = random.choice(head.classes, 2, replace=head.classes == 1)
        planted[CLASSES][:, doubtful] = random.uniform(-7, 1, len(rows[neighbours]))
        planted[CLASSES][:, sure] = random.uniform(0, 5, len(rows[neighbours]))
    return output.round(3)


def _as_rows(found: ScoredBoxes, classes: int) -> Named:
    """Return outputs like those of a graph that decodes. Entries that share a box share a row."""
    boxes, rows = np.unique(found[0], axis=0, return_inverse=True)
    scores = np.full((len(boxes), classes), _NOTHING, np.float32)
    scores[rows.ravel(), found[2]] = found[1]
    return {"boxes": boxes[None], "scores": scores[None]}


def _as_one_table(rows: Named, layout: TableLayout) -> Named:
    boxes = rows["boxes"] @ np.linalg.inv(layout.box_columns.to_corners)
    return {ULTRALYTICS_OUTPUT: np.concatenate([boxes, rows["scores"]], 2).transpose(0, 2, 1)}


def _as_split_heads(planted: Heads, layout: SplitLayout, lowest_score: float) -> Named:
    outputs = layout.named(planted)
    for _, _, classes in layout.pairs:
        outputs[classes][outputs[classes] <= max(lowest_score / 2, _FAINT)] = _NOTHING
    return outputs


def _as_final_boxes(found: ScoredBoxes) -> Named:
    """Return outputs like those of a graph that ends in NMS, with one unused row."""
    columns = zip(found, _UNUSED_ROW, strict=True)
    boxes, scores, class_ids = (np.insert(column, len(column), unused, 0)[None] for column, unused in columns)
    return {"boxes": boxes, "scores": scores, "class_ids": class_ids, "counts": np.array([len(found[1])])}


def _made_up_boxes(spec: Spec, random: np.random.RandomState) -> ScoredBoxes:
    """Draw pairs of boxes that overlap, each with a sure class and a doubtful one."""
    corners = np.sort(random.uniform(0, 1, (_PAIRS, 2, 2)), 1).reshape(-1, 4) * (spec.size * 2)
    boxes = np.concatenate([corners, corners + 1]).round(2).astype(np.float32)
    sure = np.tile(random.randint(len(spec.labels), size=_PAIRS), 2)
    scores = np.concatenate([random.uniform(0, 0.5, len(boxes)), random.uniform(0.5, 1, len(boxes))])
    return np.tile(boxes, (2, 1)), scores.round(4), np.concatenate([(sure + 1) % len(spec.labels), sure])


def _outputs(spec: Spec, layout: Layout, real: Named, framing: Framing) -> Named:
    """Return made-up outputs in a file's `layout`. A model with heads has objects planted in its `real` ones."""
    random = np.random.RandomState(0)
    if heads := spec.heads:
        pairs = zip(heads.raw(real), heads.heads, strict=True)
        planted = [_plant_objects(raw[0], head.layer, random)[None] for raw, head in pairs]
        if isinstance(layout, HeadLayout):
            return layout.named(planted)
        if isinstance(layout, SplitLayout):
            return _as_split_heads(planted, layout, spec.lowest_score)
        found = heads.read(heads.named(planted), spec.lowest_score / 2, multilabel=spec.multilabel)
    else:
        found = _made_up_boxes(spec, random)
    table = cast(TableLayout, layout)
    if table.score_columns.class_ids:
        return _as_final_boxes(suppress_overlaps(found, spec, framing.placement))
    rows = _as_rows(found, len(spec.labels))
    return _as_one_table(rows, table) if table.box_columns.columns.output == ULTRALYTICS_OUTPUT else rows


def postprocessing_case(spec: Spec, layout: Layout, real: Named) -> PostprocessingCase:
    """Make up outputs in a file's layout, and return what the reference's post-processing makes of them."""
    _, framing = fit_image(LoadedImage.of(np.zeros((*_IMAGE_SIZE[::-1], 3), np.uint8)), spec.preprocessing)
    outputs = _outputs(spec, layout, real, framing)
    if "class_ids" in outputs:
        # Every runner's loader gives final boxes under these names, whatever the file's are.
        found = framing.on_image(TableLayout.final(len(spec.labels), 0).read(outputs, spec.lowest_score), spec)
    else:
        found = RawResult(outputs, framing).detections(replace(spec, layout=layout))
    sparse = {name: SparseArray.of(output, _NOTHING) for name, output in outputs.items()}
    return PostprocessingCase(*_IMAGE_SIZE, _EXACT, ExpectedBox.each_of(found), sparse)

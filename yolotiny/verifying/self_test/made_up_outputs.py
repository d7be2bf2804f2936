"""Make up a network's outputs, so that post-processing can be tested exactly, and without the network."""

from collections.abc import Sequence

import numpy as np

from yolotiny.exporting.targets.target import ExportRequest, Layout, Outputs
from yolotiny.images.loading import LoadedImage
from yolotiny.predicting.decoding import suppress_overlaps
from yolotiny.predicting.file_engine import ExportReader, boxes_of_heads
from yolotiny.predicting.pipeline import Framing, fit_image
from yolotiny.runtimes.edge import Named
from yolotiny.spec.heads.arrays import NUMPY
from yolotiny.spec.heads.cells import ScoredBoxes, rows_of
from yolotiny.spec.heads.head import CLASSES, Head, RowValues
from yolotiny.spec.spec import Spec
from yolotiny.verifying.self_test.expectations import BoxTolerance, ExpectedBox, PostprocessingCase, SparseArray

# As a logit or as a score, this passes no threshold.
_NOTHING = -200.0
# Its box, its score and its class.
_UNUSED_ROW = (0, 0, -1)
_EXACT = BoxTolerance(pixels=0.05, share_of_size=0, share_of_score=0.001)
# Wider than it is high, and of no usual size, so that a wrong padding or scale shows.
_IMAGE_SIZE = (523, 389)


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


def _as_final_boxes(found: ScoredBoxes) -> Named:
    """Return outputs like those of a graph that ends in NMS, with one unused row."""
    columns = zip(found, _UNUSED_ROW, strict=True)
    boxes, scores, class_ids = (np.insert(column, len(column), unused, 0)[None] for column, unused in columns)
    return {"boxes": boxes, "scores": scores, "class_ids": class_ids, "counts": np.array([len(found[1])])}


def _outputs(heads: Sequence[np.ndarray], spec: Spec, kind: Outputs, layout: Layout, framing: Framing) -> Named:
    if kind is Outputs.HEADS:
        laid_out = (head.transpose(1, 2, 0) if layout is Layout.NHWC else head for head in heads)
        return {name: head[None] for name, head in zip(spec.network.head_names, laid_out, strict=True)}
    found = boxes_of_heads(heads, spec, spec.lowest_score / 2)
    if kind is Outputs.DECODED:
        return _as_rows(found, spec.network.classes)
    return _as_final_boxes(suppress_overlaps(found, spec, framing.placement))


def postprocessing_case(request: ExportRequest, layout: Layout, real_heads: Sequence[np.ndarray]) -> PostprocessingCase:
    """Plant objects in every head and anchor, and return what the reference's post-processing makes of them."""
    spec = request.model.spec
    random = np.random.RandomState(0)
    pairs = zip(real_heads, spec.network.heads, strict=True)
    heads = [_plant_objects(real, head.layer, random) for real, head in pairs]
    _, framing = fit_image(LoadedImage.of(np.zeros((*_IMAGE_SIZE[::-1], 3), np.uint8)), spec.preprocessing)
    outputs = _outputs(heads, spec, request.outputs, layout, framing)
    found = ExportReader(request.outputs, layout)(outputs, spec, spec.lowest_score)
    if request.outputs is not Outputs.BOXES:
        found = suppress_overlaps(found, spec, framing.placement)
    sparse = {name: SparseArray.of(output, _NOTHING) for name, output in outputs.items()}
    return PostprocessingCase(*_IMAGE_SIZE, _EXACT, ExpectedBox.each_of(framing.on_image(found, spec)), sparse)

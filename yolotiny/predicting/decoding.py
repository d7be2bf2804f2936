"""From the likely rows of raw heads to detections: clipping, the rules for each class, and NMS."""

from collections.abc import Sequence

import numpy as np

from yolotiny.boxes import nms
from yolotiny.predicting.class_rules import ANY_CLASS, ClassRules
from yolotiny.predicting.detections import Detections
from yolotiny.spec.heads.cells import Cells, ScoredBoxes
from yolotiny.spec.preprocessing import Placement
from yolotiny.spec.spec import Spec


def suppress_overlaps(
    found: ScoredBoxes, spec: Spec, placement: Placement, rules: ClassRules = ANY_CLASS
) -> ScoredBoxes:
    """Apply the rules for each class, then NMS, then the limit on boxes. `placement` is where the image lies."""
    boxes, scores, class_ids = found
    if (floors := rules.floors_under(spec)) is not None:
        wanted = scores > floors[class_ids]
        boxes, scores, class_ids = boxes[wanted], scores[wanted], class_ids[wanted]
    if spec.clip_before_nms:
        boxes = placement.clipped(boxes)
    kept = nms(boxes, scores, spec.nms, class_ids=None if rules.agnostic else class_ids, limit=spec.max_boxes)
    return boxes[kept], scores[kept], class_ids[kept]


def decode_cells(
    cells: Sequence[Cells], spec: Spec, placement: Placement, rules: ClassRules = ANY_CLASS
) -> ScoredBoxes:
    """Turn each head's likely rows into final boxes on the canvas."""
    found = spec.network.decoder.boxes(cells, rules.lowest_score(spec), multilabel=spec.multilabel)
    return suppress_overlaps(found, spec, placement, rules)


def decode_heads(outputs: Sequence[np.ndarray], spec: Spec, size: tuple[int, int]) -> ScoredBoxes:
    """Turn the raw heads of an image that fills a canvas of this size into final boxes."""
    cells = spec.network.decoder.cells(outputs, spec.lowest_score)
    return decode_cells(cells, spec, Placement(0, 0, *size))


def labelled(found: ScoredBoxes, spec: Spec, width: int, height: int) -> Detections:
    """Return boxes in a source's pixels as its Detections."""
    boxes, scores, class_ids = found
    # A box that lies wholly in the letterbox padding has nothing left after clipping.
    seen = (boxes[:, 2:] > boxes[:, :2]).all(1)
    labels = np.array([spec.labels[class_id] for class_id in class_ids[seen].tolist()], str)
    return Detections(boxes[seen], scores[seen], class_ids[seen], labels, width, height)

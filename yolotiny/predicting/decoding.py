"""From the likely rows of raw heads to detections: clipping, the rules for each class, and NMS."""

from collections.abc import Sequence

import numpy as np

from yolotiny.boxes import nms
from yolotiny.model.heads.cells import Cells, ScoredBoxes
from yolotiny.model.preprocessing import Placement
from yolotiny.model.settings import Settings
from yolotiny.predicting.class_rules import ANY_CLASS, ClassRules
from yolotiny.predicting.detections import Detections


def suppress_overlaps(
    found: ScoredBoxes, settings: Settings, placement: Placement, rules: ClassRules = ANY_CLASS
) -> ScoredBoxes:
    """Apply the rules for each class, then NMS, then the limit on boxes. `placement` is where the image lies."""
    boxes, scores, class_ids = found
    if (floors := rules.floors_under(settings)) is not None:
        wanted = scores > floors[class_ids]
        boxes, scores, class_ids = boxes[wanted], scores[wanted], class_ids[wanted]
    if settings.clip_before_nms:
        boxes = placement.clipped(boxes)
    kept = nms(boxes, scores, settings.nms, class_ids=None if rules.agnostic else class_ids, limit=settings.max_boxes)
    return boxes[kept], scores[kept], class_ids[kept]


def decode_cells(
    cells: Sequence[Cells], settings: Settings, placement: Placement, rules: ClassRules = ANY_CLASS
) -> ScoredBoxes:
    """Turn each head's likely rows into final boxes on the canvas."""
    found = settings.network.decoder.boxes(cells, rules.lowest_score(settings), multilabel=settings.multilabel)
    return suppress_overlaps(found, settings, placement, rules)


def decode_heads(outputs: Sequence[np.ndarray], settings: Settings, size: tuple[int, int]) -> ScoredBoxes:
    """Turn the raw heads of an image that fills a canvas of this size into final boxes."""
    cells = settings.network.decoder.cells(outputs, settings.lowest_score)
    return decode_cells(cells, settings, Placement(0, 0, *size))


def labelled(found: ScoredBoxes, settings: Settings, width: int, height: int) -> Detections:
    """Return boxes in a source's pixels as its Detections."""
    boxes, scores, class_ids = found
    # A box that lies wholly in the letterbox padding has nothing left after clipping.
    seen = (boxes[:, 2:] > boxes[:, :2]).all(1)
    labels = np.array([settings.labels[class_id] for class_id in class_ids[seen].tolist()], str)
    return Detections(boxes[seen], scores[seen], class_ids[seen], labels, width, height)

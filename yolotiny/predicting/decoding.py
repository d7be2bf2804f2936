"""From scored boxes to detections: clipping, the rules for each class, and NMS."""

import numpy as np

from yolotiny.boxes import nms
from yolotiny.predicting.class_rules import ANY_CLASS, ClassRules
from yolotiny.predicting.detections import Detections
from yolotiny.spec.layout import Named, ScoredBoxes, part_of
from yolotiny.spec.preprocessing import Placement
from yolotiny.spec.spec import Spec


def suppress_overlaps(
    found: ScoredBoxes, spec: Spec, placement: Placement, rules: ClassRules = ANY_CLASS
) -> ScoredBoxes:
    """Apply the rules for each class, then NMS, then the limit on boxes. `placement` is where the image lies."""
    boxes, scores, class_ids = found
    if (floors := rules.floors_under(spec)) is not None:
        boxes, scores, class_ids = part_of(found, scores > floors[class_ids])
    if spec.clip_before_nms:
        boxes = placement.clipped(boxes)
    kept = nms(boxes, scores, spec.nms, class_ids=None if rules.agnostic else class_ids, limit=spec.max_boxes)
    return boxes[kept], scores[kept], class_ids[kept]


def final_boxes(outputs: Named, spec: Spec, size: tuple[int, int] | None = None) -> ScoredBoxes:
    """Turn the outputs for an image that fills a canvas of this size, or of the spec's, into final boxes."""
    found = spec.layout.read(outputs, spec.lowest_score, multilabel=spec.multilabel)
    return suppress_overlaps(found, spec, Placement(0, 0, *(size or spec.size)))


def labelled(found: ScoredBoxes, spec: Spec, width: int, height: int) -> Detections:
    """Return boxes in a source's pixels as its Detections."""
    boxes, scores, class_ids = found
    # A box that lies wholly in the letterbox padding has nothing left after clipping.
    seen = (boxes[:, 2:] > boxes[:, :2]).all(1)
    labels = np.array([spec.labels[class_id] for class_id in class_ids[seen].tolist()], str)
    return Detections(boxes[seen], scores[seen], class_ids[seen], labels, width, height)

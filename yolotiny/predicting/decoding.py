"""From scored boxes to detections: clipping, the rules for each class, and NMS."""

import numpy as np

from yolotiny.arrays import places_in_groups
from yolotiny.boxes import iou, nms
from yolotiny.predicting.class_rules import ANY_CLASS, ClassRules
from yolotiny.predicting.detections import Detections
from yolotiny.spec.box_rules import MATRIX_CANDIDATES, matrix_decay
from yolotiny.spec.layout import Named, ScoredBoxes, part_of
from yolotiny.spec.preprocessing import Placement
from yolotiny.spec.spec import NO_NMS, Spec
from yolotiny.spec.tables import TableLayout


def _decayed(found: ScoredBoxes, sigma: float, agnostic: bool) -> ScoredBoxes:
    """Return the best boxes with the scores that Matrix NMS leaves them."""
    boxes, scores, class_ids = part_of(found, np.argsort(-found[1], kind="stable")[:MATRIX_CANDIDATES])
    groups = np.zeros_like(class_ids) if agnostic else class_ids
    for group in np.unique(groups):
        rivals = boxes[groups == group]
        scores[groups == group] *= matrix_decay(iou(rivals[:, None], rivals), sigma)
    return boxes, scores, class_ids


def _best_of_each_class(found: ScoredBoxes, spec: Spec) -> np.ndarray:
    """Return the places of the boxes that NMS keeps, best first. A class's turn ends when it has reached the limit."""
    boxes, scores, class_ids = found
    by_class = np.argsort(class_ids, kind="stable")
    is_kept = np.zeros(len(scores), bool)
    for rows in np.split(by_class, np.flatnonzero(np.diff(class_ids[by_class])) + 1):
        is_kept[rows[nms(boxes[rows], scores[rows], spec.nms, limit=spec.max_boxes)]] = True
    best_first = np.argsort(-scores, kind="stable")
    return best_first[is_kept[best_first]]


def suppress_overlaps(
    found: ScoredBoxes, spec: Spec, placement: Placement, rules: ClassRules = ANY_CLASS
) -> ScoredBoxes:
    """Apply the rules for each class, then NMS, then the limit on boxes. `placement` is where the image lies."""
    rule = spec.rule
    agnostic = rules.agnostic or rule.agnostic
    if rule.background is not None:
        found = part_of(found, found[2] != rule.background)
    if (floors := rules.floors_under(spec)) is not None:
        found = part_of(found, found[1] > floors[found[2]])
    boxes, scores, class_ids = found
    if spec.clip_before_nms:
        boxes = placement.clipped(boxes)
    limit = None if spec.limits_each_class else spec.max_boxes
    if rule.matrix_sigma is None and spec.limits_each_class and not agnostic:
        kept = _best_of_each_class((boxes, scores, class_ids), spec)
    elif rule.matrix_sigma is None:
        kept = nms(boxes, scores, spec.nms, class_ids=None if agnostic else class_ids, limit=limit)
    elif isinstance(spec.layout, TableLayout) and spec.layout.selected:
        # The graph has lowered these scores already.
        kept = nms(boxes, scores, NO_NMS, limit=limit)
    else:
        boxes, scores, class_ids = _decayed((boxes, scores, class_ids), rule.matrix_sigma, agnostic)
        best_first = np.argsort(-scores, kind="stable")
        is_passing = scores > (spec.floors if floors is None else floors)[class_ids]
        kept = best_first[is_passing[best_first]][:limit]
    if spec.limits_each_class:
        kept = kept[places_in_groups(class_ids[kept]) < spec.max_boxes]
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

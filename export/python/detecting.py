"""From pixels to boxes. This is the part to port."""

from functools import lru_cache

import cv2
import numpy as np

from yolotiny.boxes import overlaps_any

from head import Arrays, Head
from settings import EXPORT, INPUT, RULE, place

MATRIX_CANDIDATES = 1000
INTERPOLATIONS = ["nearest", "linear", "cubic", "area", "lanczos"]  # In the order of OpenCV's codes.


def input_values():
    """Return what the model takes for each of the 256 values of each channel."""
    values = (np.arange(256, dtype=np.float32)[:, None] - np.float32(INPUT["mean"])) * np.float32(INPUT["scale"])
    if INPUT["quantization"]:
        levels = values / INPUT["quantization"]["scale"] + INPUT["quantization"]["zero_point"]
        values = np.rint(levels).clip(-128, 127)
    return values.astype(INPUT["type"])


INPUT_VALUES = input_values()


def prepare(image):
    """Return the input tensor for BGR pixels."""
    full, (left, top), size = place(image.shape[1], image.shape[0])
    resized = cv2.resize(image, size, interpolation=INTERPOLATIONS.index(INPUT["interpolation"]))
    canvas = np.full((full[1], full[0], 3), INPUT["padding"], np.uint8)
    canvas[top : top + size[1], left : left + size[0]] = resized
    if INPUT["channels"] == "rgb":
        canvas = cv2.cvtColor(canvas, cv2.COLOR_BGR2RGB)
    elif INPUT["channels"] == "grey":
        canvas = cv2.cvtColor(canvas, cv2.COLOR_BGR2GRAY)[:, :, None]
    if INPUT["type"] == "uint8":
        return canvas[None]
    planes = [cv2.LUT(plane, values.copy()) for plane, values in zip(cv2.split(canvas), INPUT_VALUES.T)]
    tensor = np.stack(planes, 0 if INPUT["layout"] == "NCHW" else 2)[None]
    return tensor if INPUT["batch"] == 1 else tensor.repeat(INPUT["batch"], 0)


def rows_of(output, per_cell):
    """View a head's output as [lines, columns, rows in a cell, values]."""
    grid = output[0].transpose(1, 2, 0) if INPUT["layout"] == "NCHW" else output[0]
    return grid.reshape(*grid.shape[:2], per_cell, -1)


@lru_cache(None)
def heads():
    """Return each head with its priors. A cell holds a row for each anchor, or just one."""
    return [(Head(facts), np.array(facts.get("anchors", [[1, 1]]))) for facts in EXPORT["outputs"]]


def decode(outputs, score=0):
    """Turn the heads into `boxes` [1, rows, 4] and `scores` [1, rows, classes], for the rows that can pass."""
    is_split = EXPORT["output_kind"] == "split"
    boxes = [np.zeros((0, 4), np.float32)]
    scores = [np.zeros((0, len(EXPORT["labels"])), np.float32)]
    for head, priors in heads():
        raw = rows_of(outputs[f"{head.name}_boxes" if is_split else head.name], len(priors))
        chances = rows_of(outputs[f"{head.name}_classes"], len(priors)) if is_split else None
        likely = chances.max(-1) > score if is_split else head.may_pass(head.parts(raw), score)
        line, column, slot = places = likely.nonzero()
        # For a small model, these few calls take as long as a good part of the network.
        if len(slot):
            row = head.parts(raw[places])
            scores.append(chances[places] if is_split else head.scores(Arrays(), row))
            boxes.append(head.boxes(Arrays(), row, np.array([column, line]).T, head.stride, priors[slot]))
    return {"boxes": np.concatenate(boxes)[None], "scores": np.concatenate(scores)[None]}


def from_one_table(outputs, score=0):
    """Do the same for Ultralytics' layout, whose one output has a centre, a size and the scores in each column."""
    table = outputs["output0"][0]
    rows = table[:, table[4:].max(0) > score].T
    centre = rows[:, :2] * EXPORT["box_unit"]
    half = rows[:, 2:4] * EXPORT["box_unit"] / 2
    return {"boxes": np.hstack([centre - half, centre + half])[None], "scores": rows[None, :, 4:]}


def overlaps(boxes, classes, one, others):
    """Return the IoU of the box at one place with those at others. It is 0 where their classes keep them apart."""
    sides = np.minimum(boxes[one, 2:], boxes[others, 2:]) - np.maximum(boxes[one, :2], boxes[others, :2])
    shared = sides.clip(0).prod(1)
    areas = (boxes[one, 2:] - boxes[one, :2]).prod() + (boxes[others, 2:] - boxes[others, :2]).prod(1)
    return shared / np.maximum(areas - shared, 1e-9) * (RULE["agnostic"] | (classes[others] == classes[one]))


def suppress(boxes, scores, classes):
    """Return the places of the boxes that NMS keeps, best first."""
    kept = []
    kept_boxes = {}
    for one in (-scores).argsort(kind="mergesort").tolist():
        if len(kept) == EXPORT["thresholds"]["max_boxes"]:
            break
        box = boxes[one].tolist()
        rivals = kept_boxes.setdefault(None if RULE["agnostic"] else classes.item(one), [])
        if not overlaps_any(box, rivals, EXPORT["thresholds"]["nms"]):
            kept.append(one)
            rivals.append(box)
    return kept


def decay(boxes, scores, classes):
    """Return the scores that Matrix NMS leaves: it lowers those of boxes that overlap a better one."""
    sigma = RULE["matrix_sigma"]
    ranked = np.argsort(-scores, kind="mergesort")[:MATRIX_CANDIDATES]
    lowered = np.zeros_like(scores)
    # A box that is itself covered by a better one counts for less against those below it.
    covered = np.zeros_like(scores)
    for rank, one in enumerate(ranked):
        better = ranked[:rank]
        ious = overlaps(boxes, classes, one, better)
        if sigma:
            factors = np.exp((covered[better] ** 2 - ious**2) * sigma)
        else:
            factors = (1 - ious) / np.maximum(1 - covered[better], 1e-9)
        lowered[one] = scores[one] * np.append(factors, 1).min()
        covered[one] = np.append(ious, 0).max()
    return lowered


def final_boxes(outputs, thresholds, low, high):
    """Return boxes in the input's pixels, their scores and their classes. The image lies between `low` and `high`."""
    if EXPORT["output_kind"] == "boxes":
        boxes, scores, classes = outputs["boxes"][0], outputs["scores"][0], outputs["class_ids"][0].astype(int)
        kept = (classes >= 0) & (scores > thresholds[classes])
        return boxes[kept], scores[kept], classes[kept]
    if EXPORT["output_kind"] == "ultralytics":
        outputs = from_one_table(outputs, float(thresholds.min()))
    elif EXPORT["output_kind"] != "decoded":
        outputs = decode(outputs, float(thresholds.min()))
    boxes, scores = outputs["boxes"][0], outputs["scores"][0]
    passing = scores > thresholds
    if not EXPORT["multilabel"] and len(thresholds) > 1:
        passing &= np.arange(scores.shape[1]) == scores.argmax(1)[:, None]
    rows, classes = np.nonzero(passing)
    boxes, scores = boxes[rows], scores[rows, classes]
    if EXPORT["clip_before_nms"]:
        boxes = boxes.clip(low, high)
    if RULE["matrix_sigma"] is None:
        kept = suppress(boxes, scores, classes)
    else:
        scores = decay(boxes, scores, classes)
        ranked = np.argsort(-scores, kind="mergesort")
        kept = ranked[(scores > thresholds[classes])[ranked]][: EXPORT["thresholds"]["max_boxes"]]
    return boxes[kept], scores[kept], classes[kept]


@lru_cache(64)
def thresholds_for(score):
    """Return the confidence threshold of each class. `score` replaces the stored ones."""
    stored = EXPORT["thresholds"].get("class_scores", EXPORT["thresholds"]["score"])
    thresholds = np.full(len(EXPORT["labels"]), stored if score is None else score, np.float32)
    if RULE["background"] is not None:
        thresholds[RULE["background"]] = np.inf
    return thresholds


def postprocess(outputs, width, height, score=None, source_size=None):
    """Return the detections in an image of this size, best first. `score` replaces the stored thresholds."""
    _, corner, size = place(width, height)
    corner, size, sides = np.array([corner * 2, size * 2, (source_size or (width, height)) * 2])
    boxes, scores, classes = final_boxes(outputs, thresholds_for(score), corner, corner + size)
    boxes = np.minimum(np.maximum((boxes - corner) * sides / size, 0), sides)
    return [
        {"label": EXPORT["labels"][class_id], "class_id": class_id, "score": confidence, "box": box}
        for box, confidence, class_id in zip(boxes.tolist(), scores.tolist(), classes.tolist())
        if box[2] > box[0] and box[3] > box[1]
    ]


def detect(model, image, score=None, source_size=None):
    """Return the detections in BGR pixels, or in a source of which those are a smaller copy."""
    return postprocess(model(prepare(image)), image.shape[1], image.shape[0], score, source_size)

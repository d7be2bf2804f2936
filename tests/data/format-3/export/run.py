"""Detect objects, and print a line of JSON for each picture: python run.py [--score X] PICTURE...

Every number that this needs is in export.json.
"""

import argparse
import json
import os
import sys
from pathlib import Path

import cv2
import numpy as np

HERE = Path(__file__).resolve().parent
EXPORT = json.loads((HERE / "export.json").read_bytes())
INPUT = EXPORT["input"]
INTERPOLATIONS = ["nearest", "linear", "cubic", "area", "lanczos"]  # In the order of OpenCV's codes.


def load_model():
    """Return a function from the input tensor to the outputs, by name."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    session = onnxruntime.InferenceSession((HERE / "model.onnx").read_bytes(), providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda tensor: dict(zip(names, session.run(names, {"image": tensor})))


def prepare(picture):
    """Return the input tensor, and the offset and the scale that took the picture onto it."""
    height, width = picture.shape[:2]
    full = np.array([INPUT["width"], INPUT["height"]])
    size = full
    if INPUT["resize"] == "letterbox":
        size = np.maximum(np.round(np.array([width, height]) * min(full / [width, height])), 1).astype(int)
    left, top = (full - size) // 2
    canvas = np.full((full[1], full[0], 3), INPUT["padding"], np.uint8)
    method = INTERPOLATIONS.index(INPUT["interpolation"])
    canvas[top : top + size[1], left : left + size[0]] = cv2.resize(picture, size.tolist(), interpolation=method)
    canvas = cv2.cvtColor(canvas, cv2.COLOR_BGR2RGB)
    tensor = (canvas - np.float32(INPUT["mean"])) * np.float32(INPUT["scale"])
    tensor = tensor.transpose(2, 0, 1)
    tensor = np.ascontiguousarray([tensor] * INPUT["batch"], INPUT["type"])
    return tensor, np.tile([left, top], 2), np.tile(size / [width, height], 2)


class Arrays:
    """The array operations that decoding uses. Each works along the last axis."""

    def columns(self, x, start, stop):
        return x[..., start:stop]

    def expectation(self, logits, values):
        groups = logits.reshape(*logits.shape[:-1], logits.shape[-1] // len(values), len(values))
        weights = np.exp(groups - groups.max(-1, keepdims=True))
        return weights @ np.array(values, np.float32) / weights.sum(-1)

    def join(self, parts):
        return np.concatenate(parts, -1)

    def sigmoid(self, x):
        return 1 / (1 + np.exp(np.minimum(-x, 80)))

    def sqrt(self, x):
        return np.sqrt(x)


class Head:
    """One of the outputs in export.json. `row` holds the parts that its `channels` name."""

    def __init__(self, facts):
        vars(self).update(facts)

    def boxes(self, ops, row, cell, stride, prior):
        """Return x1, y1, x2, y2: a point of the cell, less two distances and plus the other two."""
        distances = row['distances']
        if self.bins > 1:
            distances = ops.expectation(distances, [self.first_bin + step for step in range(self.bins)])
        point = cell + self.offset
        return ops.join([point - ops.columns(distances, 0, 2), point + ops.columns(distances, 2, 4)]) * stride

    def scores(self, ops, row):
        """Return each class's chance, or with an alignment the root of the two's product."""
        chances = ops.sigmoid(row['classes'])
        if self.aligned:
            return ops.sqrt(chances * ops.sigmoid(row['alignment']) + 1e-09)
        return chances


def decode(outputs):
    """Return every row's box [rows, 4] and class scores [rows, classes]."""
    boxes = []
    scores = []
    for facts in EXPORT["outputs"]:
        head = Head(facts)
        raw = outputs[head.name][0].transpose(1, 2, 0)
        # A cell holds a row for each anchor, or just one.
        priors = np.array(facts.get("anchors", [[1, 1]]))
        rows, columns = raw.shape[:2]
        raw = raw.reshape(rows, columns, len(priors), -1)
        row = {part: raw[..., start:stop] for part, (start, stop) in head.channels.items()}
        cell = np.stack(np.meshgrid(np.arange(columns), np.arange(rows)), 2)[:, :, None]
        boxes.append(head.boxes(Arrays(), row, cell, head.stride, priors).reshape(-1, 4))
        scores.append(head.scores(Arrays(), row).reshape(-1, head.classes))
    return np.concatenate(boxes), np.concatenate(scores)


def detections(outputs, least_score, low, high):
    """Return the final boxes in the input's pixels, their scores and their classes, best first.

    The picture lies between `low` and `high` on the input.
    """
    boxes, scores = decode(outputs)
    cells, classes = np.nonzero(scores > least_score)
    boxes, scores = boxes[cells], scores[cells, classes]
    if EXPORT["clip_before_nms"]:
        boxes = boxes.clip(low, high)
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)
    left = np.argsort(-scores, kind="stable")
    kept = []
    while len(left) and len(kept) < EXPORT["thresholds"]["max_boxes"]:
        best, left = left[0], left[1:]
        kept.append(best)
        sides = np.minimum(boxes[best, 2:], boxes[left, 2:]) - np.maximum(boxes[best, :2], boxes[left, :2])
        shared = sides.clip(0).prod(1)
        overlaps = shared > EXPORT["thresholds"]["nms"] * (areas[best] + areas[left] - shared)
        left = left[~overlaps | (classes[left] != classes[best])]
    return boxes[kept], scores[kept], classes[kept]


def detect(model, path, least_score):
    """Return one picture's result."""
    data = np.fromfile(path, np.uint8) if os.path.isfile(path) else []
    picture = cv2.imdecode(data, cv2.IMREAD_COLOR) if len(data) else None
    if picture is None:
        error = f"{path} is missing, or is not a picture."
        return {"source": path, "width": None, "height": None, "detections": [], "error": error}
    height, width = picture.shape[:2]
    tensor, offset, scale = prepare(picture)
    boxes, scores, classes = detections(model(tensor), least_score, offset, offset + scale * ([width, height] * 2))
    boxes = ((boxes - offset) / scale).clip(0, [width, height] * 2)
    found = [
        {"label": EXPORT["labels"][number], "class_id": number, "score": round(score, 5), "box": box.round(2).tolist()}
        for box, score, number in zip(boxes, scores.tolist(), classes.tolist())
        if box[2] > box[0] and box[3] > box[1]
    ]
    return {"source": path, "width": width, "height": height, "detections": found}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pictures", nargs="+")
    parser.add_argument("--score", type=float, default=EXPORT["thresholds"]["score"])
    arguments = parser.parse_args()
    model = load_model()
    status = 0
    for path in arguments.pictures:
        result = detect(model, path, arguments.score)
        print(json.dumps(result), flush=True)
        status = 2 if "error" in result else status
    sys.exit(status)

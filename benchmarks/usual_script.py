"""The usual script for yolov3-tiny, standing alone so that its start can be timed: usual_script.py MODEL IMAGE..."""

import sys

import cv2
import numpy as np
import onnxruntime

SIZE = 416
ANCHORS = ([[81, 82], [135, 169], [344, 319]], [[23, 27], [37, 58], [81, 82]])

session = onnxruntime.InferenceSession(sys.argv[1])
for path in sys.argv[2:]:
    blob = cv2.dnn.blobFromImage(cv2.imread(path), 1 / 255, (SIZE, SIZE), swapRB=True)
    boxes, scores = [], []
    for output, anchors in zip(session.run(None, {session.get_inputs()[0].name: blob}), ANCHORS, strict=True):
        side = output.shape[-1]
        cells = output.reshape(3, -1, side, side).transpose(0, 2, 3, 1)
        chances = 1 / (1 + np.exp(-cells))
        centres = (chances[..., :2] + np.stack(np.meshgrid(range(side), range(side)), -1)) * SIZE / side
        sizes = np.exp(cells[..., 2:4]) * np.float32(anchors)[:, None, None]
        boxes.append(np.concatenate([centres - sizes / 2, sizes], -1).reshape(-1, 4))
        scores.append((chances[..., 4:5] * chances[..., 5:]).reshape(3 * side * side, -1))
    boxes, scores = np.concatenate(boxes), np.concatenate(scores)
    rows, classes = np.nonzero(scores > 0.25)
    kept = cv2.dnn.NMSBoxesBatched(boxes[rows].tolist(), scores[rows, classes].tolist(), classes.tolist(), 0.25, 0.45)
    print([(boxes[rows[one]].tolist(), classes[one].item()) for one in kept], flush=True)

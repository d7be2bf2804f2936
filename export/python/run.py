"""Detect objects, and print a line of JSON for each image: python run.py [--score X] IMAGE...

`python run.py --check` tests this device against the reference's answers in check/.
Every number that this needs is in export.json. It runs on Python 3.6 and later.
"""

import argparse
import contextlib
import json
import os
import sys
import time
import zlib
from pathlib import Path

import cv2
import numpy as np

from head import Arrays, Head
from runtime import load_model

HERE = Path(__file__).resolve().parent
EXPORT = json.loads((HERE / "export.json").read_bytes())
INPUT = EXPORT["input"]
RULE = EXPORT["box_rule"]
MATRIX_CANDIDATES = 1000
INTERPOLATIONS = ["nearest", "linear", "cubic", "area", "lanczos"]  # In the order of OpenCV's codes.


def read_image(path):
    """Return a file's upright BGR pixels."""
    data = np.fromfile(str(path), np.uint8) if os.path.isfile(path) else []
    image = cv2.imdecode(data, cv2.IMREAD_COLOR) if len(data) else None
    if image is None:
        raise OSError(f"{path} is missing, or is not an image.")
    return image


def place(width, height):
    """Return where an image of this size lies on the input: its left and top, and its width and height there."""
    full = np.array([INPUT["width"], INPUT["height"]])
    size = full
    if INPUT["resize"] != "stretch":
        size = np.maximum(np.round(np.array([width, height]) * min(full / [width, height])), 1).astype(int)
    corner = np.array([0, 0]) if INPUT["resize"] == "top-left" else (full - size) // 2
    return corner, size


def prepare(image):
    """Return the input tensor for BGR pixels."""
    (left, top), size = place(image.shape[1], image.shape[0])
    resized = cv2.resize(image, tuple(size.tolist()), interpolation=INTERPOLATIONS.index(INPUT["interpolation"]))
    canvas = np.full((INPUT["height"], INPUT["width"], 3), INPUT["padding"], np.uint8)
    canvas[top : top + size[1], left : left + size[0]] = resized
    if INPUT["channels"] == "rgb":
        canvas = cv2.cvtColor(canvas, cv2.COLOR_BGR2RGB)
    elif INPUT["channels"] == "grey":
        canvas = cv2.cvtColor(canvas, cv2.COLOR_BGR2GRAY)[:, :, None]
    tensor = (canvas - np.float32(INPUT["mean"])) * np.float32(INPUT["scale"])
    if INPUT["quantization"]:
        levels = tensor / INPUT["quantization"]["scale"] + INPUT["quantization"]["zero_point"]
        tensor = np.rint(levels).clip(-128, 127)
    if INPUT["layout"] == "NCHW":
        tensor = tensor.transpose(2, 0, 1)
    return np.ascontiguousarray([tensor] * INPUT["batch"], INPUT["type"])


def decode(outputs):
    """Turn the raw heads into every row's `boxes` [1, rows, 4] and class `scores` [1, rows, classes]."""
    boxes = []
    scores = []
    for facts in EXPORT["outputs"]:
        head = Head(facts)
        raw = outputs[head.name][0]
        if INPUT["layout"] == "NCHW":
            raw = raw.transpose(1, 2, 0)
        # A cell holds a row for each anchor, or just one.
        priors = np.array(facts.get("anchors", [[1, 1]]))
        rows, columns = raw.shape[:2]
        raw = raw.reshape(rows, columns, len(priors), -1)
        row = {part: raw[..., start:stop] for part, (start, stop) in head.channels.items()}
        cell = np.stack(np.meshgrid(np.arange(columns), np.arange(rows)), 2)[:, :, None]
        boxes.append(head.boxes(Arrays(), row, cell, head.stride, priors).reshape(-1, 4))
        scores.append(head.scores(Arrays(), row).reshape(-1, head.classes))
    return {"boxes": np.concatenate(boxes)[None], "scores": np.concatenate(scores)[None]}


def overlaps(boxes, classes, one, others):
    """Return the IoU of the box at one place with those at others. It is 0 where their classes keep them apart."""
    sides = np.minimum(boxes[one, 2:], boxes[others, 2:]) - np.maximum(boxes[one, :2], boxes[others, :2])
    shared = sides.clip(0).prod(1)
    areas = (boxes[one, 2:] - boxes[one, :2]).prod() + (boxes[others, 2:] - boxes[others, :2]).prod(1)
    return shared / np.maximum(areas - shared, 1e-9) * (RULE["agnostic"] | (classes[others] == classes[one]))


def suppress(boxes, scores, classes):
    """Return the places of the boxes that NMS keeps, best first."""
    left = np.argsort(-scores, kind="mergesort")
    kept = []
    while len(left) and len(kept) < EXPORT["thresholds"]["max_boxes"]:
        best, left = left[0], left[1:]
        kept.append(best)
        left = left[overlaps(boxes, classes, best, left) <= EXPORT["thresholds"]["nms"]]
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
    if EXPORT["output_kind"] == "heads":
        outputs = decode(outputs)
    boxes, scores = outputs["boxes"][0], outputs["scores"][0]
    passing = scores > thresholds
    if not EXPORT["multilabel"]:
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


def postprocess(outputs, width, height, score=None):
    """Return the detections in an image of this size, best first. `score` replaces the stored thresholds."""
    stored = EXPORT["thresholds"].get("class_scores", EXPORT["thresholds"]["score"])
    thresholds = np.full(len(EXPORT["labels"]), stored if score is None else score, np.float32)
    if RULE["background"] is not None:
        thresholds[RULE["background"]] = np.inf
    corner, size = (np.tile(pair, 2) for pair in place(width, height))
    sides = [width, height] * 2
    boxes, scores, classes = final_boxes(outputs, thresholds, corner, corner + size)
    boxes = ((boxes - corner) * sides / size).clip(0, sides)
    return [
        {"label": EXPORT["labels"][class_id], "class_id": class_id, "score": confidence, "box": box}
        for box, confidence, class_id in zip(boxes.tolist(), scores.tolist(), classes.tolist())
        if box[2] > box[0] and box[3] > box[1]
    ]


def detect(model, image, score=None):
    """Return the detections in BGR pixels."""
    return postprocess(model(prepare(image)), image.shape[1], image.shape[0], score)


def result_line(model, path, score):
    """Return what is printed for one file."""
    try:
        image = read_image(path)
    except OSError as error:
        return {"source": path, "width": None, "height": None, "detections": [], "error": str(error)}
    found = [
        {**one, "score": round(one["score"], 5), "box": [round(side, 2) for side in one["box"]]}
        for one in detect(model, image, score)
    ]
    return {"source": path, "width": image.shape[1], "height": image.shape[0], "detections": found}


# The self-test. Each stage is tested alone, so that a failure names the one at fault.


def require_close(array, expected, subject, advice):
    """Compare every `step`th value of an array with the reference's, by their root mean square difference."""
    if list(array.shape) != expected["shape"]:
        raise ValueError(f"{subject} has shape {list(array.shape)}, not {expected['shape']}. {advice}")
    error = np.sqrt(np.mean((array.ravel()[:: expected["step"]].astype(float) - expected["values"]) ** 2))
    if not error <= expected["tolerance"]:
        raise ValueError(f"{subject} is off by {error:.3g}, where {expected['tolerance']:.3g} is allowed. {advice}")


def count_missing(wanted, found, tolerance):
    """Count the wanted detections that have no like one among those found."""

    def is_like(one, other):
        x1, y1, x2, y2 = one["box"]
        reach = tolerance["pixels"] + tolerance["share_of_size"] * max(x2 - x1, y2 - y1)
        return (
            one["class_id"] == other["class_id"]
            and abs(one["score"] - other["score"]) <= tolerance["share_of_score"] * one["score"]
            and np.abs(np.subtract(one["box"], other["box"])).max() <= reach
        )

    return sum(not any(is_like(one, other) for other in found) for one in wanted)


def check_decoding(expected):
    for case in expected["images"]:
        rgb = read_image(HERE / case["file"])[:, :, ::-1]
        require_close(rgb, case["pixels"], case["file"], "Look at the file, the colour order and the EXIF orientation.")


def check_preprocessing(expected):
    advice = "Look at the channel order, the resize, the padding, the mean and the scale."
    for case in expected["images"]:
        require_close(prepare(read_image(HERE / case["file"])), case["input"], f"the input for {case['file']}", advice)


def check_labels(expected):
    advice = "has other labels than the export had, or another order. Copy it again."
    if EXPORT["labels"] != expected["labels"]:
        raise ValueError(f"export.json {advice}")
    listed = HERE / "labels.txt"
    wanted = " ".join(expected["labels"]).encode(errors="backslashreplace").decode()
    if listed.exists() and listed.read_bytes().decode("utf-8-sig").split() != wanted.split():
        raise ValueError(f"labels.txt {advice}")


def check_postprocessing(expected):
    check_labels(expected)
    case = expected["postprocessing"]
    outputs = {}
    for name, given in case["outputs"].items():
        outputs[name] = np.full(given["shape"], given["fill"], np.float32)
        outputs[name].flat[given["places"]] = given["values"]
    found = postprocess(outputs, case["width"], case["height"])
    missing = count_missing(case["detections"], found, case["tolerance"])
    if missing or len(found) != len(case["detections"]):
        raise ValueError(
            f"given outputs that hold {len(case['detections'])} boxes, it finds {len(found)} and misses {missing}. "
            "Look at the anchors, the thresholds, NMS, and the way back to the image's pixels."
        )


def check_network(model, expected):
    outputs = model(np.load(str(HERE / "sample.npy")))
    advice = "The weights are damaged, or the runtime uses another number format."
    for name, values in expected["outputs"].items():
        require_close(outputs[name], values, f"{name} for sample.npy", advice)
    for name, checksum in expected["crc32"].items():
        if (HERE / name).exists() and zlib.crc32((HERE / name).read_bytes()) != checksum:
            raise ValueError(f"{name} has changed since the export. Copy it again, or take it out of `crc32`.")
    wanted = sum(len(case["detections"]) for case in expected["images"])
    missing = 0
    for case in expected["images"]:
        found = detect(model, read_image(HERE / case["file"]), case["score"])
        missing += count_missing(case["detections"], found, expected["tolerance"])
    if missing > expected["share_missing"] * wanted:
        raise ValueError(f"{missing} of the {wanted} boxes in the images are not found. {advice}")
    if not wanted:
        return "every stage is right, but boxes from images were skipped: the model finds none in these"
    return f"every stage is right, and {wanted - missing} of the reference's {wanted} boxes are found"


def milliseconds_per_image(model, expected):
    start = time.perf_counter()
    for case in expected["images"]:
        detect(model, read_image(HERE / case["file"]))
    return 1000 * (time.perf_counter() - start) / len(expected["images"])


def self_test():
    """Print the verdict and the time per image, and return the exit status."""
    stage = "reading check/expected.json"
    try:
        expected = json.loads((HERE / "check" / "expected.json").read_bytes())
        stage = "the network"
        model = load_model(HERE, EXPORT)
        stage = "decoding the image"
        check_decoding(expected)
        stage = "preprocessing"
        check_preprocessing(expected)
        stage = "post-processing"
        check_postprocessing(expected)
        stage = "the network"
        print(f"pass: {check_network(model, expected)}")
        status = 0
    except Exception as error:  # Each runtime has error types of its own.
        print(f"fail in {stage}: {error}")
        status = 1
    # After some failures there is nothing to time.
    with contextlib.suppress(Exception):
        print(f"{milliseconds_per_image(model, expected):.1f} ms per image, from file to boxes")
    return status


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", nargs="*")
    parser.add_argument("--score", type=float, help="One confidence threshold, in place of those in export.json.")
    parser.add_argument("--check", action="store_true", help="Test this device. The exit status is 0 or 1.")
    arguments = parser.parse_args()
    if arguments.check == bool(arguments.images):
        parser.error("give either images or --check")
    if arguments.check:
        return self_test()
    try:
        model = load_model(HERE, EXPORT)
    except Exception as error:  # Each runtime has error types of its own.
        print(f"error: the model cannot be loaded: {error}. See README.md for what it needs.", file=sys.stderr)
        return 2
    status = 0
    for path in arguments.images:
        line = result_line(model, path, arguments.score)
        print(json.dumps(line), flush=True)
        status = 2 if "error" in line else status
    return status


if __name__ == "__main__":
    sys.exit(main())

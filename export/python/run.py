"""Detect objects, and print a line of JSON for each image: python run.py [--score X] IMAGE...

`python run.py --check` tests this device against the reference's answers in check/.
Every number that this needs is in export.json. It runs on Python 3.6 and later.
"""

import argparse
import contextlib
import json
import os
import struct
import sys
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np

from head import Arrays, Head
from runtime import load_model
from shared import overlaps_any, reduction

HERE = Path(__file__).resolve().parent
EXPORT = json.loads((HERE / "export.json").read_bytes())
INPUT = EXPORT["input"]
RULE = EXPORT["box_rule"]
FULL_SIZE = INPUT["width"], INPUT["height"]
MATRIX_CANDIDATES = 1000
TIMED_SECONDS = 2
JPEG_FRAMES = (0xC0, 0xC1, 0xC2)  # The markers before a JPEG's size.
REDUCED = {1: cv2.IMREAD_COLOR, **{factor: getattr(cv2, f"IMREAD_REDUCED_COLOR_{factor}") for factor in (2, 4, 8)}}
INTERPOLATIONS = ["nearest", "linear", "cubic", "area", "lanczos"]  # In the order of OpenCV's codes.


def read_bytes(path):
    return Path(path).read_bytes() if os.path.isfile(path) else b""


def decode_image(data, path, flags=cv2.IMREAD_COLOR):
    image = cv2.imdecode(np.frombuffer(data, np.uint8), flags) if data else None
    if image is None:
        raise OSError(f"{path} is missing, or is not an image.")
    return image


def read_image(path):
    """Return a file's upright BGR pixels."""
    return decode_image(read_bytes(path), path)


def jpeg_size(data):
    """Return the width and the height at which a JPEG is stored, or None for any other file."""
    at = 2
    while data.startswith(b"\xff\xd8") and at + 9 < len(data) and data[at] == 0xFF:
        marker, length, _, height, width = struct.unpack_from(">BHBHH", data, at + 1)
        if marker in JPEG_FRAMES and width and height:
            return width, height
        at += 2 + length
    return None


def read_reduced(path):
    """Return a file's pixels, and its width and height. If the export says so, a large JPEG gives fewer pixels."""
    data = read_bytes(path)
    size = jpeg_size(data) if INPUT.get("reduced") else None
    if size is None:
        image = decode_image(data, path)
        return image, image.shape[1::-1]
    factor = reduction(*size, scaled_size)
    image = decode_image(data, path, REDUCED[factor])
    if (image.shape[1] - image.shape[0]) * (size[0] - size[1]) < 0:
        # Its EXIF orientation has turned it, and so it may need another factor.
        size = size[::-1]
        if reduction(*size, scaled_size) != factor:
            image = decode_image(data, path, REDUCED[reduction(*size, scaled_size)])
    return image, size


def scaled_size(width, height):
    """Return the size that an image has on the input."""
    if INPUT["resize"] == "stretch":
        return FULL_SIZE
    scale = min(FULL_SIZE[0] / width, FULL_SIZE[1] / height)
    return max(1, round(width * scale)), max(1, round(height * scale))


def place(width, height):
    """Return for an image of this size the input's size, and the image's left and top, and its size there."""
    size = scaled_size(width, height)
    full = next((one for one in INPUT.get("canvases", ()) if one[0] >= size[0] and one[1] >= size[1]), FULL_SIZE)
    corner = (0, 0) if INPUT["resize"] == "top-left" else ((full[0] - size[0]) // 2, (full[1] - size[1]) // 2)
    return full, corner, size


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


def decode(outputs, score=0):
    """Turn the raw heads into `boxes` [1, rows, 4] and `scores` [1, rows, classes], for the rows that can pass."""
    boxes = []
    scores = []
    for facts in EXPORT["outputs"]:
        head = Head(facts)
        raw = outputs[head.name][0]
        if INPUT["layout"] == "NCHW":
            raw = raw.transpose(1, 2, 0)
        # A cell holds a row for each anchor, or just one.
        priors = np.array(facts.get("anchors", [[1, 1]]))
        raw = raw.reshape(*raw.shape[:2], len(priors), -1)
        line, column, slot = np.nonzero(head.may_pass(head.parts(raw), score))
        row = head.parts(raw[line, column, slot])
        boxes.append(head.boxes(Arrays(), row, np.stack([column, line], 1), head.stride, priors[slot]))
        scores.append(head.scores(Arrays(), row))
    return {"boxes": np.concatenate(boxes)[None], "scores": np.concatenate(scores)[None]}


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
    for one in np.argsort(-scores, kind="mergesort").tolist():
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
    if EXPORT["output_kind"] == "heads":
        outputs = decode(outputs, float(thresholds.min()))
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


def postprocess(outputs, width, height, score=None, source_size=None):
    """Return the detections in an image of this size, best first. `score` replaces the stored thresholds."""
    stored = EXPORT["thresholds"].get("class_scores", EXPORT["thresholds"]["score"])
    thresholds = np.full(len(EXPORT["labels"]), stored if score is None else score, np.float32)
    if RULE["background"] is not None:
        thresholds[RULE["background"]] = np.inf
    corner, size = (np.array(pair * 2) for pair in place(width, height)[1:])
    sides = np.array((source_size or (width, height)) * 2)
    boxes, scores, classes = final_boxes(outputs, thresholds, corner, corner + size)
    boxes = ((boxes - corner) * sides / size).clip(0, sides)
    return [
        {"label": EXPORT["labels"][class_id], "class_id": class_id, "score": confidence, "box": box}
        for box, confidence, class_id in zip(boxes.tolist(), scores.tolist(), classes.tolist())
        if box[2] > box[0] and box[3] > box[1]
    ]


def detect(model, image, score=None, source_size=None):
    """Return the detections in BGR pixels, or in a source of which those are a smaller copy."""
    return postprocess(model(prepare(image)), image.shape[1], image.shape[0], score, source_size)


def result_line(model, path, score):
    """Return what is printed for one file."""
    try:
        image, (width, height) = read_reduced(path)
    except OSError as error:
        return {"source": path, "width": None, "height": None, "detections": [], "error": str(error)}
    found = [
        {**one, "score": round(one["score"], 5), "box": [round(side, 2) for side in one["box"]]}
        for one in detect(model, image, score, (width, height))
    ]
    return {"source": path, "width": width, "height": height, "detections": found}


def result_lines(model, paths, score, streams):
    """Yield each file's line in order. Each thread takes an image all the way, so reading overlaps the network."""
    with ThreadPoolExecutor(streams + (streams > 1)) as pool:
        yield from pool.map(lambda path: result_line(model, path, score), paths)


def images_per_second(model, paths, streams):
    """Time the files from reading to boxes: the best of a few rounds, after one that warms up."""
    rates = []
    first = time.perf_counter()
    while len(rates) < 2 or time.perf_counter() < first + TIMED_SECONDS:
        start = time.perf_counter()
        for line in result_lines(model, paths, None, streams):
            if "error" in line:
                raise OSError(line["error"])
        rates.append(len(paths) / (time.perf_counter() - start))
    return max(rates[1:])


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


def self_test(threads=0, device="CPU"):
    """Print the verdict and the time per image, and return the exit status."""
    stage = "reading check/expected.json"
    try:
        expected = json.loads((HERE / "check" / "expected.json").read_bytes())
        stage = "the network"
        model = load_model(HERE, EXPORT, threads, 1, device)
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


def parse_arguments():
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", nargs="*")
    parser.add_argument("--score", type=float, help="One confidence threshold, in place of those in export.json.")
    parser.add_argument("--threads", type=int, default=cores, help="How many cores to use; by default, all.")
    parser.add_argument("--device", default="CPU", help="As the runtime names it: GPU in OpenVINO, CUDA in ONNX's.")
    parser.add_argument("--time", action="store_true", help="Print the images per second, and not the detections.")
    parser.add_argument("--check", action="store_true", help="Test this device. The exit status is 0 or 1.")
    arguments = parser.parse_args()
    if arguments.check == bool(arguments.images):
        parser.error("give either images or --check")
    if arguments.threads < 1:
        parser.error("--threads must be 1 or more")
    return arguments


def main():
    arguments = parse_arguments()
    if arguments.check:
        return self_test(arguments.threads, arguments.device)
    # Images side by side, each on a core of its own, go faster than one after the other on all.
    streams = min(arguments.threads, len(arguments.images))
    cv2.setNumThreads(1)
    try:
        model = load_model(HERE, EXPORT, arguments.threads, streams, arguments.device)
        if arguments.time:
            print(f"{images_per_second(model, arguments.images, streams):.4g} images per second")
            return 0
    except Exception as error:  # Each runtime has error types of its own.
        failed = "timed" if arguments.time else "loaded"
        print(f"error: the model cannot be {failed}: {error}. See README.md for what it needs.", file=sys.stderr)
        return 2
    status = 0
    with contextlib.closing(result_lines(model, arguments.images, arguments.score, streams)) as lines:
        for line in lines:
            print(json.dumps(line), flush=True)
            status = 2 if "error" in line else status
    return status


if __name__ == "__main__":
    sys.exit(main())

"""The self-test. Each stage is tested alone, so that a failure names the one at fault."""

import contextlib
import json
import time
import zlib

import numpy as np

from detecting import detect, postprocess, prepare
from images import read_image
from runtime import load_model
from settings import EXPORT, HERE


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

"""The models that each runner and platform is tried with, and what all of them are held to."""

import json
import subprocess
from functools import partial

import numpy as np
import pytest

import yolotiny
from tests.gpu.kit import split_images
from tests.helpers import (
    DATA,
    EVERYTHING,
    IMAGES,
    INT8,
    MOBILENET,
    NEWER_LAYERS,
    PICODET,
    PPYOLOE,
    REAL,
    needs_real_data,
)
from tests.importing.nms_rules import RULES, export_with

COCO_NAMES = {"labels": REAL / "darknet/coco.names"}
ONE_CLASS = EVERYTHING.replace("classes=2", "classes=1").replace("=14", "=12").replace("=7", "=6")
MARKUP = "<img src=x onerror=document.title='run'>"
# What `freeze` takes. A string with a line break is a cfg, to be given seeded weights. A function writes its own.
OWN = {
    "shapes": ("demo", {}),
    "picodet": (PICODET / "export", {}),
    "ppyoloe": (PPYOLOE / "export", {}),
    "mobilenet": (MOBILENET / "export", {}),
    "centre-size": (DATA / "format-3/centre-size", {}),
    "grey": (EVERYTHING, {}),
    "squared-sizes": (NEWER_LAYERS, {"channels": "bgr"}),
    "class-scores": ("demo", {"resize": "letterbox", "class_score": {"circle": 0.9}}),
    "across-classes": ("demo", {"agnostic": True, "background": "square", "score": 0.01}),
    "linear-matrix": (partial(export_with, RULES["linear matrix"]), {"score": 0.05}),
    "gaussian-matrix": (partial(export_with, RULES["gaussian matrix"]), {"score": 0.05}),
    "one-class": (ONE_CLASS, {"formula": "yolov7"}),
    "odd-labels": ("demo", {"labels": [MARKUP, '猫 "cat" \\', "triangle"]}),
}
PUBLISHED = {
    "bccd": (REAL / "bccd/yolo-v3-tiny", {"labels": REAL / "bccd/labels.txt"}),
    "ppyolo-tiny": (REAL / "paddledetection/ppyolo-tiny/export", {}),
    "yolov8n": (REAL / "onnx/yolov8n.onnx", {}),
    "yolox-nano": (REAL / "onnx/yolox-nano.onnx", COCO_NAMES),
    "nanodet": (REAL / "onnx/nanodet-m.onnx", COCO_NAMES),
}
# These go only to the targets that take a graph as it is.
WITHOUT_NETWORK = {
    "rows": (DATA / "format-4/without-network", {}),
    "deimv2": (REAL / "onnx/deimv2-atto.onnx", COCO_NAMES),
    "ultraface": (REAL / "onnx/ultraface-rfb.onnx", {"mean": 127, "std": 128}),
    "wholebody": (REAL / "onnx/yolov9-wholebody.onnx", {}),
}
SOURCES = OWN | PUBLISHED | WITHOUT_NETWORK | {"yolov8n-bccd": (REAL / "onnx/yolov8n-bccd.onnx", {})}


def named(*names):
    return [pytest.param(name, marks=[] if name in (*OWN, "rows") else [needs_real_data]) for name in names]


EVERY_MODEL = named(*OWN, *PUBLISHED)
GRAPH_MODELS = named(*WITHOUT_NETWORK)
MAIN_MODELS = named("shapes", "bccd", "ppyolo-tiny", "picodet", "yolov8n")
OTHER_ENDS = [
    {"outputs": "decoded"},
    {"outputs": "boxes", "batch": 2},
    {"outputs": "split"},
    {"outputs": "ultralytics"},
    {"precision": "fp16"},
    INT8,
]


def run(*command, timeout=1200, **options):
    return subprocess.run(
        list(map(str, command)), capture_output=True, encoding="utf-8", input="", timeout=timeout, **options
    )


def succeeded(child):
    assert child.returncode == 0, child.stdout[-3000:] + child.stderr[-3000:]
    return child


def lines_of(child):
    return [json.loads(line) for line in child.stdout.splitlines() if line.startswith("{")]


def assert_same_boxes(lines, bundle, images=IMAGES, score=0.5, score_gap=0.03, pixels=1.5):
    """Each box that either side is sure of, the other has too. The lines must reach well below `score`."""
    predictor = yolotiny.Predictor(bundle, "opencv", "cpu")
    compared = 0
    for line, image in zip(lines, images, strict=True):
        expected = predictor(image, score=score / 2).to_json()
        assert (line["width"], line["height"]) == (expected["width"], expected["height"])
        for ones, others in ((line, expected), (expected, line)):
            for one in (one for one in ones["detections"] if one["score"] > score):
                compared += 1
                assert any(
                    (one["label"], one["class_id"]) == (other["label"], other["class_id"])
                    and abs(one["score"] - other["score"]) <= score_gap
                    and np.abs(np.subtract(one["box"], other["box"])).max() <= pixels
                    for other in others["detections"]
                ), (image, one, others)
    assert compared


def assert_keeps_bccds_accuracy(detect, bundle, scratch):
    """`detect(*arguments)` runs a runner on the export of that bundle."""
    child = succeeded(detect("--score", 0.005, *split_images(REAL / "bccd")))
    (scratch / "lines.jsonl").write_text(child.stdout)
    found, expected = (yolotiny.evaluate(one, REAL / "bccd", split="test") for one in (scratch / "lines.jsonl", bundle))
    print(f"AP50 {found.ap50:.4f}, and the bundle's {expected.ap50:.4f}")
    assert expected.ap50 == pytest.approx(0.869, abs=0.002)
    assert found.ap50 == pytest.approx(expected.ap50, abs=0.005)

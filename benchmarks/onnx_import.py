"""What freezing each family's ONNX file costs, and the AP50 of its bundle: python benchmarks/onnx_import.py"""

import logging
import statistics
import tempfile

from common import COCO, REAL, YOLOTINY, measured, print_table

import yolotiny

NAMED_IN_FILE = ("yolov5n-fp16", "yolov8n", "yolo11n")
UNNAMED = ("yolox-nano", "nanodet-m", "picodet-s")


def row(name, bundle):
    labels = ["--labels", REAL / "darknet/coco.names"] if name in UNNAMED else []
    command = [*YOLOTINY, "freeze", "--weights", REAL / f"onnx/{name}.onnx", "--onnx", "--out", bundle, *labels]
    seconds, peaks, statuses = zip(*(measured(command) for _ in range(3)), strict=True)
    assert set(statuses) == {0}, name
    ap50 = yolotiny.evaluate(bundle, COCO, score=0.005, nms=0.45).ap50
    return name, f"{ap50:.3f}", f"{statistics.median(seconds):.1f}", f"{max(peaks):.0f}"


if __name__ == "__main__":
    logging.disable()
    with tempfile.TemporaryDirectory() as folder:
        rows = (row(name, f"{folder}/{name}") for name in (*NAMED_IN_FILE, *UNNAMED))
        print_table(("Model", "AP50", "Seconds", "Peak MB"), rows)

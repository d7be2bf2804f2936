"""`run.py` beside `predict` on a video, as whole commands on one export: python benchmarks/runner_video.py"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from common import REAL, WEIGHTS, YOLOTINY, print_table

import yolotiny
from yolotiny.runtimes import machine

VIDEO = REAL / "video/cars.mp4"
ROUNDS = 3
MODELS = {
    "yolov3-tiny": (WEIGHTS, {"arch": "yolov3-tiny"}),
    "Yolo-Fastest": (REAL / "darknet/yolo-fastest-1.1.weights", {}),
}


def timed(*command):
    start = time.perf_counter()
    printed = subprocess.run(list(map(str, command)), capture_output=True, check=True).stdout
    return time.perf_counter() - start, [json.loads(line)["detections"] for line in printed.splitlines()]


def widest_gap(ours, theirs):
    """Return how far any corner differs, in pixels. Both must have the same boxes in each frame."""
    frames = (zip(*pair, strict=True) for pair in zip(ours, theirs, strict=True))
    return max(np.abs(np.subtract(one["box"], other["box"])).max() for frame in frames for one, other in frame)


def row(export):
    commands = [(sys.executable, "-B", export / "run.py", VIDEO), (*YOLOTINY, "predict", export, VIDEO, "--json")]
    rounds = [[timed(*command) for command in commands] for _ in range(ROUNDS)]
    (_, ours), (_, theirs) = rounds[0]
    speed = np.median([predict[0] / script[0] for script, predict in rounds])
    return export.name, len(ours), sum(map(len, ours)), f"{widest_gap(ours, theirs):.2f}", f"{speed:.2f}"


def rows(scratch):
    for name, (weights, options) in MODELS.items():
        yolotiny.freeze(weights, scratch / name, onnx_only=True, **options)
        for device in ("pc", "raspberry-pi"):
            yolotiny.export_model(scratch / name, out=scratch / f"{name} for {device}", for_device=device)
            yield row(scratch / f"{name} for {device}")


if __name__ == "__main__":
    print(machine.describe())
    with tempfile.TemporaryDirectory() as folder:
        print_table(("Export", "Lines", "Boxes", "Widest gap, px", "Speed against `predict`"), rows(Path(folder)))

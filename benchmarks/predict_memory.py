"""Cold start, memory over a long stream, and reduced decoding: python benchmarks/predict_memory.py"""

import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import cv2
from common import WEIGHTS, YOLOTINY, coco_images, measured, print_table

import yolotiny


def seconds_to_first_line(command):
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as child:
        assert b"detections" in child.stdout.readline()
        return time.perf_counter() - start


def main(scratch):
    bundle, paths, rows = scratch / "bundle", coco_images(), []
    yolotiny.freeze(WEIGHTS, bundle, arch="yolov3-tiny", onnx=True)
    for copies in (1, 10):
        (scratch / f"x{copies}").mkdir()
        for number, path in enumerate(paths * copies):
            (scratch / f"x{copies}/{number}.jpg").symlink_to(path)
    for backend in ("onnxruntime", "openvino", "opencv"):
        command = [*YOLOTINY, "predict", bundle, "--backend", backend, "--json"]
        start = statistics.median(seconds_to_first_line([*command, paths[0]]) for _ in range(15))
        runs = [measured([*command, source]) for source in (paths[0], scratch / "x1", scratch / "x10")]
        assert not any(status for *_, status in runs)
        rows.append((backend, f"{start:.2f}", *(f"{peak:.0f}" for _, peak, _ in runs)))
    print_table(("Backend", "Seconds to the first result", "Peak MB, 1 image", len(paths), 10 * len(paths)), rows)
    photos = [cv2.imencode(".jpg", cv2.resize(cv2.imread(path), (4000, 3000)))[1].tobytes() for path in paths[:40]]
    seconds = []
    for reduced in (False, True):
        predictor = yolotiny.Predictor(bundle, reduced_decode=reduced)
        predictor.batch(photos[:4])
        start = time.perf_counter()
        predictor.batch(photos)
        seconds.append(time.perf_counter() - start)
    print(f"On 4000x3000 JPEGs, reduced decoding is {seconds[0] / seconds[1]:.1f} times as fast")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))

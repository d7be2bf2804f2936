"""Cold start, memory over a long stream, and reduced decoding: python benchmarks/predict_memory.py"""

import statistics
import tempfile
import time
from pathlib import Path

import cv2
from common import WEIGHTS, YOLOTINY, coco_images, measured, print_table

import yolotiny


def main(scratch):
    bundle, paths, rows = scratch / "bundle", coco_images(), []
    yolotiny.freeze(WEIGHTS, bundle, arch="yolov3-tiny", onnx=True)
    for copies in (1, 10):
        (scratch / f"x{copies}").mkdir()
        for number, path in enumerate(paths * copies):
            (scratch / f"x{copies}/{number}.jpg").symlink_to(path)
    for backend in ("onnxruntime", "openvino", "opencv"):
        command = [*YOLOTINY, "predict", bundle, "--backend", backend, "--json"]
        starts = [measured([*command, paths[0]]) for _ in range(5)]
        assert not any(status for *_, status in starts)
        peaks = (
            [f"{measured([*command, scratch / name])[1]:.0f}" for name in ("x1", "x10")]
            if backend != "opencv"
            else ["", ""]
        )
        rows.append(
            (
                backend,
                f"{statistics.median(s for s, *_ in starts):.2f}",
                f"{max(mb for _, mb, _ in starts):.0f}",
                *peaks,
            )
        )
    print_table(
        ("Backend", "One image: seconds", "Peak MB", f"Peak MB, {len(paths)} images", f"{10 * len(paths)} images"), rows
    )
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

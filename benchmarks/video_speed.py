"""Reading a video, against another checkout such as the last release: python benchmarks/video_speed.py OTHER"""

import os
import sys
import tempfile
from pathlib import Path

import av
import cv2
import numpy as np
from common import ROOT, YOLOTINY, coco_images, measured, print_table

from yolotiny.runtimes import machine

SIZE = (1280, 720)
ROUNDS = 3


def write_video(path, frames):
    """Pan over a photograph, in H.264."""
    photo = cv2.resize(cv2.imread(coco_images()[0]), SIZE)
    with av.open(path, "w") as file:
        stream = file.add_stream("libx264", 30, {"preset": "veryfast"}, width=SIZE[0], height=SIZE[1])
        for number in range(frames):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(np.roll(photo, 3 * number, 1), "bgr24")))
        file.mux(stream.encode())
    return path


def run(checkout, *arguments):
    """Return the seconds and the peak megabytes of a command of that checkout."""
    os.chdir(checkout)
    seconds, megabytes, status = measured([*YOLOTINY, *arguments])
    assert status == 0
    return seconds, megabytes


if __name__ == "__main__":
    other = Path(sys.argv[1]).absolute()
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        # The demo is so small that reading takes most of the time. The older checkout writes a bundle that both open.
        bundle = Path(folder, "bundle")
        run(other, "freeze", "--weights", "demo", "--onnx-only", "--out", bundle)
        for frames in (300, 3000):
            video = write_video(Path(folder, f"{frames}.mp4"), frames)
            runs = np.array([[run(one, "predict", bundle, video) for one in (other, ROOT)] for _ in range(ROUNDS)])
            ratio = np.median(runs[:, 0, 0] / runs[:, 1, 0])
            rows.append((frames, f"{ratio:.2f}", f"{np.median(runs[:, 1, 1]):.0f}"))
    print(machine.describe())
    print_table(("Frames", "Speed against the other", "Peak MB"), rows)

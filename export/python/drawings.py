"""Save images and videos with their boxes drawn."""

import itertools
import re
from pathlib import Path

import cv2
import numpy as np

from yolotiny.errors import YolotinyError
from yolotiny.predicting.drawing import draw_boxes


def with_boxes(pixels, line):
    """Return a copy of a result's pixels with its boxes on it."""
    found = line["detections"]
    # A reduced JPEG has fewer pixels than its boxes count in.
    boxes = np.reshape([one["box"] for one in found], (-1, 4)) * pixels.shape[1] / line["width"]
    captions = [f"{one['label']} {one['score']:.2f}" for one in found]
    return draw_boxes(pixels, boxes, np.array([one["class_id"] for one in found]), captions)


class Drawings:
    """A folder with a file for each source. No file that is there is replaced."""

    def __init__(self, folder, every):
        self.every = every
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.writers = {}
        self.numbers = {}

    def new_file(self, source, suffix):
        stem = re.sub(r"[^\w.-]", "-", Path(source).stem)[:100]
        numbers = self.numbers.setdefault(stem + suffix, itertools.count(1))
        names = (stem + (f"-{number}" if number > 1 else "") + suffix for number in numbers)
        return next(self.folder / name for name in names if not (self.folder / name).exists())

    def add(self, result):
        source = result.line["source"]
        drawn = with_boxes(result.pixels, result.line)
        if "frame" not in result.line:
            self.new_file(source, ".jpg").write_bytes(cv2.imencode(".jpg", drawn)[1].tobytes())
            return
        if source not in self.writers:
            path = self.new_file(source, ".mp4")
            size = drawn.shape[1::-1]
            writer = cv2.VideoWriter(str(path), cv2.VideoWriter_fourcc(*"mp4v"), result.frame_rate / self.every, size)
            if not writer.isOpened():
                raise YolotinyError(f"OpenCV cannot write {path}. Choose another folder for --draw.")
            self.writers[source] = writer, size
        writer, size = self.writers[source]
        # A stream may change its size, and the writer would drop such frames.
        writer.write(cv2.resize(drawn, size))

    def close(self):
        for writer, _ in self.writers.values():
            writer.release()

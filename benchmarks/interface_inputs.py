"""The models and the inputs of interfaces.py. Each is made on first use, and kept in a folder."""

import itertools
import json
import shutil
import sys
from pathlib import Path

import av
import cv2
import numpy as np
from common import COCO, REAL, ROOT, WEIGHTS, coco_images
from eval_scale import write_set

sys.path.insert(0, str(ROOT))
import yolotiny
from tests.helpers import TOOLS, save_darknet
from tests.platforms.building import NATIVE, build_runner, installed_in

FASTEST = REAL / "darknet/yolo-fastest-1.1.weights"


def kept(make):
    """Turn a method that writes to a path into a property with that path."""

    def path_of(self):
        path = self.folder / make.__name__.replace("_mp4", ".mp4")
        if not path.exists():
            make(self, path)
        return path

    return property(path_of)


def linked(folder, originals, count):
    folder.mkdir()
    for number, original in zip(range(count), itertools.cycle(originals)):
        (folder / f"{number:05}.jpg").symlink_to(original)


def pan(path, size, frames):
    """Pan over a photograph, in H.264."""
    photo = cv2.resize(cv2.imread(coco_images()[0]), size)
    with av.open(path, "w") as file:
        stream = file.add_stream("libx264", 30, {"preset": "veryfast"}, width=size[0], height=size[1])
        for number in range(frames):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(np.roll(photo, 3 * number, 1), "bgr24")))
        file.mux(stream.encode())


class Inputs:
    def __init__(self, folder):
        self.folder = Path(folder).absolute()
        self.folder.mkdir(exist_ok=True)

    @kept
    def tiny(self, path):
        yolotiny.freeze(WEIGHTS, path, arch="yolov3-tiny", onnx_only=True, score=0.25)

    @kept
    def optimized(self, path):
        yolotiny.optimize(shutil.copytree(self.tiny, path), data=COCO)

    @kept
    def fastest(self, path):
        yolotiny.freeze(FASTEST, path, onnx_only=True, score=0.25, labels="coco")

    @kept
    def demo(self, path):
        yolotiny.freeze("demo", path, onnx_only=True)

    @kept
    def many_classes(self, path):
        """Yolo-Fastest's layers with seeded weights, whose threshold lets a few boxes through."""
        cfg = FASTEST.with_suffix(".cfg").read_text().replace("classes=80", "classes=1000")
        weights = save_darknet(self.folder, cfg.replace("filters=255", "filters=3015"))
        yolotiny.freeze(weights, path, onnx_only=True)
        score = yolotiny.Predictor(path)(coco_images()[0], score=0.01).scores[10]
        yolotiny.freeze(weights, path, onnx_only=True, score=float(score))

    def export(self, bundle):
        """Return the command of each runner that can be run here."""
        folder = bundle.with_name(f"{bundle.name}-export")
        built = folder.with_name(f"{folder.name}-build") / "detect"
        if not folder.exists():
            yolotiny.export_model(bundle, "onnx", folder, precision="auto", runner=["cpp", "web"])
        if (TOOLS / "cpp").exists() and not built.exists():
            build_runner(folder, built.parent, NATIVE)
        runners = {"`run.py`": [sys.executable, "-B", folder / "run.py"]}
        runners |= {"C++": [built, folder]} if built.exists() else {}
        return runners | ({"web": ["node", installed_in(folder) / "check.mjs"]} if (TOOLS / "web").exists() else {})

    @kept
    def one_image(self, path):
        linked(path, coco_images(), 1)

    @kept
    def some_images(self, path):
        linked(path, coco_images(), 400)

    @kept
    def many_images(self, path):
        linked(path, sorted((ROOT / "tests/data/shapes/images").iterdir()), 10_000)

    @kept
    def large_images(self, path):
        """So many that those which are read ahead of the first result hardly flatter the rate."""
        originals = [self.folder / f"large-{number}.jpg" for number in range(30)]
        for original, small in zip(originals, coco_images(), strict=False):
            cv2.imwrite(str(original), cv2.resize(cv2.imread(small), (6000, 4000)))
        linked(path, originals, 180)

    @kept
    def hd_mp4(self, path):
        pan(path, (1280, 720), 900)

    @kept
    def uhd_mp4(self, path):
        pan(path, (3840, 2160), 150)

    @kept
    def stored(self, path):
        """Detections on 10,000 images of 80 classes, and another detector's."""
        self._stored(path, 10_000, 80)

    @kept
    def stored_classes(self, path):
        self._stored(path, 2000, 1000)

    def _stored(self, path, images, classes):
        path.mkdir()
        write_set(path, images, 30, classes)
        (path / "other.json").write_text(json.dumps(json.loads((path / "results.json").read_text())[::2]))

"""From JPEG file to boxes, beside the peers, in turn, in one run: python benchmarks/predict_speed.py --help"""

import argparse
import shutil
import tempfile
import time
import timeit
from pathlib import Path

import numpy as np
from common import COCO, REAL, WEIGHTS, coco_images, print_table
from peers import NMS, SCORE, UsualScript, asynchronous_peer, onnx_runtime, plain_peers

import yolotiny
from yolotiny.support import machine

TURNS = 2
CORES = machine.usable_cores()
BCCD = REAL / "bccd"
SHAPES = REAL / "shapes"


class Race:
    """Runners on the same pictures. The first is the baseline."""

    def __init__(self, runners, paths, data, split=None):
        self.runners = runners
        self.paths = list(map(str, paths))
        self.data = data
        self.split = split
        self.ap50 = {}

    def add_ours(self, title, bundle, backend="auto"):
        predictor = yolotiny.Predictor(bundle, backend)
        name = f"{title} ({predictor.backend} {predictor.precision})"
        self.runners[f"{name}, one at a time"] = lambda paths: [predictor(path, SCORE, NMS) for path in paths]
        self.runners[f"{name}, `stream`"] = lambda paths: list(predictor.stream(paths, SCORE, NMS))
        score = yolotiny.evaluate(bundle, self.data, split=self.split, backend=backend).ap50
        self.ap50 |= dict.fromkeys(list(self.runners)[-2:], f"{score:.3f}")

    def add_optimized(self, title, bundle, out, split=None):
        yolotiny.optimize(shutil.copytree(bundle, out), data=self.data, split=split)
        name, peer = asynchronous_peer(out, CORES)
        self.runners[f"{name}, on the model of the next rows"] = peer
        self.add_ours(title, out)

    def _seconds(self, name, paths):
        # The last runner's threads spin for a while.
        time.sleep(0.1)
        return timeit.timeit(lambda: self.runners[name](paths), number=1)

    def _rows(self, name):
        found = self.runners[name](self.paths)
        return [one if isinstance(one, np.ndarray) else np.c_[one.boxes, one.scores, one.class_ids] for one in found]

    def run(self, rounds):
        """A shared machine's speed drifts, so all runners take short turns, round after round."""
        results = [self._rows(name) for name in self.runners]
        turns = [self.paths[start::TURNS] for start in range(TURNS)] * rounds
        seconds = np.array([[self._seconds(name, paths) for name in self.runners] for paths in turns])
        seconds = seconds.reshape(rounds, TURNS, -1).sum(1)
        rows = []
        for name, own, found in zip(self.runners, seconds.T, results, strict=True):
            ratios = seconds[:, 0] / own
            pairs = zip(found, results[0], strict=True)
            same = sum(one.shape == other.shape and np.allclose(one, other, atol=0.05) for one, other in pairs)
            spread = f"{np.median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f})"
            rate = f"{len(self.paths) / np.median(own):.0f}"
            rows.append((name, rate, spread, self.ap50.get(name, ""), f"{same} of {len(self.paths)}"))
        print_table(("", "Images/s", "Against the usual script", "AP50", "Same detections"), rows)


def baseline(bundle):
    return {"The usual script (ONNX Runtime)": UsualScript(bundle).around(onnx_runtime(bundle))}


def yolov3_tiny(scratch, _):
    plain = scratch / "plain"
    yolotiny.freeze(WEIGHTS, plain, arch="yolov3-tiny", onnx=True)
    race = Race(plain_peers(plain, scratch, CORES), coco_images()[::3], COCO)
    race.add_ours("yolotiny", plain)
    race.add_optimized("After `optimize`", plain, scratch / "fast")
    return race


def ppyolo_tiny(scratch, _):
    plain = scratch / "plain"
    yolotiny.freeze(REAL / "paddledetection/ppyolo-tiny/export", plain, onnx_only=True)
    race = Race(baseline(plain), sorted((SHAPES / "images").iterdir()) * 8, SHAPES / "instances.json")
    race.add_optimized("After `optimize`", plain, scratch / "fast")
    return race


def bccd(scratch, slimmed):
    plain = scratch / "plain"
    yolotiny.freeze(BCCD / "yolo-v3-tiny", plain, labels=BCCD / "labels.txt", onnx_only=True)
    if slimmed is None:
        slimmed = scratch / "slimmed"
        print(yolotiny.slim(plain, slimmed, data=BCCD, split="trainval"))
    race = Race(baseline(plain), sorted((BCCD / "JPEGImages").iterdir())[:200], BCCD, "test")
    race.add_ours("yolotiny", plain)
    race.add_optimized("After `slim` and `optimize`", slimmed, scratch / "fast", "trainval")
    return race


MODELS = {"yolov3-tiny": yolov3_tiny, "ppyolo-tiny": ppyolo_tiny, "bccd": bccd}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, action="append", help="by default, all")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--slimmed", type=Path, help="bccd's slimmed bundle, to save making it again")
    options = parser.parse_args()
    print(machine.describe())
    for model in options.model or MODELS:
        print(f"\n{model}")
        with tempfile.TemporaryDirectory() as folder:
            MODELS[model](Path(folder), options.slimmed).run(options.rounds)

"""From JPEG file to boxes, beside the peers, in turn, in one run: python benchmarks/predict_speed.py --help"""

import argparse
import json
import shutil
import tempfile
import time
import timeit
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from common import COCO, REAL, WEIGHTS, print_table
from peers import (
    NMS,
    SCORE,
    DecodedScript,
    DistanceScript,
    UsualScript,
    asynchronous_peer,
    onnx_runtime,
    plain_peers,
    ultralytics_peers,
)

import yolotiny
from yolotiny.bundle.bundle import open_bundle
from yolotiny.datasets.formats import read_dataset
from yolotiny.measuring.scoring import EVAL_MAX_BOXES, EVAL_SCORE, score
from yolotiny.runtimes import machine

TURNS = 2
CORES = machine.usable_cores()
BCCD = REAL / "bccd"
SHAPES = REAL / "shapes/instances.json"
USUAL = "The usual script (ONNX Runtime)"


def as_detections(found):
    """Turn a runner's result for an image into Detections, as many as AP counts."""
    if isinstance(found, yolotiny.Detections):
        return found[:EVAL_MAX_BOXES]
    rows = found[np.argsort(-found[:, 4])[:EVAL_MAX_BOXES]]
    return yolotiny.Detections(rows[:, :4], rows[:, 4], rows[:, 5].astype(int), rows[:, 5], 0, 0)


class Race:
    """Runners on the same test images, which no tuning has seen. The first is the baseline."""

    def __init__(self, runners, bundle, data, split=None, copies=1):
        self.runners = runners
        self.labels = open_bundle(bundle).spec.labels
        self.samples = read_dataset(data, None, split).matched(self.labels).samples
        self.paths = [str(sample.path) for sample in self.samples]
        self.timed_paths = self.paths * copies

    def add_ours(self, title, bundle):
        predictor = yolotiny.Predictor(bundle)
        name = f"{title} ({predictor.backend} {predictor.precision})"
        self.runners[f"{name}, one at a time"] = lambda paths, least: [predictor(path, least, NMS) for path in paths]
        self.runners[f"{name}, `stream`"] = lambda paths, least: list(predictor.stream(paths, least, NMS))

    def add_optimized(self, title, bundle, out, script, data, split=None):
        if not out.exists():
            yolotiny.optimize(shutil.copytree(bundle, out), data=data, split=split)
        if (int8 := out / "model.int8.onnx").exists():
            self.runners["OpenVINO's queue, on our int8 file"] = asynchronous_peer(script(out), int8, CORES)
        self.add_ours(title, out)

    def add_ultralytics(self, python, file, tuning, stack):
        """Add its formats, if it has a `python` and a checkpoint lies beside the file. Return its int8 file."""
        weights = file.with_suffix(".pt")
        if not (python and weights.exists()):
            return None
        calibration = [image["file_name"] for image in json.loads(tuning.read_text())["images"]]
        own_folder = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "ultralytics"
        runners, int8 = stack.enter_context(ultralytics_peers(python, weights, calibration, own_folder))
        self.runners |= runners
        return int8

    def _seconds(self, name, paths):
        # The last runner's threads spin for a while.
        time.sleep(0.1)
        runner = self.runners[name]
        seconds = timeit.timeit(lambda: runner(paths, SCORE), number=1)
        # A program knows its own time, without its start.
        return getattr(runner, "seconds", seconds)

    def ap50(self, name):
        found = [as_detections(one) for one in self.runners[name](self.paths, EVAL_SCORE)]
        return score(self.samples, found, self.labels).ap50

    def run(self, rounds):
        """A shared machine's speed drifts, so all runners take short turns, round after round."""
        accuracies = [self.ap50(name) for name in self.runners]
        turns = [self.timed_paths[start::TURNS] for start in range(TURNS)] * rounds
        seconds = np.array([[self._seconds(name, paths) for name in self.runners] for paths in turns])
        seconds = seconds.reshape(rounds, TURNS, -1).sum(1)
        rows = []
        for name, own, ap50 in zip(self.runners, seconds.T, accuracies, strict=True):
            ratios = seconds[:, 0] / own
            spread = f"{np.median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f})"
            rows.append((name, f"{len(self.timed_paths) / np.median(own):.0f}", spread, f"{ap50:.3f}"))
        print_table(("", "Images/s", "Against the usual script", f"AP50 on {len(self.paths)} images"), rows)


def halves(data, scratch, seed=None):
    """Write every other image of a COCO file as a set to tune on, and the rest as a set to test on."""
    whole = json.loads(data.read_text())
    if seed is not None:
        np.random.default_rng(seed).shuffle(whole["images"])
    files = scratch / "tuning.json", scratch / "test.json"
    for first, file in enumerate(files):
        images = [
            {**one, "file_name": str(data.parent / "images" / one["file_name"])} for one in whole["images"][first::2]
        ]
        ids = {image["id"] for image in images}
        boxes = [box for box in whole["annotations"] if box["image_id"] in ids]
        file.write_text(json.dumps({**whole, "images": images, "annotations": boxes}))
    return files


def frozen(weights, scratch, **options):
    if not (scratch / "plain").exists():
        yolotiny.freeze(weights, scratch / "plain", **options)
    return scratch / "plain"


def baseline(bundle, file=None):
    """Return the usual script on a file from Ultralytics, or else on the bundle's."""
    script = DecodedScript(bundle) if file else UsualScript(bundle)
    return {USUAL: script.around(onnx_runtime(file or bundle / "model.onnx"))}


def yolov3_tiny(scratch):
    plain = frozen(WEIGHTS, scratch, arch="yolov3-tiny", onnx=True)
    tuning, test = halves(COCO, scratch)
    race = Race(plain_peers(plain, scratch, CORES), plain, test)
    race.add_ours("yolotiny", plain)
    race.add_optimized("After `optimize`", plain, scratch / "fast", UsualScript, tuning)
    return race


def ppyolo_tiny(scratch):
    plain = frozen(REAL / "paddledetection/ppyolo-tiny/export", scratch, onnx_only=True)
    tuning, test = halves(SHAPES, scratch)
    race = Race(baseline(plain), plain, test, copies=16)
    race.add_optimized("After `optimize`", plain, scratch / "fast", UsualScript, tuning)
    return race


def on_coco(name, scratch):
    file = REAL / f"onnx/{name}.onnx"
    plain = frozen(file, scratch, onnx_only=True)
    tuning, test = halves(COCO, scratch)
    race = Race(baseline(plain, file), plain, test)
    if int8 := race.add_ultralytics(OPTIONS.ultralytics, file, tuning, STACK):
        race.runners["OpenVINO's queue, on Ultralytics' int8 file"] = asynchronous_peer(
            DecodedScript(plain), int8, CORES
        )
    race.add_ours("yolotiny", plain)
    race.add_optimized("After `optimize`", plain, scratch / "fast", DistanceScript, tuning)
    return race


def on_bccd(plain, runners, script, scratch):
    if not (slimmed := scratch / "slimmed").exists():
        print(yolotiny.slim(plain, slimmed, data=BCCD, split="trainval"))
    race = Race(runners, plain, BCCD, "test", copies=3)
    race.add_ours("yolotiny", plain)
    race.add_optimized("After `slim` and `optimize`", slimmed, scratch / "fast", script, BCCD, "trainval")
    return race


def bccd(scratch):
    plain = frozen(BCCD / "yolo-v3-tiny", scratch, labels=BCCD / "labels.txt", onnx_only=True)
    return on_bccd(plain, baseline(plain), UsualScript, scratch)


def yolov8n_bccd(scratch):
    file = REAL / "onnx/yolov8n-bccd.onnx"
    plain = frozen(file, scratch, onnx_only=True)
    return on_bccd(plain, baseline(plain, file), DistanceScript, scratch)


MODELS = {
    "yolov3-tiny": yolov3_tiny,
    "ppyolo-tiny": ppyolo_tiny,
    "bccd": bccd,
    "yolov8n": lambda scratch: on_coco("yolov8n", scratch),
    "yolo11n": lambda scratch: on_coco("yolo11n", scratch),
    "yolov8n-bccd": yolov8n_bccd,
}


def race_parser(description, models):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", choices=models, action="append", help="by default, all")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--keep", type=Path, help="a folder that keeps the models, to save making them again")
    parser.add_argument("--ultralytics", help="the Python of an environment with ultralytics, openvino, nncf and onnx")
    return parser


def each_model(options, models):
    """Yield each chosen model's name, its folder, and a stack that is closed before the next."""
    print(machine.describe())
    for model in options.model or models:
        print(f"\n{model}")
        with ExitStack() as stack:
            folder = (options.keep or Path(stack.enter_context(tempfile.TemporaryDirectory()))).absolute() / model
            folder.mkdir(parents=True, exist_ok=True)
            yield model, folder, stack


if __name__ == "__main__":
    OPTIONS = race_parser(__doc__, MODELS).parse_args()
    for model, folder, stack in each_model(OPTIONS, MODELS):
        STACK = stack
        MODELS[model](folder).run(OPTIONS.rounds)

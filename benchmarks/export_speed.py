"""Each export's own runners beside the usual script, from JPEG files to printed boxes, in turn, in one run.

    python benchmarks/export_speed.py --help

Every second COCO image tunes the exports, and the others are timed and scored.
"""

import json
import subprocess
import sys
import time

import numpy as np
from common import COCO, REAL, ROOT, WEIGHTS
from peers import NMS, SCORE
from predict_speed import Race, baseline, each_model, frozen, halves, race_parser

import yolotiny

EXPORTS = {
    "--for pc": {"for_device": "pc"},
    "--to onnx --number-format int8": {"to": "onnx", "precision": "int8", "runner": "cpp"},
    "--for raspberry-pi": {"for_device": "raspberry-pi", "runner": "cpp"},
}
MODELS = {
    "yolov3-tiny": (WEIGHTS, {"arch": "yolov3-tiny"}),
    "yolov8n": (REAL / "onnx/yolov8n.onnx", {}),
}
# A few images are under way when the first line is printed, which among so many does not count.
COPIES = 4


class Program:
    """A runner that is a command. Its `seconds` leave out the start, which ends with the first printed line."""

    def __init__(self, *command):
        self.command = list(map(str, command))
        self.seconds = 0
        self.starts = []

    def __call__(self, paths, score):
        started = time.perf_counter()
        with subprocess.Popen([*self.command, "--score", str(score), *paths], stdout=subprocess.PIPE) as child:
            lines, times = zip(*((line, time.perf_counter()) for line in child.stdout), strict=True)
        assert (child.returncode, len(lines)) == (0, len(paths)), self.command
        self.seconds = (times[-1] - times[0]) * len(paths) / (len(paths) - 1)
        self.starts.append(times[0] - started)
        found = (json.loads(line)["detections"] for line in lines)
        return [np.reshape([[*one["box"], one["score"], one["class_id"]] for one in rows], (-1, 6)) for rows in found]


def exported(bundle, out, tuning, options):
    if not out.exists():
        start = time.perf_counter()
        (chosen,) = (
            one for one in yolotiny.export_model(bundle, out=out, data=tuning, **options).candidates if one.chosen
        )
        seconds = time.perf_counter() - start
        print(f"{out.name}: {chosen.name} at {chosen.size}, {chosen.flops / 1e9:.2f} GFLOPs, in {seconds:.0f} s")
    return out


def runners_of(export, with_cpp):
    predictor = yolotiny.Predictor(export)
    yield "`run.py`", Program(sys.executable, "-B", export / "run.py")
    yield "`Predictor.stream`", lambda paths, least: list(predictor.stream(paths, least))
    if with_cpp and (export / "cpp").exists():
        sys.path.insert(0, str(ROOT))
        from tests.platforms.building import NATIVE, build_runner

        yield "C++", Program(build_runner(export, export.with_name(f"{export.name}-build"), NATIVE), export)


def race_of(model, folder, options, stack):
    weights, settings = MODELS[model]
    bundle = frozen(weights, folder, onnx_only=True, score=SCORE, nms=NMS, **settings)
    tuning, *test = halves(COCO, folder)
    race = Race(baseline(bundle, weights if weights.suffix == ".onnx" else None), bundle, *test, copies=COPIES)
    race.add_ultralytics(options.ultralytics, weights, tuning, stack)
    for flags, choices in EXPORTS.items():
        name = choices.get("for_device") or choices["to"]
        if name in (options.export or [name]):
            export = exported(bundle, folder / name, tuning, choices)
            race.runners |= {f"`{flags}`, {title}": runner for title, runner in runners_of(export, options.cpp)}
    return race


def main():
    parser = race_parser(__doc__, MODELS)
    parser.add_argument("--export", choices=("pc", "onnx", "raspberry-pi"), action="append", help="by default, all")
    parser.add_argument("--cpp", action="store_true", help="needs `tests/platforms/install.sh cpp ncnn`")
    options = parser.parse_args()
    for model, folder, stack in each_model(options, MODELS):
        race = race_of(model, folder, options, stack)
        race.run(options.rounds)
        for name, runner in race.runners.items():
            if isinstance(runner, Program):
                print(f"{name}: first line after {np.median(runner.starts):.2f} s")


if __name__ == "__main__":
    main()

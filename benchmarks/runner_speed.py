"""An export's C++ runner beside its `run.py`, from JPEG files to printed lines: python benchmarks/runner_speed.py

It needs the libraries that `tests/platforms/install.sh cpp ncnn` installs.
"""

import statistics
import sys
import tempfile
from pathlib import Path

from common import REAL, ROOT, coco_images, measured, print_table

from yolotiny.runtimes.machine import describe

sys.path.insert(0, str(ROOT))

import yolotiny
from tests.platforms.building import NATIVE, build_runner
from tests.platforms.models import OWN, PUBLISHED

MODELS = ("shapes", "bccd", "ppyolo-tiny", "picodet", "yolov8n")
IMAGE_COUNT = 60
ROUNDS = 5


def seconds(command):
    spent, _, status = measured(command)
    assert status == 0, command
    return spent


def milliseconds_per_image(command, images):
    """A run on one image is taken off, so that starting Python does not count against `run.py`."""
    return 1000 * (seconds([*command, *images]) - seconds([*command, images[0]])) / (len(images) - 1)


def rows(scratch):
    programs = {}
    for name in MODELS:
        weights, options = (OWN | PUBLISHED)[name]
        yolotiny.freeze(weights, scratch / name, onnx_only=True, **options)
        images = sorted((REAL / "bccd/JPEGImages").iterdir()) if name == "bccd" else coco_images()
        for target in ("onnx", "ncnn"):
            export = scratch / f"{name}-{target}"
            yolotiny.export_model(scratch / name, target, export, runner="cpp")
            if target not in programs:
                programs[target] = build_runner(export, scratch / f"build-{target}", NATIVE)
            commands = [sys.executable, export / "run.py"], [programs[target], export]
            rounds = [[milliseconds_per_image(one, images[:IMAGE_COUNT]) for one in commands] for _ in range(ROUNDS)]
            in_python, in_cpp = map(statistics.median, zip(*rounds, strict=True))
            yield name, target, f"{in_python:.1f}", f"{in_cpp:.1f}", f"{in_python / in_cpp:.2f}"


if __name__ == "__main__":
    print(describe())
    with tempfile.TemporaryDirectory() as folder:
        print_table(("Model", "Target", "`run.py`, ms", "C++, ms", "Times as fast"), rows(Path(folder)))

"""`yolotiny predict` against `stream`, and its first result: python benchmarks/command_speed.py BUNDLE"""

import argparse
import itertools
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
from common import YOLOTINY, coco_images, print_table

import yolotiny
from yolotiny.runtimes import machine

SCORE = 0.25


def rate(results, count):
    """Images a second over the last three quarters, by when every shape has been compiled."""
    times = [time.perf_counter() for _ in results]
    assert len(times) == count
    return (count - 1 - count // 4) / (times[-1] - times[count // 4])


def command_lines(bundle, source):
    command = [*YOLOTINY, "predict", bundle, source, "--score", str(SCORE), "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as child:
        yield from child.stdout


def first_result(bundle, image):
    start = time.perf_counter()
    (seconds,) = (time.perf_counter() - start for _ in command_lines(bundle, image))
    return seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle")
    parser.add_argument("--images", type=Path, help="by default, COCO's")
    parser.add_argument("--count", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    originals = sorted(options.images.absolute().iterdir()) if options.images else coco_images()
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{number:06}.jpg") for number in range(options.count)]
        for path, original in zip(paths, itertools.cycle(originals)):
            path.symlink_to(original)
        predictor = yolotiny.Predictor(options.bundle)
        ratios = [
            rate(command_lines(options.bundle, folder), len(paths)) / rate(predictor.stream(paths, SCORE), len(paths))
            for _ in range(options.rounds)
        ]
        seconds = np.median([first_result(options.bundle, paths[0]) for _ in range(5)])
    print(machine.describe())
    spread = f"{np.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
    print_table(
        ("Precision", "`predict` over `stream`", "Seconds to the first result"),
        [(predictor.precision, spread, f"{seconds:.2f}")],
    )

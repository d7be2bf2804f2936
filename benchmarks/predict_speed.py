"""From JPEG file to boxes, beside the peers, in turn, in one run: python benchmarks/predict_speed.py [ROUNDS]"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import numpy as np
from common import COCO, WEIGHTS, coco_images, print_table
from peers import SCORE, engines, usual_script

import yolotiny
from yolotiny.support import machine

GFLOP, TURNS = 5.565, 4
SGEMM = """
import timeit, numpy as np
a = np.ones((2048, 2048), "f")
print(2 * 2048**3 / 1e9 / min(timeit.repeat(lambda: a @ a, number=1, repeat=20)))
"""


def sgemm_rate():
    # Such variables hold OpenBLAS to older kernels.
    environment = {key: value for key, value in os.environ.items() if not key.startswith(("OPENBLAS_", "OMP_"))}
    return float(subprocess.check_output([sys.executable, "-c", SGEMM], env=environment))


def as_rows(found):
    return np.c_[found.boxes, found.scores, found.class_ids]


def same(first, second):
    return first.shape == second.shape and np.allclose(first, second, atol=0.05)


def race(runners, paths, rounds):
    """A shared machine's speed drifts within seconds, so each runner takes short turns with the first, the baseline."""
    (baseline, *others), rates, ratios = runners, {}, {}

    def seconds(name, block):
        # The last runner's threads spin for a while.
        time.sleep(0.1)
        return timeit.timeit(lambda: list(runners[name](block)), number=1)

    for name in others * rounds:
        theirs, own = np.sum([[seconds(who, paths[i::TURNS]) for who in (baseline, name)] for i in range(TURNS)], 0)
        rates.setdefault(baseline, []).append(len(paths) / theirs)
        rates.setdefault(name, []).append(len(paths) / own)
        ratios.setdefault(name, []).append(theirs / own)
    return rates, ratios


def main(rounds, scratch):
    plain, fast, paths = scratch / "plain", scratch / "fast", coco_images()
    yolotiny.freeze(WEIGHTS, plain, arch="yolov3-tiny", onnx=True)
    yolotiny.optimize(shutil.copytree(plain, fast), data=COCO)
    runners, ap50 = {}, {}
    for name, network in engines(plain, scratch, machine.usable_cores()).items():
        runners[name] = lambda paths, detect=usual_script(network): map(detect, paths)  # noqa: B008
    choices = [(plain, "onnxruntime", "fp32"), (plain, "auto", "fp32"), (plain, "auto", "bf16"), (fast, "auto", "auto")]
    for bundle, backend, precision in choices:
        try:
            predictor = yolotiny.Predictor(bundle, backend, precision=precision)
        except yolotiny.YolotinyError as error:
            print(f"skipped {precision}: {error}")
            continue
        name = f"yolotiny, {predictor.backend} {predictor.precision}" + " (after `optimize`)" * (bundle == fast)
        runners[f"{name}, one at a time"] = lambda paths, p=predictor: (p(path, score=SCORE) for path in paths)
        runners[f"{name}, `stream`"] = lambda paths, p=predictor: p.stream(paths, score=SCORE)
        score = yolotiny.evaluate(bundle, COCO, backend=backend, precision=precision).ap50
        ap50 |= dict.fromkeys(list(runners)[-2:], f"{score:.3f}")
    results = {
        name: [x if isinstance(x, np.ndarray) else as_rows(x) for x in run(paths)] for name, run in runners.items()
    }
    baseline, (rates, ratios) = next(iter(runners)), race(runners, paths, rounds)
    print(machine.describe())
    rows = []
    for name in runners:
        own, agree = ratios.get(name, [1]), sum(map(same, results[name], results[baseline]))
        spread = f"{np.median(own):.2f} ({min(own):.2f} to {max(own):.2f})"
        rows.append(
            (
                name,
                f"{np.median(rates[name]):.0f}",
                spread,
                ap50.get(name, ""),
                f"{agree} of {len(paths)}" if name not in ap50 or "fp32" in name else "",
            )
        )
    print_table(("", "Images/s", "Against the usual script", "AP50", "Same detections"), rows)
    blob, raw = np.zeros((1, 3, 416, 416), np.float32), yolotiny.Predictor(plain).raw
    turns = [(sgemm_rate(), min(timeit.repeat(lambda: raw(blob), number=1, repeat=50))) for _ in range(5)]
    limit, best = max(rate for rate, _ in turns), min(seconds for _, seconds in turns)
    print(f"fp32 network alone: {best * 1000:.1f} ms, {GFLOP / best / limit:.0%} of sgemm at {limit:.0f} GFLOP/s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(int(sys.argv[1]) if sys.argv[1:] else 7, Path(folder))

"""How often `compare`'s 95% intervals cover the truth.

A whole data set stands for the world, and the change on all of it for the truth. Validation sets are drawn from it.
"""

import logging
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

import yolotiny
from yolotiny.measuring.accuracy import Accuracy
from yolotiny.measuring.changes import Changes
from yolotiny.measuring.comparison import measure_both
from yolotiny.measuring.detectors import open_detector, read_validation_set
from yolotiny.measuring.outcomes import Outcomes
from yolotiny.predicting.opening import EngineChoices

SETS = 300


def drawn(accuracy, images):
    """Return a result on the images at these places, which may repeat."""
    outcomes = accuracy.outcomes
    rows = [np.arange(len(outcomes.found))[outcomes.found.rows_of(image)] for image in images]
    places = np.repeat(np.arange(len(images), dtype=np.int32), list(map(len, rows)))
    found = replace(outcomes.found[np.concatenate(rows)], images=places)
    samples = [outcomes.samples[image] for image in images]
    return Accuracy(Outcomes.of(samples, outcomes.labels, found), found, accuracy.thresholds)


def coverage(old, new, size, sets):
    """Return the share of sets whose interval covers the truth: for the change in AP50 and in AP, and for one AP50."""
    truths = new.scores.ap50 - old.scores.ap50, new.scores.ap - old.scores.ap, old.scores.ap50
    covered = []
    for images in np.random.default_rng(0).integers(len(old.outcomes.samples), size=(sets, size)):
        changes = Changes(drawn(old, images), drawn(new, images))
        intervals = changes.ap50.interval, changes.ap.interval, changes.old.ap50_interval()
        covered.append([low <= truth <= high for (low, high), truth in zip(intervals, truths, strict=True)])
    return np.mean(covered, 0)


def main():
    from common import COCO, REAL, print_table

    logging.getLogger("yolotiny").setLevel(logging.ERROR)
    worlds = {
        "BCCD": (REAL / "bccd", "bccd/labels.txt", ("bccd/yolo-v3-tiny", "onnx/yolov8n-bccd.onnx"), (30, 72), SETS),
        "COCO": (COCO, "darknet/coco.names", ("onnx/nanodet-m.onnx", "onnx/yolox-nano.onnx"), (206,), SETS // 3),
    }
    rows = []
    for name, (data, labels, models, sizes, sets) in worlds.items():
        with tempfile.TemporaryDirectory() as scratch:
            bundles = [Path(scratch, side) for side in ("old", "new")]
            for weights, bundle in zip(models, bundles, strict=True):
                yolotiny.freeze(REAL / weights, bundle, labels=REAL / labels, onnx_only=True)
            detectors = [open_detector(bundle, EngineChoices()) for bundle in bundles]
            old, new = measure_both(*detectors, read_validation_set(data, None, None, *detectors))
        for size in sizes:
            rows.append([name, size, sets, *(f"{one:.0%}" for one in coverage(old.accuracy, new.accuracy, size, sets))])
    print_table(["Data", "Images", "Sets", "Change in AP50", "Change in AP", "One AP50"], rows)


if __name__ == "__main__":
    main()

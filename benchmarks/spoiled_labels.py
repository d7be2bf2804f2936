"""How many of eight spoiled labels of BCCD's test split `eval` ranks among its first 25 suspects.

Each label is drawn at random, and so may be one that the model does not see at all.
"""

import logging
import tempfile
from collections import Counter
from dataclasses import replace

import numpy as np

import yolotiny
from yolotiny.boxes import iou
from yolotiny.measuring.detectors import Scoring, open_detector, read_validation_set
from yolotiny.measuring.outcomes import Outcomes
from yolotiny.measuring.suspects import find_suspects
from yolotiny.predicting.opening import EngineChoices

FAULTS = ["wrong class", "missing box", "badly placed box"] * 2 + ["duplicate", "emptied file"]
SEEDS = range(1000, 1200)


def spoiled(sample, fault, row, random):
    """Return a sample with one fault at a row."""
    boxes = sample.boxes.copy()
    class_ids = sample.class_ids.copy()
    rows = np.arange(len(boxes))
    if fault == "wrong class":
        class_ids[row] = (class_ids[row] + random.integers(1, 3)) % 3
    elif fault == "badly placed box":
        shares = random.choice([-1, 1], 2) * [random.uniform(0.3, 0.6), random.uniform(0, 0.4)]
        boxes[row] += np.tile((boxes[row, 2:] - boxes[row, :2]) * shares, 2)
    changed = replace(sample, boxes=boxes, class_ids=class_ids)
    if fault == "duplicate":
        changed = changed.only(np.append(rows, row))
        changed.boxes[-1] += random.uniform(-3, 3, 4)
    kept = {"missing box": rows != row, "emptied file": rows < 0}
    return changed.only(kept[fault]) if fault in kept else changed


def faults_found(outcomes, seed):
    """Spoil eight images, and list the faults that are among the first 25 suspects, in the right place."""
    random = np.random.default_rng(seed)
    samples = list(outcomes.samples)
    planted = []
    for fault, image in zip(FAULTS, random.choice(len(samples), len(FAULTS), replace=False), strict=True):
        row = random.integers(len(samples[image].boxes))
        planted.append((fault, image, samples[image].boxes[row]))
        samples[image] = spoiled(samples[image], fault, row, random)
    after = Outcomes.of(samples, outcomes.labels, outcomes.found)

    def points_at(suspect, fault, image, box):
        pairs = ((after.found, suspect.row), (after.truth, suspect.true_row))
        is_near = any(iou(box, table.boxes[row]) > 0.3 for table, row in pairs if row >= 0)
        return suspect.image == image and (is_near or fault == "emptied file")

    first = find_suspects(after)[:25]
    return [entry[0] for entry in planted if any(points_at(suspect, *entry) for suspect in first)]


def measured(bundle, data):
    detector = open_detector(bundle, EngineChoices())
    return detector.measure(read_validation_set(data, None, "test", detector), Scoring()).accuracy


def main():
    from common import REAL, print_table

    logging.getLogger("yolotiny").setLevel(logging.ERROR)
    rows = []
    for weights in (REAL / "bccd/yolo-v3-tiny", REAL / "onnx/yolov8n-bccd.onnx"):
        with tempfile.TemporaryDirectory() as bundle:
            yolotiny.freeze(weights, bundle, labels=REAL / "bccd/labels.txt", onnx_only=True)
            outcomes = measured(bundle, REAL / "bccd").for_suspects
        runs = [faults_found(outcomes, seed) for seed in SEEDS]
        counts = Counter(fault for run in runs for fault in run)
        shares = [f"{counts[fault] / FAULTS.count(fault) / len(runs):.0%}" for fault in dict.fromkeys(FAULTS)]
        lengths = np.array([len(run) for run in runs])
        rows.append([weights.name, f"{lengths.mean():.1f}", f"{(lengths >= 6).mean():.0%}", *shares])
    print_table(["Model", "Found of 8", "Six or more", *dict.fromkeys(FAULTS)], rows)


if __name__ == "__main__":
    main()

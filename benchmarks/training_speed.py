"""Seconds for an epoch of YOLOv8n on BCCD, beside Ultralytics: python benchmarks/training_speed.py ULTRALYTICS_PYTHON

Both take batches of 8 at 320, with mosaics, and validate on the test split. The first epoch is left out.
"""

import json
import logging
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from common import REAL, print_table

import yolotiny
from yolotiny.datasets.formats import read_dataset
from yolotiny.images.loading import read_image_header

SIZE = 320
EPOCHS = 3


def as_yolo_text(folder):
    """Write BCCD as Ultralytics reads it."""
    for split in ("trainval", "test"):
        dataset = read_dataset(REAL / "bccd", None, split)
        (folder / split).mkdir()
        for sample in dataset.samples:
            low, high = np.split(sample.boxes / np.tile(read_image_header(sample.path).upright_size, 2), 2, 1)
            rows = np.column_stack([sample.class_ids, (low + high) / 2, high - low])
            np.savetxt(Path(shutil.copy(sample.path, folder / split)).with_suffix(".txt"), rows, "%g")
    data = {"path": str(folder), "train": "trainval", "val": "test", "names": dataset.names}
    (folder / "data.yaml").write_text(json.dumps(data))
    return folder / "data.yaml"


def our_epoch_ends(folder):
    ends = []
    logger = logging.getLogger("yolotiny")
    logger.setLevel(logging.INFO)
    logger.addFilter(lambda record: record.msg.startswith("epoch") and ends.append(record.created))
    splits = {"split": "trainval", "val_split": "test"}
    yolotiny.train(REAL / "bccd", folder, weights=REAL / "onnx/yolov8n.onnx", size=SIZE, epochs=EPOCHS, **splits)
    return ends


def main(python):
    with tempfile.TemporaryDirectory() as scratch:
        trainer = Path(__file__).with_name("ultralytics_trainer.py")
        arguments = (shutil.copy(REAL / "onnx/yolov8n.pt", scratch), as_yolo_text(Path(scratch)), SIZE, EPOCHS)
        theirs = subprocess.check_output(["unshare", "-rn", python, trainer, *map(str, arguments)], cwd=scratch)
        ends = {"Ultralytics": json.loads(theirs), "yolotiny": our_epoch_ends(Path(scratch, "run"))}
    seconds = {name: np.diff(times).mean() for name, times in ends.items()}
    rows = [(name, f"{own:.1f}", f"{seconds['Ultralytics'] / own:.2f}") for name, own in seconds.items()]
    print_table(("", "Seconds for an epoch", "Speed against Ultralytics"), rows)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Fine-tunes with Ultralytics for training_speed.py, in an environment of its own and with no route out.

    python ultralytics_trainer.py WEIGHTS DATA_YAML SIZE EPOCHS

It prints the time at which each epoch ended, with its validation, as a line of JSON.
"""

import json
import os
import sys
import time
from pathlib import Path

os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="false", YOLO_VERBOSE="false")


def main(weights, data, size, epochs):
    folder = str(Path(data).parent)
    os.environ["YOLO_CONFIG_DIR"] = folder
    # The answer gets standard output to itself.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    import torch
    from ultralytics import YOLO

    model = YOLO(weights)
    ends = []
    # Left to itself, it keeps one core free.
    model.add_callback("on_train_epoch_start", lambda _: torch.set_num_threads(len(os.sched_getaffinity(0))))
    model.add_callback("on_fit_epoch_end", lambda _: ends.append(time.time()))
    model.train(data=data, imgsz=int(size), epochs=int(epochs), batch=8, device="cpu", plots=False, project=folder)
    print(json.dumps(ends[: int(epochs)]), file=answers, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

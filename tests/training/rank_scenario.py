"""One rank of a launched run: DATA OUT. Records the images it saw and the weights it ended with."""

import json
import sys
from pathlib import Path

import numpy as np

from yolotiny.tasks.train import run_training
from yolotiny.training.detection import DetectionTask
from yolotiny.training.options import Options

data, out = sys.argv[1], Path(sys.argv[2])
seen, example = {}, DetectionTask.example


def recording(task, index, epoch):
    seen.setdefault(epoch, []).append(task.training[index].path.name)
    return example(task, index, epoch)


DetectionTask.example = recording
# 23 images in steps of 22 leave the second rank with an empty last batch.
_, learner = run_training(
    Options(data=data, weights="demo", epochs=2, batch=11, size="128", holdout=0.01), out / "run", workers=0
)
np.savez(out / f"rank{learner.session.rank}.npz", **learner.weights())
(out / f"rank{learner.session.rank}.json").write_text(json.dumps(seen))

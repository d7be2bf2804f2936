"""The input pipeline against the training step, on BCCD with the default options: python benchmarks/loader_speed.py"""

import time

from common import REAL

from yolotiny.tasks.train import make_task
from yolotiny.training.loading import Sharding, load_batches
from yolotiny.training.loop import Learner
from yolotiny.training.options import Options
from yolotiny.training.session import Session

session, task = Session("cpu"), make_task(Options(data=str(REAL / "bccd"), split="trainval"))
learner, sharding = Learner(session, task, task.arrays), Sharding(task.count, 8)

start = time.perf_counter()
for epoch in range(3):
    batches = list(load_batches(task.example, sharding.batches(epoch), epoch, workers=1))
feeding = 3 * task.count / (time.perf_counter() - start)

learner.step(batches[0], 8, 1e-3)
start = time.perf_counter()
for batch in batches[:15]:
    learner.step(batch, 8, 1e-3)
consuming = 15 * 8 / (time.perf_counter() - start)
print(f"one worker feeds {feeding:.0f} images/s; the step consumes {consuming:.1f}; {feeding / consuming:.1f} times")

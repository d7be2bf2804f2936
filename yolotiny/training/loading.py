"""The input pipeline: a seeded order, disjoint shards, and parallel decoding on paddle.io.DataLoader."""

import math
import multiprocessing
import os
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from yolotiny.concurrency.signals import uninterrupted
from yolotiny.errors import YolotinyError
from yolotiny.extras import require
from yolotiny.training.options import LastBatch

Example = tuple[np.ndarray, ...]
# From an image's index and the epoch.
ExampleMaker = Callable[[int, int], Example]


@dataclass(frozen=True)
class Sharding:
    """Each step takes `batch` images for every rank from one order that all ranks share."""

    count: int
    batch: int
    seed: int = 0
    last_batch: LastBatch = LastBatch.KEEP
    ranks: int = 1

    def __len__(self) -> int:
        """Count the steps in an epoch."""
        return (math.floor if self.last_batch == LastBatch.DROP else math.ceil)(self.count / (self.batch * self.ranks))

    def batches(self, epoch: int, rank: int = 0) -> list[list[int]]:
        """Return one rank's batches of indices. With `keep`, its last may be short or empty."""
        order = np.random.default_rng([self.seed, epoch]).permutation(self.count)
        step = self.batch * self.ranks
        if self.last_batch == LastBatch.PAD:
            order = np.resize(order, len(self) * step)
        return [order[start : start + step][rank :: self.ranks].tolist() for start in range(0, len(self) * step, step)]


class _Examples:
    def __init__(self, make: ExampleMaker, epoch: int) -> None:
        self.make = make
        self.epoch = epoch

    def __getitem__(self, index: int) -> Example | None:
        try:
            return self.make(index, self.epoch)
        except YolotinyError:
            # Paddle turns a worker's error into pages of C++ trace, so the caller makes this one again itself.
            return None


def _collate(examples: list[Example | None]) -> list[np.ndarray]:
    made = [example for example in examples if example is not None]
    return [np.stack(column) for column in zip(*made, strict=True)] if len(made) == len(examples) else [np.zeros(1)]


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _start_worker(_: int) -> None:
    cv2.setNumThreads(0)
    # After a kill, a worker would wait forever to hand over its batch, and keep the run's lock from `--resume`.
    threading.Thread(target=_end_with_parent, daemon=True).start()


def load_batches(make: ExampleMaker, batches: list[list[int]], epoch: int, workers: int) -> Iterator[list[Any] | None]:
    """Yield each batch as Paddle tensors, and None for an empty one."""
    paddle = require("paddle")
    filled = [batch for batch in batches if batch]
    if filled:
        options = {"num_workers": workers, "worker_init_fn": _start_worker, "collate_fn": _collate}
        # Containers often have too little shared memory for whole batches.
        loader = paddle.io.DataLoader(_Examples(make, epoch), batch_sampler=filled, use_shared_memory=False, **options)
        # Stopped while it starts its workers, Paddle's loader cannot end them, and prints a traceback.
        with uninterrupted():
            started = iter(loader)
        for place, tensors in enumerate(started):
            if len(tensors) == 1:
                tensors = [
                    paddle.to_tensor(column) for column in _collate([make(index, epoch) for index in filled[place]])
                ]
            yield tensors
    yield from [None] * (len(batches) - len(filled))

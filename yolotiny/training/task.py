"""What the training loop needs from a task, and what the tasks share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from yolotiny.errors import YolotinyError
from yolotiny.model.layers import Block
from yolotiny.model.paddle_ops import PaddleOperations
from yolotiny.model.settings import Settings
from yolotiny.training.loading import Example
from yolotiny.training.options import Options

T = TypeVar("T")

# Without validation data, progress is measured on this many of the training pictures.
_STAND_IN_COUNT = 64


class Task(ABC):
    metrics: tuple[str, ...]
    settings: Settings
    # The starting value of every tensor.
    arrays: dict[str, np.ndarray]
    blocks: Sequence[Block]
    count: int
    # Whether validation uses pictures that training does not.
    held_out: bool
    default_lr = 2e-3

    def __init__(self, options: Options) -> None:
        self.options = options

    def generator(self, index: int, epoch: int) -> np.random.Generator:
        """All randomness follows from the seed, the epoch and the image, so neither workers nor resuming change it."""
        return np.random.default_rng([self.options.seed, epoch, index, 1])

    def divide(self, items: Sequence[T], validation: Sequence[T] | None) -> tuple[list[T], list[T]]:
        shuffled = [items[place] for place in np.random.default_rng(self.options.seed).permutation(len(items))]
        held = math.ceil(self.options.holdout * len(items)) if validation is None else 0
        if held >= len(items):
            raise YolotinyError(
                f"--holdout {self.options.holdout} leaves nothing of {self.options.data} to train on. Lower it."
            )
        self.held_out = bool(validation or held)
        self.count = len(items) - held
        return shuffled[held:], list(validation or shuffled[: held or _STAND_IN_COUNT])

    @abstractmethod
    def example(self, index: int, epoch: int) -> Example: ...

    @abstractmethod
    def loss(self, ops: PaddleOperations, batch: list[Any]) -> Any:
        """Summed over the batch."""

    @abstractmethod
    def validate(self, ops: PaddleOperations) -> dict[str, float]: ...

    @abstractmethod
    def preview(self, example: Example) -> np.ndarray: ...


def fresh_arrays(blocks: Sequence[Block], rng: np.random.Generator) -> dict[str, np.ndarray]:
    arrays = {}
    for block in blocks:
        for part, name in block.names.items():
            shape = block.shapes[name]
            if part == "kernel":
                arrays[name] = rng.normal(0, math.sqrt(2 / math.prod(shape[1:])), shape).astype(np.float32)
            else:
                arrays[name] = np.full(shape, part in ("scale", "variance"), np.float32)
    return arrays

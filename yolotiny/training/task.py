"""What the training loop needs from a task, and what the tasks share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from yolotiny.errors import YolotinyError
from yolotiny.network.blocks import Block, Part
from yolotiny.network.network import Network
from yolotiny.network.paddle_ops import PaddleOperations
from yolotiny.spec.spec import Spec
from yolotiny.training.loading import Example, Sharding, load_batches
from yolotiny.training.options import Options
from yolotiny.training.session import Session

T = TypeVar("T")

# Without validation data, progress is measured on this many of the training images.
_STAND_IN_COUNT = 64


class TrainingTask(ABC):
    """The data, the starting weights, the loss and the validation of one kind of training."""

    metrics: tuple[str, ...]
    spec: Spec
    network: Network
    # The starting value of every tensor.
    arrays: dict[str, np.ndarray]
    blocks: Sequence[Block]
    count: int
    # Whether validation uses images that training does not.
    held_out: bool
    default_lr = 2e-3

    def __init__(self, options: Options) -> None:
        self.options = options

    def generator(self, index: int, epoch: int) -> np.random.Generator:
        """Return the random numbers for one image. They follow from the seed, so resuming changes nothing."""
        return np.random.default_rng([self.options.seed, epoch, index, 1])

    def divide(self, items: Sequence[T], validation: Sequence[T] | None) -> tuple[list[T], list[T]]:
        """Return the items to train on, and those to validate on."""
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
    def example(self, index: int, epoch: int) -> Example:
        """Load and augment one training image."""

    def batches(self, sharding: Sharding, epoch: int, session: Session, workers: int) -> Iterator[list[Any] | None]:
        """Yield this rank's batches for an epoch as Paddle tensors, and None for an empty one."""
        return load_batches(self.example, sharding.batches(epoch, session.rank), epoch, workers)

    @abstractmethod
    def loss(self, ops: PaddleOperations, batch: list[Any]) -> Any:
        """Return the loss, summed over the batch."""

    @abstractmethod
    def validate(self, ops: PaddleOperations) -> dict[str, float]: ...

    @abstractmethod
    def preview(self, example: Example) -> np.ndarray: ...


def fresh_arrays(blocks: Sequence[Block], rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Draw starting values for blocks: kernels by He's rule, and everything else neutral."""
    arrays = {}
    for block in blocks:
        for part, name in block.names.items():
            shape = block.shapes[name]
            if part is Part.KERNEL:
                arrays[name] = rng.normal(0, math.sqrt(2 / math.prod(shape[1:])), shape).astype(np.float32)
            else:
                arrays[name] = np.full(shape, part.neutral, np.float32)
    return arrays

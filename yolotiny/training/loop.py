"""The training loop, for detection and for pretraining alike."""

import math
from typing import Any

import numpy as np

from yolotiny.concurrency.progress import track
from yolotiny.errors import YolotinyError, log
from yolotiny.network.blocks import Part
from yolotiny.training.loading import Sharding
from yolotiny.training.run_folder import OPTIMIZER, Progress, RunFolder
from yolotiny.training.schedule import Schedule
from yolotiny.training.session import Session
from yolotiny.training.stepping import Stepper, Tensors, filter_scales, parts_of
from yolotiny.training.task import TrainingTask
from yolotiny.training.training_ops import TrainingOperations


def _frozen_count(task: TrainingTask) -> int:
    """Count the blocks that `--freeze` keeps fixed."""
    choice = (task.options.freeze or "0").strip().lower()
    network = task.network
    if choice == "backbone":
        choice = str(sum(block.index <= network.backbone_end for block in task.blocks))
    if not choice.isdecimal() or int(choice) >= len(task.blocks):
        raise YolotinyError(
            f"--freeze cannot be {choice!r}. Give `backbone`, or a count of convolutions below {len(task.blocks)}."
        )
    return int(choice)


class Learner:
    """The tensors and their optimizer."""

    def __init__(self, session: Session, task: TrainingTask, arrays: dict[str, np.ndarray]) -> None:
        self.session = session
        self.task = task
        paddle = session.paddle
        frozen = task.blocks[: _frozen_count(task)]
        learning = task.blocks[_frozen_count(task) :]
        self.statistics = [block.names[part] for block in learning if block.norm for part in (Part.MEAN, Part.VARIANCE)]
        fixed = {*self.statistics, *(name for block in frozen for name in block.shapes)}
        # These sizes are those at the start, so that a resumed run has the same.
        heads = task.network.head_blocks
        scales = filter_scales((block for block in learning if not block.norm and block not in heads), task.arrays)
        self._stepper = Stepper({name: arrays[name] for name in task.arrays}, fixed, scales, task.options.weight_decay)
        if state := {key.removeprefix(OPTIMIZER): array for key, array in arrays.items() if key.startswith(OPTIMIZER)}:
            self._stepper.optimizer.set_state_dict({key: paddle.to_tensor(array) for key, array in state.items()})
        # A batch norm needs the whole batch at once, and a GPU is faster that way.
        self._takes_parts = not self.statistics and paddle.get_device() == "cpu"
        self._learning = set() if self._takes_parts else {block.name for block in learning}

    def step(self, batch: list[Any] | None, images: int, rate: float) -> float:
        """Take one step, and return the summed loss of all ranks. `images` counts their batches together."""
        parts = [] if batch is None else [batch]
        if batch is not None and self._takes_parts:
            count, _, height, width = batch[0].shape
            parts = [[column[part] for column in batch] for part in parts_of(count, (width, height))]

        def loss_of(tensors: Tensors, part: list[Any]) -> Any:
            return self.task.loss(TrainingOperations(tensors, self._learning), part) / images

        return images * self._stepper.step(loss_of, parts, rate, self.session.sum_across_ranks)

    def share_statistics(self) -> None:
        """Average the running statistics over the ranks, each of which saw only its own shard."""
        if self.session.ranks > 1:
            tensors = [self._stepper.stored[name] for name in self.statistics]
            for tensor, total in zip(tensors, self.session.sum_across_ranks(tensors), strict=True):
                tensor.set_value(total / self.session.ranks)

    def validate(self) -> dict[str, float]:
        with self.session.paddle.no_grad():
            return self.task.validate(TrainingOperations(self._stepper.tensors()))

    def weights(self) -> dict[str, np.ndarray]:
        return self._stepper.weights()

    def state(self) -> dict[str, np.ndarray]:
        return {key: tensor.numpy() for key, tensor in self._stepper.optimizer.state_dict().items()}


def run_epochs(learner: Learner, run: RunFolder, progress: Progress, sharding: Sharding, workers: int) -> None:
    """Train from where `progress` stands to the last epoch, validating and saving after each."""
    session = learner.session
    task = learner.task
    options = learner.task.options
    shape = options.warmup, options.hold, options.floor, options.restart_fractions()
    schedule = Schedule(len(sharding) * options.epochs, options.lr or task.default_lr, *shape)
    for epoch in range(progress.step // len(sharding), options.epochs):
        shards = [sharding.batches(epoch, rank) for rank in range(session.ranks)]
        counts = [sum(map(len, batches)) for batches in zip(*shards, strict=True)]
        batches = task.batches(sharding, epoch, session, workers)
        total = 0.0
        for batch, count in zip(track(batches, f"Epoch {epoch + 1}", len(counts)), counts, strict=True):
            session.paddle.seed(options.seed + progress.step * session.ranks + session.rank)
            total += learner.step(batch, count, schedule(progress.step))
            progress.step += 1
            if not math.isfinite(total):
                raise YolotinyError(
                    f"{run.path}: the loss is not finite at step {progress.step}. Start again with a lower --lr."
                )
        learner.share_statistics()
        if session.rank == 0:
            figures = {"loss": total / sum(counts), "lr": schedule(progress.step - 1), **learner.validate()}
            progress.history.append({"epoch": epoch + 1, "step": progress.step, "images": sum(counts), **figures})
            run.save_epoch(progress, learner.weights(), learner.state())
            log.info(
                "epoch %d/%d  %s", epoch + 1, options.epochs, "  ".join(f"{key} {x:.4g}" for key, x in figures.items())
            )

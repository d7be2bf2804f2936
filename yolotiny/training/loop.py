"""The training loop, for detection and for pretraining alike."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from yolotiny.errors import YolotinyError, at_least, log
from yolotiny.grids import image_grid
from yolotiny.importing.scanning import RUN_RECORD
from yolotiny.model.paddle_ops import PaddleOperations
from yolotiny.support.files import PathLike, protect_inputs, require_empty
from yolotiny.support.images import save_image
from yolotiny.support.machine import usable_cores
from yolotiny.support.progress import track
from yolotiny.training.classification import Classification
from yolotiny.training.detection import Detection
from yolotiny.training.loading import Sharding, load_batches
from yolotiny.training.options import Options
from yolotiny.training.run_folder import OPTIMIZER, Progress, RunFolder, anchored, resumed_options
from yolotiny.training.schedule import Schedule
from yolotiny.training.session import Session
from yolotiny.training.task import Task


def make_task(options: Options) -> Task:
    if options.data is None:
        raise YolotinyError("There is nothing to train on. Give --data, or --resume with the --out of an earlier run.")
    return Detection(options) if options.task == "detect" else Classification(options)


def _frozen_count(task: Task) -> int:
    choice = (task.options.freeze or "0").strip().lower()
    network = task.settings.network
    if choice == "backbone":
        choice = str(sum(block.index <= network.backbone_end for block in task.blocks))
    if not choice.isdecimal() or int(choice) >= len(task.blocks):
        raise YolotinyError(
            f"--freeze cannot be {choice!r}. Give `backbone`, or a count of convolutions below {len(task.blocks)}."
        )
    return int(choice)


class Learner:
    """The tensors and their optimizer."""

    def __init__(self, session: Session, task: Task, arrays: dict[str, np.ndarray]) -> None:
        self.session = session
        self.task = task
        paddle = session.paddle
        frozen = task.blocks[: _frozen_count(task)]
        learning = task.blocks[_frozen_count(task) :]
        self.statistics = [block.names[part] for block in learning if block.norm for part in ("mean", "variance")]
        fixed = {*self.statistics, *(name for block in frozen for name in block.shapes)}
        self.tensors = {}
        for name in task.arrays:
            attribute = paddle.ParamAttr(name, paddle.nn.initializer.Constant(), trainable=name not in fixed)
            self.tensors[name] = paddle.create_parameter(arrays[name].shape, "float32", attr=attribute)
            self.tensors[name].set_value(np.array(arrays[name]))
        self.trained = [tensor for name, tensor in self.tensors.items() if name not in fixed]
        self.optimizer = paddle.optimizer.AdamW(
            parameters=self.trained,
            weight_decay=float(task.options.weight_decay),
            # Batch norms and biases are the vectors.
            apply_decay_param_fun=lambda name: arrays[name].ndim > 1,
        )
        if state := {key.removeprefix(OPTIMIZER): array for key, array in arrays.items() if key.startswith(OPTIMIZER)}:
            self.optimizer.set_state_dict({key: paddle.to_tensor(array) for key, array in state.items()})
        self.ops = PaddleOperations(self.tensors, {block.name for block in learning})

    def step(self, batch: list[Any] | None, images: int, rate: float) -> float:
        """`images` counts the batches of all ranks. Returns their summed loss."""
        loss = self.session.paddle.zeros([1])
        if batch is not None:
            loss = self.task.loss(self.ops, batch)
            (loss / images).backward()
        else:
            # A rank with no images still needs gradients of its own to receive the others' into.
            sum((tensor * 0).sum() for tensor in self.trained).backward()  # type: ignore[union-attr]
        if self.session.ranks > 1:
            gradients = [tensor.grad for tensor in self.trained]
            loss, *gradients = self.session.sum_across_ranks([loss.detach().reshape([1]), *gradients])
            for tensor, gradient in zip(self.trained, gradients, strict=True):
                tensor.grad.copy_(gradient, True)
        self.optimizer.set_lr(rate)
        self.optimizer.step()
        self.optimizer.clear_grad()
        return loss.item()

    def share_statistics(self) -> None:
        """Each rank's batch norms saw only its own shard."""
        if self.session.ranks > 1:
            tensors = [self.tensors[name] for name in self.statistics]
            for tensor, total in zip(tensors, self.session.sum_across_ranks(tensors), strict=True):
                tensor.set_value(total / self.session.ranks)

    def validate(self) -> dict[str, float]:
        with self.session.paddle.no_grad():
            return self.task.validate(PaddleOperations(self.tensors))

    def weights(self) -> dict[str, np.ndarray]:
        return {name: tensor.numpy() for name, tensor in self.tensors.items()}

    def state(self) -> dict[str, np.ndarray]:
        return {key: tensor.numpy() for key, tensor in self.optimizer.state_dict().items()}


def _run_epochs(learner: Learner, run: RunFolder, progress: Progress, sharding: Sharding, workers: int) -> None:
    session = learner.session
    task = learner.task
    options = learner.task.options
    shape = options.warmup, options.hold, options.floor, options.restart_fractions()
    schedule = Schedule(len(sharding) * options.epochs, options.lr or task.default_lr, *shape)
    for epoch in range(progress.step // len(sharding), options.epochs):
        shards = [sharding.batches(epoch, rank) for rank in range(session.ranks)]
        counts = [sum(map(len, batches)) for batches in zip(*shards, strict=True)]
        batches = load_batches(task.example, shards[session.rank], epoch, workers)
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


def train(
    options: Options, out: PathLike, *, resume: bool = False, device: str = "auto", workers: int | None = None
) -> Learner:
    session = Session(device)
    folder = Path(out)
    options = anchored(options)
    if resume and (folder / RUN_RECORD).exists():
        options = resumed_options(folder, options)
    elif session.rank == 0:
        if (folder / RUN_RECORD).exists():
            raise YolotinyError(f"{out} holds an earlier run. Add --resume to go on with it, or choose another --out.")
        require_empty(folder)
    task = make_task(options)
    run = RunFolder(folder, task)
    sharding = Sharding(task.count, options.batch, options.seed, options.last_batch, session.ranks)
    if not len(sharding):
        raise YolotinyError(
            f"{options.data} has {task.count} images, fewer than one step takes. Use --last-batch keep."
        )
    progress, arrays = (run.load() if resume else None) or (Progress(task.count, session.ranks), task.arrays)
    if (progress.images, progress.ranks) != (task.count, session.ranks):
        raise YolotinyError(
            f"{out} was trained on {progress.images} images by {progress.ranks} processes; there are now {task.count} "
            f"and {session.ranks}. Restore them, or start a new run with --weights {out}."
        )
    workers = (
        min(4, max(1, usable_cores() // session.ranks - 1)) if workers is None else at_least("--workers", workers, 0)
    )
    # The optimizer names its state by counters, which must start afresh for a checkpoint's names to match.
    with session.paddle.utils.unique_name.guard():
        learner = Learner(session, task, arrays)
        if session.rank == 0:
            if not task.held_out:
                log.warning(
                    "No validation data: figures are measured on training images. See --val-split and --holdout."
                )
            run.write_record(progress)
        _run_epochs(learner, run, progress, sharding, workers)
    return learner


def write_preview(options: Options, path: PathLike) -> None:
    task = make_task(options)
    protect_inputs(path, options.data, options.weights)
    first = Sharding(task.count, options.batch, options.seed).batches(0)[0]
    save_image(path, image_grid([task.preview(task.example(index, 0)) for index in first], columns=4))

"""Train a detector, or pretrain its backbone."""

import os
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from yolotiny.arguments import as_list, checks_arguments
from yolotiny.bundle.names import RUN_RECORD
from yolotiny.errors import YolotinyError, at_least, log
from yolotiny.files.disk import PathLike
from yolotiny.files.labels import spell_labels
from yolotiny.files.outputs import OutputFile, locked, not_ours, require_writable
from yolotiny.grids import image_grid
from yolotiny.images.loading import encode_image, image_suffix
from yolotiny.results import Result, Table
from yolotiny.runtimes.machine import usable_cores
from yolotiny.spec.partial_settings import (
    AnchorsLike,
    MasksLike,
    NumbersLike,
    SizeLike,
    parse_anchors,
    parse_masks,
    parse_size,
    spell_anchors,
    spell_masks,
)
from yolotiny.training.classification import ClassificationTask
from yolotiny.training.detection import DetectionTask
from yolotiny.training.loading import Sharding
from yolotiny.training.loop import Learner, run_epochs
from yolotiny.training.options import LastBatch, Mode, Options, TaskKind
from yolotiny.training.run_folder import HISTORY_CHART, Progress, RunFolder, anchored, resumed_options
from yolotiny.training.session import Session
from yolotiny.training.task import TrainingTask


@dataclass(frozen=True, repr=False)
class TrainingRun(Result):
    """A finished run. `path` is its folder, and `history` has the figures of each epoch.

    Of several processes, only the first has a history.
    """

    path: Path
    history: list[dict[str, float]]

    def _headline(self) -> str:
        last = self.history[-1] if self.history else {}
        figures = (f"{name} {last[name]:.3g}" for name in ("loss", "ap", "ap50") if name in last)
        return ", ".join([f"{self.path} after {len(self.history)} epochs", *figures])

    def _table(self) -> Table:
        return Table(list(self.history[0]) if self.history else [], [list(row.values()) for row in self.history])

    def _jpeg_or_png(self) -> bytes | None:
        chart = self.path / HISTORY_CHART
        return chart.read_bytes() if chart.is_file() else None


def make_task(options: Options) -> TrainingTask:
    """Read the data and the starting weights."""
    if options.data is None:
        raise YolotinyError("There is nothing to train on. Give --data, or --resume with the --out of an earlier run.")
    return DetectionTask(options) if options.task is TaskKind.DETECT else ClassificationTask(options)


def run_training(
    options: Options, out: PathLike, *, resume: bool = False, device: str = "auto", workers: int | None = None
) -> tuple[TrainingRun, Learner]:
    """Start a run in `out`, or go on with the one there. Return it, and this process's weights and optimizer."""
    session = Session(device)
    require_writable(out, inside=True)
    # Only the first of several ranks writes.
    with locked(Path(out, RUN_RECORD)) if session.rank == 0 else nullcontext():
        return _train(session, options, Path(out), resume, workers)


def _train(
    session: Session, options: Options, out: Path, resume: bool, workers: int | None
) -> tuple[TrainingRun, Learner]:
    options = anchored(options)
    if resume and (out / RUN_RECORD).exists():
        options = resumed_options(out, options)
    elif session.rank == 0:
        if (out / RUN_RECORD).exists():
            raise YolotinyError(f"{out} holds an earlier run. Add --resume to go on with it, or choose another --out.")
        if not out.is_dir() or any(not name.startswith(".") for name in os.listdir(out)):
            raise not_ours(out, "a training run")
    task = make_task(options)
    run = RunFolder(out, task)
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
    if workers is None:
        workers = min(4, max(1, usable_cores() // session.ranks - 1))
    at_least("--workers", workers, 0)
    # The optimizer names its state by counters, which must start afresh for a checkpoint's names to match.
    with session.paddle.utils.unique_name.guard():
        learner = Learner(session, task, arrays)
        if session.rank == 0:
            if not task.held_out:
                log.warning(
                    "No validation data: figures are measured on training images. See --val-split and --holdout."
                )
            run.write_record(progress)
        run_epochs(learner, run, progress, sharding, workers)
    return TrainingRun(out, progress.history if session.rank == 0 else []), learner


def write_preview(options: Options, path: PathLike, *, overwrite: bool) -> None:
    """Draw one augmented batch."""
    suffix = image_suffix(path)
    file = OutputFile(path, overwrite, "--preview").checked(options.data, options.images, options.weights)
    task = make_task(options)
    first = Sharding(task.count, options.batch, options.seed).batches(0)[0]
    grid = image_grid([task.preview(task.example(index, 0)) for index in first], columns=4)
    file.write(encode_image(grid, suffix))


def _path(path: PathLike | None) -> str | None:
    return None if path is None else os.fspath(path)


def _size(size: SizeLike | None) -> str | None:
    if size is None:
        return None
    if isinstance(size, str | int):
        return str(size)
    width, height = parse_size(size)
    return f"{width}x{height}"


def _labels(labels: PathLike | Sequence[str] | None) -> str | None:
    if labels is None or isinstance(labels, str | os.PathLike):
        return _path(labels)
    # The last comma keeps a single name from being taken for a file.
    return spell_labels(as_list(labels)) + ","


@checks_arguments
def train(
    data: PathLike | None = None,
    out: PathLike = "runs/run",
    *,
    images: PathLike | None = None,
    split: str | None = None,
    val_data: PathLike | None = None,
    val_split: str | None = None,
    holdout: float = Options.holdout,
    weights: PathLike | None = None,
    arch: PathLike | None = None,
    labels: PathLike | Sequence[str] | None = None,
    size: SizeLike | None = None,
    anchors: AnchorsLike | None = None,
    masks: MasksLike | None = None,
    normalize: str | None = None,
    channels: str | None = None,
    resize: str | None = None,
    freeze: int | str | None = None,
    epochs: int = Options.epochs,
    batch: int = Options.batch,
    last_batch: str = Options.last_batch,
    lr: float | None = None,
    warmup: float = Options.warmup,
    hold: float = Options.hold,
    floor: float = Options.floor,
    restarts: NumbersLike | None = None,
    weight_decay: float = Options.weight_decay,
    augment: bool = Options.augment,
    mosaic: float = Options.mosaic,
    flip: float = Options.flip,
    flip_vertical: float = Options.flip_vertical,
    hue: float = Options.hue,
    max_boxes: int | None = Options.max_boxes,
    monitor: str | None = None,
    mode: str = Options.mode,
    save_every: int | None = None,
    name: str | None = None,
    weights_only: bool = Options.weights_only,
    seed: int = Options.seed,
    resume: bool = False,
    device: str | int = "auto",
    workers: int | None = None,
) -> TrainingRun:
    """Train or fine-tune a detector in the folder `out`, which `freeze` then takes with no other argument.

    The arguments are the flags of `yolotiny train`.
    """
    # A run stores its options as they would be typed, so that the command can resume it too.
    options = Options(
        data=_path(data),
        images=_path(images),
        split=split,
        val_data=_path(val_data),
        val_split=val_split,
        holdout=float(holdout),
        weights=_path(weights),
        arch=_path(arch),
        labels=_labels(labels),
        size=_size(size),
        anchors=anchors if anchors is None or isinstance(anchors, str) else spell_anchors(parse_anchors(anchors)),
        masks=masks if masks is None or isinstance(masks, str) else spell_masks(parse_masks(masks)),
        normalize=normalize,
        channels=channels,
        resize=resize,
        freeze=None if freeze is None else str(freeze),
        epochs=epochs,
        batch=batch,
        last_batch=LastBatch.parse("--last-batch", last_batch),
        lr=None if lr is None else float(lr),
        warmup=float(warmup),
        hold=float(hold),
        floor=float(floor),
        restarts=None if restarts is None else ",".join(map(str, np.ravel(np.array(restarts, object)))),
        weight_decay=float(weight_decay),
        augment=bool(augment),
        mosaic=float(mosaic),
        flip=float(flip),
        flip_vertical=float(flip_vertical),
        hue=float(hue),
        max_boxes=max_boxes,
        monitor=monitor,
        mode=Mode.parse("--mode", mode),
        save_every=save_every,
        name=name,
        weights_only=bool(weights_only),
        seed=seed,
    )
    return run_training(options, out, resume=resume, device=str(device), workers=workers)[0]

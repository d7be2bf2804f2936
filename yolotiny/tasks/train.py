"""Train a detector, or pretrain its backbone."""

from pathlib import Path

from yolotiny.bundle.names import RUN_RECORD
from yolotiny.errors import YolotinyError, at_least, log
from yolotiny.grids import image_grid
from yolotiny.support.files import PathLike, protect_inputs, require_empty
from yolotiny.support.images import save_image
from yolotiny.support.machine import usable_cores
from yolotiny.training.classification import Classification
from yolotiny.training.detection import Detection
from yolotiny.training.loading import Sharding
from yolotiny.training.loop import Learner, run_epochs
from yolotiny.training.options import Options, TaskKind
from yolotiny.training.run_folder import Progress, RunFolder, anchored, resumed_options
from yolotiny.training.session import Session
from yolotiny.training.task import Task


def make_task(options: Options) -> Task:
    """Read the data and the starting weights."""
    if options.data is None:
        raise YolotinyError("There is nothing to train on. Give --data, or --resume with the --out of an earlier run.")
    return Detection(options) if options.task is TaskKind.DETECT else Classification(options)


def train(
    options: Options, out: PathLike, *, resume: bool = False, device: str = "auto", workers: int | None = None
) -> Learner:
    """Start a run in `out`, or go on with the one there."""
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
    return learner


def write_preview(options: Options, path: PathLike) -> None:
    """Draw one augmented batch."""
    task = make_task(options)
    protect_inputs(path, options.data, options.weights)
    first = Sharding(task.count, options.batch, options.seed).batches(0)[0]
    save_image(path, image_grid([task.preview(task.example(index, 0)) for index in first], columns=4))

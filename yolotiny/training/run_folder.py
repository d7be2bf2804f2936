"""A run's folder: its record, its checkpoints and its history. Every file is replaced in one step."""

import csv
import io
import json
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from yolotiny.bundle.names import RUN_RECORD
from yolotiny.bundle.records import from_plain
from yolotiny.bundle.versions import FORMAT_VERSION, check_format_version, settings_record
from yolotiny.errors import YolotinyError, choose, gist
from yolotiny.extras import installed, require
from yolotiny.files.disk import read_bytes, replacing, write_file
from yolotiny.files.private_paths import anchored_path, is_hidden, stored_path
from yolotiny.files.text import SMALL_TEXT_BYTES
from yolotiny.formats.kinds import DEMO
from yolotiny.formats.tensor_files import safetensors_bytes
from yolotiny.importing.scanning import scan
from yolotiny.training.options import Mode, Options, flag_name
from yolotiny.training.task import TrainingTask

LAST = "last.safetensors"
HISTORY_CHART = "history.png"
OPTIMIZER = "optimizer/"
_PATH_OPTIONS = ("data", "images", "val_data", "weights", "arch", "labels")


@dataclass
class Progress:
    """With the tensors, all that resuming needs: the random state follows from the seed, the epoch and the step."""

    images: int
    ranks: int
    step: int = 0
    history: list[dict[str, float]] = field(default_factory=list)
    best_value: float | None = None
    best_file: str | None = None


def anchored(options: Options) -> Options:
    """Make paths absolute, so that a run resumes from any folder."""
    return _with_paths(options, lambda path: os.path.abspath(path) if path != DEMO and os.path.exists(path) else path)


def _with_paths(options: Options, spell: Callable[[str], str]) -> Options:
    paths: Any = {name: spell(path) for name in _PATH_OPTIONS if (path := getattr(options, name))}
    return replace(options, **paths)


def _to_store(path: str) -> str:
    return anchored_path(path) if os.path.isabs(path) else path


def read_record(folder: Path) -> Any:
    """Return the content of a run's record."""
    return json.loads(read_bytes(folder / RUN_RECORD, SMALL_TEXT_BYTES))


def resumed_options(folder: Path, given: Options) -> Options:
    """Return the options that a run was started with. Flags that contradict them are refused."""
    path = folder / RUN_RECORD
    try:
        record = read_record(folder)
        check_format_version(record, path)
        # Spelling the paths that are given makes their stand-ins known, where the cache has lost them.
        _with_paths(given, _to_store)
        saved = anchored(_with_paths(from_plain(record["options"], Options), stored_path))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise YolotinyError(
            f"{path} is damaged ({gist(error)}). Start a new run with --weights {folder / LAST}."
        ) from error
    for option in fields(Options):
        ours = getattr(given, option.name)
        theirs = getattr(saved, option.name)
        if ours not in (option.default, theirs):
            raise YolotinyError(
                f"{folder} was started with {option.name}={theirs}, and cannot be resumed with {ours}. "
                f"Leave that flag out, or start a new run with --weights {folder}."
            )
        if option.name in _PATH_OPTIONS and theirs and is_hidden(theirs):
            raise YolotinyError(
                f"{folder} was started with a {theirs} that is not known here. Give {flag_name(option.name)} again."
            )
    return saved


class RunFolder:
    """Writes a run's files."""

    def __init__(self, path: Path, task: TrainingTask) -> None:
        self.path = path
        self.task = task
        self.options = task.options
        self.monitor = choose("--monitor", self.options.monitor or task.metrics[0], ("loss", *task.metrics))
        self.maximise = self.options.mode is Mode.MAX or (self.options.mode is Mode.AUTO and self.monitor != "loss")
        self._file_name({"epoch": 1, "step": 1, "lr": 0.0, "loss": 0.0, **dict.fromkeys(task.metrics, 0.0)})

    def _file_name(self, row: Mapping[str, float]) -> str:
        template = self.options.name or ("epoch-{epoch:03d}" if self.options.save_every else "best")
        try:
            name = template.format(**row).removesuffix(".safetensors") + ".safetensors"
            if re.search(r"[/\\]", name) or name == LAST:
                raise ValueError
        except (LookupError, ValueError, AttributeError, TypeError):
            known = ", ".join(f"{{{key}}}" for key in row)
            raise YolotinyError(
                f"--name cannot be {template!r}. Give a file name, other than `last`, using {known}."
            ) from None
        return name

    def load(self) -> tuple[Progress, dict[str, np.ndarray]] | None:
        """Return the progress and the tensors of the last finished epoch, if there is one."""
        if not (self.path / LAST).exists():
            return None
        checkpoint = scan(self.path / LAST)
        checkpoint.require_sound()
        record = checkpoint.recorded or {}
        check_format_version(record, checkpoint.path)
        if "progress" not in record:
            raise YolotinyError(f"{checkpoint.path} holds no training state. Start a new run with it as --weights.")
        arrays = {str(tensor.name): np.array(tensor.array) for tensor in checkpoint.tensors}
        return Progress(**record["progress"]), arrays

    def write_record(self, progress: Progress) -> None:
        """Write the run's record and its history."""
        # A figure measured on the training images is no ground for preferring earlier weights.
        chooses = (self.task.held_out or self.options.monitor) and progress.best_file
        record = {
            "format": "yolotiny-run",
            "format_version": FORMAT_VERSION,
            "weights": progress.best_file if chooses else LAST,
            "validated_on": "held-out images" if self.task.held_out else "training images",
            "best": {"metric": self.monitor, "value": progress.best_value, "file": progress.best_file},
            "options": asdict(_with_paths(self.options, _to_store)),
        }
        write_file(self.path / RUN_RECORD, json.dumps(record, indent=1) + "\n")
        if progress.history:
            table = io.StringIO()
            writer = csv.DictWriter(table, list(progress.history[0]), lineterminator="\n")
            writer.writeheader()
            writer.writerows(progress.history)
            write_file(self.path / "history.csv", table.getvalue())
            if installed("matplotlib"):
                self._plot(progress.history)

    def _plot(self, history: list[dict[str, float]]) -> None:
        figure = require("matplotlib.figure").Figure(figsize=(11, 3.2))
        figure.subplots_adjust(left=0.06, right=0.98, bottom=0.15, wspace=0.3)
        for axes, keys in zip(figure.subplots(1, 3), (("loss",), ("lr",), self.task.metrics), strict=True):
            for key in keys:
                axes.plot([row["epoch"] for row in history], [row[key] for row in history], marker=".", label=key)
            axes.set_xlabel("epoch")
            axes.legend()
        with replacing(self.path / HISTORY_CHART) as draft:
            figure.savefig(draft)

    def save_epoch(self, progress: Progress, weights: dict[str, np.ndarray], state: dict[str, np.ndarray]) -> None:
        """Save the state after an epoch, and keep a copy if it is the best so far or is due."""
        row = progress.history[-1]
        every = self.options.save_every
        outdone = progress.best_file
        value = row[self.monitor]
        best = progress.best_value
        due = not every or row["epoch"] % every == 0 or row["epoch"] == self.options.epochs
        improved = due and (best is None or (value > best if self.maximise else value < best))
        if improved:
            progress.best_value = value
            progress.best_file = self._file_name(row)
        spec = settings_record(self.task.spec, self.task.network)
        whole = safetensors_bytes(
            weights | {OPTIMIZER + key: state[key] for key in state}, {**spec, "progress": asdict(progress)}
        )
        if improved or (every and due):
            write_file(
                self.path / self._file_name(row),
                safetensors_bytes(weights, spec) if self.options.weights_only else whole,
            )
        # In this order, a kill at any point leaves a record whose files all exist.
        write_file(self.path / LAST, whole)
        self.write_record(progress)
        if not every and outdone and outdone != progress.best_file:
            (self.path / outdone).unlink(missing_ok=True)

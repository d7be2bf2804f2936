"""A run's folder: its record, its checkpoints and its history. Every file is replaced in one step."""

import csv
import io
import json
import os
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from yolotiny.errors import YolotinyError, choose, gist
from yolotiny.importing.loading import FORMAT_VERSION, check_format_version
from yolotiny.importing.scanning import DEMO, RUN_RECORD, scan
from yolotiny.support.extras import installed, require
from yolotiny.support.files import replacing, write_file
from yolotiny.support.text import read_text
from yolotiny.tasks.convert import safetensors_bytes
from yolotiny.training.options import Options
from yolotiny.training.task import Task

LAST = "last.safetensors"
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
    given = {name: getattr(options, name) for name in _PATH_OPTIONS}
    paths: dict[str, Any] = {
        name: os.path.abspath(v) for name, v in given.items() if v and v != DEMO and os.path.exists(v)
    }
    return replace(options, **paths)


def resumed_options(folder: Path, given: Options) -> Options:
    path = folder / RUN_RECORD
    try:
        record = json.loads(read_text(path))
        check_format_version(record, path)
        saved = Options(**record["options"])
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
    return saved


class RunFolder:
    def __init__(self, path: Path, task: Task) -> None:
        self.path = path
        self.task = task
        self.options = task.options
        self.monitor = choose("--monitor", self.options.monitor or task.metrics[0], ("loss", *task.metrics))
        self.maximise = self.options.mode == "max" or (self.options.mode == "auto" and self.monitor != "loss")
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
        if not (self.path / LAST).exists():
            return None
        checkpoint = scan(self.path / LAST)
        checkpoint.require_sound()
        record = checkpoint.recorded or {}
        check_format_version(record, checkpoint.path)
        if "progress" not in record:
            raise YolotinyError(f"{checkpoint.path} holds no training state. Start a new run with it as --weights.")
        return Progress(**record["progress"]), {
            str(tensor.name): np.array(tensor.array) for tensor in checkpoint.tensors
        }

    def write_record(self, progress: Progress) -> None:
        # A figure measured on the training pictures is no ground for preferring earlier weights.
        chooses = (self.task.held_out or self.options.monitor) and progress.best_file
        record = {
            "format": "yolotiny-run",
            "format_version": FORMAT_VERSION,
            "weights": progress.best_file if chooses else LAST,
            "validated_on": "held-out images" if self.task.held_out else "training images",
            "best": {"metric": self.monitor, "value": progress.best_value, "file": progress.best_file},
            "options": asdict(self.options),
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
        with replacing(self.path / "history.png") as draft:
            figure.savefig(draft)

    def save_epoch(self, progress: Progress, weights: dict[str, np.ndarray], state: dict[str, np.ndarray]) -> None:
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
        settings = self.task.settings.to_json()
        whole = safetensors_bytes(
            weights | {OPTIMIZER + key: state[key] for key in state}, {**settings, "progress": asdict(progress)}
        )
        if improved or (every and due):
            write_file(
                self.path / self._file_name(row),
                safetensors_bytes(weights, settings) if self.options.weights_only else whole,
            )
        # In this order, a kill at any point leaves a record whose files all exist.
        write_file(self.path / LAST, whole)
        self.write_record(progress)
        if not every and outdone and outdone != progress.best_file:
            (self.path / outdone).unlink(missing_ok=True)

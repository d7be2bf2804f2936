"""`train` and `pretrain`. Their flags are the fields of `Options`, which holds each one's type and default."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Annotated, Any, get_args

from yolotiny.cli import flags
from yolotiny.cli.flags import option
from yolotiny.cli.output import print_json, print_written
from yolotiny.string_enum import StringEnum
from yolotiny.training.options import Options, TaskKind, flag_name

_SCHEDULE = "Schedule"
_AUGMENTATION = "Augmentation"
_CHECKPOINTS = "Checkpoints"
_FIELDS = {field.name: field for field in fields(Options)}


def _own(name: str, metavar: str | None, text: str, panel: str | None = None) -> tuple[str, Any]:
    """Explain the flag for a field."""
    spelling = flag_name(name)
    if _FIELDS[name].default is True:
        spelling += f"/--no-{name}"
    return name, option(spelling, metavar, text, panel)


def _shared(name: str, flag: Any) -> tuple[str, Any]:
    """Take the explanation of a flag that other commands have too."""
    return name, get_args(flag)[1]


_TRAIN_ONLY = [
    _shared("data", flags.Data),
    _shared("images", flags.DataImages),
    _own("split", "NAME", "The split to train on; by default `train`, if there is one."),
    _own("val_split", "NAME", "The split to validate on."),
    _shared("labels", flags.Labels),
    _shared("size", flags.Size),
    _shared("anchors", flags.Anchors),
    _shared("masks", flags.Masks),
    _shared("resize", flags.Resize),
    _own("mosaic", "X", "The chance of a four-image mosaic.", _AUGMENTATION),
    _own("flip_vertical", "X", "The chance of an upside-down image.", _AUGMENTATION),
    _own("hue", "X", "The largest hue shift, as a share of the circle.", _AUGMENTATION),
    _own("max_boxes", "N", "The most boxes in a training image; by default, all.", _AUGMENTATION),
]
_PRETRAIN_ONLY = [
    _own("data", "DIR", "A folder for each class, or train/ and val/ with such folders."),
    _own("size", "224|WxH", "The size of the crops."),
    _own("loader", "NAME", "builtin, or dali to decode and augment with NVIDIA DALI."),
]
_BOTH = [
    _own("weights", "PATH", "Start from this checkpoint or backbone."),
    _shared("arch", flags.Arch),
    _own("val_data", "PATH", "Validation data, in the form of --data."),
    _shared("normalize", flags.Normalize),
    _shared("channels", flags.Channels),
    _own("holdout", "X", "Without validation data, set this share of --data aside."),
    _own("freeze", "N|backbone", "Keep the first N convolutions, or the backbone, fixed."),
    _own("epochs", "N", "Passes over the data.", _SCHEDULE),
    _own("batch", "N", "Images in a step, for each process.", _SCHEDULE),
    _own("last_batch", "RULE", "keep, drop or pad a short last batch.", _SCHEDULE),
    _own("lr", "X", "Peak learning rate: 0.002, or 0.0005 from a whole detector.", _SCHEDULE),
    _own("warmup", "X", "Share of the run spent rising to the peak.", _SCHEDULE),
    _own("hold", "X", "Share of each cycle spent at the peak.", _SCHEDULE),
    _own("floor", "X", "The last learning rate, as a share of the peak.", _SCHEDULE),
    _own("restarts", "X,...", "Return to the peak at these shares of the run.", _SCHEDULE),
    _own("weight_decay", "X", "AdamW's decay, for kernels only.", _SCHEDULE),
    _own("augment", None, "Whether to augment at all.", _AUGMENTATION),
    _own("flip", "X", "The chance of a mirror image.", _AUGMENTATION),
    _own("monitor", "METRIC", "loss, ap or ap50; for pretrain, loss or accuracy.", _CHECKPOINTS),
    _own("mode", "MODE", "min, max, or auto: loss falls, the others rise.", _CHECKPOINTS),
    _own("save_every", "N", "Keep every Nth epoch, not only the best.", _CHECKPOINTS),
    _own("name", "TEMPLATE", "Names of kept files, such as e{epoch}-{loss:.2f}.", _CHECKPOINTS),
    _own("weights_only", None, "Leave the optimizer out of kept files.", _CHECKPOINTS),
    _own("seed", "N", "Fixes every random choice."),
]


def _options(task: TaskKind, given: Mapping[str, Any]) -> Options:
    return Options(task=task, **{name: _parsed(name, value) for name, value in given.items()})


def _run(
    task: TaskKind,
    given: Mapping[str, Any],
    *,
    out: Annotated[str, option("--out", "RUN", "The run's folder.")] = "runs/run",
    preview: Annotated[
        str | None, option("--preview", "PNG", "Draw one augmented batch, and do not train.", _AUGMENTATION)
    ] = None,
    resume: Annotated[bool, option("--resume", None, "Go on with the run in --out.", _CHECKPOINTS)] = False,
    device: Annotated[str, option("--device", "DEVICE", "auto, cpu or cuda:N.")] = "auto",
    workers: Annotated[int | None, option("--workers", "N", "Processes that decode and augment.")] = None,
    overwrite: Annotated[bool, option("--overwrite", None, "Let --preview replace any file.", _AUGMENTATION)] = False,
    as_json: flags.Json = False,
) -> None:
    """Train, or draw the preview, and print what comes next. These flags do not decide the result."""
    from yolotiny.tasks.train import run_training, train, write_preview
    from yolotiny.training.run_folder import read_record

    if preview:
        write_preview(_options(task, given), preview, overwrite=overwrite)
        print_written(preview, as_json)
        return
    if task is TaskKind.DETECT:
        run = train(**given, out=out, resume=resume, device=device, workers=workers)
        next_step = f'yolotiny-freeze --weights "{out}" --onnx'
    else:
        run, _ = run_training(_options(task, given), out, resume=resume, device=device, workers=workers)
        next_step = f'yolotiny convert "{out}" --backbone --out backbone.safetensors'
    # Of several processes, only the first reports.
    if run.history and as_json:
        print_json(read_record(run.path))
    elif run.history:
        print(f"Next: {next_step}")


def _parameter(name: str, flag: Any) -> inspect.Parameter:
    field = _FIELDS[name]
    # A word is taken as text, so that a wrong one gets our own message.
    kind, default = (str, str(field.default)) if isinstance(field.default, StringEnum) else (field.type, field.default)
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, flag])


def _parsed(name: str, value: Any) -> Any:
    default = _FIELDS[name].default
    return default.parse(flag_name(name), value) if isinstance(default, StringEnum) else value


def _command(task: TaskKind, explained: Mapping[str, Any], summary: str) -> Callable[..., None]:
    """Make a command whose parameters, which typer reads, are the explained fields and those of `_run`."""

    def command(**given: Any) -> None:
        options = {name: given.pop(name) for name in explained}
        _run(task, options, **given)

    _, _, *running = inspect.signature(_run).parameters.values()
    parameters = [*(_parameter(name, flag) for name, flag in explained.items()), *running]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    command.__doc__ = summary
    return command


command = _command(
    TaskKind.DETECT,
    dict(_TRAIN_ONLY + _BOTH),
    "Train or fine-tune a detector on labelled boxes. For speed, see `slim`.",
)
pretrain_command = _command(
    TaskKind.CLASSIFY,
    dict(_PRETRAIN_ONLY + _BOTH),
    "Train a backbone on folders of classes, before a `train` from scratch.",
)

"""What `train` and `pretrain` share."""

import json
from collections.abc import Callable
from dataclasses import fields
from inspect import Signature, signature
from pathlib import Path
from typing import Annotated, Any

from yolotiny.cli.flags import Arch, Channels, Json, Normalize, option
from yolotiny.cli.output import print_json

SCHEDULE = "Schedule"
AUGMENTATION = "Augmentation"
CHECKPOINTS = "Checkpoints"

Out = Annotated[str, option("--out", "RUN", "The run's folder.")]
Weights = Annotated[str | None, option("--weights", "PATH", "Start from this checkpoint or backbone.")]
ValData = Annotated[str | None, option("--val-data", "PATH", "Validation data, in the form of --data.")]
Holdout = Annotated[float, option("--holdout", "X", "Without validation data, set this share of --data aside.")]
Freeze = Annotated[
    str | None, option("--freeze", "N|backbone", "Keep the first N convolutions, or the backbone, fixed.")
]
Seed = Annotated[int, option("--seed", "N", "Fixes every random choice.")]
Device = Annotated[str, option("--device", "DEVICE", "auto, cpu or cuda:N.")]
Workers = Annotated[int | None, option("--workers", "N", "Processes that decode and augment.")]

Epochs = Annotated[int, option("--epochs", "N", "Passes over the data.", SCHEDULE)]
Batch = Annotated[int, option("--batch", "N", "Images in a step, for each process.", SCHEDULE)]
LastBatch = Annotated[str, option("--last-batch", "RULE", "keep, drop or pad a short last batch.", SCHEDULE)]
Lr = Annotated[
    float | None, option("--lr", "X", "Peak learning rate: 0.002, or 0.0005 from a whole detector.", SCHEDULE)
]
Warmup = Annotated[float, option("--warmup", "X", "Share of the run spent rising to the peak.", SCHEDULE)]
Hold = Annotated[float, option("--hold", "X", "Share of each cycle spent at the peak.", SCHEDULE)]
Floor = Annotated[float, option("--floor", "X", "The last learning rate, as a share of the peak.", SCHEDULE)]
Restarts = Annotated[
    str | None, option("--restarts", "X,...", "Return to the peak at these shares of the run.", SCHEDULE)
]
WeightDecay = Annotated[float, option("--weight-decay", "X", "AdamW's decay, for kernels only.", SCHEDULE)]

Augment = Annotated[bool, option("--augment/--no-augment", None, "Whether to augment at all.", AUGMENTATION)]
Flip = Annotated[float, option("--flip", "X", "The chance of a mirror image.", AUGMENTATION)]
Preview = Annotated[str | None, option("--preview", "PNG", "Draw one augmented batch, and do not train.", AUGMENTATION)]

Monitor = Annotated[
    str | None, option("--monitor", "METRIC", "loss, ap or ap50; for pretrain, loss or accuracy.", CHECKPOINTS)
]
Mode = Annotated[str, option("--mode", "MODE", "min, max, or auto: loss falls, the others rise.", CHECKPOINTS)]
SaveEvery = Annotated[int | None, option("--save-every", "N", "Keep every Nth epoch, not only the best.", CHECKPOINTS)]
Name = Annotated[
    str | None, option("--name", "TEMPLATE", "Names of kept files, such as e{epoch}-{loss:.2f}.", CHECKPOINTS)
]
WeightsOnly = Annotated[bool, option("--weights-only", None, "Leave the optimizer out of kept files.", CHECKPOINTS)]
Resume = Annotated[bool, option("--resume", None, "Go on with the run in --out.", CHECKPOINTS)]


def _shared(
    out: Out = "runs/run",
    weights: Weights = None,
    arch: Arch = None,
    val_data: ValData = None,
    normalize: Normalize = None,
    channels: Channels = None,
    holdout: Holdout = 0.0,
    freeze: Freeze = None,
    epochs: Epochs = 100,
    batch: Batch = 8,
    last_batch: LastBatch = "keep",
    lr: Lr = None,
    warmup: Warmup = 0.05,
    hold: Hold = 0.0,
    floor: Floor = 0.01,
    restarts: Restarts = None,
    weight_decay: WeightDecay = 0.05,
    augment: Augment = True,
    flip: Flip = 0.5,
    preview: Preview = None,
    monitor: Monitor = None,
    mode: Mode = "auto",
    save_every: SaveEvery = None,
    name: Name = None,
    weights_only: WeightsOnly = False,
    resume: Resume = False,
    seed: Seed = 0,
    device: Device = "auto",
    workers: Workers = None,
    as_json: Json = False,
) -> None:
    """Only its signature is used."""


def with_shared_flags(function: Callable[..., None]) -> Callable[..., None]:
    """Put the shared flags in the place of a command's `**shared`, where Typer finds them."""
    own = [entry for entry in signature(function).parameters.values() if entry.kind is not entry.VAR_KEYWORD]
    function.__signature__ = Signature([*own, *signature(_shared).parameters.values()])  # type: ignore[attr-defined]
    function.__annotations__ |= _shared.__annotations__
    return function


def start(task: str, given: dict[str, Any]) -> None:
    """`given` holds the command's arguments, which are named as the fields of Options are."""
    from yolotiny.importing.scanning import RUN_RECORD
    from yolotiny.training.loop import train, write_preview
    from yolotiny.training.options import Options

    options = Options(task, **{field.name: given[field.name] for field in fields(Options) if field.name in given})
    if preview := given["preview"]:
        write_preview(options, preview)
        print_json({"written": [preview]}) if given["as_json"] else print(f"Wrote {preview}")
        return
    out = given["out"]
    if train(options, out, resume=given["resume"], device=given["device"], workers=given["workers"]).session.rank:
        return
    if given["as_json"]:
        print_json(json.loads(Path(out, RUN_RECORD).read_text()))
    elif task == "detect":
        print(f'Next: yolotiny-freeze --weights "{out}" --onnx')
    else:
        print(f'Next: yolotiny convert "{out}" --backbone --out backbone.safetensors')

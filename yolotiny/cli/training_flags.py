"""What `train` and `pretrain` share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from yolotiny.cli.flags import option
from yolotiny.cli.output import print_json, print_written

if TYPE_CHECKING:
    from yolotiny.training.options import Options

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


def run_training(
    options: "Options", out: str, preview: str | None, resume: bool, device: str, workers: int | None, as_json: bool
) -> None:
    """Train, or draw the preview, and print what comes next."""
    from yolotiny.tasks.train import train, write_preview
    from yolotiny.training.options import TaskKind
    from yolotiny.training.run_folder import read_record

    if preview:
        write_preview(options, preview)
        print_written(preview, as_json)
        return
    learner = train(options, out, resume=resume, device=device, workers=workers)
    if learner.session.rank != 0:
        return
    if as_json:
        print_json(read_record(Path(out)))
    elif options.task is TaskKind.DETECT:
        print(f'Next: yolotiny-freeze --weights "{out}" --onnx')
    else:
        print(f'Next: yolotiny convert "{out}" --backbone --out backbone.safetensors')

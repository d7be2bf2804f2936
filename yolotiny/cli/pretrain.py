from typing import Annotated

from yolotiny.cli import flags
from yolotiny.cli import training_flags as shared
from yolotiny.cli.flags import option


def command(
    data: Annotated[
        str | None, option("--data", "DIR", "A folder for each class, or train/ and val/ with such folders.")
    ] = None,
    size: Annotated[str | None, option("--size", "224|WxH", "The size of the crops.")] = None,
    loader: Annotated[
        str, option("--loader", "NAME", "builtin, or dali to decode and augment with NVIDIA DALI.")
    ] = "builtin",
    out: shared.Out = "runs/run",
    weights: shared.Weights = None,
    arch: flags.Arch = None,
    val_data: shared.ValData = None,
    normalize: flags.Normalize = None,
    channels: flags.Channels = None,
    holdout: shared.Holdout = 0.0,
    freeze: shared.Freeze = None,
    epochs: shared.Epochs = 100,
    batch: shared.Batch = 8,
    last_batch: shared.LastBatch = "keep",
    lr: shared.Lr = None,
    warmup: shared.Warmup = 0.05,
    hold: shared.Hold = 0.0,
    floor: shared.Floor = 0.01,
    restarts: shared.Restarts = None,
    weight_decay: shared.WeightDecay = 0.05,
    augment: shared.Augment = True,
    flip: shared.Flip = 0.5,
    preview: shared.Preview = None,
    monitor: shared.Monitor = None,
    mode: shared.Mode = "auto",
    save_every: shared.SaveEvery = None,
    name: shared.Name = None,
    weights_only: shared.WeightsOnly = False,
    resume: shared.Resume = False,
    seed: shared.Seed = 0,
    device: shared.Device = "auto",
    workers: shared.Workers = None,
    as_json: flags.Json = False,
) -> None:
    """Train the backbone as a classifier, as a start for `train`."""
    from yolotiny.training.options import LastBatch, Loader, Mode, Options, TaskKind

    options = Options(
        task=TaskKind.CLASSIFY,
        data=data,
        size=size,
        loader=Loader.parse("--loader", loader),
        weights=weights,
        arch=arch,
        val_data=val_data,
        normalize=normalize,
        channels=channels,
        holdout=holdout,
        freeze=freeze,
        epochs=epochs,
        batch=batch,
        last_batch=LastBatch.parse("--last-batch", last_batch),
        lr=lr,
        warmup=warmup,
        hold=hold,
        floor=floor,
        restarts=restarts,
        weight_decay=weight_decay,
        augment=augment,
        flip=flip,
        monitor=monitor,
        mode=Mode.parse("--mode", mode),
        save_every=save_every,
        name=name,
        weights_only=weights_only,
        seed=seed,
    )
    shared.run_training(options, out, preview, resume, device, workers, as_json)

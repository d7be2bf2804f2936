from typing import Annotated

from yolotiny.cli import flags
from yolotiny.cli import training_flags as shared
from yolotiny.cli.flags import option


def command(
    data: flags.Data = None,
    images: flags.DataImages = None,
    split: Annotated[
        str | None, option("--split", "NAME", "The split to train on; by default `train`, if there is one.")
    ] = None,
    val_split: Annotated[str | None, option("--val-split", "NAME", "The split to validate on.")] = None,
    labels: flags.Labels = None,
    size: flags.Size = None,
    anchors: flags.Anchors = None,
    masks: flags.Masks = None,
    resize: flags.Resize = None,
    mosaic: Annotated[float, option("--mosaic", "X", "The chance of a four-image mosaic.", shared.AUGMENTATION)] = 0.5,
    flip_vertical: Annotated[
        float, option("--flip-vertical", "X", "The chance of an upside-down image.", shared.AUGMENTATION)
    ] = 0.0,
    hue: Annotated[
        float, option("--hue", "X", "The largest hue shift, as a share of the circle.", shared.AUGMENTATION)
    ] = 0.03,
    max_boxes: Annotated[
        int, option("--max-boxes", "N", "The most boxes in a training picture.", shared.AUGMENTATION)
    ] = 100,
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
    """Train or fine-tune a detector. The run freezes with no other flag."""
    from yolotiny.training.options import LastBatch, Mode, Options, TaskKind

    options = Options(
        task=TaskKind.DETECT,
        data=data,
        images=images,
        split=split,
        val_split=val_split,
        labels=labels,
        size=size,
        anchors=anchors,
        masks=masks,
        resize=resize,
        mosaic=mosaic,
        flip_vertical=flip_vertical,
        hue=hue,
        max_boxes=max_boxes,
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

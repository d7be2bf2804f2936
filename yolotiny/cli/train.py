from typing import Annotated, Any

from yolotiny.cli import flags
from yolotiny.cli.flags import option
from yolotiny.cli.training_flags import AUGMENTATION, start, with_shared_flags


@with_shared_flags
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
    mosaic: Annotated[float, option("--mosaic", "X", "The chance of a four-image mosaic.", AUGMENTATION)] = 0.5,
    flip_vertical: Annotated[
        float, option("--flip-vertical", "X", "The chance of an upside-down image.", AUGMENTATION)
    ] = 0.0,
    hue: Annotated[
        float, option("--hue", "X", "The largest hue shift, as a share of the circle.", AUGMENTATION)
    ] = 0.03,
    max_boxes: Annotated[int, option("--max-boxes", "N", "The most boxes in a training picture.", AUGMENTATION)] = 100,
    **shared: Any,
) -> None:
    """Train or fine-tune a detector. The run freezes with no other flag."""
    start("detect", {**locals(), **shared})

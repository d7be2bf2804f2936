"""What a run was asked to do. The run stores this, and `--resume` reads it back."""

from dataclasses import dataclass

from yolotiny.errors import YolotinyError, at_least, fraction
from yolotiny.string_enum import StringEnum


class TaskKind(StringEnum):
    DETECT = "detect"
    CLASSIFY = "classify"


class LastBatch(StringEnum):
    """What to do with a last batch that is short."""

    KEEP = "keep"
    DROP = "drop"
    PAD = "pad"


class Mode(StringEnum):
    """Whether the monitored figure should fall or rise."""

    AUTO = "auto"
    MIN = "min"
    MAX = "max"


class Loader(StringEnum):
    """What decodes and augments the images."""

    BUILTIN = "builtin"
    DALI = "dali"


def flag_name(field: str) -> str:
    """Spell a field of `Options` as its flag."""
    return f"--{field.replace('_', '-')}"


@dataclass(frozen=True)
class Options:
    """The flags of `train` and `pretrain` that decide the result."""

    task: TaskKind = TaskKind.DETECT
    data: str | None = None
    images: str | None = None
    split: str | None = None
    val_data: str | None = None
    val_split: str | None = None
    holdout: float = 0.0
    weights: str | None = None
    arch: str | None = None
    labels: str | None = None
    size: str | None = None
    anchors: str | None = None
    masks: str | None = None
    normalize: str | None = None
    channels: str | None = None
    resize: str | None = None
    freeze: str | None = None
    epochs: int = 100
    batch: int = 8
    last_batch: LastBatch = LastBatch.KEEP
    lr: float | None = None
    warmup: float = 0.05
    hold: float = 0.0
    floor: float = 0.01
    restarts: str | None = None
    weight_decay: float = 0.05
    augment: bool = True
    mosaic: float = 0.5
    flip: float = 0.5
    flip_vertical: float = 0.0
    hue: float = 0.03
    max_boxes: int | None = None
    monitor: str | None = None
    mode: Mode = Mode.AUTO
    save_every: int | None = None
    name: str | None = None
    weights_only: bool = False
    seed: int = 0
    loader: Loader = Loader.BUILTIN

    def __post_init__(self) -> None:
        for name in ("holdout", "warmup", "hold", "floor", "mosaic", "flip", "flip_vertical", "hue", "weight_decay"):
            fraction(flag_name(name), getattr(self, name))
        for name, lowest in (("epochs", 1), ("batch", 1), ("max_boxes", 1), ("save_every", 1), ("seed", 0)):
            if (value := getattr(self, name)) is not None:
                at_least(flag_name(name), value, lowest)
        if self.lr is not None and not 0 < self.lr < float("inf"):
            raise YolotinyError(f"--lr cannot be {self.lr}. Give a positive number, such as 0.002.")
        self.restart_fractions()

    def restart_fractions(self) -> tuple[float, ...]:
        try:
            return tuple(
                fraction("--restarts", float(part)) for part in (self.restarts or "").split(",") if part.strip()
            )
        except ValueError:
            raise YolotinyError(f"--restarts cannot be {self.restarts!r}. Give fractions: 0.05,0.15,0.3,0.5") from None

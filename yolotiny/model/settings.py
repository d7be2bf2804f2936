"""Everything about a model that its weights do not store, each with its origin."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from yolotiny.errors import YolotinyError, at_least, fraction
from yolotiny.model.cfg import parse_cfg, spell_numbers, write_cfg
from yolotiny.model.layers import Anchors
from yolotiny.model.network import Network
from yolotiny.model.preprocessing import Preprocessing

SizeLike = int | str | Sequence[int]
AnchorsLike = str | Sequence[float] | Sequence[Sequence[float]]
MasksLike = str | Sequence[Sequence[int]]

DEFAULT_MAX_BOXES = 300


def parse_size(size: SizeLike) -> tuple[int, int]:
    text = "x".join(map(str, size)) if isinstance(size, tuple | list) else str(size)
    match = re.fullmatch(r"(\d{1,9})(?:\s*[x\xd7]\s*(\d{1,9}))?", text.strip().lower())
    if match is None:
        raise YolotinyError(f"The size {size!r} cannot be read. Write 416, or width and height as 640x352.")
    return int(match[1]), int(match[2] or match[1])


def parse_anchors(anchors: AnchorsLike) -> Anchors:
    parts = re.findall(r"[^\s,;()\[\]]+", anchors) if isinstance(anchors, str) else anchors
    try:
        values = np.asarray(parts, float).ravel().tolist()
    except (ValueError, TypeError):
        values = []
    if not values or len(values) % 2 or not all(1e-3 <= value <= 1e5 for value in values):
        raise YolotinyError(
            f"The anchors {anchors!r} cannot be read. Write widths and heights in input pixels: 10,14,23,27,..."
        )
    return tuple(zip(values[::2], values[1::2], strict=True))


def parse_masks(masks: MasksLike) -> tuple[tuple[int, ...], ...]:
    groups = [group.split(",") for group in masks.strip("; ").split(";")] if isinstance(masks, str) else masks
    try:
        return tuple(tuple(int(slot) for slot in group) for group in groups)
    except (ValueError, TypeError):
        raise YolotinyError(f'The masks {masks!r} cannot be read. Write "3,4,5;0,1,2", coarsest head first.') from None


def spell_anchors(anchors: Anchors) -> str:
    return spell_numbers([side for anchor in anchors for side in anchor])


def spell_masks(masks: Sequence[Sequence[int]]) -> str:
    return ";".join(spell_numbers(mask) for mask in masks)


@dataclass(frozen=True)
class Settings:
    network: Network
    labels: tuple[str, ...]
    preprocessing: Preprocessing
    score: float
    nms: float
    max_boxes: int = DEFAULT_MAX_BOXES
    # For each setting: given, read, inferred or assumed.
    origins: Mapping[str, str] = field(default_factory=dict, compare=False)

    def __post_init__(self) -> None:
        self.network.check_size(*self.size)
        fraction("score", self.score)
        fraction("nms", self.nms)
        at_least("max_boxes", self.max_boxes, 1)

    @property
    def size(self) -> tuple[int, int]:
        return self.preprocessing.width, self.preprocessing.height

    @property
    def anchors(self) -> Anchors:
        return self.network.heads[0].yolo.anchors

    @property
    def masks(self) -> tuple[tuple[int, ...], ...]:
        return tuple(head.yolo.mask for head in self.network.heads)

    def with_preprocessing(self, **changes: Any) -> "Settings":
        return replace(self, preprocessing=replace(self.preprocessing, **changes))

    def with_thresholds(self, score: float | None, nms: float | None, max_boxes: int | None) -> "Settings":
        given: dict[str, Any] = {"score": score, "nms": nms, "max_boxes": max_boxes}
        changes = {name: value for name, value in given.items() if value is not None}
        return replace(self, **changes) if changes else self

    def spelled(self) -> dict[str, str]:
        """Each setting as `freeze` takes it on the command line."""
        return {
            "size": "{}x{}".format(*self.size),
            "anchors": spell_anchors(self.anchors),
            "masks": spell_masks(self.masks),
            "normalize": self.preprocessing.normalize,
            "channels": self.preprocessing.channels,
            "resize": self.preprocessing.resize,
            "score": f"{self.score:g}",
            "nms": f"{self.nms:g}",
        }

    def to_json(self) -> dict[str, Any]:
        steps = self.preprocessing
        return {
            "architecture": re.split(r"[/\\]", self.network.name)[-1],
            "labels": list(self.labels),
            "anchors": [list(anchor) for anchor in self.anchors],
            "masks": [list(mask) for mask in self.masks],
            "preprocessing": {
                key: getattr(steps, key) for key in ("width", "height", "resize", "normalize", "channels")
            },
            "thresholds": {"score": self.score, "nms": self.nms, "max_boxes": self.max_boxes},
            "origins": dict(self.origins),
            "network": write_cfg(replace(self.network, size=self.size, stated={})),
        }

    @classmethod
    def from_json(cls, data: Any) -> "Settings":
        """Raises ValueError where `data` is not what `to_json` writes."""
        try:
            network = parse_cfg(data["network"], str(data["architecture"]))
            labels = tuple(map(str, data["labels"]))
            preprocessing = Preprocessing(**data["preprocessing"], planes=network.planes)
            settings = cls(network, labels, preprocessing, **data["thresholds"], origins=dict(data["origins"]))
            if len(labels) != network.classes or not all(isinstance(side, int) for side in settings.size):
                raise ValueError("the labels or the size do not fit the network")
        except (KeyError, TypeError, AttributeError, YolotinyError) as error:
            raise ValueError(f"{error} is missing" if isinstance(error, KeyError) else str(error)) from error
        return settings

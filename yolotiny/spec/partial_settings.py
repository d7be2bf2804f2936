"""Settings as one source states them, and their spelling on the command line."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from yolotiny.errors import YolotinyError, choose
from yolotiny.spec.heads.anchors import Anchors, Masks
from yolotiny.spec.preprocessing import NORMALIZATIONS, Channels, Interpolation, Normalization, Resize

SizeLike = int | str | Sequence[int]
AnchorsLike = str | Sequence[float] | Sequence[Sequence[float]]
MasksLike = str | Sequence[Sequence[int]]
NumbersLike = str | float | Sequence[float]


@dataclass(frozen=True)
class PartialSettings:
    """What a cfg, a graph, a file beside the model or the user's flags say. None where they are silent."""

    labels: tuple[str, ...] | None = None
    size: tuple[int, int] | None = None
    anchors: Anchors | None = None
    masks: Masks | None = None
    normalize: Normalization | None = None
    channels: Channels | None = None
    resize: Resize | None = None
    interpolation: Interpolation | None = None
    score: float | None = None
    nms: float | None = None
    max_boxes: int | None = None
    formula: str | None = None
    clip_before_nms: bool | None = None
    padding: int | None = None
    multilabel: bool | None = None
    family: str | None = None
    license: str | None = None
    came_as_ultralytics: bool | None = None
    class_score: tuple[float, ...] | None = None
    agnostic: bool | None = None
    background: int | None = None
    matrix_sigma: float | None = None
    # The score at which PaddleDetection shows boxes, whatever lower one its graph has.
    draw_threshold: float | None = None


def parse_size(size: SizeLike) -> tuple[int, int]:
    """Read `416` or `640x352` as a width and a height."""
    text = "x".join(map(str, size)) if isinstance(size, tuple | list | np.ndarray) else str(size)
    match = re.fullmatch(r"(\d{1,9})(?:\s*[x\xd7]\s*(\d{1,9}))?", text.strip().lower())
    if match is None:
        raise YolotinyError(f"The size {size!r} cannot be read. Write 416, or width and height as 640x352.")
    return int(match[1]), int(match[2] or match[1])


def parse_numbers(numbers: NumbersLike | AnchorsLike) -> list[float]:
    """Read numbers from text or from nested lists. The result is empty if anything else is among them."""
    parts = re.findall(r"[^\s,;()\[\]]+", numbers) if isinstance(numbers, str) else numbers
    try:
        return np.asarray(parts, float).ravel().tolist()
    except (ValueError, TypeError):
        return []


def parse_anchors(anchors: AnchorsLike) -> Anchors:
    """Read `10,14,23,27` as pairs of a width and a height."""
    values = parse_numbers(anchors)
    if not values or len(values) % 2 or not all(1e-3 <= value <= 1e5 for value in values):
        raise YolotinyError(
            f"The anchors {anchors!r} cannot be read. Write widths and heights in input pixels: 10,14,23,27,..."
        )
    return tuple(zip(values[::2], values[1::2], strict=True))


def parse_masks(masks: MasksLike) -> Masks:
    """Read `3,4,5;0,1,2` as one group of anchor numbers for each head."""
    groups = [group.split(",") for group in masks.strip("; ").split(";")] if isinstance(masks, str) else masks
    try:
        return tuple(tuple(int(slot) for slot in group) for group in groups)
    except (ValueError, TypeError):
        raise YolotinyError(f'The masks {masks!r} cannot be read. Write "3,4,5;0,1,2", coarsest head first.') from None


def parse_normalization(name: str) -> Normalization:
    """Look a normalisation up by its name."""
    return NORMALIZATIONS[choose("normalize", name, NORMALIZATIONS)]


def parse_mean_and_std(mean: NumbersLike, std: NumbersLike) -> Normalization:
    """Read a mean and a std. They are pixel values, or shares of 255 if none of them is above 1."""
    means = parse_numbers(mean)
    stds = parse_numbers(std)
    are_shares = max([*means, *stds], default=0) <= 1
    return Normalization.of(means, stds, 255 if are_shares else 1)


def spell_numbers(values: Iterable[float]) -> str:
    return ",".join(f"{value:.9g}" for value in values)


def spell_anchors(anchors: Anchors) -> str:
    return spell_numbers(side for anchor in anchors for side in anchor)


def spell_masks(masks: Masks) -> str:
    return ";".join(spell_numbers(mask) for mask in masks)

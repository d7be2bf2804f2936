"""Infer the normalisation from pictures: the first batch norm remembers what the training input looked like."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import TypeVar

import numpy as np

from yolotiny.errors import YolotinyError, log
from yolotiny.model.layers import IMAGE, NORM_EPSILON
from yolotiny.model.numpy_ops import Arrays, convolve
from yolotiny.model.preprocessing import CHANNEL_ORDERS, NORMALIZATIONS
from yolotiny.model.settings import Settings
from yolotiny.support.files import PathLike
from yolotiny.support.images import list_images, load_image

T = TypeVar("T")

MOST_IMAGES = 32
# How many times better than its nearest rival a candidate must score.
_CLEAR_RATIO = 3


@dataclass(frozen=True)
class Inference:
    """None stands for a setting that the pictures do not make clear."""

    normalize: str | None
    channels: str | None
    notes: list[str]


def evenly_spaced(items: Sequence[T], most: int) -> list[T]:
    return [items[place] for place in np.linspace(0, len(items) - 1, min(most, len(items))).astype(int)]


def find_images(folder: PathLike) -> list[Path]:
    if not (paths := list_images(folder)):
        raise YolotinyError(f"{folder} is not a folder with images in it. Give a few like those it was trained on.")
    return paths


def infer_normalization(settings: Settings, arrays: Arrays, paths: Sequence[Path]) -> Inference:
    block = settings.network.live_blocks[0]
    if block.norm is None or block.conv.sources != (IMAGE,):
        return Inference(None, None, ["The network does not start with a batch norm, so its input cannot be inferred."])
    # Stretching keeps letterbox grey out of the statistics.
    steps = replace(settings.preprocessing, resize="stretch")
    canvases = []
    for path in evenly_spaced(paths, MOST_IMAGES):
        try:
            canvases.append(steps.fit(load_image(path))[0][None])
        except YolotinyError as error:
            log.warning("%s", error)
    if not canvases:
        raise YolotinyError(f"None of the images in {paths[0].parent} can be read. Give others.")
    mean, variance = (arrays[block.names[part]].astype(float) for part in ("mean", "variance"))
    variance += NORM_EPSILON
    scores = {}
    for normalize, channels in product(NORMALIZATIONS, CHANNEL_ORDERS if steps.planes == 3 else [steps.channels]):
        to_input = replace(steps, normalize=normalize, channels=channels).to_input
        outputs = (convolve(to_input(canvas), arrays[block.kernel], block.conv) for canvas in canvases)
        first, second = np.mean([[y.mean((0, 2, 3), float), (y * y).mean((0, 2, 3), float)] for y in outputs], 0)
        spread = np.maximum(second - first**2, 0) + NORM_EPSILON
        scores[normalize, channels] = (
            float(np.mean((first - mean) ** 2 / variance + np.log(spread / variance) ** 2)) + 1e-9
        )
    best = min(scores, key=lambda candidate: scores[candidate])
    lead = min(score for (name, _), score in scores.items() if name != best[0]) / scores[best]
    order_lead = (
        min((s for (name, order), s in scores.items() if name == best[0] and order != best[1]), default=0)
        / scores[best]
    )
    clear = lead >= _CLEAR_RATIO
    order_clear = min(lead, order_lead) >= _CLEAR_RATIO
    notes = [f"On {len(canvases)} images, normalize={best[0]} fits {lead:.1f} times better than the next"]
    notes[0] += "." if clear else ": not clear. Give pictures more like the training set."
    if steps.planes == 3:
        verdict = (
            "." if order_clear else ": RGB against BGR is not clear from these images; labelled ones can settle it."
        )
        notes.append(f"channels={best[1]} fits {order_lead:.1f} times better than the other order{verdict}")
    return Inference(best[0] if clear else None, best[1] if order_clear else None, notes)

"""Lay images and feature maps out in labelled grids. Every image here is BGR uint8."""

import math
from collections.abc import Iterable, Sequence

import cv2
import numpy as np

from yolotiny.arguments import checks_arguments
from yolotiny.errors import YolotinyError

__all__ = ["channel_grid", "image_grid", "image_with_features"]

_GAP = 4
_CAPTION_HEIGHT = 16
_BACKGROUND = 32


@checks_arguments
def image_grid(
    images: Sequence[np.ndarray] | np.ndarray, captions: Sequence[str] | None = None, columns: int | None = None
) -> np.ndarray:
    """Arrange grey or BGR images in rows, each under its caption. Sizes may differ."""
    tiles = [np.atleast_3d(image) for image in images] if isinstance(images, Iterable) else []
    if not tiles or any(tile.dtype != np.uint8 or tile.shape[2:] not in ((1,), (3,)) for tile in tiles):
        raise YolotinyError("A grid needs at least one image, each a uint8 array of shape [H, W] or [H, W, 3].")
    if captions is not None and len(captions) != len(tiles):
        raise YolotinyError(f"There are {len(captions)} captions for {len(tiles)} images. Give one for each.")
    columns = columns or math.ceil(math.sqrt(len(tiles)))
    band = 0 if captions is None else _CAPTION_HEIGHT
    rows = [range(start, min(start + columns, len(tiles))) for start in range(0, len(tiles), columns)]
    tops = np.cumsum([_GAP, *(max(tiles[place].shape[0] for place in row) + band + _GAP for row in rows)])
    lefts = np.cumsum([_GAP, *(max(t.shape[1] for t in tiles[c::columns]) + _GAP for c in range(len(rows[0])))])
    sheet = np.full((tops[-1], lefts[-1], 3), _BACKGROUND, np.uint8)
    for place, tile in enumerate(tiles):
        top = tops[place // columns]
        left = lefts[place % columns]
        cell = sheet[top : top + band + tile.shape[0], left : left + tile.shape[1]]
        cell[band:] = tile
        if captions is not None:
            cv2.putText(cell, captions[place], (1, band - 4), cv2.FONT_HERSHEY_SIMPLEX, 0.4, (255,) * 3, 1, cv2.LINE_AA)
    return sheet


@checks_arguments
def channel_grid(features: np.ndarray, *, limit: int = 64, side: int = 80) -> np.ndarray:
    """Show the first `limit` channels of [C, H, W], numbered, each scaled to its own range and `side` pixels wide."""
    if np.ndim(features) != 3 or not np.size(features):
        raise YolotinyError(f"Features have shape {list(np.shape(features))}. Give one image's, as [C, H, W].")
    tiles = []
    for channel in np.nan_to_num(np.asarray(features[:limit], np.float64), posinf=0, neginf=0):
        levels = ((channel - channel.min()) * (255 / (np.ptp(channel) or 1))).round().astype(np.uint8)
        size = side, max(1, round(side * levels.shape[0] / levels.shape[1]))
        resized = cv2.resize(
            levels, size, interpolation=cv2.INTER_NEAREST if side > levels.shape[1] else cv2.INTER_AREA
        )
        tiles.append(cv2.applyColorMap(resized, cv2.COLORMAP_VIRIDIS))
    return image_grid(tiles, [str(number) for number in range(len(tiles))])


@checks_arguments
def image_with_features(
    image: np.ndarray, features: np.ndarray, title: str = "features", *, limit: int = 64
) -> np.ndarray:
    """Put an image beside the `channel_grid` of its features."""
    return image_grid([image, channel_grid(features, limit=limit)], ["input", title], columns=2)

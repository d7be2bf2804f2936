"""Augmentations: pure functions of an image and a seeded generator. Pixels are BGR uint8; boxes stay in floats."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np
from numpy.random import Generator

from yolotiny.spec.preprocessing import Preprocessing

SLIVER_PIXELS = 5
Size = tuple[int, int]


@dataclass(frozen=True, eq=False)
class BoxedImage:
    pixels: np.ndarray
    boxes: np.ndarray
    class_ids: np.ndarray
    # For each box, the highest score that it is to be taught.
    certainties: np.ndarray

    def only(self, keep: np.ndarray | slice) -> "BoxedImage":
        return BoxedImage(self.pixels, self.boxes[keep], self.class_ids[keep], self.certainties[keep])

    @property
    def size(self) -> Size:
        return self.pixels.shape[1], self.pixels.shape[0]


def joined(pixels: np.ndarray, parts: Sequence[BoxedImage]) -> BoxedImage:
    """Return an image that has the boxes of all the parts."""
    columns = zip(*((part.boxes, part.class_ids, part.certainties) for part in parts), strict=True)
    return BoxedImage(pixels, *map(np.concatenate, columns))


def letterbox(scene: BoxedImage, steps: Preprocessing) -> BoxedImage:
    """Resize exactly as prediction does, by letterbox or by stretch."""
    canvas, placement = steps.fit(scene.pixels)
    boxes = placement.to_canvas(scene.boxes.clip(0, scene.size * 2), *scene.size)
    return replace(scene, pixels=canvas, boxes=boxes)


def _jittered_size(scene: BoxedImage, steps: Preprocessing, rng: Generator, scale: float, aspect: float) -> Size:
    gains = np.array([steps.width, steps.height]) / scene.size
    gains = np.full(2, gains.min()) if steps.resize == "letterbox" else gains
    zoom = (1 + scale) ** rng.uniform(-1, 1)
    skew = (1 + aspect) ** rng.uniform(-0.5, 0.5)
    width, height = np.maximum(np.rint(gains * scene.size * zoom * [skew, 1 / skew]), 1)
    return int(width), int(height)


def _paste(
    canvas: np.ndarray, scene: BoxedImage, size: Size, corner: Size, window: tuple[int, int, int, int]
) -> BoxedImage:
    """Draw `scene` at `size` with its top left at `corner`, inside `window` only. Boxes cut to a sliver are dropped."""
    (x, y) = corner
    (width, height) = size
    left = max(x, window[0])
    top = max(y, window[1])
    right = min(x + width, window[2])
    bottom = min(y + height, window[3])
    if left >= right or top >= bottom:
        return replace(scene, pixels=canvas).only(slice(0))
    canvas[top:bottom, left:right] = cv2.resize(scene.pixels, size)[top - y : bottom - y, left - x : right - x]
    whole = scene.boxes * np.tile(np.divide(size, scene.size), 2) + corner * 2
    boxes = whole.clip((left, top) * 2, (right, bottom) * 2)
    sides = boxes[:, 2:] - boxes[:, :2]
    uncut = whole[:, 2:] - whole[:, :2]
    # An object that was small to begin with is no sliver.
    keep = (sides >= np.minimum(SLIVER_PIXELS, uncut - 1e-6)).all(1) & (sides > 0).all(1)
    return replace(scene, pixels=canvas, boxes=boxes).only(keep)


def _blank(steps: Preprocessing) -> np.ndarray:
    return np.full((steps.height, steps.width, 3), steps.padding, np.uint8)


def jitter(
    scene: BoxedImage, steps: Preprocessing, rng: Generator, scale: float = 0.3, aspect: float = 0.2
) -> BoxedImage:
    """Resize by a random scale and aspect, and place anywhere on the canvas."""
    size = _jittered_size(scene, steps, rng, scale, aspect)
    x, y = (round(rng.uniform() * room) for room in (steps.width - size[0], steps.height - size[1]))
    return _paste(_blank(steps), scene, size, (x, y), (0, 0, steps.width, steps.height))


def mosaic(
    scenes: Sequence[BoxedImage], steps: Preprocessing, rng: Generator, scale: float = 0.3, aspect: float = 0.2
) -> BoxedImage:
    """Fill the four quarters around a random point, each with a random part of one scene."""
    canvas = _blank(steps)
    width = steps.width
    height = steps.height
    x, y = (round(rng.uniform(0.3, 0.7) * side) for side in (width, height))
    parts = []
    for scene, window in zip(
        scenes, ((0, 0, x, y), (x, 0, width, y), (0, y, x, height), (x, y, width, height)), strict=True
    ):
        size = _jittered_size(scene, steps, rng, scale, aspect)
        left, top = (
            window[axis] + round(rng.uniform() * (window[axis + 2] - window[axis] - size[axis])) for axis in (0, 1)
        )
        parts.append(_paste(canvas, scene, size, (left, top), window))
    return joined(canvas, parts)


def flipped(pixels: np.ndarray, boxes: np.ndarray, axis: int) -> tuple[np.ndarray, np.ndarray]:
    """Reverse an image and its boxes across (axis 0) or down (axis 1)."""
    turned = boxes.copy()
    turned[:, [axis, axis + 2]] = pixels.shape[1 - axis] - boxes[:, [axis + 2, axis]]
    return cv2.flip(pixels, 1 - axis), turned


def flip(scene: BoxedImage, rng: Generator, chance: float = 0.5, *, vertical: bool = False) -> BoxedImage:
    if rng.uniform() >= chance:
        return scene
    pixels, boxes = flipped(scene.pixels, scene.boxes, int(vertical))
    return replace(scene, pixels=pixels, boxes=boxes)


def shift_hsv(pixels: np.ndarray, turn: float, saturation: float, value: float) -> np.ndarray:
    """Rotate the hue by `turn` of the whole circle, and multiply saturation and value."""
    levels = np.arange(256)
    # OpenCV's 8-bit hue runs from 0 to 179.
    tables = np.stack([np.rint(levels + turn * 180) % 180, np.rint(levels * saturation), np.rint(levels * value)], 1)
    shifted = cv2.LUT(cv2.cvtColor(pixels, cv2.COLOR_BGR2HSV), tables.clip(0, 255).astype(np.uint8)[None])
    return cv2.cvtColor(shifted, cv2.COLOR_HSV2BGR)


def hsv_jitter(pixels: np.ndarray, rng: Generator, hue: float = 0.03, gain: float = 1.3) -> np.ndarray:
    return shift_hsv(pixels, rng.uniform(-hue, hue), gain ** rng.uniform(-1, 1), gain ** rng.uniform(-1, 1))


def pad_boxes(scene: BoxedImage, most: int) -> tuple[np.ndarray, np.ndarray, int]:
    """Return exactly `most` boxes and class ids, the largest first and then zeros, and the number that did not fit."""
    order = np.argsort(-(scene.boxes[:, 2:] - scene.boxes[:, :2]).prod(1), kind="stable")[:most]
    boxes = np.zeros((most, 4), np.float32)
    class_ids = np.zeros(most, np.int32)
    boxes[: len(order)], class_ids[: len(order)] = scene.boxes[order], scene.class_ids[order]
    return boxes, class_ids, len(scene.boxes) - len(order)


def random_resized_crop(pixels: np.ndarray, size: Size, rng: Generator, least_area: float = 0.08) -> np.ndarray:
    height, width = pixels.shape[:2]
    area = rng.uniform(least_area, 1) * width * height
    aspect = (4 / 3) ** rng.uniform(-1, 1) * size[0] / size[1]
    w, h = (
        min(max(round(math.sqrt(square)), 1), side)
        for square, side in ((area * aspect, width), (area / aspect, height))
    )
    x = rng.integers(width - w + 1)
    y = rng.integers(height - h + 1)
    return cv2.resize(pixels[y : y + h, x : x + w], size)


def colour_jitter(pixels: np.ndarray, rng: Generator, spread: float = 0.4) -> np.ndarray:
    """Scale brightness, contrast and saturation, each by a factor within `spread` of 1."""
    brightness, contrast, saturation = rng.uniform(1 - spread, 1 + spread, 3)
    grey = cv2.cvtColor(cv2.cvtColor(pixels, cv2.COLOR_BGR2GRAY), cv2.COLOR_GRAY2BGR)
    gain = brightness * contrast
    return cv2.addWeighted(pixels, gain * saturation, grey, gain * (1 - saturation), (brightness - gain) * grey.mean())


def centre_window(width: int, height: int, size: Size, share: float = 0.875) -> tuple[int, int, int, int]:
    """Return the left, top, width and height of the middle of an image, in the shape of `size`."""
    scale = share * min(width / size[0], height / size[1])
    across = max(1, round(size[0] * scale))
    down = max(1, round(size[1] * scale))
    return (width - across) // 2, (height - down) // 2, across, down


def centre_crop(pixels: np.ndarray, size: Size, share: float = 0.875) -> np.ndarray:
    """Cut out the middle, as if the shorter side were resized to `size / share` and `size` cut from that."""
    left, top, width, height = centre_window(pixels.shape[1], pixels.shape[0], size, share)
    return cv2.resize(pixels[top : top + height, left : left + width], size)

"""What a camera does to an image on a bad day. The gate tests on such copies, and distillation learns on them."""

from collections.abc import Callable, Mapping

import cv2
import numpy as np
from numpy.random import Generator

# From BGR pixels and a strength, where 0 is about harmless and 1 is what the gate tests.
Spoiler = Callable[[np.ndarray, float, Generator], np.ndarray]

_DARKEST = 0.35
_BRIGHTEST = 1.6
# The Gaussian's sigma, as a share of the longer side.
_BLUR = 0.003
_NOISE = 12.0
_BEST_QUALITY = 90
_WORST_QUALITY = 15
# Where a colour is picked, in shares of a box's sides; and how far from it, in levels, others still change with it.
_MIDDLE_OF_A_BOX = ((0.3, 0.15), (0.7, 0.85))
_LIKE_COLOURS = (40, 90)
# So often the new colour is one of the image's own. Otherwise it is a grey with this much of a tint.
_CAMOUFLAGED = 0.5
_TINT = 40
# So often it changes in all rows. Otherwise it does within this share of the box's height, as a shirt would.
_ALL_OVER = 0.3
_BAND = (0.15, 0.4)


def darker(pixels: np.ndarray, strength: float, _: Generator) -> np.ndarray:
    return cv2.convertScaleAbs(pixels, alpha=_DARKEST**strength)


def brighter(pixels: np.ndarray, strength: float, _: Generator) -> np.ndarray:
    return cv2.convertScaleAbs(pixels, alpha=_BRIGHTEST**strength)


def blurred(pixels: np.ndarray, strength: float, _: Generator) -> np.ndarray:
    return cv2.GaussianBlur(pixels, (0, 0), max(_BLUR * strength * max(pixels.shape), 0.1))


def noisy(pixels: np.ndarray, strength: float, rng: Generator) -> np.ndarray:
    noise = rng.standard_normal(pixels.shape, np.float32) * np.float32(_NOISE * strength)
    return cv2.add(pixels, noise, dtype=cv2.CV_8U)


def compressed(pixels: np.ndarray, strength: float, _: Generator) -> np.ndarray:
    quality = round(_BEST_QUALITY * (_WORST_QUALITY / _BEST_QUALITY) ** strength)
    return np.asarray(cv2.imdecode(cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, quality])[1], 1))


def repainted(pixels: np.ndarray, box: np.ndarray, rng: Generator) -> np.ndarray:
    """Give one of an object's colours another, as other clothes or paint would.

    It changes across the image's whole width, since a change within the box alone would give the box away.
    """
    height, width = pixels.shape[:2]
    point = box[:2] + rng.uniform(*_MIDDLE_OF_A_BOX) * (box[2:] - box[:2])
    x, y = point.clip(0, (width - 1, height - 1)).astype(int)
    old = pixels[y, x].astype(np.float32)
    if rng.uniform() < _CAMOUFLAGED:
        new = pixels[rng.integers(height), rng.integers(width)]
    else:
        new = rng.uniform(0, 255) + rng.normal(0, _TINT, 3)
    reach = height if rng.uniform() < _ALL_OVER else rng.uniform(*_BAND) * (box[3] - box[1])
    rows = slice(max(int(y - reach), 0), int(y + reach) + 1)
    distances = np.square(pixels[rows] - old).sum(2, keepdims=True) / np.float32(rng.uniform(*_LIKE_COLOURS) ** 2)
    result = pixels.copy()
    result[rows] = cv2.add(pixels[rows], np.exp(-np.square(distances)) * np.float32(new - old), dtype=cv2.CV_8U)
    return result


SPOILERS: Mapping[str, Spoiler] = {one.__name__: one for one in (darker, brighter, blurred, noisy, compressed)}

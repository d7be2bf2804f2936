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


SPOILERS: Mapping[str, Spoiler] = {one.__name__: one for one in (darker, brighter, blurred, noisy, compressed)}

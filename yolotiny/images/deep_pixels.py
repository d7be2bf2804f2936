"""Bring pixels of 10 to 16 bits, and floating-point ones, down to 8."""

import cv2
import numpy as np

from yolotiny.errors import YolotinyError, log

_DEPTHS = (8, 10, 12, 14, 16)
# A median over this many pixels each way hides hot pixels, and whole hot rows or columns.
_MEDIAN_SIDE = 3
# Resampling leaves values a little outside their range.
_OVERSHOOT = 0.1


def to_8_bits(array: np.ndarray, name: str) -> np.ndarray:
    """Scale uint16 pixels by the depth that they really use. Cameras store 10, 12 or 14 bits in 16-bit files."""
    array = np.ascontiguousarray(array)
    # At the border a median repeats the last pixel, so there a mirror image is given in its place.
    mirrored = cv2.copyMakeBorder(array, 1, 1, 1, 1, cv2.BORDER_REFLECT_101)
    peak = int(cv2.medianBlur(mirrored, _MEDIAN_SIDE)[1:-1, 1:-1].max()) or int(array.max())
    bits = next(bits for bits in _DEPTHS if peak < 1 << bits)
    # A few values just past a depth are real highlights, where a hot pixel is far brighter than all else.
    if bits < 16 and (array >> bits).any() and not (array >> (bits + 1)).any() and peak >= 1 << (bits - 1):
        bits += 2
    if bits < 16 and peak:
        hot = int(np.count_nonzero(array >> bits))
        aside = f", apart from {hot:,} in hot pixels" if hot else ""
        log.warning(
            "%s is a 16-bit image whose values fit in %d bits%s; it was scaled as %d-bit data.", name, bits, aside, bits
        )
    return cv2.convertScaleAbs(array, alpha=255 / ((1 << bits) - 1))


def floats_to_8_bits(array: np.ndarray, name: str) -> np.ndarray:
    """Scale floating-point pixels from 0 to 1. Others may be heights or temperatures, whose range is unknown."""
    low = array.min()
    high = array.max()
    if not -_OVERSHOOT <= low <= high <= 1 + _OVERSHOOT:
        raise YolotinyError(
            f"{name} holds floating-point samples from {low:g} to {high:g}. Scale them to 0 to 1, or to 8 or 16 bits."
        )
    return np.rint(array.clip(0, 1) * 255).astype(np.uint8)

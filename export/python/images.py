"""From an image file to upright BGR pixels of 8 bits."""

import os
import struct
from pathlib import Path

import cv2
import numpy as np

from yolotiny.errors import YolotinyError
from yolotiny.images.deep_pixels import floats_to_8_bits, to_8_bits
from yolotiny.images.jpeg import SCAN_MARKER, exif_orientation, has_grey_corner, jpeg_segments, reduction, upright

from settings import INPUT, scaled_size

JPEG_FRAMES = (0xC0, 0xC1, 0xC2)  # The markers before a JPEG's size.
REDUCED = {1: cv2.IMREAD_COLOR, **{factor: getattr(cv2, f"IMREAD_REDUCED_COLOR_{factor}") for factor in (2, 4, 8)}}


def read_bytes(path):
    try:
        return Path(path).read_bytes() if os.path.isfile(path) else b""
    except OSError as error:
        raise YolotinyError(f"{path} cannot be read: {error.strerror}.") from None


def jpeg_size(data):
    """Return the width and the height at which a JPEG is stored, or None for any other file."""
    frames = (at for marker, at in jpeg_segments(data) if marker in JPEG_FRAMES)
    sizes = (struct.unpack_from(">HH", data, at + 5)[::-1] for at in frames)
    return next(filter(all, sizes), None)


def webp_orientation(data):
    """Return the EXIF orientation of a WebP, from 1 to 8. Only newer versions of OpenCV would apply it."""
    at = 12
    while at + 8 < len(data) and data[at : at + 4] != b"EXIF":
        length = int.from_bytes(data[at + 4 : at + 8], "little")
        at += 8 + length + length % 2
    return exif_orientation(data[at + 8 :])


def with_opencv(data, flags):
    try:
        return cv2.imdecode(np.frombuffer(data, np.uint8), flags)
    except cv2.error:  # It is empty, or too large.
        return None


def is_cut_jpeg(data, flags, pixels):
    """Say whether a JPEG lacks its end. OpenCV fills that with grey, and says nothing."""
    scan = next((at for marker, at in jpeg_segments(data) if marker == SCAN_MARKER), None)
    if scan is None:
        return False
    end = data.find(b"\xff\xd9", scan)
    if end < 0:
        return True
    # Some programs close a cut file. Only then do further bytes before the end marker change its pixels.
    return has_grey_corner(pixels) and not np.array_equal(
        pixels, with_opencv(data[:end] + b"U" * 64 + data[end:], flags)
    )


def decode_image(data, path, flags=cv2.IMREAD_COLOR):
    is_webp = data[8:12] == b"WEBP"
    flags |= cv2.IMREAD_ANYDEPTH | is_webp * cv2.IMREAD_IGNORE_ORIENTATION
    image = with_opencv(data, flags)
    if image is None:
        raise YolotinyError(f"{path} is missing, or is not an image that OpenCV {cv2.__version__} can read.")
    if is_cut_jpeg(data, flags, image):
        raise YolotinyError(f"{path} is truncated or damaged: the JPEG ends before its last pixel. Copy it again.")
    if image.dtype.kind == "f":
        return floats_to_8_bits(image, path)
    if image.dtype != np.uint8:
        return to_8_bits(image.astype(np.int32).clip(0, 65535).astype(np.uint16), path)
    return upright(image, webp_orientation(data)) if is_webp else image


def read_image(path):
    """Return a file's upright BGR pixels."""
    return decode_image(read_bytes(path), path)


def read_reduced(path):
    """Return a file's pixels, and its width and height. If the export says so, a large JPEG gives fewer pixels."""
    data = read_bytes(path)
    size = jpeg_size(data) if INPUT.get("reduced") else None
    if size is None:
        image = decode_image(data, path)
        return image, image.shape[1::-1]
    factor = reduction(*size, scaled_size)
    image = decode_image(data, path, REDUCED[factor])
    if (image.shape[1] - image.shape[0]) * (size[0] - size[1]) < 0:
        # Its EXIF orientation has turned it, and so it may need another factor.
        size = size[::-1]
        if reduction(*size, scaled_size) != factor:
            image = decode_image(data, path, REDUCED[reduction(*size, scaled_size)])
    return image, size

"""Decode a JPEG quickly, upright and at a fraction of its size, and notice one that was cut short."""

import io
import itertools
import math
import re
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

import cv2
import numpy as np
import simplejpeg

from yolotiny.images.finding import JPEG_START

# From a JPEG's bytes to upright BGR pixels.
JpegDecoder = Callable[[bytes], np.ndarray]
# From an image's width and height to those at which it will be used.
NeededSize = Callable[[int, int], tuple[int, int]]

SCAN_MARKER = 0xDA
_EXIF_MARKER = 0xE1
_EXIF = b"Exif\0\0"
_LONGEST_SEGMENT = 1 << 16
_ORIENTATION = 0x0112
_TIFF_LONG = 4
_JPEG_END = b"\xff\xd9"
_JPEG_SCAN = b"\xff\xda"
_JPEG_PROGRESSIVE = b"\xff\xc2"
# OpenCV's code for the mirroring that each EXIF orientation needs, after any exchange of rows and columns.
_MIRRORS = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}
# A JPEG file with so many images of one size is a video.
_FEWEST_FRAMES = 3
_MOST_COMPARED = 12
_LONGEST_HEADER = 1 << 18
_MID_GREY = bytes([128] * 3)


@dataclass(frozen=True)
class Header:
    """An image's size as it is stored, and the EXIF orientation, from 1 to 8, that makes it upright."""

    width: int
    height: int
    orientation: int = 1

    @property
    def turned(self) -> bool:
        """Whether making it upright exchanges its width and height."""
        return self.orientation in (5, 6, 7, 8)

    @property
    def upright_size(self) -> tuple[int, int]:
        return (self.height, self.width) if self.turned else (self.width, self.height)


def pillow(module: str = "Image") -> Any:
    """Return a module of Pillow's. It is slow to import, and neither a video nor a usual JPEG needs it."""
    return import_module(f"PIL.{module}")


def header_of(image: Any) -> Header:
    """Return the header of an image that Pillow has opened."""
    orientation = image.getexif().get(_ORIENTATION, 1) if "exif" in image.info else 1
    return Header(image.width, image.height, orientation if orientation in range(1, 9) else 1)


def jpeg_segments(data: bytes) -> Iterator[tuple[int, int]]:
    """Yield each marker of a JPEG with its place, up to the first scan. Any other file has none."""
    at = 2
    while data.startswith(JPEG_START) and at + 9 < len(data) and data[at] == 0xFF:
        marker, length = struct.unpack_from(">BH", data, at + 1)
        yield marker, at
        if marker == SCAN_MARKER:
            return
        # A marker may be padded with further bytes of 0xFF.
        at += 1 if marker == 0xFF else 2 + length


def exif_orientation(exif: bytes) -> int:
    """Return the orientation in an EXIF block, from 1 to 8. Pillow would hold up all threads while it parses one."""
    # Some tools write the prefix twice, and a WebP may have none.
    tiff = exif.lstrip(_EXIF)

    def number(start: int, count: int) -> int:
        return int.from_bytes(tiff[start : start + count], "little" if tiff.startswith(b"II") else "big")

    first = number(4, 4) + 2
    for entry in range(first, min(first + 12 * number(first - 2, 2), len(tiff)), 12):
        if number(entry, 2) == _ORIENTATION:
            orientation = number(entry + 8, 4 if number(entry + 2, 2) == _TIFF_LONG else 2)
            return orientation if 1 <= orientation <= 8 else 1
    return 1


def reduction(width: int, height: int, needed: NeededSize, nearly: float = 0.9) -> int:
    """Return the largest factor by which a JPEG can shrink as it is decoded, and keep nearly the needed size."""
    needed_width, needed_height = needed(width, height)
    room = min(width / needed_width, height / needed_height) / nearly
    return next((factor for factor in (8, 4, 2) if factor <= room), 1)


def upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Turn and mirror pixels as an EXIF orientation asks."""
    if orientation > 4:
        pixels = cv2.transpose(pixels)
    return cv2.flip(pixels, _MIRRORS[orientation]) if orientation in _MIRRORS else pixels


def jpeg_header(data: bytes) -> Header | None:
    """Read the header of a colour or grey JPEG. None for any other file, and for the few that only Pillow reads."""
    if not data.startswith(JPEG_START):
        return None
    try:
        height, width, colours, _ = simplejpeg.decode_jpeg_header(data, strict=False)
    except (ValueError, LookupError):  # The second is for a subsampling that simplejpeg has no name for.
        return None
    if colours not in ("YCbCr", "Gray", "RGB"):
        return None
    starts = (at + 4 for marker, at in jpeg_segments(data) if marker == _EXIF_MARKER)
    exif = next((data[start : start + _LONGEST_SEGMENT] for start in starts if data.startswith(_EXIF, start)), b"")
    if exif and b"tiff:Orientation" in data:
        # Where EXIF states no orientation, Pillow takes XMP's, and the two readers must agree.
        return header_of(pillow().open(io.BytesIO(data), formats=["JPEG"]))
    return Header(width, height, exif_orientation(exif))


def _jpeg_pixels(data: bytes, smallest: tuple[int, int] | None) -> np.ndarray | None:
    """Decode in full, or at the least fraction that has the `smallest` size. None if only Pillow can tell.

    A file that was cut short is refused.
    """
    size = {"min_width": smallest[0], "min_height": smallest[1]} if smallest else {}
    decode = partial(simplejpeg.decode_jpeg, data, "BGR", **size)
    try:
        return decode(strict=True)
    except ValueError as warning:
        if re.search("premature end of JPEG file", str(warning), re.IGNORECASE):
            raise ValueError("the JPEG ends before its last pixel") from None
        if re.search("premature end|instead of RST", str(warning), re.IGNORECASE):
            raise ValueError("the JPEG was cut short, and then closed with an end marker") from None
        # Many cameras pad the last block. After any other warning, such as for stray bytes, the rest is unchecked.
        return decode(strict=False) if "before marker 0xd9" in str(warning) else None


def has_grey_corner(pixels: np.ndarray) -> bool:
    """Say whether an image ends as a cut JPEG does, whose missing blocks decoders fill with mid grey."""
    corners = (pixels[0, 0], pixels[0, -1], pixels[-1, 0], pixels[-1, -1])
    return any(corner.tobytes() == _MID_GREY for corner in corners)


def _may_be_cut(data: bytes, pixels: np.ndarray) -> bool:
    """Say whether a JPEG is worth a second look."""
    # A progressive file that is cut lacks only detail, so its pixels show nothing.
    is_progressive = _JPEG_PROGRESSIVE in data
    lacks_end = data.rfind(_JPEG_END) < data.rfind(_JPEG_SCAN)
    return is_progressive or lacks_end or has_grey_corner(pixels)


def decode_jpeg(
    data: bytes, header: Header, needed: NeededSize | None, decoder: JpegDecoder | None
) -> np.ndarray | None:
    """Return upright BGR pixels, reduced if far fewer are `needed`. None if only Pillow can read the file."""
    if decoder:
        decoded = decoder(data)
        is_whole = not _may_be_cut(data, decoded) or _jpeg_pixels(data, (1, 1)) is not None
        return decoded if is_whole else None
    factor = reduction(*header.upright_size, needed) if needed else 1
    reduced = math.ceil(header.width / factor), math.ceil(header.height / factor)
    pixels = _jpeg_pixels(data, reduced if factor > 1 else None)
    return None if pixels is None else upright(pixels, header.orientation)


def is_motion_jpeg(data: bytes) -> bool:
    """Say whether a JPEG is followed by more of its size. Previews are smaller, and an MPO says what it is."""
    if data.count(JPEG_START) < _FEWEST_FRAMES or b"MPF\0" in data:
        return False
    starts = itertools.islice(re.finditer(re.escape(JPEG_START), data), _MOST_COMPARED)
    headers = (jpeg_header(data[start.start() : start.start() + _LONGEST_HEADER]) for start in starts)
    sizes = [(header.width, header.height) if header else None for header in headers]
    return sizes[0] is not None and sizes.count(sizes[0]) >= _FEWEST_FRAMES

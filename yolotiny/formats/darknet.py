"""Darknet's `.weights`: a short header, then floats with no names and no shapes."""

import struct
from collections.abc import Iterable

import numpy as np


def has_blank_version(data: bytes) -> bool:
    """Say whether a header is five numbers of which only the images seen are set, as PyTorch YOLOv3s write it."""
    return len(data) > 20 and not any(data[:12]) and not any(data[16:20])


def images_seen(data: bytes) -> int | None:
    """Return how many images training had seen. Converters write 0, which says nothing."""
    return int.from_bytes(data[12 : header_size(data)], "little") or None if len(data) >= 16 else None


def header_size(data: bytes) -> int:
    """Count the header's bytes: three version numbers, then the images seen in 4 bytes or 8."""
    major, minor = struct.unpack_from("<ii", data)
    # A 32-bit build writes version 0.2 with a 4-byte image count. Then a weight stands where the high half would be 0.
    is_wide = (major * 10 + minor >= 2 or has_blank_version(data)) and int.from_bytes(data[16:20], "little") < 1 << 16
    return 20 if is_wide else 16


def darknet_file(arrays: Iterable[np.ndarray], seen: int = 0) -> bytes:
    """Return float32 arrays as a file of version 0.2."""
    return b"".join([struct.pack("<iiiq", 0, 2, 0, seen), *(array.tobytes() for array in arrays)])

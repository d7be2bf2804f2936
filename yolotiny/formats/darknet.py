"""Darknet's `.weights`: a short header, then floats with no names and no shapes."""

import struct
from collections.abc import Iterable

import numpy as np


def header_size(data: bytes) -> int:
    """Count the header's bytes: three version numbers, then the images seen in 4 bytes or 8."""
    major, minor = struct.unpack_from("<ii", data)
    # A 32-bit build writes version 0.2 with a 4-byte image count. Then a weight stands where the high half would be 0.
    is_wide = major * 10 + minor >= 2 and int.from_bytes(data[16:20], "little") < 1 << 16
    return 20 if is_wide else 16


def darknet_file(arrays: Iterable[np.ndarray]) -> bytes:
    """Return float32 arrays as a file of version 0.2."""
    return b"".join([struct.pack("<iiiq", 0, 2, 0, 0), *(array.tobytes() for array in arrays)])

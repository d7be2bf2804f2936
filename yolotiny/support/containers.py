"""Tell a video file by its first bytes, and see from its own framing whether it was cut short.

A container's frame count is only an estimate, so it cannot tell that.
"""

import re
from collections.abc import Callable
from enum import Enum
from pathlib import Path
from typing import BinaryIO

_HEAD_BYTES = 1024
_TS_PACKET = 188


class Container(Enum):
    """The video containers, each with how its files start."""

    MP4 = rb".{4}(ftyp(?!hei|mif1|avif|M4A)|moov|mdat|wide|free|skip|styp)"
    MATROSKA = rb"\x1a\x45\xdf\xa3"
    AVI = rb"RIFF.{4}AVI "
    TRANSPORT_STREAM = rb"G.{187}G.{187}G"
    CAMCORDER_STREAM = rb".{4}G.{191}G.{191}G"
    FLV = rb"FLV\x01"
    ASF = rb"\x30\x26\xb2\x75\x8e\x66\xcf\x11"
    # MPEG program streams, and bare MPEG, H.264 or H.265.
    BARE_STREAM = rb"\0?\0\0\x01[\xba\xb3\xb0\x09\x06\x67\x27\x40\x46\x47]"
    OTHER = rb"OggS|YUV4MPEG2|DKIF|\.RMF|\x06\x0e\x2b\x34|nut/multi"


def container_of(path: Path) -> Container | None:
    """Return the container of a video file, or None for any other file."""
    try:
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
    except OSError:
        return None
    if head.startswith((b"\xff\xd8", b"GIF8", b"\x89PNG")):
        return None
    return next((container for container in Container if re.match(container.value, head, re.DOTALL)), None)


def _runs_past(file: BinaryIO, size: int, start: int, part_length: Callable[[bytes], int]) -> bool:
    """Step over the parts of a file by the length that each declares. A length of 0 ends the search."""
    position = start
    while position < size:
        file.seek(position)
        length = part_length(file.read(16))
        if not length:
            return False
        position += length
    return position > size


def _box_length(head: bytes) -> int:
    # Some phones append data of their own, which is not a box.
    if not head[4:8].isalnum():
        return 0
    length = int.from_bytes(head[:4], "big")
    return int.from_bytes(head[8:16], "big") if length == 1 else length


def _element_length(head: bytes) -> int:
    """Read the header of a Matroska element. One of unknown length, as recorders write, is stepped into."""
    id_bytes = 9 - head[0].bit_length()
    if id_bytes > 4:
        return 0
    size_bytes = 9 - head[id_bytes].bit_length() if id_bytes < len(head) else 1
    unknown = (1 << 7 * size_bytes) - 1
    length = int.from_bytes(head[id_bytes : id_bytes + size_bytes], "big") & unknown
    return id_bytes + size_bytes + (0 if length == unknown else length)


def _riff_length(head: bytes) -> int:
    return 8 + int.from_bytes(head[4:8], "little") if head.startswith(b"RIFF") else 0


def _flv_tag_length(head: bytes) -> int:
    return 15 + int.from_bytes(head[1:4], "big")


def _asf_object_length(file: BinaryIO) -> int:
    return int.from_bytes(file.read(8), "little")


def is_cut_short(path: Path) -> bool:
    """Say whether a video ends before its own framing does. A bare stream has none, and so cannot be told."""
    size = path.stat().st_size
    with path.open("rb") as file:
        match container_of(path):
            case Container.MP4:
                return _runs_past(file, size, 0, _box_length)
            case Container.MATROSKA:
                return _runs_past(file, size, 0, _element_length)
            case Container.AVI:
                return _runs_past(file, size, 0, _riff_length)
            case Container.FLV:
                return _runs_past(file, size, 13, _flv_tag_length)
            case Container.ASF:
                return _runs_past(file, size, 0, lambda _: _asf_object_length(file))
            case Container.TRANSPORT_STREAM:
                return size % _TS_PACKET != 0
            case Container.CAMCORDER_STREAM:
                return size % (_TS_PACKET + 4) != 0
    return False

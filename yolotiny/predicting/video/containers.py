"""Tell a video file by its first bytes, and see from its own framing whether it was cut short.

A container's frame count is only an estimate, and FFmpeg takes most cuts for the end, so neither can tell that.
"""

import re
from collections.abc import Callable
from enum import Enum
from pathlib import Path
from typing import BinaryIO

from yolotiny.support.image_files import IMAGE_SUFFIXES, JPEG_START, is_image_file
from yolotiny.support.jpeg import is_motion_jpeg

# A file with one of these suffixes that is no video gets a video's error message.
VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv", ".flv", ".mjpeg", ".mjpg"}
)
_HEAD_BYTES = 1024
# Enough for a few frames of any camera.
_MOTION_JPEG_BYTES = 16 << 20
_TS_PACKET = 188


class Container(Enum):
    """The video containers, each with how its files start."""

    MP4 = rb".{4}(ftyp(?!hei|hev[cx]|m[is]f1|avi[fs]|M4A|crx )|moov|mdat|wide|free|skip|styp)"
    MATROSKA = rb"\x1a\x45\xdf\xa3"
    AVI = rb"RIFF.{4}AVI "
    TRANSPORT_STREAM = rb"G.{187}G.{187}G"
    CAMCORDER_STREAM = rb".{4}G.{191}G.{191}G"
    FLV = rb"FLV\x01"
    ASF = rb"\x30\x26\xb2\x75\x8e\x66\xcf\x11"
    # MPEG program streams, and bare MPEG, H.264 or H.265.
    BARE_STREAM = rb"\0?\0\0\x01[\xba\xb3\xb0\x09\x06\x67\x27\x40\x46\x47]"
    # JPEGs end to end, and the same as a camera serves them over HTTP.
    MOTION_JPEG = rb"\xff\xd8\xff"
    MULTIPART_JPEG = rb"(\r\n)?--[^\r\n]*\r?\n([^\r\n]+\r?\n)*?(?i:content-type): *image/jpe?g"
    OTHER = rb"OggS|YUV4MPEG2|DKIF|\.RMF|\x06\x0e\x2b\x34|nut/multi"


def _is_named_or_seen_as_video(path: Path) -> bool:
    """Tell motion JPEG from one JPEG. One with an image's name is not read here, but refused when it is loaded."""
    suffix = path.suffix.lower()
    if suffix in (".mjpeg", ".mjpg", *IMAGE_SUFFIXES):
        return suffix not in IMAGE_SUFFIXES
    with path.open("rb") as file:
        return is_motion_jpeg(file.read(_MOTION_JPEG_BYTES))


def container_of(path: Path) -> Container | None:
    """Return the container of a video file, or None for any other file."""
    try:
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
    except OSError:
        return None
    if head.startswith((b"GIF8", b"\x89PNG")) or (head.startswith(JPEG_START) and not _is_named_or_seen_as_video(path)):
        return None
    return next((container for container in Container if re.match(container.value, head, re.DOTALL)), None)


def is_video_file(path: Path) -> bool:
    """Say whether a file is a video, by its content or else by its suffix."""
    return container_of(path) is not None or (path.suffix.lower() in VIDEO_SUFFIXES and not is_image_file(path))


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
            case Container.MOTION_JPEG:
                file.seek(max(size - _HEAD_BYTES, 0))
                return b"\xff\xd9" not in file.read()
            case Container.TRANSPORT_STREAM:
                return size % _TS_PACKET != 0
            case Container.CAMCORDER_STREAM:
                return size % (_TS_PACKET + 4) != 0
    return False

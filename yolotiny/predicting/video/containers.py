"""Tell a video file by its first bytes."""

import re
from enum import Enum
from pathlib import Path

from yolotiny.images.finding import IMAGE_SUFFIXES, JPEG_START, is_image_file
from yolotiny.images.jpeg import is_motion_jpeg

# A file with one of these suffixes that is no video gets a video's error message.
VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv", ".flv", ".mjpeg", ".mjpg"}
)
_MARK_BYTES = 1024
# Enough for a few frames of any camera.
_MOTION_JPEG_BYTES = 16 << 20


class Container(Enum):
    """The video containers, each with how its files start."""

    MP4 = rb".{4}(ftyp(?!hei|hev[cx]|m[is]f1|avi[fs]|M4A|crx )|moov|mdat|wide|free|skip|styp)"
    MATROSKA = rb"\x1a\x45\xdf\xa3"
    AVI = rb"RIFF.{4}AVI "
    TRANSPORT_STREAM = rb"G.{187}G.{187}G"
    CAMCORDER_STREAM = rb".{4}G.{191}G.{191}G"
    FLV = rb"FLV\x01"
    ASF = rb"\x30\x26\xb2\x75\x8e\x66\xcf\x11"
    OGG = rb"OggS"
    IVF = rb"DKIF"
    PROGRAM_STREAM = rb"\0\0\x01\xba"
    # MPEG, H.264 or H.265, with no container.
    BARE_STREAM = rb"\0?\0\0\x01[\xba\xb3\xb0\x09\x06\x67\x27\x40\x46\x47]"
    # JPEGs end to end, and the same as a camera serves them over HTTP.
    MOTION_JPEG = rb"\xff\xd8\xff"
    MULTIPART_JPEG = rb"(\r\n)?--[^\r\n]*\r?\n([^\r\n]+\r?\n)*?(?i:content-type): *image/jpe?g"
    OTHER = rb"YUV4MPEG2|\.RMF|\x06\x0e\x2b\x34|nut/multi"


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
            head = file.read(_MARK_BYTES)
    except OSError:
        return None
    if head.startswith((b"GIF8", b"\x89PNG")) or (head.startswith(JPEG_START) and not _is_named_or_seen_as_video(path)):
        return None
    return next((container for container in Container if re.match(container.value, head, re.DOTALL)), None)


def is_video_file(path: Path) -> bool:
    """Say whether a file is a video, by its content or else by its suffix."""
    return container_of(path) is not None or (path.suffix.lower() in VIDEO_SUFFIXES and not is_image_file(path))

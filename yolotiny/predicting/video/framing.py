"""See from a video file's own framing whether it is whole.

FFmpeg takes a cut, or a tail of zeros, for the end, and most containers' frame counts are only estimates.
"""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from yolotiny.predicting.video.containers import Container, container_of

_HEAD_BYTES = 288
_TAIL_BYTES = 512
_TS_PACKET = 188
_TS_SYNC = 0x47
_TS_PACKETS_AT_ONCE = 50_000
_SEGMENT = 0x18538067
_CLUSTER = 0x1F43B675
# What a Matroska segment or a cluster may hold.
_ELEMENTS = frozenset(
    {0x1A45DFA3, _SEGMENT, _CLUSTER, 0x114D9B74, 0x1549A966, 0x1654AE6B, 0x1C53BB6B, 0x1254C367, 0x1043A770, 0x1941A469}
    | {0xE7, 0xA3, 0xA0, 0xA7, 0xAB, 0xAF, 0x5854, 0xEC, 0xBF}
)
# From the first bytes of a part to the number of bytes until the next. None where they start no part.
_Step = Callable[[bytes], int | None]


def _read(file: BinaryIO, start: int, count: int = _HEAD_BYTES) -> bytes:
    file.seek(start)
    return file.read(count)


def _parts_end(file: BinaryIO, start: int, stop: int, step: _Step) -> int:
    """Step over parts by the length that each declares. Return where they end, which in a whole file is `stop`."""
    position = start
    while position < stop:
        head = _read(file, position)
        length = step(head) if head else None
        if not length:
            break
        position += length
    return position


def _box_length(head: bytes) -> int | None:
    if not head[4:8].isalnum():
        return None
    length = int.from_bytes(head[:4], "big")
    return int.from_bytes(head[8:16], "big") if length == 1 else length


def _boxes(file: BinaryIO, start: int, stop: int, kind: bytes) -> Iterator[tuple[int, int]]:
    """Yield where the content of each MP4 box of a kind starts and stops."""
    while start < stop:
        head = _read(file, start)
        length = _box_length(head)
        if not length:
            return
        if head[4:8] == kind:
            yield start + 8, start + length
        start += length


def _is_whole_mp4(file: BinaryIO, size: int) -> bool:
    end = _parts_end(file, 0, size, _box_length)
    # Some phones append data of their own, which is not a box. After a fragment, it is what became of the next ones.
    return end == size or (end < size and not any(_boxes(file, 0, size, b"moof")))


def _element(head: bytes) -> tuple[int, int, int | None]:
    """Return a Matroska element's id, the bytes of its header, and its length unless that is unknown."""
    id_bytes = 9 - head[0].bit_length()
    size_bytes = 9 - head[id_bytes].bit_length() if id_bytes < len(head) else 1
    unknown = (1 << 7 * size_bytes) - 1
    length = int.from_bytes(head[id_bytes : id_bytes + size_bytes], "big") & unknown
    return int.from_bytes(head[:id_bytes], "big"), id_bytes + size_bytes, None if length == unknown else length


def _element_step(head: bytes) -> int | None:
    kind, header, length = _element(head)
    if kind not in _ELEMENTS:
        return None
    return header if kind in (_SEGMENT, _CLUSTER) or length is None else header + length


def _is_whole_matroska(file: BinaryIO, size: int) -> bool:
    segment = _element_step(_read(file, 0)) or 0
    _, header, length = _element(_read(file, segment) or b"\0")
    # A recorder that writes as it goes leaves the length unknown.
    stop = segment + header + length if length else size
    return stop <= size and _parts_end(file, segment, stop, _element_step) == stop


def _chunk_step(head: bytes) -> int | None:
    if head[:4] in (b"RIFF", b"LIST"):
        return 12
    length = int.from_bytes(head[4:8], "little")
    return 8 + length + length % 2 if head[:4].replace(b" ", b"").isalnum() else None


def _riff_length(head: bytes) -> int | None:
    return 8 + int.from_bytes(head[4:8], "little") if head.startswith(b"RIFF") else None


def _is_whole_avi(file: BinaryIO, size: int) -> bool:
    stop = _parts_end(file, 0, size, _riff_length)
    return stop <= size and _parts_end(file, 0, stop, _chunk_step) >= stop


def _has_whole_packets(file: BinaryIO, size: int, prefix: int = 0) -> bool:
    """Say whether each packet of a transport stream has its mark. A camcorder puts a `prefix` before that."""
    packet = prefix + _TS_PACKET
    blocks = iter(lambda: file.read(packet * _TS_PACKETS_AT_ONCE), b"")
    marks = (np.frombuffer(block, np.uint8)[prefix::packet] for block in blocks)
    return not size % packet and all((some == _TS_SYNC).all() for some in marks)


def _pack_step(head: bytes) -> int | None:
    """Read a part of an MPEG program stream."""
    start = head.find(b"\0\0\1")
    if start < 0 or any(head[:start]) or len(head) < start + 4:
        return None if any(head) or len(head) == _HEAD_BYTES else len(head)
    if start:
        # A video CD has a few zeros between its parts.
        return start
    head = head.ljust(14, b"\0")
    if head[3] == 0xBA:
        is_mpeg_2 = head[4] >> 6 == 1
        return 14 + head[13] % 8 if is_mpeg_2 else 12
    return 4 if head[3] == 0xB9 else 6 + int.from_bytes(head[4:6], "big")


def _flv_tag_length(head: bytes) -> int:
    return 15 + int.from_bytes(head[1:4], "big")


def _ogg_page_length(head: bytes) -> int | None:
    segments = sum(head[26:27])
    return 27 + segments + sum(head[27 : 27 + segments]) if head.startswith(b"OggS") else None


def _ivf_frame_length(head: bytes) -> int | None:
    return 12 + int.from_bytes(head[:4], "little") if any(head[:4]) else None


def _is_whole_asf(file: BinaryIO, size: int) -> bool:
    def length_at(start: int) -> int:
        return int.from_bytes(_read(file, start + 16, 8), "little")

    data = min(length_at(0), size)
    # A broadcast does not state the length of its data.
    if length_at(data) <= 50:
        return data < size
    return _parts_end(file, data, size, lambda head: int.from_bytes(head[16:24], "little")) == size


def _parts_fill(step: _Step, start: int = 0) -> Callable[[BinaryIO, int], bool]:
    return lambda file, size: _parts_end(file, start, size, step) == size


def _ends_in_a_whole_jpeg(file: BinaryIO, size: int) -> bool:
    return b"\xff\xd9" in _read(file, max(size - 2 * _TAIL_BYTES, 0), 2 * _TAIL_BYTES)


def _does_not_end_in_zeros(file: BinaryIO, size: int) -> bool:
    return any(_read(file, max(size - _TAIL_BYTES, 0), _TAIL_BYTES))


_TESTS: dict[Container | None, Callable[[BinaryIO, int], bool]] = {
    Container.MP4: _is_whole_mp4,
    Container.MATROSKA: _is_whole_matroska,
    Container.AVI: _is_whole_avi,
    Container.TRANSPORT_STREAM: _has_whole_packets,
    Container.CAMCORDER_STREAM: lambda file, size: _has_whole_packets(file, size, prefix=4),
    Container.PROGRAM_STREAM: _parts_fill(_pack_step),
    Container.FLV: _parts_fill(_flv_tag_length, start=13),
    Container.ASF: _is_whole_asf,
    Container.OGG: _parts_fill(_ogg_page_length),
    Container.IVF: _parts_fill(_ivf_frame_length, start=32),
    Container.MOTION_JPEG: _ends_in_a_whole_jpeg,
}


def is_broken_off(path: Path) -> bool:
    """Say whether a video ends, or turns into something else, before its own framing does."""
    container = container_of(path)
    with path.open("rb") as file:
        return container is not None and not _TESTS.get(container, _does_not_end_in_zeros)(file, path.stat().st_size)


def stated_seconds(path: Path) -> float:
    """Return for how long an MP4 says that its video plays, after any trimming. 0 where that is not stated."""

    def number(start: int, count: int) -> int:
        return int.from_bytes(_read(file, start, count), "big")

    with path.open("rb") as file:
        for movie in _boxes(file, 0, path.stat().st_size, b"moov"):
            # A header of version 1 has times of eight bytes.
            scales = [number(start + 12 + 8 * number(start, 1), 4) for start, _ in _boxes(file, *movie, b"mvhd")]
            headers = (header for track in _boxes(file, *movie, b"trak") for header in _boxes(file, *track, b"tkhd"))
            for start, stop in headers:
                version = number(start, 1)
                has_height = number(stop - 4, 4) > 0
                if has_height and any(scales):
                    return number(start + 20 + 8 * version, 4 + 4 * version) / max(scales)
    return 0

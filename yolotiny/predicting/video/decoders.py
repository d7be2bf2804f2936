"""Decode a video file to its real end: with PyAV where it is installed, and otherwise with OpenCV."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from yolotiny.concurrency.overlap import read_ahead
from yolotiny.extras import install_line, installed, require
from yolotiny.predicting.video.containers import Container
from yolotiny.predicting.video.frames import Capture, with_square_pixels

# A frame's time in seconds, if the file states it, and the function that gives its BGR pixels until the next is taken.
Decoded = tuple[float | None, Callable[[], Any]]
# OpenCV tells neither a broken frame nor a long pause from the end. After so many failed reads in a row, it is the end.
_MOST_FAILED_READS = 2000
# A read gives up after some thousand packets of sound, which last longer than this.
_SECONDS_OF_A_PAUSE = 8
# An error so near the file's end is a closing mark that FFmpeg does not know, and no frame.
_TRAILER_BYTES = 128


class UnreadableError(Exception):
    """A file cannot be opened as a video."""


class Decoder(ABC):
    """One pass over a file."""

    stated_rate: float
    # Exact for an MP4, where it includes the frames that trimming hides. Otherwise an estimate, or 0.
    stated_frames: int
    # Why a sound file may give no frame at all.
    lacks_codec: str | None = None
    # Counts the frames that were lost, and is right once all the others have been taken.
    lost = 0

    @abstractmethod
    def frames(self) -> Iterator[Decoded]: ...

    @abstractmethod
    def close(self) -> None: ...


class _PyAv(Decoder):
    def __init__(self, path: Path, container: Container) -> None:
        self._av = require("av")
        # A bare run of JPEGs has no header by which FFmpeg could be sure of it.
        layout = {Container.MOTION_JPEG: "mjpeg", Container.MULTIPART_JPEG: "mpjpeg"}.get(container)
        try:
            self._file = self._av.open(str(path), format=layout, metadata_errors="ignore")
        except self._av.FFmpegError:
            raise UnreadableError from None
        self._stream = self._file.streams.best("video")
        if self._stream is None or self._stream.codec_context is None:
            self._file.close()
            raise UnreadableError
        # Threads for whole frames would report an error late, and lose the good frames that are in flight.
        self._stream.thread_type = "SLICE"
        self.stated_rate = float(self._stream.average_rate or self._stream.guessed_rate or 0)
        self.stated_frames = self._stream.frames
        self._aspect = float(self._stream.sample_aspect_ratio or 1)
        self._to_bgr = require("av.video.reformatter").VideoReformatter()
        # Otherwise the one thread that decodes, converts and reports each frame would leave a small model waiting.
        self._ahead = read_ahead(self._decoded())

    def _pixels(self, frame: Any) -> np.ndarray:
        pixels = with_square_pixels(self._to_bgr.reformat(frame, format="bgr24").to_ndarray(), self._aspect)
        # A phone stores its frames as the sensor lay, with a note of how to turn them.
        return np.ascontiguousarray(np.rot90(pixels, round(frame.rotation / 90)))

    def _packets(self) -> Iterator[Any]:
        position = 0
        try:
            for packet in self._file.demux(self._stream):
                position = (packet.pos or position) + packet.size
                yield packet
        except self._av.FFmpegError:
            self.lost += self._file.size - position > _TRAILER_BYTES
            # This asks for the frames that the decoder still holds.
            yield None

    def frames(self) -> Iterator[Decoded]:
        return self._ahead

    def _decoded(self) -> Iterator[Decoded]:
        stream = self._stream
        start = float((stream.start_time or 0) * stream.time_base)
        has_begun = False
        for packet in self._packets():
            try:
                frames = stream.decode(packet)
            except self._av.EOFError:
                return
            except self._av.FFmpegError:
                # A recording may start between two key frames, which is no damage.
                self.lost += has_begun or packet is None or packet.is_keyframe
                continue
            for frame in frames:
                has_begun = True
                yield None if frame.time is None else frame.time - start, partial(self._pixels, frame)

    def close(self) -> None:
        self._ahead.close()
        self._file.close()


class OpenCvDecoder(Decoder):
    def __init__(self, path: Path) -> None:
        capture = Capture(str(path), cv2.CAP_FFMPEG)
        self._capture = capture.reader
        self._pixels = capture.pixels
        if not self._capture.isOpened():
            raise UnreadableError
        self.stated_rate = self._capture.get(cv2.CAP_PROP_FPS)
        self.stated_frames = int(self._capture.get(cv2.CAP_PROP_FRAME_COUNT))
        if self._capture.get(cv2.CAP_PROP_FOURCC) in (int.from_bytes(name, "little") for name in (b"AV01", b"av01")):
            self.lacks_codec = f"is in AV1, which OpenCV {cv2.__version__} cannot decode. Run: {install_line('av')}"

    def _failures_before_a_frame(self) -> int | None:
        """Take the next frame, and return how many reads failed first. None at the end."""
        return next((failed for failed in range(_MOST_FAILED_READS) if self._capture.grab()), None)

    def frames(self) -> Iterator[Decoded]:
        before = 0.0
        failures = 0
        excused = 0
        for failed in iter(self._failures_before_a_frame, None):
            seconds = self._capture.get(cv2.CAP_PROP_POS_MSEC) / 1000
            # The decoder runs a few frames ahead, so a pause and its failed read are not seen together.
            failures += failed
            excused += int(max(seconds - before, 0) / _SECONDS_OF_A_PAUSE)
            self.lost = max(failures - excused, 0)
            before = seconds
            yield seconds or None, self._pixels

    def close(self) -> None:
        self._capture.release()


def open_decoder(path: Path, container: Container) -> Decoder:
    """Open a file, or raise UnreadableError."""
    # An absolute path cannot be taken for a URL.
    path = Path(os.path.abspath(path))
    return _PyAv(path, container) if installed("av") else OpenCvDecoder(path)

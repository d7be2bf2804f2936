"""Write drawn frames as an mp4: in H.264 with the `[video]` extra, and otherwise in MPEG-4."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from fractions import Fraction
from pathlib import Path

import cv2
import numpy as np

from yolotiny.concurrency.signals import uninterrupted
from yolotiny.extras import installed, require

_TICKS_PER_SECOND = 90_000
# Gives a draft, and puts it in place at the end of its block.
Writing = Callable[[], AbstractContextManager[Path]]


class _H264Writer:
    """What browsers play. Each frame keeps its own time, so skipped and dropped frames do not speed it up."""

    def __init__(self, path: Path, frame_rate: float, size: tuple[int, int]) -> None:
        self._av = require("av", "Writing H.264")
        self._file = self._av.open(str(path), "w", format="mp4", options={"movflags": "+faststart"})
        rate = Fraction(frame_rate).limit_denominator(1001)
        self._stream = self._file.add_stream("libx264", rate, options={"preset": "veryfast"})
        self._stream.width, self._stream.height = size
        self._stream.pix_fmt = "yuv420p"
        self._stream.codec_context.time_base = Fraction(1, _TICKS_PER_SECOND)
        self._last_tick = -1

    def write(self, pixels: np.ndarray, seconds: float) -> None:
        frame = self._av.VideoFrame.from_ndarray(pixels, "bgr24")
        frame.time_base = Fraction(1, _TICKS_PER_SECOND)
        frame.pts = self._last_tick = max(round(seconds * _TICKS_PER_SECOND), self._last_tick + 1)
        self._file.mux(self._stream.encode(frame))

    def close(self) -> None:
        self._file.mux(self._stream.encode())
        self._file.close()


class _OpenCvWriter:
    """MPEG-4 part 2 at a fixed rate, which desktop players take and browsers do not."""

    def __init__(self, path: Path, frame_rate: float, size: tuple[int, int]) -> None:
        self._path = path
        self._writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"mp4v"), frame_rate, size)
        if not self._writer.isOpened():
            raise OSError('this OpenCV cannot write videos; use --format jsonl, or pip install "yolotiny[video]"')

    def write(self, pixels: np.ndarray, seconds: float) -> None:
        self._writer.write(pixels)

    def close(self) -> None:
        self._writer.release()
        # OpenCV reports no failed write.
        if not cv2.VideoCapture(str(self._path)).isOpened():
            raise OSError("the finished video cannot be read back")


class Recording:
    """An mp4 that is begun with its first frame."""

    def __init__(self, writing: Writing, frame_rate: float, stack: ExitStack) -> None:
        self._writing = writing
        self.frame_rate = frame_rate
        self._stack = stack
        self._writer: _H264Writer | _OpenCvWriter | None = None
        self._size = (0, 0)

    def _begin(self, pixels: np.ndarray, seconds: float) -> None:
        """Write the first frame. If that fails, the draft is dropped, and any earlier video stays."""
        self._size = pixels.shape[1], pixels.shape[0]
        with ExitStack() as stack:
            draft = stack.enter_context(self._writing())
            writer = (_H264Writer if installed("av") else _OpenCvWriter)(draft, self.frame_rate, self._size)
            stack.callback(writer.close)
            writer.write(pixels, seconds)
            self._writer = writer
            self._stack.push(stack.pop_all())

    def add(self, pixels: np.ndarray, seconds: float) -> None:
        # Encoders need even sides.
        pixels = cv2.copyMakeBorder(pixels, 0, pixels.shape[0] % 2, 0, pixels.shape[1] % 2, cv2.BORDER_REPLICATE)
        # A frame that is encoded but not written leaves the frames that build on it unplayable.
        with uninterrupted():
            if self._writer is None:
                self._begin(pixels, seconds)
                return
            if pixels.shape[1::-1] != self._size:
                # A stream may come back from a break at another size.
                pixels = cv2.resize(pixels, self._size)
            self._writer.write(pixels, seconds)


@contextmanager
def recording(writing: Writing, frame_rate: float) -> Iterator[Recording]:
    """Yield a recording. Whatever ends the block, Ctrl-C on a camera for one, the frames so far are kept."""
    stack = ExitStack()
    try:
        yield Recording(writing, frame_rate, stack)
    finally:
        with uninterrupted():
            stack.close()

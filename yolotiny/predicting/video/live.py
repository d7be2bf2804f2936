"""Read frames from a camera or a stream."""

import itertools
import os
import re
import threading
import time
from collections.abc import Generator

import cv2
import numpy as np

from yolotiny.errors import YolotinyError, log
from yolotiny.predicting.video.frames import Frame, plausible_rate

_STREAM = re.compile(r"(rtsps?|rtmps?|https?|tcp|udp|rtp|srt)://.+", re.IGNORECASE)
_CAMERA = re.compile(r"(?:camera:)?(\d{1,3})")
_CAMERA_DEVICE = re.compile(r"/dev/video(\d{1,3})")
_NO_FRAME = (
    "opens, but gives no frame. Another program may be using it. A Raspberry Pi camera module cannot be read this way: "
    "run `rpicam-vid -t 0 --inline --listen -o tcp://127.0.0.1:8888`, and give that address instead."
)
# Some webcams fail their first few reads.
_FIRST_READS = 3
STALL_SECONDS = 5
# How long a live source may stay away before it counts as gone, and how often it is tried meanwhile.
RECONNECT_SECONDS = 60.0
_RETRY_SECONDS = 0.5


def live_address(source: object) -> int | str | None:
    """Return the camera's number or the stream's URL that `source` names. None for a file."""
    if isinstance(source, int):
        return source
    if isinstance(source, str | os.PathLike) and (device := _CAMERA_DEVICE.fullmatch(os.path.realpath(source))):
        return int(device[1])
    if not isinstance(source, str) or os.path.lexists(source):
        return None
    if camera := _CAMERA.fullmatch(source):
        return int(camera[1])
    return source if _STREAM.fullmatch(source) else None


def live_label(address: int | str) -> str:
    """Name a live source for results and messages, without any password or token in its URL."""
    return f"camera:{address}" if isinstance(address, int) else re.sub(r"//[^/]*@", "//", address).partition("?")[0]


class LiveVideo:
    """A camera or a stream. A thread reads it and keeps only the newest frame, so results never lag behind."""

    def __init__(self, address: int | str) -> None:
        self.address = address
        self.label = live_label(address)
        self._capture = self._open()
        if not self._capture.isOpened():
            advice = (
                "Check that it is connected." if isinstance(address, int) else "Check the address and the password."
            )
            raise YolotinyError(f"{self.label} cannot be opened. {advice}")
        # Reconnecting is for a camera that has worked.
        if isinstance(address, int) and not any(self._capture.read()[0] for _ in range(_FIRST_READS)):
            self._capture.release()
            raise YolotinyError(f"{self.label} {_NO_FRAME}")
        self.frame_rate = plausible_rate(self._capture.get(cv2.CAP_PROP_FPS))
        self._changed = threading.Condition()
        self._newest: Frame | None = None
        self._ended = False
        self._stop = threading.Event()

    def _open(self) -> cv2.VideoCapture:
        if isinstance(self.address, int):
            return cv2.VideoCapture(self.address)
        stall = 1000 * STALL_SECONDS
        limits = [cv2.CAP_PROP_OPEN_TIMEOUT_MSEC, stall, cv2.CAP_PROP_READ_TIMEOUT_MSEC, stall]
        return cv2.VideoCapture(self.address, cv2.CAP_FFMPEG, limits)

    def _next_pixels(self) -> np.ndarray | None:
        """Read a frame, reconnecting after a break. None once the source is gone, or the reader is told to stop."""
        ok, pixels = self._capture.read()
        if not ok and not self._stop.is_set():
            log.warning("%s broke off; reconnecting.", self.label)
        deadline = time.monotonic() + RECONNECT_SECONDS
        while not ok and time.monotonic() < deadline and not self._stop.wait(_RETRY_SECONDS):
            self._capture.release()
            self._capture = self._open()
            ok, pixels = self._capture.read()
        return pixels if ok else None

    def _read(self, every: int) -> None:
        start = time.monotonic()
        try:
            for number in itertools.count():
                pixels = self._next_pixels()
                if pixels is None or self._stop.is_set():
                    break
                if number % every == 0:
                    with self._changed:
                        self._newest = Frame(number, round(time.monotonic() - start, 6), pixels)
                        self._changed.notify()
        finally:
            self._capture.release()
            with self._changed:
                self._ended = True
                self._changed.notify()

    def frames(self, every: int) -> Generator[Frame, None, None]:
        """Yield the newest of every Nth frame, until the caller stops or the source stays away."""
        reader = threading.Thread(target=self._read, args=(every,), name="yolotiny-live", daemon=True)
        reader.start()
        try:
            while True:
                with self._changed:
                    self._changed.wait_for(lambda: self._newest or self._ended)
                    frame = self._newest
                    self._newest = None
                if frame is None:
                    raise YolotinyError(f"{self.label} did not come back in {RECONNECT_SECONDS:g} seconds. Check it.")
                yield frame
        finally:
            self._stop.set()
            reader.join()

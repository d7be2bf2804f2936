"""Read frames from cameras and streams."""

import itertools
import os
import re
import threading
import time
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing

import cv2
import numpy as np

from yolotiny.errors import YolotinyError, log
from yolotiny.predicting.video.frames import Capture, Frame, plausible_rate

_STREAM = re.compile(r"(rtsps?|rtmps?|https?|tcp|udp|rtp|srt)://.+", re.IGNORECASE)
_CAMERA = re.compile(r"(?:camera:)?(\d{1,3})")
_CAMERA_DEVICE = re.compile(r"/dev/video(\d{1,3})")
# A password may hold a slash, which a port before the path does not.
_LOGIN = re.compile(r"(?<=//)([^/:]*:(?!\d*/).*@|[^/]*@)")
# Some recorders take these in the path.
_SECRET_IN_PATH = re.compile(r"(?i)((?:pass(?:wor)?d?|pwd|token)=)[^&/]*")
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
    device = isinstance(source, (str, os.PathLike)) and _CAMERA_DEVICE.fullmatch(os.path.realpath(source))
    if device:
        return int(device[1])
    if not isinstance(source, str) or os.path.lexists(source):
        return None
    camera = _CAMERA.fullmatch(source)
    if camera:
        return int(camera[1])
    return source if _STREAM.fullmatch(source) else None


def live_label(address: int | str) -> str:
    """Name a live source for results and messages, without any password or token in its URL."""
    if isinstance(address, int):
        return f"camera:{address}"
    return _SECRET_IN_PATH.sub(r"\1", _LOGIN.sub("", address, count=1).partition("?")[0])


class LiveVideo:
    """A camera or a stream. Messages call it `label`."""

    def __init__(self, address: int | str, label: str) -> None:
        self.address = address
        self.label = label
        self.frame_rate = plausible_rate(0)
        self._capture: Capture | None = None
        self._stop = threading.Event()

    def _open(self) -> Capture:
        if isinstance(self.address, int):
            return Capture(self.address)
        if not hasattr(cv2, "CAP_PROP_OPEN_TIMEOUT_MSEC"):
            # An export's `run.py` may find an OpenCV before 4.5, which keeps to its own limit of 30 seconds.
            return Capture(self.address, cv2.CAP_FFMPEG)
        stall = 1000 * STALL_SECONDS
        limits = [cv2.CAP_PROP_OPEN_TIMEOUT_MSEC, stall, cv2.CAP_PROP_READ_TIMEOUT_MSEC, stall]
        return Capture(self.address, cv2.CAP_FFMPEG, limits)

    def connect(self) -> Capture:
        """Open the source, or refuse it. Reconnecting is only for one that has worked."""
        capture = self._open()
        is_camera = isinstance(self.address, int)
        if not capture.reader.isOpened():
            advice = "Check that it is connected." if is_camera else "Check the address and the password."
            raise YolotinyError(f"{self.label} cannot be opened. {advice}")
        if is_camera and not any(capture.reader.read()[0] for _ in range(_FIRST_READS)):
            capture.reader.release()
            raise YolotinyError(f"{self.label} {_NO_FRAME}")
        self.frame_rate = plausible_rate(capture.reader.get(cv2.CAP_PROP_FPS))
        self._capture = capture
        return capture

    def _all_pixels(self) -> Iterator[np.ndarray]:
        """Yield every frame's pixels, reconnecting after a break, until the source is stopped or stays away."""
        capture = self._capture or self.connect()
        deadline = None
        try:
            while not self._stop.is_set():
                pixels = capture.pixels() if capture.reader.grab() else None
                if pixels is not None:
                    deadline = None
                    yield pixels
                    continue
                if deadline is None:
                    log.warning("%s broke off; reconnecting.", self.label)
                    deadline = time.monotonic() + RECONNECT_SECONDS
                if time.monotonic() > deadline:
                    raise YolotinyError(f"{self.label} did not come back in {RECONNECT_SECONDS:g} seconds. Check it.")
                if not self._stop.wait(_RETRY_SECONDS):
                    capture.reader.release()
                    capture = self._open()
        finally:
            capture.reader.release()

    def arriving(self, every: int) -> Iterator[Frame]:
        """Yield every Nth frame as it arrives. Whoever takes them must keep up."""
        start = None
        for number, pixels in itertools.islice(enumerate(self._all_pixels()), 0, None, every):
            start = start or time.monotonic()
            yield Frame(number, round(time.monotonic() - start, 6), pixels)

    def stop(self) -> None:
        self._stop.set()

    def frames(self, every: int) -> Generator[Frame, None, None]:
        """Yield the newest of every Nth frame, until the caller stops or the source stays away."""
        with closing(newest_frames([self], every)) as frames:
            for _, frame in frames:
                if isinstance(frame, Exception):
                    raise frame
                yield frame


class _Turns:
    """The newest frame of each source, in the order in which the sources began to wait."""

    def __init__(self, videos: Sequence[LiveVideo]) -> None:
        self._changed = threading.Condition()
        self._open = set(videos)
        # A newer frame takes the place of its source's older one, and so keeps that turn.
        self._frames: dict[LiveVideo, Frame] = {}
        self._failures: deque[tuple[LiveVideo, Exception]] = deque()

    def read(self, video: LiveVideo, every: int) -> None:
        try:
            for frame in video.arriving(every):
                with self._changed:
                    if video in self._open:
                        self._frames[video] = frame
                        self._changed.notify()
        except Exception as error:  # It is raised, or reported, by the thread that takes the frames.
            with self._changed:
                self._failures.append((video, error))
                self._changed.notify()

    def close(self, video: LiveVideo) -> None:
        video.stop()
        with self._changed:
            self._open.discard(video)
            self._frames.pop(video, None)

    def take(self) -> tuple[LiveVideo, Frame | Exception] | None:
        """Wait for the next turn. None once every source is closed."""
        with self._changed:
            while self._open:
                # A source's last frame comes before the news of its end.
                if self._failures and self._failures[0][0] not in self._frames:
                    failure = self._failures.popleft()
                    if failure[0] in self._open:
                        return failure
                elif self._frames:
                    video = next(iter(self._frames))
                    return video, self._frames.pop(video)
                else:
                    # On Windows, a wait without a timeout does not see Ctrl-C.
                    self._changed.wait(1)
        return None


def newest_frames(
    videos: Sequence[LiveVideo], every: int, most: int | None = None
) -> Generator[tuple[LiveVideo, Frame | YolotinyError], None, None]:
    """Yield the newest frame of each source in turn, up to `most` of each, or the error with which it ended.

    A thread reads each source and keeps only its newest frame, so results never lag, and no source waits for another.
    """
    turns = _Turns(videos)
    counts = dict.fromkeys(videos, 0)
    readers = [threading.Thread(None, turns.read, "yolotiny-live", (video, every), daemon=True) for video in videos]
    try:
        for reader in readers:
            reader.start()
        for video, frame in iter(turns.take, None):
            if not isinstance(frame, (Frame, YolotinyError)):
                raise frame
            counts[video] += 1
            if isinstance(frame, YolotinyError) or counts[video] == most:
                turns.close(video)
            yield video, frame
    finally:
        for video in videos:
            video.stop()
        for reader in filter(threading.Thread.is_alive, readers):
            reader.join()

"""A video on disk, of which every frame is read."""

import os
from collections.abc import Generator
from contextlib import closing
from pathlib import Path

from yolotiny.errors import YolotinyError
from yolotiny.files.disk import PathLike
from yolotiny.predicting.video.containers import Container, container_of
from yolotiny.predicting.video.decoders import UnreadableError, open_decoder
from yolotiny.predicting.video.frames import DamagedFramesError, Frame, plausible_rate
from yolotiny.predicting.video.framing import is_broken_off, stated_seconds

# How long after its start the last frame may end, in gaps between frames. Trimming may cut into a frame.
_LAST_FRAME = 1.5
_LAST_FRAME_IF_TRIMMED = 2.01


class VideoFile:
    """A video file. Messages call it `label`, by default its path."""

    def __init__(self, path: PathLike, label: str | None = None) -> None:
        self.label = label or os.fspath(path)
        self._path = Path(path)
        if not os.path.isfile(path):
            raise YolotinyError(f"{path} does not exist. Check the path.")
        if self.label.encode(errors="replace").decode() != self.label:
            raise YolotinyError(f"{path} has a name that is not UTF-8, which FFmpeg cannot open. Rename it.")
        # A playlist could make FFmpeg fetch what it lists, so only a known container is handed over.
        self._container = container = container_of(self._path)
        try:
            if container is None:
                raise UnreadableError
            self._decoder = open_decoder(self._path, container)
        except UnreadableError:
            cause = "It is truncated. Copy it again." if is_broken_off(self._path) else "It is damaged, or not a video."
            raise YolotinyError(f"{self.label} cannot be opened. {cause}") from None
        self.frame_rate = plausible_rate(self._decoder.stated_rate)
        self.stated_frames = max(self._decoder.stated_frames, 0)

    def _ends_early(self, count: int, last: float, longest_gap: float) -> bool:
        """Say whether the file is broken off, or its last frames gave nothing, after `count` up to the time `last`."""
        if not count or is_broken_off(self._path):
            return True
        stated_frames = self.stated_frames
        if self._container is not Container.MP4 or count >= stated_frames:
            return False
        # A trimmed MP4 has fewer frames than it counts too, but they last for as long as it says.
        seconds = stated_seconds(self._path)
        is_trimmed = seconds * self.frame_rate < stated_frames - 0.5
        return last + longest_gap * (_LAST_FRAME_IF_TRIMMED if is_trimmed else _LAST_FRAME) < seconds

    def frames(self, every: int) -> Generator[Frame, None, None]:
        """Yield every Nth frame. A file that is damaged or cut short raises after its last good one."""
        count = 0
        last = 0.0
        longest_gap = 1 / self.frame_rate
        with closing(self._decoder) as decoder:
            for seconds, pixels in decoder.frames():
                time = round(count / self.frame_rate if seconds is None else seconds, 6)
                if count % every == 0:
                    yield Frame(count, time, pixels())
                count += 1
                longest_gap = max(longest_gap, time - last)
                last = time
        if not count and decoder.lacks_codec and not is_broken_off(self._path):
            raise YolotinyError(f"{self.label} {decoder.lacks_codec}")
        if self._ends_early(count, last, longest_gap):
            raise YolotinyError(f"{self.label} is truncated or damaged after {count} frames. Copy it again.")
        if decoder.lost:
            raise DamagedFramesError(
                f"{self.label} is damaged: {decoder.lost} of its frames could not be decoded. The other {count} were "
                "read, though some may show the damage. Copy it again.",
                decoder.lost,
            )

"""A video on disk, of which every frame is read."""

import os
from collections.abc import Generator
from contextlib import closing
from pathlib import Path

from yolotiny.errors import YolotinyError
from yolotiny.predicting.video.containers import container_of, is_cut_short
from yolotiny.predicting.video.decoders import UnreadableError, open_decoder
from yolotiny.predicting.video.frames import DamagedFramesError, Frame, plausible_rate
from yolotiny.support.files import PathLike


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
        container = container_of(self._path)
        try:
            if container is None:
                raise UnreadableError
            self._decoder = open_decoder(self._path, container)
        except UnreadableError:
            cause = "It is truncated. Copy it again." if is_cut_short(self._path) else "It is damaged, or not a video."
            raise YolotinyError(f"{self.label} cannot be opened. {cause}") from None
        self.frame_rate = plausible_rate(self._decoder.stated_rate)

    def frames(self, every: int) -> Generator[Frame, None, None]:
        """Yield every Nth frame. A file that is damaged or cut short raises after its last good one."""
        count = 0
        with closing(self._decoder) as decoder:
            for seconds, pixels in decoder.frames():
                if count % every == 0:
                    yield Frame(count, round(count / self.frame_rate if seconds is None else seconds, 6), pixels())
                count += 1
        if not count or is_cut_short(self._path):
            raise YolotinyError(f"{self.label} is truncated or damaged after {count} frames. Copy it again.")
        if decoder.lost:
            raise DamagedFramesError(
                f"{self.label} is damaged: {decoder.lost} of its frames could not be decoded. The other {count} were "
                "read, though some may show the damage. Copy it again.",
                decoder.lost,
            )

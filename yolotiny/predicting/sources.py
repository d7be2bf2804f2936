"""What `predict` reads: images, folders, globs, video files and cameras."""

import glob
import hashlib
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from yolotiny.errors import YolotinyError
from yolotiny.importing.scanning import DEMO
from yolotiny.support.files import packaged
from yolotiny.support.images import is_image_file, list_images

_VIDEO_SUFFIXES = frozenset({".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv", ".flv"})
_USUAL_FRAME_RATE = 25.0


@dataclass(frozen=True)
class Source:
    # As results name it: the path, or camera:N.
    label: str
    # Where its own output files go, relative to the output folder, without an extension. No two sources share one.
    name: str
    camera: int | None = None

    @property
    def is_image(self) -> bool:
        return self.camera is None and Path(self.label).suffix.lower() not in _VIDEO_SUFFIXES


def _expand(given: str) -> list[tuple[Path, Path]]:
    """Each file, with its path below the folder or the fixed part of the pattern."""
    path = packaged(DEMO) if given == DEMO else Path(given)
    if os.path.isdir(path):
        found = [(file, file.relative_to(path)) for file in list_images(path)]
    elif os.path.lexists(path) or not glob.has_magic(given):
        return [(path, Path(path.name))]
    else:
        root = Path(*itertools.takewhile(lambda part: not glob.has_magic(part), path.parts))
        files = (Path(name) for name in sorted(glob.glob(given, recursive=True)) if os.path.isfile(name))
        found = [(f, f.relative_to(root)) for f in files if f.suffix.lower() in _VIDEO_SUFFIXES or is_image_file(f)]
    if not found:
        raise YolotinyError(f"{given} holds or matches no images. Check the path.")
    return found


def find_sources(given: Sequence[str], out: str | None) -> list[Source]:
    sources: dict[str, Source] = {}
    taken: set[str] = set()
    results = out and Path(out).resolve()
    for entry in given:
        if not os.path.lexists(entry) and (match := re.fullmatch(r"(?:camera:)?(\d{1,3})", entry)):
            sources[entry] = Source(f"camera:{match[1]}", f"camera-{match[1]}", int(match[1]))
            continue
        if results and Path(entry).resolve().is_relative_to(results):
            raise YolotinyError(f"{entry} is inside --out {out}, where it could be overwritten. Choose another --out.")
        for path, relative in _expand(entry):
            if str(path) in sources or (results and path.resolve().is_relative_to(results)):
                continue
            stem = "/".join(part for part in (*relative.parent.parts, relative.stem[:200]) if part != "..")
            names = (f"{stem}-{count}" if count > 1 else stem for count in itertools.count(1))
            name = next(name for name in names if name.casefold() not in taken)
            taken.add(name.casefold())
            sources[str(path)] = Source(str(path), name)
    return list(sources.values())


def parse_shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", text.strip())
    if not match or int(match[1]) >= int(match[2]):
        raise YolotinyError(f"--shard cannot be {text!r}. Give I/N with I from 0 to N-1, such as 0/4.")
    return int(match[1]), int(match[2])


def shard_of(source: Source, count: int) -> int:
    """By a hash of the relative name, so neither added files nor another mount point move a source."""
    return int.from_bytes(hashlib.sha256(os.fsencode(source.name)).digest()[:8], "big") % count


class Video:
    def __init__(self, source: Source) -> None:
        self.source = source
        if source.camera is not None:
            self._capture = cv2.VideoCapture(source.camera)
        elif not os.path.isfile(source.label):
            raise YolotinyError(f"{source.label} does not exist. Check the path.")
        elif source.label.encode(errors="replace").decode() != source.label:
            raise YolotinyError(f"{source.label} has a name that is not UTF-8, which OpenCV cannot open. Rename it.")
        else:
            # An absolute path cannot be taken for a URL.
            self._capture = cv2.VideoCapture(os.path.abspath(source.label))
        if not self._capture.isOpened():
            advice = "Check that it is connected." if source.camera is not None else "It is damaged, or not a video."
            raise YolotinyError(f"{source.label} cannot be opened. {advice}")
        rate = self._capture.get(cv2.CAP_PROP_FPS)
        self.frame_rate = rate if 0 < rate < 1000 else _USUAL_FRAME_RATE

    def frames(self, most: int | None) -> Iterator[np.ndarray]:
        try:
            announced = self._capture.get(cv2.CAP_PROP_FRAME_COUNT)
            for count in itertools.islice(itertools.count(), most):
                ok, frame = self._capture.read()
                # Some containers only estimate their length.
                if not ok and (count == 0 or count < 0.95 * announced - 2):
                    raise YolotinyError(
                        f"{self.source.label} is truncated or damaged after {count} frames. Copy it again."
                    )
                if not ok:
                    return
                yield frame
        finally:
            self._capture.release()

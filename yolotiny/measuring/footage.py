"""Video as data: pick the frames that differ, and group neighbours, which are near copies, into stretches of time."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np

from yolotiny.arrays import evenly_spaced
from yolotiny.concurrency.progress import track
from yolotiny.datasets.dataset import Sample, group_numbers
from yolotiny.errors import YolotinyError, log
from yolotiny.files.disk import write_file
from yolotiny.images.loading import encode_image, load_with_size
from yolotiny.predicting.video.video_file import VideoFile

_MOST_READ = 500_000
_MOST_LOOKED_AT = 12_000
_MOST_KEPT = 600
# A still scene gives about this many frames all the same, on which a model learns what is not an object.
_FROM_A_STILL_SCENE = 60
_THUMBNAIL = (64, 36)
# By this many grey levels, some cell of a thumbnail must differ from that of the last frame that was kept.
_CHANGE = 16
# With more, neighbouring stretches would be near copies too. With fewer, no interval could be drawn from them.
_STRETCHES = 32
_SHORTEST_STRETCH = 2
# About two minutes, within which the light and the view hardly change. With more sittings each would be too short.
_FRAMES_OF_A_SITTING = 3000
_MOST_SITTINGS = 3
_COMPARED = 24
# Files are a sequence if they differ from the next one by at most this share of what they do from any other.
_NEAR_COPY = 0.5


def _thumbnail(pixels: np.ndarray) -> np.ndarray:
    return cv2.cvtColor(cv2.resize(pixels, _THUMBNAIL, interpolation=cv2.INTER_AREA), cv2.COLOR_BGR2GRAY)


def _changing(videos: Sequence[VideoFile]) -> Iterator[np.ndarray]:
    """Yield each frame that shows something new."""
    count = sum(video.stated_frames for video in videos)
    every = count // _MOST_LOOKED_AT + 1
    longest_wait = count // every // _FROM_A_STILL_SCENE or 1
    last = None
    waited = 0
    frames = itertools.chain.from_iterable(video.frames(every) for video in videos)
    for frame in track(frames, "Reading video", count // every):
        thumbnail = _thumbnail(frame.pixels)
        waited += 1
        if last is None or waited >= longest_wait or cv2.absdiff(thumbnail, last).max() > _CHANGE:
            last = thumbnail
            waited = 0
            yield frame.pixels


def write_frames(videos: Sequence[VideoFile], folder: Path, source: str) -> list[Path]:
    """Save the videos' frames that differ as JPEGs, in the order of time and spread over all of it."""
    if (count := sum(video.stated_frames for video in videos)) > _MOST_READ:
        raise YolotinyError(
            f"{source} has {count:,} frames; the limit is {_MOST_READ:,}. Give a few clips from different hours."
        )
    kept: list[Path] = []
    gap = 1
    for number, pixels in enumerate(_changing(videos)):
        if number % gap == 0:
            kept.append(folder / f"frame-{number:06d}.jpg")
            write_file(kept[-1], encode_image(pixels, ".jpg"))
        if len(kept) == 2 * _MOST_KEPT:
            for path in kept[1::2]:
                path.unlink()
            del kept[1::2]
            gap *= 2
    kept = list(evenly_spaced(kept, _MOST_KEPT))
    log.info("%s: took %d frames that differ.", source, len(kept))
    return kept


def is_sequence(paths: Sequence[Path]) -> bool:
    """Say whether image files, in this order, are the frames of a video."""
    places = evenly_spaced(range(len(paths) - 1), _COMPARED)
    if len(places) < _COMPARED:
        return False

    def small(place: int) -> np.ndarray:
        return _thumbnail(load_with_size(paths[place], lambda *_: _THUMBNAIL).pixels).astype(float)

    these, following = (np.array([small(place + step) for place in places]) for step in (0, 1))
    far = np.roll(these, len(places) // 2, 0)
    return bool(np.abs(these - following).mean() < _NEAR_COPY * np.abs(these - far).mean())


def in_stretches(frames: Sequence[Sample]) -> list[Sample]:
    """Number the stretch of time that each frame is in."""
    count = min(_STRETCHES, max(len(frames) // _SHORTEST_STRETCH, 1))
    return [replace(frame, stretch=place * count // len(frames)) for place, frame in enumerate(frames)]


def sittings_in(lengths: Sequence[int]) -> int:
    """Return how many parts of videos with so many frames may differ, as day and night do. Each is then learnt from."""
    return min(sum(max(length // _FRAMES_OF_A_SITTING, 1) for length in lengths), _MOST_SITTINGS)


def progress_in_time(frames: Sequence[Sample]) -> np.ndarray:
    """Return where each frame's stretch lies, from 0 to below 1. Time stands nearly still while there is no object."""
    stretches = group_numbers(frames)
    lengths = np.where(np.bincount(stretches, [not frame.ignored.all() for frame in frames]), 1, 1e-3)
    return ((lengths.cumsum() - lengths / 2) / lengths.sum())[stretches]

"""Bring each box into the frame of the upright image as it is today."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from yolotiny.datasets.annotations import Entry
from yolotiny.images.jpeg import Header

# Two aspect ratios within this share of each other count as the same.
_ASPECT_TOLERANCE = 0.02
# For each EXIF orientation: whether x and y are exchanged, and then whether each of them is mirrored.
_TURNS = {
    2: (False, True, False),
    3: (False, True, True),
    4: (False, False, True),
    5: (True, False, False),
    6: (True, True, False),
    7: (True, True, True),
    8: (True, False, True),
}


@dataclass
class Repairs:
    """The images whose boxes were changed, or could not be settled."""

    resized: list[Path] = field(default_factory=list)
    turned: list[Path] = field(default_factory=list)
    unsettled: list[Path] = field(default_factory=list)
    # One entry for each box.
    swapped: list[Path] = field(default_factory=list)


def _turned(shares: np.ndarray, orientation: int) -> np.ndarray:
    """Move boxes, in shares of the sides, from the stored frame into the upright one."""
    exchanges, mirrors_x, mirrors_y = _TURNS[orientation]
    points = shares.reshape(-1, 2, 2)
    points = points[..., ::-1] if exchanges else points
    points = np.where([mirrors_x, mirrors_y], 1 - points, points)
    return np.sort(points, 1).reshape(-1, 4)


def _aspect_gap(size: tuple[float, float], other: tuple[int, int]) -> float:
    return abs(np.log(size[0] * other[1] / (size[1] * other[0])))


def _is_stored_frame(size: tuple[float, float] | None, boxes: np.ndarray, header: Header) -> bool | None:
    """Say whether boxes were drawn on the image as it is stored. None if that cannot be told."""
    stored = header.width, header.height
    if not header.turned or _aspect_gap(stored, header.upright_size) < _ASPECT_TOLERANCE:
        return None
    if size:
        return _aspect_gap(size, stored) < _aspect_gap(size, header.upright_size)
    fits_stored, fits_upright = (
        bool((boxes[:, 2:] <= np.add(frame, 1)).all()) for frame in (stored, header.upright_size)
    )
    return fits_stored if fits_stored != fits_upright else None


def boxes_on(image: Path, header: Header | None, entry: Entry, repairs: Repairs) -> np.ndarray:
    """Return an entry's boxes [N, 4] in the upright image's pixels, and note what that took.

    Without the image's header, they stay as they are written.
    """
    written = np.array([mark.corners for mark in entry.marks], float).reshape(-1, 2, 2)
    if not len(written):
        return written.reshape(0, 4)
    repairs.swapped += [entry.file or image] * int((written[:, 0] > written[:, 1]).any(1).sum())
    boxes = np.sort(written, 1).reshape(-1, 4)
    if header is None:
        return boxes
    upright = header.upright_size
    if entry.relative:
        return boxes * np.tile(upright, 2)
    stored_frame = _is_stored_frame(entry.size, boxes, header) if header.orientation != 1 else False
    if stored_frame:
        repairs.turned.append(image)
        shares = boxes / np.tile(entry.size or (header.width, header.height), 2)
        return _turned(shares, header.orientation) * np.tile(upright, 2)
    # With the sides exchanged and no EXIF to say which way it was turned, scaling would only make things worse.
    exchanged = entry.size is not None and entry.size != upright and entry.size == upright[::-1]
    if stored_frame is None or exchanged:
        repairs.unsettled.append(image)
    if entry.size is None or entry.size == upright or exchanged:
        return boxes
    repairs.resized.append(image)
    return boxes * np.tile(np.divide(upright, entry.size), 2)

"""What an annotation format yields: images as the files name them, and boxes as the files state them."""

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from yolotiny.errors import YolotinyError, some
from yolotiny.files.private_paths import stored_path
from yolotiny.files.text import read_text
from yolotiny.images.finding import folders_to_enter

MAX_ANNOTATION_BYTES = 1 << 30
MAX_CLASS_ID = 65535


@dataclass(frozen=True, slots=True)
class Mark:
    """One box: x1, y1, x2, y2, and its class by name or by number."""

    corners: Sequence[float]
    label: str | int
    # A region that counts neither for nor against a detector.
    ignored: bool = False
    # The share of the box that the object fills, where the file states the area of its outline.
    filled: float = 1


@dataclass(frozen=True)
class Entry:
    """One image and its boxes."""

    # The image's path as it is written, perhaps on another machine; and the folders that it may be relative to.
    image: str
    bases: Sequence[Path]
    marks: Sequence[Mark]
    # The width and height that the boxes were drawn on, where the file says.
    size: tuple[float, float] | None = None
    # Whether the corners are shares of the upright image's sides.
    relative: bool = False
    # The file to blame for it.
    file: Path | None = None
    coco_id: str | None = None


@dataclass(frozen=True)
class ClassList:
    """A data set's own list of names, and the file that holds it."""

    names: tuple[str, ...]
    file: Path


@dataclass
class Annotations:
    """One split of a data set."""

    # In words, such as "Pascal VOC".
    form: str
    entries: list[Entry] = field(default_factory=list)
    classes: ClassList | None = None
    # What the reader left out, in words.
    notes: list[str] = field(default_factory=list)
    # For a COCO file, each class's category id.
    coco_ids: tuple[str, ...] = ()


@dataclass(frozen=True)
class DataLocation:
    """What the user pointed at."""

    path: Path
    images: Path | None = None
    split: str | None = None
    # The `data.yaml` or `obj.data` that led here.
    description: Path | None = None


def number(text: object) -> float:
    """Read a finite number. Raises ValueError for anything else."""
    value = float(str(text).strip())
    if not math.isfinite(value):
        raise ValueError(f"{text} is not a finite number")
    return value


def class_number(text: object) -> int:
    """Read a class's number. Raises ValueError for anything else."""
    value = number(text)
    if not value.is_integer() or not 0 <= value <= MAX_CLASS_ID:
        raise ValueError(f"{text} is not a class number")
    return int(value)


def stated_size(width: object, height: object) -> tuple[float, float] | None:
    """Read an image's size. Tools write 0, or nothing, where they did not know it."""
    try:
        size = number(width), number(height)
    except ValueError:
        return None
    return size if min(size) > 0 else None


def around(points: Sequence[Sequence[object]]) -> tuple[float, float, float, float]:
    """Return the box around some points."""
    across = [number(x) for x, _ in points]
    down = [number(y) for _, y in points]
    return min(across), min(down), max(across), max(down)


def content_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield a text file's lines with their numbers, without blank ones and comments."""
    for place, line in enumerate(read_text(path, MAX_ANNOTATION_BYTES).split("\n"), 1):
        if line.strip() and not line.lstrip().startswith("#"):
            yield place, line.strip()


def local_path(text: str) -> Path:
    """Read a path as another system may have written it."""
    text = text.strip()
    # A quote at only one end is part of the name.
    is_quoted = text.startswith('"') and text.endswith('"')
    return Path(stored_path(text[1:-1] if is_quoted else text).replace("\\", "/"))


def children(folder: Path) -> dict[str, str]:
    """Return the names in a folder, by their lower case."""
    return {name.lower(): name for name in sorted(os.listdir(folder), reverse=True)} if folder.is_dir() else {}


def child(folder: Path, *names: str) -> Path | None:
    """Return the first of `names` that is in `folder`, in any letter case."""
    present = children(folder)
    return next((folder / present[name.lower()] for name in names if name.lower() in present), None)


def files_in(folder: Path, suffix: str, *, deep: bool = False) -> list[Path]:
    """List the visible files with a suffix, in any letter case."""
    found = []
    for parent, folders, names in os.walk(folder):
        folders[:] = folders_to_enter(parent, folders) if deep else []
        found += [os.path.join(parent, name) for name in names if name.lower().endswith(suffix) and name[0] != "."]
    return [Path(name) for name in sorted(found)]


def split_names(split: str) -> tuple[str, ...]:
    """List the spellings of a split, the user's own first."""
    alike = (("val", "valid", "validation", "eval"), ("train", "training"), ("test", "testing"))
    return (split, *next((names for names in alike if split.lower() in names), ()))


def no_split(path: Path, split: str, known: Sequence[str] = ()) -> YolotinyError:
    advice = f"It has: {some(known, 12)}." if known else "Leave out the split, or give that split's own file or folder."
    return NoSuchSplitError(f"{path} has no split {split!r}. {advice}")


class NoSuchSplitError(YolotinyError):
    """A data set lacks the split that was asked for."""

"""Read stored detections as their files state them: our JSON lines, COCO results, or YOLO text files with scores."""

import json
import re
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import ijson
import msgspec
import numpy as np

from yolotiny.datasets.annotations import child, class_number, content_lines, files_in, number
from yolotiny.datasets.class_lists import NAME_FILES
from yolotiny.datasets.coco import spell_id
from yolotiny.datasets.prediction_folders import require_finished, result_files
from yolotiny.datasets.yolo import LARGEST_SHARE, holds_boxes
from yolotiny.errors import YolotinyError, gist
from yolotiny.measuring.tables import FoundBoxes
from yolotiny.string_enum import StringEnum

MAX_STORED_BYTES = 4 << 30
_SNIFFED_BYTES = 4096
_FARTHEST = 1e9
_CHUNK_LETTERS = 1 << 16
# A class as a file gives it: its number or its category id, and its name if it has one.
StoredClass = tuple[str, str | None]


class Form(StringEnum):
    LINES = "JSON lines"
    COCO = "COCO results"
    YOLO = "YOLO text files"


@dataclass(frozen=True, slots=True)
class StoredImage:
    """An image as the files name it, with the size that its boxes are in. YOLO's shares have the size 1 by 1."""

    name: str
    size: tuple[float, float] | None = None
    failed: bool = False


@dataclass
class StoredDetections:
    """The content of stored detections. Its columns are compact, since there may be millions."""

    path: Path
    form: Form
    images: list[StoredImage] = field(default_factory=list)
    classes: dict[StoredClass, int] = field(default_factory=dict)
    _whole_numbers: "array[int]" = field(default_factory=lambda: array("i"))
    _real_numbers: "array[float]" = field(default_factory=lambda: array("f"))

    def add(self, image: int, stored_class: StoredClass, corners: Sequence[float], score: float) -> None:
        """Add a detection to the image at this place in `images`."""
        x1, y1, x2, y2 = corners
        if not 0 <= score <= 1:
            raise ValueError(f"its score is {score:g}, where scores are from 0 to 1")
        if not (-_FARTHEST < x1 <= x2 < _FARTHEST and -_FARTHEST < y1 <= y2 < _FARTHEST):
            raise ValueError(f"its box, from {x1:g}, {y1:g} to {x2:g}, {y2:g}, is inside out or has no end")
        self._whole_numbers.extend((image, self.classes.setdefault(stored_class, len(self.classes))))
        self._real_numbers.extend((x1, y1, x2, y2, score))

    def table(self) -> FoundBoxes:
        """Return the detections in the order of the files, with their places in `images` and in `classes`."""
        whole = np.frombuffer(self._whole_numbers, np.int32).reshape(-1, 2)
        real = np.frombuffer(self._real_numbers, np.float32).reshape(-1, 5)
        return FoundBoxes(whole[:, 0], whole[:, 1], real[:, :4], real[:, 4])


def _start(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_SNIFFED_BYTES)


def _encoding(path: Path) -> str:
    """JSON is Unicode, and Windows' shells save it as UTF-16."""
    return json.detect_encoding(_start(path))


class _Detection(msgspec.Struct, gc=False):
    score: float
    box: tuple[float, float, float, float]
    class_id: int
    label: str | None = None


class _Line(msgspec.Struct, gc=False):
    source: str
    detections: list[_Detection]
    width: float | None = None
    height: float | None = None
    error: str | None = None


def _numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    with path.open(encoding=_encoding(path), errors="replace") as file:
        for place, line in enumerate(file, 1):
            if (text := line.strip("\ufeff\x1a \t\n")) and not text.startswith("#"):
                yield place, text


def _read_lines(stored: StoredDetections, files: Iterable[Path]) -> None:
    for path in files:
        for place, text in _numbered_lines(path):
            try:
                # Python's own parser allows the lone surrogates that stand for bytes in a file name.
                line = msgspec.convert(json.loads(text), _Line, strict=False)
                for one in line.detections:
                    stored.add(len(stored.images), (str(one.class_id), one.label), one.box, one.score)
            except (ValueError, RecursionError, msgspec.ValidationError) as error:
                raise YolotinyError(
                    f"{path}, line {place}, is not a line of `predict`'s JSON: {gist(error)}. Correct or remove it."
                ) from error
            size = (line.width, line.height) if line.width and line.height else None
            stored.images.append(StoredImage(line.source, size, failed=line.error is not None))


def _read_coco(stored: StoredDetections) -> None:
    path = stored.path
    places: dict[str, int] = {}
    count = 0
    with path.open(encoding=_encoding(path), errors="replace") as file:
        chunks = (text.encode() for text in iter(partial(file.read, _CHUNK_LETTERS), ""))
        try:
            for entry in ijson.items(ijson.from_iter(chunks), "item", use_float=True):
                x, y, width, height = map(float, entry["bbox"])
                image = places.setdefault(spell_id(entry["image_id"]), len(places))
                name = entry.get("category_name")
                category = spell_id(entry["category_id"]), name if isinstance(name, str) else None
                stored.add(image, category, (x, y, x + width, y + height), float(entry["score"]))
                count += 1
        except (ijson.JSONError, KeyError, ValueError, TypeError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else gist(str(error).splitlines()[0])
            raise YolotinyError(
                f"{path} is not usable COCO results, at entry {count + 1}: {cause}. "
                "Each entry needs image_id, category_id, bbox and score."
            ) from error
    stored.images += map(StoredImage, places)


def label_folder(folder: Path) -> Path:
    """Return the folder that holds the YOLO text files: this one, or its `labels`."""
    inner = child(folder, "labels")
    return inner if inner and inner.is_dir() else folder


def _yolo_files(folder: Path) -> list[Path]:
    return [path for path in files_in(label_folder(folder), ".txt", deep=True) if path.name.lower() not in NAME_FILES]


def _add_yolo_line(stored: StoredDetections, line: str) -> None:
    label, *rest = re.split(r"[\s,;]+", line.strip(",;"))
    if len(rest) != 5:
        raise ValueError("it has no score" if len(rest) == 4 else f"it has {len(rest) + 1} values")
    x, y, width, height, score = map(number, rest)
    if max(x, y, width, height) > LARGEST_SHARE:
        raise ValueError("its box is not in fractions of the image")
    corners = (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
    stored.add(len(stored.images), (str(class_number(label)), None), corners, score)


def _read_yolo(stored: StoredDetections, files: Iterable[Path]) -> None:
    for path in files:
        for place, line in content_lines(path):
            try:
                _add_yolo_line(stored, line)
            except ValueError as error:
                raise YolotinyError(
                    f"{path}, line {place}, is not `class x y width height score`: {gist(error)}. "
                    "Save the detections with their scores, or give `predict`'s detections.jsonl."
                ) from error
        stored.images.append(StoredImage(str(path.with_suffix("")), (1, 1)))


def stored_form(path: Path) -> Form | None:
    """Say in which form a file or a folder holds detections, if it does."""
    require_finished(path)
    if path.is_dir():
        if result_files(path):
            return Form.LINES
        return Form.YOLO if any(map(holds_boxes, _yolo_files(path))) else None
    if not path.is_file():
        return None
    start = _start(path).decode(_encoding(path), "replace")
    if re.match(r"\s*\[\s*[{\]]", start):
        return Form.COCO
    is_lines = path.suffix.lower() in (".jsonl", ".ndjson") or re.search(r'"detections"\s*:\s*\[', start)
    return Form.LINES if is_lines else None


def stored_files(path: Path, form: Form) -> list[Path]:
    """List the files that hold the detections at a path."""
    return _yolo_files(path) if form is Form.YOLO else result_files(path) if path.is_dir() else [path]


def read_stored(path: Path, form: Form) -> StoredDetections:
    """Read the detections at a path."""
    stored = StoredDetections(path, form)
    files = stored_files(path, form)
    if (size := sum(file.stat().st_size for file in files)) > MAX_STORED_BYTES:
        raise YolotinyError(f"{path} has {size:,} bytes; the limit is {MAX_STORED_BYTES:,}. Store fewer detections.")
    if form is Form.LINES:
        _read_lines(stored, files)
    elif form is Form.COCO:
        _read_coco(stored)
    else:
        _read_yolo(stored, files)
    if form is Form.LINES and not stored.images:
        raise YolotinyError(f"{path} is empty. Store the detections again.")
    return stored

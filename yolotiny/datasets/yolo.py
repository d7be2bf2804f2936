"""YOLO text labels: one file for each image, beside it or in a `labels` folder, with a line for each box."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from yolotiny.datasets.annotations import (
    Annotations,
    DataLocation,
    Entry,
    Mark,
    around,
    child,
    class_number,
    content_lines,
    files_in,
    number,
    split_names,
)
from yolotiny.datasets.class_lists import NAME_FILES, find_class_list, states_keypoints
from yolotiny.errors import YolotinyError
from yolotiny.images.finding import list_images

# A value in a label file is a share of a side. Some tools leave boxes a little outside the image.
LARGEST_SHARE = 2


def _ends_in_visibilities(values: Sequence[float]) -> bool:
    """Say whether a box is followed by keypoints as x, y and 0, 1 or 2. A polygon's points can hardly look so."""
    flags = set(values[6::3])
    return len(values) % 3 == 1 and bool(flags) and flags <= {0, 1, 2} and (2 in flags or len(values) % 2 == 1)


def _mark(line: str, has_keypoints: bool) -> Mark:
    label, *rest = re.split(r"[\s,;]+", line)
    values = [number(value) for value in rest]
    if has_keypoints or _ends_in_visibilities(values):
        values = values[:4]
    # A whole number after the last pair is a track's id.
    if len(values) % 2 and values[-1].is_integer():
        values.pop()
    if max(values, default=0) > LARGEST_SHARE:
        raise ValueError("its numbers are not fractions")
    # A fifth number is a detection's score. Six or more are a polygon's points.
    if len(values) > 5:
        return Mark(around(list(zip(values[::2], values[1::2], strict=True))), class_number(label))
    x, y, width, height = values[:4]
    return Mark((x - width / 2, y - height / 2, x + width / 2, y + height / 2), class_number(label))


def yolo_marks(path: Path, has_keypoints: bool) -> list[Mark]:
    """Read one label file."""
    marks = []
    for place, line in content_lines(path):
        try:
            marks.append(_mark(line, has_keypoints))
        except ValueError:
            raise YolotinyError(
                f"{path}, line {place}: {line[:60]!r} is not `class x y width height`, "
                "in fractions of the image. Correct it."
            ) from None
    return marks


def _labels_twin(folder: Path) -> Path | None:
    """Return the folder that has `labels` where this one has `images`, as Ultralytics and Darknet expect."""
    parts = folder.absolute().parts
    for place in reversed(range(len(parts))):
        if parts[place].lower() in ("images", "jpegimages"):
            twin = child(Path(*parts[:place]), "labels")
            return twin.joinpath(*parts[place + 1 :]) if twin else None
    return None


class LabelFiles:
    """Finds each image's label file, and lists each folder only once."""

    def __init__(self) -> None:
        self._by_folder: dict[Path, dict[str, Path]] = {}

    def of(self, image: Path) -> Path | None:
        folder = image.parent
        if folder not in self._by_folder:
            homes = [home for home in (folder, _labels_twin(folder)) if home]
            self._by_folder[folder] = {path.stem: path for home in homes for path in files_in(home, ".txt")}
        return self._by_folder[folder].get(image.stem)


def yolo_entry(image: Path, labels: Path | None, has_keypoints: bool) -> Entry:
    """An image without a label file shows nothing, by the convention of this format."""
    return Entry(os.path.abspath(image), (), yolo_marks(labels, has_keypoints) if labels else [], relative=True)


def holds_boxes(path: Path) -> bool:
    """Say whether a text file starts like a label file."""
    return re.match(r"\d+(\.0*)?[\s,;]+[\d.e-]+[\s,;]", next(content_lines(path), (0, ""))[1]) is not None


def _folders(request: DataLocation) -> tuple[Path, Path] | None:
    """Return the folder of the images, and that of the label files."""
    folder = request.path
    images = child(folder, "images", "JPEGImages") or folder
    labels = child(folder, "labels") or _labels_twin(folder) or images
    if folder.name.lower() == "labels":
        images = child(folder / "..", "images", "JPEGImages") or folder
    if request.split is None:
        return request.images or images, labels
    own = child(images, *split_names(request.split))
    return None if own is None else (request.images or own, labels / own.name)


def read_yolo_folder(request: DataLocation) -> Annotations | None:
    """Read a folder of images and label files."""
    if (folders := _folders(request)) is None:
        return None
    home, labels = folders
    files = {
        os.path.splitext(os.path.relpath(path, labels))[0]: path
        for path in files_in(labels, ".txt", deep=True)
        if path.name.lower() not in NAME_FILES
    }
    images = list_images(home)
    elsewhere = LabelFiles()
    pairs = [
        (image, files.pop(os.path.splitext(os.path.relpath(image, home))[0], None) or elsewhere.of(image))
        for image in images
    ]
    used = {path for _, path in pairs if path}
    orphans = [
        stem for stem, path in files.items() if path not in used and path.absolute() not in used and holds_boxes(path)
    ]
    if not used and not orphans:
        return None
    has_keypoints = states_keypoints(request.description, request.path, labels)
    entries = [yolo_entry(image, path, has_keypoints) for image, path in pairs]
    entries += [Entry(os.path.abspath(home / f"{stem}.*"), (), []) for stem in orphans]
    return Annotations("YOLO labels", entries, find_class_list(request.path, labels))

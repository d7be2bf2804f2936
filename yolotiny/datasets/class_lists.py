"""Find a data set's own list of class names, wherever its tool put it."""

import re
from collections.abc import Iterator
from pathlib import Path

from yolotiny.datasets.annotations import ClassList, child, content_lines, files_in
from yolotiny.files.labels import read_labels

NAME_FILES = (
    "_darknet.labels",
    "obj.names",
    "classes.txt",
    "_classes.txt",
    "labels.txt",
    "label_list.txt",
    "class_names.txt",
)
YAML_FILES = ("data.yaml", "data.yml", "dataset.yaml", "dataset.yml")
# The folders that are only a part of a data set, so that its list may lie one further up.
_PART_FOLDERS = frozenset({"images", "labels", "train", "val", "valid", "validation", "test", "annotations", "main"})


def class_list_in(folder: Path) -> ClassList | None:
    """Read the list that a folder itself holds."""
    path = child(folder, *NAME_FILES, *YAML_FILES) or next(iter(files_in(folder, ".names")), None)
    # Keras projects name the list after the data set, as in voc_classes.txt.
    if path is None and len(lists := files_in(folder, "_classes.txt")) == 1:
        (path,) = lists
    return None if path is None else ClassList(read_labels(path), path)


def _near(*folders: Path) -> Iterator[Path]:
    """Yield each folder, then the one above the first, and further ones for as long as that is a part of a set."""
    yield from folders
    folder = folders[0].resolve()
    for depth, parent in enumerate(folder.parents):
        below = (folder, *folder.parents)[depth]
        if depth and below.name.lower() not in _PART_FOLDERS:
            return
        yield parent


def find_class_list(*folders: Path) -> ClassList | None:
    """Read the nearest list."""
    return next(filter(None, map(class_list_in, _near(*folders))), None)


def states_keypoints(description: Path | None, *folders: Path) -> bool:
    """Say whether a data set's description, or else the nearest `data.yaml`, says that keypoints follow each box."""
    path = description or next(filter(None, (child(folder, *YAML_FILES) for folder in _near(*folders))), None)
    return path is not None and any(re.match(r"\W?kpt_shape\b", line) for _, line in content_lines(path))

"""Find a data set's own list of class names, wherever its tool put it."""

from pathlib import Path

from yolotiny.datasets.annotations import ClassList, child, files_in
from yolotiny.support.labels import read_labels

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


def find_class_list(*folders: Path) -> ClassList | None:
    """Look in each folder, then in the one above the first, and further up for as long as that is a part of a set."""
    for folder in folders:
        if found := class_list_in(folder):
            return found
    folder = folders[0].resolve()
    for depth, parent in enumerate(folder.parents):
        below = (folder, *folder.parents)[depth]
        if depth and below.name.lower() not in _PART_FOLDERS:
            return None
        if found := class_list_in(parent):
            return found
    return None

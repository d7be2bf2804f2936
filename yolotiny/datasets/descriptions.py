"""The files that describe a data set and name its splits: Ultralytics' `data.yaml` and Darknet's `obj.data`."""

import re
from collections.abc import Mapping
from pathlib import Path

from yolotiny.datasets.annotations import (
    Annotations,
    ClassList,
    DataLocation,
    content_lines,
    local_path,
    no_split,
    split_names,
)
from yolotiny.datasets.lists import read_list
from yolotiny.datasets.yolo import read_yolo_folder
from yolotiny.errors import YolotinyError
from yolotiny.files.labels import read_labels
from yolotiny.files.text import read_text
from yolotiny.files.yaml_text import parse_yaml

_SPLITS = ("val", "valid", "validation", "test", "train")


def _locate(text: str, description: Path, root: str) -> Path:
    """Find a folder or a list. Paths start at another machine's root, or above the file: leading parts may go."""
    here = description.parent
    for written in (local_path(root) / local_path(text), local_path(text)):
        if written.is_absolute() and written.exists():
            return written
        parts = [part for part in written.parts if part not in ("..", written.anchor)]
        for place in (
            here.joinpath(*parts),
            here / written,
            *(here.joinpath(*parts[start:]) for start in range(len(parts))),
        ):
            if place.exists():
                return place
    raise YolotinyError(
        f"{description} names {text}, which is not in its folder. Correct it, or give that split's folder."
    )


def _read_split(
    request: DataLocation, values: Mapping[str, object], form: str, classes: ClassList | None
) -> Annotations:
    path = request.path
    known = [name for name in _SPLITS if values.get(name)]
    wanted = split_names(request.split) if request.split is not None else known
    split = next((name for name in wanted if values.get(name) and name not in ("names", "path")), None)
    if split is None:
        raise no_split(path, request.split or "train or val", known)
    listed = values[split]
    found = Annotations(f"{form}, split {split}", classes=classes)
    for text in listed if isinstance(listed, list) else [listed]:
        inner = DataLocation(_locate(str(text), path, str(values.get("path") or "")), request.images, description=path)
        part = read_list(inner) or read_yolo_folder(inner)
        if part is None:
            raise YolotinyError(
                f"{path} names {text}, which holds no YOLO labels. Put them in a `labels` folder beside it."
            )
        found.entries += part.entries
        found.classes = found.classes or part.classes
    return found


def read_data_yaml(request: DataLocation) -> Annotations | None:
    """Read a split of a `data.yaml`: by default the one for validation."""
    path = request.path
    if path.suffix.lower() not in (".yaml", ".yml") or path.is_dir():
        return None
    content = parse_yaml(read_text(path), path)
    if not isinstance(content, dict):
        raise YolotinyError(f"{path} does not describe a data set. It needs `names`, and `train` or `val`.")
    classes = ClassList(read_labels(path), path) if "names" in content else None
    return _read_split(request, content, "YOLO data.yaml", classes)


def read_obj_data(request: DataLocation) -> Annotations | None:
    """Read a split of an `obj.data`: by default the one for validation."""
    path = request.path
    if path.suffix.lower() != ".data" or path.is_dir():
        return None
    pairs = (re.split(r"\s*=\s*", line, maxsplit=1) for _, line in content_lines(path) if "=" in line)
    values = {key.lower(): value for key, value in pairs}
    classes = None
    if names := values.get("names"):
        file = _locate(names, path, "")
        classes = ClassList(read_labels(file), file)
    return _read_split(request, values, "Darknet obj.data", classes)

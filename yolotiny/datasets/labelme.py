"""LabelMe: one JSON file for each image. A polygon or a circle counts as the box around it."""

import math
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from yolotiny.datasets.annotations import Annotations, Entry, Mark, around, stated_size
from yolotiny.datasets.class_lists import find_class_list
from yolotiny.errors import YolotinyError, gist
from yolotiny.files.text import clean_name

_NOT_AREAS = ("point", "points", "line", "linestrip")


def is_labelme(content: Any) -> bool:
    return isinstance(content, dict) and "shapes" in content


def _mark(shape: Any) -> Mark:
    points = shape["points"]
    if shape.get("shape_type") == "circle":
        (x, y), edge = points
        radius = math.dist((x, y), edge)
        points = [(x - radius, y - radius), (x + radius, y + radius)]
    return Mark(around(points), clean_name(str(shape["label"])), bool(shape.get("difficult")))


def read_labelme(documents: Iterable[tuple[Path, Any]], folder: Path) -> Annotations:
    """Read parsed LabelMe files."""
    found = Annotations("LabelMe")
    left_out = 0
    for path, content in documents:
        try:
            areas = [shape for shape in content["shapes"] if shape.get("shape_type") not in _NOT_AREAS]
            left_out += len(content["shapes"]) - len(areas)
            size = stated_size(content.get("imageWidth"), content.get("imageHeight"))
            image = content.get("imagePath") or path.stem
            found.entries.append(Entry(image, [path.parent], list(map(_mark, areas)), size, file=path))
        except (KeyError, ValueError, TypeError, AttributeError) as error:
            raise YolotinyError(
                f"{path} is not a usable LabelMe file ({gist(error)}). Each shape needs a label and points."
            ) from error
    if left_out:
        found.notes.append(f"left out {left_out} points and lines")
    if listed := find_class_list(folder):
        # LabelMe's own list starts with two entries that are not classes.
        found.classes = replace(
            listed, names=tuple(name for name in listed.names if name not in ("__ignore__", "_background_"))
        )
    return found

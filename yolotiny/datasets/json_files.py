"""Tell which tool wrote a JSON file, or the JSON files in a folder."""

import json
import re
from pathlib import Path
from typing import Any

from yolotiny.datasets.annotations import (
    MAX_ANNOTATION_BYTES,
    Annotations,
    DataLocation,
    child,
    files_in,
    no_split,
    split_names,
)
from yolotiny.datasets.coco import read_coco
from yolotiny.datasets.label_studio import is_label_studio, read_label_studio
from yolotiny.datasets.labelme import is_labelme, read_labelme
from yolotiny.errors import YolotinyError, gist, some
from yolotiny.files.text import read_text

_MOST_SETS = 50


def _load(path: Path) -> Any:
    try:
        return json.loads(read_text(path, MAX_ANNOTATION_BYTES))
    except (ValueError, RecursionError) as error:
        raise YolotinyError(f"{path} is not usable JSON: {gist(error)}. Correct it, or export it again.") from error


def _read(content: Any, path: Path) -> Annotations:
    if is_labelme(content):
        return read_labelme([(path, content)], path.parent)
    return read_label_studio(content, path) if is_label_studio(content) else read_coco(content, path)


def read_json_file(request: DataLocation) -> Annotations | None:
    """Read one JSON file."""
    path = request.path
    if path.is_dir():
        return None
    if path.suffix.lower() != ".json" and not read_text(path, MAX_ANNOTATION_BYTES).lstrip().startswith(("{", "[")):
        return None
    if request.split is not None:
        raise no_split(path, request.split)
    return _read(_load(path), path)


def _mentions(path: Path, key: str) -> bool:
    """Say whether a JSON file has a key, without parsing it."""
    return f'"{key}"' in read_text(path, MAX_ANNOTATION_BYTES)


def read_json_folder(request: DataLocation) -> Annotations | None:
    """Read a folder of LabelMe files, or the one COCO or Label Studio file that a folder holds for a split."""
    folder = request.path
    files = files_in(folder, ".json")
    for name in ("annotations", "labels", "json"):
        files += files_in(inner, ".json") if (inner := child(folder, name)) else []
    if any(_mentions(path, "shapes") and is_labelme(_load(path)) for path in files[:3]):
        if request.split is not None:
            return None
        documents = ((path, _load(path)) for path in files)
        return read_labelme(((path, content) for path, content in documents if is_labelme(content)), folder)
    # COCO's own folder also holds captions and key points.
    sets = [path for path in files if path.name.startswith("instances")] or files[:_MOST_SETS]
    if request.split is not None:
        words = "|".join(map(re.escape, split_names(request.split)))
        sets = [path for path in sets if re.search(rf"(?<![a-z])({words})(?![a-z])", path.stem, re.IGNORECASE)]
    sets = [path for path in sets if _mentions(path, "bbox") or _mentions(path, "rectanglelabels")]
    sets = [path for path in sets if not path.name.endswith(".coco.json") or _mentions(path, "categories")]
    if len(sets) > 1:
        raise YolotinyError(
            f"{folder} holds several annotation files: {some(path.name for path in sets)}. Give one, or a --split."
        )
    return _read(_load(sets[0]), sets[0]) if sets else None

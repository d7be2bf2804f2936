"""COCO JSON."""

import json
from pathlib import Path
from typing import Any

from yolotiny.datasets.dataset import MAX_ANNOTATION_BYTES, Dataset, Row, Sample, local_path, number
from yolotiny.errors import YolotinyError, gist
from yolotiny.support.text import clean_name, read_text


def _identity(value: Any) -> str:
    """1, 1.0 and "1" are one id."""
    return str(value).removesuffix(".0")


def _image_folder(path: Path, first: Path) -> Path:
    here = path.parent
    split = path.stem.rpartition("_")[2]
    places = [base / name for base in (here, here / "..") for name in ("images", ".", split, f"images/{split}")]
    return next((place for place in places if (place / first).is_file()), places[0])


def _read(content: Any, path: Path, images: Path | None) -> Dataset:
    categories = sorted(content["categories"], key=lambda category: number(category["id"]))
    classes = {_identity(category["id"]): place for place, category in enumerate(categories)}
    files = {_identity(image["id"]): local_path(image["file_name"]) for image in content["images"]}
    if len(files) < len(content["images"]) or len(classes) < len(categories):
        raise ValueError("two images or two categories share an id")
    names = tuple("" if category["name"] is None else clean_name(str(category["name"])) for category in categories)
    if not all(names):
        raise ValueError("a category has no name")
    rows: dict[str, list[Row]] = {identity: [] for identity in files}
    for annotation in content["annotations"]:
        image = _identity(annotation["image_id"])
        category = _identity(annotation["category_id"])
        if image not in rows or category not in classes:
            raise ValueError(
                f"an annotation names image {image} and category {category}, and one of them is not listed"
            )
        x, y, width, height = map(number, annotation["bbox"])
        rows[image].append((x, y, x + width, y + height, classes[category], int(annotation.get("iscrowd") or 0)))
    folder = images or _image_folder(path, next(iter(files.values()), Path()))
    samples = tuple(Sample.of(folder / files[identity], rows[identity]) for identity in files)
    return Dataset(str(path), names, samples)


def read_coco(path: Path, images: Path | None) -> Dataset:
    try:
        return _read(json.loads(read_text(path, MAX_ANNOTATION_BYTES)), path, images)
    except (KeyError, ValueError, TypeError, AttributeError, RecursionError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else gist(error)
        raise YolotinyError(
            f"{path} is not usable COCO JSON: {cause}. It needs images, categories and annotations with a bbox."
        ) from error

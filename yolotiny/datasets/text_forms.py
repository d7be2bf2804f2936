"""The two plain-text forms: a YOLO folder, and a list with one picture on each line."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

import yaml

from yolotiny.datasets.dataset import (
    MAX_ANNOTATION_BYTES,
    NAME_FILES,
    Dataset,
    Row,
    Sample,
    child,
    class_number,
    local_path,
    names_beside,
    number,
)
from yolotiny.errors import YolotinyError, gist
from yolotiny.support.images import image_size, list_images
from yolotiny.support.text import read_labels, read_text

_BOX_TOKEN = re.compile(r"[-+\d.eE]+(,[-+\d.eE]*)+")


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    for place, line in enumerate(read_text(path, MAX_ANNOTATION_BYTES).split("\n"), 1):
        if line.strip() and not line.lstrip().startswith("#"):
            yield place, line.strip()


def _yaml_names(folder: Path) -> tuple[str, ...] | None:
    if (path := child(folder, "data.yaml", "data.yml", "dataset.yaml")) is None:
        return None
    try:
        # The base loader keeps a class named `no` or `007` as text.
        names = yaml.load(read_text(path), yaml.BaseLoader)["names"]
        names = [names[str(place)] for place in range(len(names))] if isinstance(names, dict) else names
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise TypeError("it is not a list of names")
    except (yaml.YAMLError, KeyError, TypeError, RecursionError) as error:
        raise YolotinyError(f"{path} has no usable `names` list ({gist(error)}). Correct it.") from error
    return read_labels(names)


def _yolo_rows(path: Path, picture: Path) -> list[Row]:
    rows: list[Row] = []
    width, height = image_size(picture)
    for place, line in _lines(path):
        try:
            kind, *sides = line.split()
            x, y, w, h = map(number, sides)
            if max(x, y, w, h) > 2:
                raise ValueError
            rows.append(
                (
                    (x - w / 2) * width,
                    (y - h / 2) * height,
                    (x + w / 2) * width,
                    (y + h / 2) * height,
                    class_number(kind),
                    0,
                )
            )
        except ValueError:
            raise YolotinyError(
                f"{path}, line {place}: {line[:60]!r} is not `class x y width height`, "
                "in fractions of the picture. Correct it."
            ) from None
    return rows


def yolo_folders(folder: Path, split: str | None) -> tuple[Path, Path] | None:
    """The folders of pictures and of label files, for the layouts images/<split> and <split>/images."""
    if split is not None and (own := child(folder, split)) and own.is_dir():
        return yolo_folders(own, None)
    pictures = child(folder, "images", "JPEGImages") or folder
    labels = child(folder, "labels")
    if split is None:
        return pictures, labels or pictures
    return (pictures / split, (labels or pictures) / split) if (pictures / split).is_dir() else None


def read_yolo(folder: Path, images: Path | None, split: str | None) -> Dataset:
    if (folders := yolo_folders(folder, split)) is None:
        raise YolotinyError(
            f"{folder} has no split {split!r}: neither images/{split} nor {split}/ exists. Check the name."
        )
    home, labels = (
        (images, child(folder, "labels") or folder) if images and split is None else (images or folders[0], folders[1])
    )
    files = {
        path.relative_to(labels).with_suffix(""): path
        for path in sorted(labels.rglob("*.[tT][xX][tT]"))
        if path.name.lower() not in NAME_FILES and not path.name.startswith(".")
    }
    samples = []
    labelled = 0
    for picture in list_images(home):
        # A picture without a label file shows nothing, by the convention of this form.
        file = files.pop(picture.relative_to(home).with_suffix(""), None)
        samples.append(Sample.of(picture, _yolo_rows(file, picture) if file else []))
        labelled += file is not None
    orphans = [stem for stem, file in files.items() if re.match(r"\d+\s+[\d.]+\s", next(_lines(file), (0, ""))[1])]
    if not labelled and not orphans:
        raise YolotinyError(
            f"{folder} has no annotations. Give a COCO JSON file, a VOC folder, a YOLO-txt folder, "
            "or a list of lines `path x1,y1,x2,y2,class ...`."
        )
    samples += [Sample.of(home / f"{stem}.*", []) for stem in orphans]
    return Dataset(str(folder), names_beside(folder, labels) or _yaml_names(folder), tuple(samples))


def read_list(path: Path, images: Path | None) -> Dataset:
    rows: dict[Path, list[Row]] = {}
    for place, line in _lines(path):
        # Boxes are taken from the end, since a path may hold spaces.
        name = line
        boxes = []
        while len(parts := name.rsplit(None, 1)) == 2 and _BOX_TOKEN.fullmatch(parts[1]):
            name = parts[0]
            try:
                *sides, kind = parts[1].split(",")
                x1, y1, x2, y2 = map(number, sides)
                boxes.append((x1, y1, x2, y2, class_number(kind), 0))
            except ValueError:
                raise YolotinyError(
                    f"{path}, line {place}: {parts[1][:60]!r} is not x1,y1,x2,y2,class. Correct it."
                ) from None
        given = local_path(name)
        places = [images / given, images / given.name] if images else [path.parent / given, given]
        rows.setdefault(next((one for one in places if os.path.isfile(one)), places[0]), []).extend(reversed(boxes))
    names = None if path.name.lower() in NAME_FILES else names_beside(path.parent)
    return Dataset(str(path), names, tuple(Sample.of(picture, boxes) for picture, boxes in rows.items()))

"""COCO JSON, as COCO itself, Roboflow, CVAT and Label Studio write it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from yolotiny.datasets.annotations import Annotations, ClassList, Entry, Mark, number, stated_size
from yolotiny.errors import YolotinyError, gist, some
from yolotiny.files.labels import coco_classes
from yolotiny.files.text import clean_name

# COCO's own 80 classes have ids up to 90.
_OWN_IDS = [number for number in range(1, 91) if number not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]


def usual_category_ids(labels: Sequence[str]) -> list[int]:
    """Return the ids that classes have in COCO results, where no annotation file says: COCO's own, or 1 and up."""
    is_coco = len(labels) == len(_OWN_IDS) and (labels[0], labels[-1]) == ("person", "toothbrush")
    return _OWN_IDS if is_coco else list(range(1, len(labels) + 1))


def spell_id(value: Any) -> str:
    """Spell an id so that 1, 1.0 and "1" are the same."""
    return str(value).removesuffix(".0")


def _mark(annotation: Any, label: int) -> Mark:
    x, y, width, height = map(number, annotation["bbox"])
    is_crowd = bool(int(annotation.get("iscrowd") or 0))
    try:
        filled = number(annotation.get("area")) / (width * height)
    except (ValueError, ZeroDivisionError):
        filled = 0
    # Tools that know no area write 0, null or nothing, and the box's own then counts.
    return Mark((x, y, x + width, y + height), label, is_crowd, filled if filled > 0 else 1)


def _read(content: Any, path: Path) -> Annotations:
    names = {spell_id(category["id"]): category["name"] for category in content["categories"]}
    if any(name is None or not clean_name(str(name)) for name in names.values()):
        raise ValueError("a category has no name")
    categories = coco_classes(content, path)
    classes = {spell_id(category["id"]): place for place, category in enumerate(categories)}
    marks: dict[str, list[Mark]] = {spell_id(image["id"]): [] for image in content["images"]}
    if len(marks) < len(content["images"]) or len(names) < len(content["categories"]):
        raise ValueError("two images or two categories share an id")
    for annotation in content["annotations"]:
        image = spell_id(annotation["image_id"])
        category = spell_id(annotation["category_id"])
        if image not in marks or category not in classes:
            raise ValueError(
                f"an annotation names image {image} and category {category}, and one of them is not listed"
            )
        marks[image].append(_mark(annotation, classes[category]))
    split = path.stem.rpartition("_")[2]
    bases = [
        home / name for home in (path.parent, path.parent / "..") for name in ("images", ".", split, f"images/{split}")
    ]
    bases = [base for base in bases if base.is_dir()]
    entries = [
        Entry(
            image["file_name"],
            bases,
            marks[spell_id(image["id"])],
            stated_size(image.get("width"), image.get("height")),
            coco_id=spell_id(image["id"]),
        )
        for image in content["images"]
    ]
    parents = [str(name) for identity, name in names.items() if identity not in classes]
    return Annotations(
        "COCO",
        entries,
        ClassList(tuple(clean_name(str(category["name"])) for category in categories), path),
        [f"left out the category {some(parents)}, which is only a parent"] if parents else [],
        tuple(classes),
    )


def read_coco(content: Any, path: Path) -> Annotations:
    """Read a parsed COCO file."""
    try:
        return _read(content, path)
    except (KeyError, ValueError, TypeError, AttributeError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else gist(error)
        raise YolotinyError(
            f"{path} is not usable COCO JSON: {cause}. It needs images, categories and annotations with a bbox."
        ) from error

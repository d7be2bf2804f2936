"""Work out which class of a data set each stored detection means."""

from collections.abc import Sequence

from yolotiny.datasets.annotations import MAX_CLASS_ID
from yolotiny.datasets.class_lists import class_list_in
from yolotiny.datasets.class_matching import are_numbers, number_in, places_by_name
from yolotiny.datasets.coco import usual_category_ids
from yolotiny.datasets.dataset import Dataset
from yolotiny.errors import YolotinyError, log, some
from yolotiny.files.text import clean_name
from yolotiny.measuring.stored.detection_files import Form, StoredDetections, label_folder

# A class by its number from 0, and by its name where something gives one.
_Class = tuple[int, str | None]


def _own_names(stored: StoredDetections) -> Sequence[str]:
    """Return the class list that lies with YOLO text files, if one does."""
    folders = (stored.path, label_folder(stored.path), stored.path.resolve().parent) if stored.form is Form.YOLO else ()
    homes = folders if stored.path.name.lower() == "labels" else folders[:2]
    return next((found.names for found in map(class_list_in, homes) if found), ())


def _of_categories(stored: StoredDetections, dataset: Dataset, names: Sequence[str]) -> list[_Class]:
    """A `category_id` is the data set's where that fits. Tools that know no ids count from 1, or from 0."""
    if dataset.names and not are_numbers(dataset.names) and all(name for _, name in stored.classes):
        # The ids may be the model's own, and say nothing here.
        return [(len(names), name and clean_name(name)) for _, name in stored.classes]
    categories = [category for category, _ in stored.classes]
    mappings = {
        "the data set's ids": list(dataset.coco_ids),
        "COCO's ids, or counted from 1": list(map(str, usual_category_ids(names))),
        "counted from 0": list(map(str, range(len(names)))),
    }
    for mapping, ids in mappings.items():
        if set(categories) <= set(ids):
            if ids != list(dataset.coco_ids):
                pairs = some(f"{one} = {name}" for one, name in zip(ids, names, strict=True))
                log.warning("%s: its category ids are taken as %s: %s.", stored.path, mapping, pairs)
            return [(ids.index(category), None) for category in categories]
    known = dataset.coco_ids or usual_category_ids(names)
    raise YolotinyError(
        f"{stored.path} uses the category ids {some(sorted(categories, key=lambda one: (len(one), one)), 12)}, and "
        f"{dataset.source} has {some(known, 12)}. Store the detections with the data set's ids."
    )


def _of_numbers(stored: StoredDetections) -> list[_Class]:
    listed = _own_names(stored)
    classes = []
    for text, name in stored.classes:
        number = int(text)
        if not 0 <= number <= (len(listed) - 1 if listed else MAX_CLASS_ID):
            raise YolotinyError(f"{stored.path} uses class {number}, which it cannot have. Class numbers count from 0.")
        classes.append((number, listed[number] if listed else name and clean_name(name)))
    return classes


def _refuse_other_names(
    stored: StoredDetections, dataset: Dataset, strangers: Sequence[_Class], taken: set[int]
) -> None:
    """Refuse a class that has a name of its own, at the number of one of the data set's that nothing else matches."""
    names = dataset.names or ()
    named = [(number, name) for number, name in strangers if name and number_in(name) is None]
    if pairs := [
        f"{name} for {names[number]}" for number, name in named if number < len(names) and number not in taken
    ]:
        raise YolotinyError(
            f"{stored.path} names its classes otherwise than {dataset.source}: {some(pairs)}. "
            "If those are the same classes, rename them in one of the two. Otherwise give the model's own data."
        )


def on_classes(stored: StoredDetections, dataset: Dataset) -> tuple[list[str], list[int]]:
    """Return the data set's class names, followed by any others that were detected, and each stored class's place."""
    names = list(dataset.names or map(str, range(dataset.class_count)))
    classes = _of_categories(stored, dataset, names) if stored.form is Form.COCO else _of_numbers(stored)
    found = places_by_name([name or "" for _, name in classes], dataset.names or ())
    places = [place if place >= 0 else None for place in found]
    strangers = [one for one, place in zip(classes, places, strict=True) if place is None]
    # Classes that cannot be told by name go by number, unless those that can show that the numbers differ.
    numbers_agree = all(place in (None, number) for (number, _), place in zip(classes, places, strict=True))
    fit_by_number = numbers_agree and all(number < len(names) for number, _ in strangers)
    if dataset.names and not are_numbers(dataset.names):
        _refuse_other_names(stored, dataset, strangers, set(found))
        fit_by_number &= are_numbers([name for _, name in strangers if name])
    if not dataset.names or fit_by_number:
        names += map(str, range(len(names), max((number + 1 for number, _ in strangers), default=0)))
        for number, name in strangers if not dataset.names else ():
            names[number] = name or names[number]
        if strangers and stored.form is not Form.COCO:
            pairs = some(f"{name or number} = {names[number]}" for number, name in sorted(strangers, key=str))
            log.warning("%s: its classes are matched to %s by number: %s.", stored.path, dataset.source, pairs)
        return names, [number if place is None else place for (number, _), place in zip(classes, places, strict=True)]
    others = list(dict.fromkeys(name or str(number) for number, name in strangers))
    if others and len(strangers) == len(classes):
        raise YolotinyError(
            f"{stored.path} has the classes {some(others)}, and {dataset.source} has {some(names)}. "
            "Give the data that this model is for, or its class names in a classes.txt beside its text files."
        )
    if others:
        log.warning(
            "%s has classes that %s lacks, which count as false: %s.", stored.path, dataset.source, some(others)
        )
    return names + others, [
        len(names) + others.index(name or str(number)) if place is None else place
        for (number, name), place in zip(classes, places, strict=True)
    ]

"""The table of data set formats; and reading one, checking it, and saying what was understood."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from yolotiny.datasets.annotations import (
    Annotations,
    DataLocation,
    Entry,
    NoSuchSplitError,
    child,
    local_path,
    no_split,
    split_names,
)
from yolotiny.datasets.class_lists import YAML_FILES
from yolotiny.datasets.class_matching import name_key
from yolotiny.datasets.dataset import Dataset, Sample
from yolotiny.datasets.descriptions import read_data_yaml, read_obj_data
from yolotiny.datasets.finding import Finder
from yolotiny.datasets.frames import Repairs, boxes_on
from yolotiny.datasets.json_files import read_json_file, read_json_folder
from yolotiny.datasets.lists import read_list
from yolotiny.datasets.prediction_folders import require_finished, undrawn
from yolotiny.datasets.voc import read_voc
from yolotiny.datasets.yolo import read_yolo_folder
from yolotiny.errors import YolotinyError, log, some
from yolotiny.files.disk import PathLike
from yolotiny.images.loading import read_image_header

# Returns None for what is not in its format.
_Reader = Callable[[DataLocation], Annotations | None]
_FILE_FORMATS: tuple[_Reader, ...] = (read_data_yaml, read_obj_data, read_json_file, read_list)
_FOLDER_FORMATS: tuple[_Reader, ...] = (read_voc, read_json_folder, read_yolo_folder)
_USUAL_SPLITS = ("val", "valid", "validation", "test", "train")


def _first(readers: Sequence[_Reader], request: DataLocation) -> Annotations | None:
    return next(filter(None, (read(request) for read in readers)), None)


def _split_of_folder(request: DataLocation, split: str) -> Annotations | None:
    """Read a split that has a folder, a list or a line in a description of its own."""
    folder = request.path
    names = split_names(split)
    inner = child(folder, *names, *(f"obj_{name}_data" for name in names))
    if inner and inner.is_dir() and (found := _first(_FOLDER_FORMATS, DataLocation(inner, request.images))):
        return found
    if listing := child(folder, *(f"{name}{ending}.txt" for name in names for ending in ("", "_list"))):
        return _first(_FILE_FORMATS, DataLocation(listing, request.images))
    description = child(folder, *YAML_FILES, "obj.data")
    return _first(_FILE_FORMATS, DataLocation(description, request.images, split)) if description else None


def _read_folder(request: DataLocation) -> Annotations:
    folder = request.path
    if request.split is not None:
        try:
            found = _first(_FOLDER_FORMATS, request)
        except NoSuchSplitError:
            if (found := _split_of_folder(request, request.split)) is None:
                raise
        if found := found or _split_of_folder(request, request.split):
            return found
        raise no_split(folder, request.split, [name for name in _USUAL_SPLITS if child(folder, name, f"{name}.txt")])
    if found := _first(_FOLDER_FORMATS, request):
        return found
    for split in _USUAL_SPLITS:
        with suppress(NoSuchSplitError):
            if found := _split_of_folder(request, split):
                return replace(found, form=f"{found.form}, split {split}")
    # An archive often unpacks into one folder inside another.
    inner = [path for path in folder.iterdir() if path.is_dir() and not path.name.startswith((".", "__MACOSX"))]
    if len(inner) == 1 and not inner[0].is_symlink():
        return _read_folder(replace(request, path=inner[0]))
    raise YolotinyError(
        f"{folder} has no annotations. Give a COCO, VOC, YOLO, LabelMe or Label Studio data set: its folder, "
        "or the file that describes it."
    )


def _read_annotations(request: DataLocation) -> Annotations:
    require_finished(request.path)
    if request.path.is_dir():
        return _read_folder(request)
    found = _first(_FILE_FORMATS, request)
    assert found is not None, "any text file is read as a list"
    return found


def has_split(source: PathLike, split: str, images: PathLike | None = None) -> bool:
    """Say whether a data set has a split of this name, in any usual spelling."""
    try:
        _read_annotations(DataLocation(Path(source), Path(images) if images else None, split))
    except NoSuchSplitError:
        return False
    return True


def _class_names(annotations: Annotations, source: PathLike) -> tuple[str, ...] | None:
    """Return the listed names, then any others that boxes carry. None if there are only numbers."""
    listed = annotations.classes.names if annotations.classes else ()
    labels = {mark.label for entry in annotations.entries for mark in entry.marks}
    highest = max((label for label in labels if isinstance(label, int)), default=-1)
    if listed and highest >= len(listed):
        raise YolotinyError(
            f"{source} uses class {highest} but names only {len(listed)} classes. "
            "Class numbers count from 0: complete its list of names."
        )
    named = {label for label in labels if isinstance(label, str)}
    # Boxes that carry their names need no list, and one found nearby that has none of them belongs to something else.
    keys = set(map(name_key, listed))
    if named and not keys & set(map(name_key, named)):
        annotations.classes = None
        return tuple(sorted(named))
    return (*listed, *sorted(name for name in named if name_key(name) not in keys)) or None


def _images(request: DataLocation, entries: Sequence[Entry], *, needed: bool) -> list[Path | None]:
    """Find each entry's image. One that is not `needed` may be missing, unless its boxes are shares of it."""
    found = undrawn(Finder(request).images_of(entries), entries, request.images)
    absent = (entry for entry, path in zip(entries, found, strict=True) if path is None)
    if missing := [entry.image for entry in absent if needed or entry.relative]:
        raise YolotinyError(
            f"{request.path} names {len(missing)} images that are missing: {some(missing, 20)}. "
            "Restore them, or give their folder with --images."
        )
    return found


def _say_what_was_read(dataset: Dataset, annotations: Annotations, repairs: Repairs) -> None:
    boxes = sum(len(sample.boxes) for sample in dataset.samples)
    names = "numbered only"
    if dataset.names:
        names = f"{some(dataset.names)}; named " + (
            f"in {annotations.classes.file}" if annotations.classes else "by the boxes"
        )
    log.info(
        "%s: %s; %d images, %d boxes, %d classes (%s).",
        *(dataset.source, annotations.form, len(dataset.samples), boxes, dataset.class_count, names),
    )
    done = list(annotations.notes)
    for words, paths in (
        ("scaled the boxes of {} images that were resized since", repairs.resized),
        ("turned the boxes of {} images by their EXIF orientation", repairs.turned),
        ("put the swapped corners of {} boxes in order", repairs.swapped),
    ):
        if paths:
            done.append(f"{words.format(len(paths))} ({some(dict.fromkeys(path.name for path in paths), 3)})")
    if dataset.skipped_boxes:
        done.append(f"skipped {dataset.skipped_boxes} boxes that have no area")
    if done:
        log.warning("%s: %s.", dataset.source, "; ".join(done))
    if repairs.unsettled:
        log.warning(
            "%s: %d images are turned, and nothing tells whether their boxes were drawn before or after that: %s. "
            "They are taken as drawn on the upright image; `eval --report` shows them.",
            *(dataset.source, len(repairs.unsettled), some((path.name for path in repairs.unsettled), 10)),
        )


def read_dataset(
    source: PathLike, images: PathLike | None = None, split: str | None = None, *, needs_images: bool = True
) -> Dataset:
    """Read a data set in any supported format, with every box in its upright image's pixels."""
    request = DataLocation(Path(source), None if images is None else Path(images), split)
    annotations = _read_annotations(request)
    names = _class_names(annotations, source)
    numbers = {name_key(name): place for place, name in enumerate(names or ())}
    exact = {name: place for place, name in enumerate(names or ())}
    repairs = Repairs()
    samples = []
    skipped = 0
    located = _images(request, annotations.entries, needed=needs_images)
    for entry, found in zip(annotations.entries, located, strict=True):
        image = found or local_path(entry.image)
        header = read_image_header(found) if found and entry.marks else None
        boxes = boxes_on(image, header, entry, repairs)
        labels = (mark.label for mark in entry.marks)
        class_ids = [
            label if isinstance(label, int) else exact.get(label, numbers[name_key(label)]) for label in labels
        ]
        ignored = np.array([mark.ignored for mark in entry.marks], bool)
        size = header.upright_size if header else None if found else entry.size
        filled = np.array([mark.filled for mark in entry.marks], float)
        sample = Sample(image, boxes, np.array(class_ids, int), ignored, size, entry.coco_id, filled=filled)
        has_area = (boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1])
        skipped += int((~has_area).sum())
        samples.append(sample.only(has_area))
    if not any(len(sample.boxes) for sample in samples):
        raise YolotinyError(f"{source} holds no labelled boxes. Check the path and the split.")
    dataset = Dataset(str(source), names, tuple(samples), skipped, annotations.coco_ids)
    _say_what_was_read(dataset, annotations, repairs)
    return dataset

"""Tell the form of a data set, read it, and check it."""

import os
from dataclasses import replace
from pathlib import Path

from yolotiny.datasets import voc
from yolotiny.datasets.coco import read_coco
from yolotiny.datasets.dataset import MAX_ANNOTATION_BYTES, Dataset, child
from yolotiny.datasets.text_forms import read_list, read_yolo, yolo_folders
from yolotiny.errors import YolotinyError, log, some
from yolotiny.support.files import PathLike
from yolotiny.support.text import read_text


def has_split(source: PathLike, split: str) -> bool:
    folder = Path(source)
    return folder.is_dir() and (split in voc.splits(folder) or yolo_folders(folder, split) is not None)


def _read(path: Path, images: Path | None, split: str | None) -> Dataset:
    if path.is_dir():
        if voc.annotation_files(path):
            return voc.read_voc(path, images, split)
        documents = [
            file for place in (path, child(path, "annotations") or path) for file in sorted(place.glob("*.json"))
        ]
        wanted = [file for file in dict.fromkeys(documents) if "instances" in file.name or "annotations" in file.name]
        wanted = [file for file in wanted if (split or "") in file.stem]
        return (
            read_coco(wanted[0], images)
            if len(wanted) == 1 and not child(path, "labels")
            else read_yolo(path, images, split)
        )
    if split is not None:
        raise YolotinyError(
            f"{path} is a single file, which has no splits. Leave out the split, or give that split's file."
        )
    is_json = path.suffix.lower() == ".json" or read_text(path, MAX_ANNOTATION_BYTES).lstrip().startswith("{")
    return read_coco(path, images) if is_json else read_list(path, images)


def read_dataset(source: PathLike, images: PathLike | None = None, split: str | None = None) -> Dataset:
    dataset = _read(Path(source), None if images is None else Path(images), split)
    if missing := [sample.path for sample in dataset.samples if not os.path.isfile(sample.path)]:
        raise YolotinyError(
            f"{source} names {len(missing)} images that are missing: {some(missing, 20)}. "
            "Restore them, or give their folder with --images."
        )
    samples = tuple(sample.with_area() for sample in dataset.samples)
    skipped = sum(len(before.boxes) - len(after.boxes) for before, after in zip(dataset.samples, samples, strict=True))
    if skipped:
        log.warning("%s: %d boxes have no area and are skipped.", source, skipped)
    if not any(len(sample.boxes) for sample in samples):
        raise YolotinyError(f"{source} holds no labelled boxes. Check the path and the split.")
    if dataset.names is not None and dataset.class_count > len(dataset.names):
        raise YolotinyError(
            f"{source} uses class {dataset.class_count - 1} but names only {len(dataset.names)} classes. "
            "Class numbers count from 0: complete its list of names."
        )
    return replace(dataset, samples=samples, skipped_boxes=skipped)

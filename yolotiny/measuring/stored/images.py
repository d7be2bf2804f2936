"""Work out which image of a data set each stored detection belongs to."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from yolotiny.datasets.dataset import Dataset, Sample
from yolotiny.datasets.path_index import PathIndex, closeness
from yolotiny.errors import YolotinyError, log, some
from yolotiny.images.loading import read_image_header
from yolotiny.measuring.matching import IOU_LEVELS
from yolotiny.measuring.overlaps import overlaps
from yolotiny.measuring.stored.detection_files import Form, StoredDetections
from yolotiny.measuring.tables import FoundBoxes, TrueBoxes

_UNKNOWN = -1
_MOST_TRIED = 50_000


def _by_path(stored: StoredDetections, dataset: Dataset) -> list[int]:
    """Return each stored image's place in the data set. Of two that share a name, the nearer path is meant."""
    samples = dataset.samples
    index = PathIndex(sample.path for sample in samples)
    owners: dict[int, int] = {}
    for own, image in enumerate(stored.images):
        places = index.nearest(image.name)
        if len(places) > 1:
            raise YolotinyError(
                f"{stored.path} names {image.name}, which is ambiguous: in {dataset.source} it may be "
                f"{some((samples[place].path for place in places), 3)}. Store the detections with the folders."
            )
        for place in places:
            rival = owners.setdefault(place, own)
            if rival == own:
                continue
            path = samples[place].path.absolute()
            near, rival_near = (closeness(stored.images[one].name, path) for one in (own, rival))
            if near == rival_near:
                raise YolotinyError(
                    f"{stored.path} holds two results for {path}: {stored.images[rival].name} and {image.name}. "
                    "Keep one of them."
                )
            owners[place] = own if near > rival_near else rival
    places_by_owner = {own: place for place, own in owners.items()}
    return [places_by_owner.get(own, _UNKNOWN) for own in range(len(stored.images))]


def _by_stem(stored: StoredDetections, dataset: Dataset) -> list[int]:
    """Tools that know no image ids write the file's name, as a number if it is one."""

    def key(stem: str) -> str:
        return stem.lstrip("0") if stem.isdecimal() else stem

    stems = [key(sample.path.stem) for sample in dataset.samples]
    places = {stem: place for place, stem in enumerate(stems)}
    named = [places.get(key(image.name), _UNKNOWN) for image in stored.images]
    return named if len(places) == len(stems) and max(named, default=0) != _UNKNOWN else _by_path(stored, dataset)


def _boxes_on_labels(stored: StoredDetections, places: Sequence[int], truth: TrueBoxes) -> int:
    found = stored.table()[:_MOST_TRIED]
    found = replace(found, images=np.array(places, np.int32)[found.images])
    return len(overlaps(found, truth, IOU_LEVELS[0], any_class=True).rows)


def _by_coco_id(stored: StoredDetections, dataset: Dataset) -> list[int]:
    """An `image_id` may be the data set's, or a file's name. Where both can be meant, the boxes tell which is."""
    ids = {sample.coco_id: place for place, sample in enumerate(dataset.samples)}
    by_id = [ids.get(image.name, _UNKNOWN) for image in stored.images]
    if max(by_id, default=0) == _UNKNOWN:
        return _by_stem(stored, dataset)
    try:
        by_stem = _by_stem(stored, dataset)
    except YolotinyError:
        return by_id
    if by_stem == by_id:
        return by_id
    truth = TrueBoxes.of(dataset.samples)
    if _boxes_on_labels(stored, by_stem, truth) <= 2 * _boxes_on_labels(stored, by_id, truth):
        return by_id
    log.warning("%s: its boxes show that image_id is a file's name, and not an id of %s.", stored.path, dataset.source)
    return by_stem


def _say_what_is_left_out(stored: StoredDetections, dataset: Dataset, places: Sequence[int]) -> None:
    strangers = [image.name for image, place in zip(stored.images, places, strict=True) if place == _UNKNOWN]
    if strangers and len(strangers) == len(places):
        raise YolotinyError(
            f"{stored.path} is about other images than {dataset.source}: {some(strangers, 3)}, against "
            f"{some((sample.path.name for sample in dataset.samples), 3)}. Check --data and --split."
        )
    if strangers:
        log.warning(
            "%s: %d of its images are not in %s, and are left out: %s.",
            *(stored.path, len(strangers), dataset.source, some(strangers, 3)),
        )


def _unlisted(stored: StoredDetections, dataset: Dataset, places: Sequence[int]) -> list[int]:
    """Return the images that have no entry. Only JSON lines have one for an image in which nothing was found."""
    answered = {place for image, place in zip(stored.images, places, strict=True) if not image.failed}
    lacking = [place for place in range(len(dataset.samples)) if place not in answered]
    if lacking and stored.form is Form.LINES:
        raise YolotinyError(
            f"{stored.path} has no result for {len(lacking)} of the {len(dataset.samples)} images of {dataset.source}: "
            f"{some((dataset.samples[place].path.name for place in lacking), 3)}. Store the detections of every image, "
            "or give the --data or --split that it was made for."
        )
    return lacking


def _size(sample: Sample, stored: StoredDetections) -> tuple[float, float] | None:
    """Return an image's size. Without true boxes it changes no figure, so it is read only to make sense of shares."""
    if sample.size or stored.form is not Form.YOLO:
        return sample.size
    return read_image_header(sample.path).upright_size


def on_images(stored: StoredDetections, dataset: Dataset) -> tuple[FoundBoxes, list[int]]:
    """Return the detections on the data set's images, in their order and in their pixels; and the images not listed."""
    places = _by_coco_id(stored, dataset) if stored.form is Form.COCO else _by_path(stored, dataset)
    _say_what_is_left_out(stored, dataset, places)
    unlisted = _unlisted(stored, dataset, places)
    scales = np.ones((len(places), 4), np.float32)
    for own, (image, place) in enumerate(zip(stored.images, places, strict=True)):
        if place != _UNKNOWN and image.size and (size := _size(dataset.samples[place], stored)):
            scales[own] = [size[0] / image.size[0], size[1] / image.size[1]] * 2
    found = stored.table()
    is_scaled = (scales != 1).any(1)
    if is_scaled.any():
        found.boxes[:] *= scales[found.images]
        if stored.form is Form.LINES:
            log.warning("%s: scaled the boxes of %d images that had another size there.", stored.path, is_scaled.sum())
    found.images[:] = np.array(places, np.int32)[found.images]
    order = np.lexsort((-found.scores, found.images))
    return found[order[np.count_nonzero(found.images == _UNKNOWN) :]], unlisted

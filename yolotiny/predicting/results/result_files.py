"""Write each `--format` of `predict` to its place in the results folder."""

import os
import shutil
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path

from yolotiny.datasets.prediction_folders import DATA_SET, FRAMES
from yolotiny.errors import YolotinyError
from yolotiny.files.disk import portable_name
from yolotiny.files.labels import labels_text
from yolotiny.files.private_paths import anchored_path
from yolotiny.images.loading import ImageLike, encode_image, load_image, read_image_header
from yolotiny.predicting.detections import Detections
from yolotiny.predicting.results.formats import (
    ResultFormat,
    Row,
    coco_image_id,
    read_rows,
    voc_text,
    write_coco,
    write_coco_dataset,
    write_csv,
    write_parquet,
    yolo_text,
)
from yolotiny.predicting.results.ledger import Ledger
from yolotiny.predicting.sources import InputSource, source_key

# Every labelling tool reads these.
_COMMON_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp")


def _frame_name(source: InputSource, frame: int | None) -> str:
    return source.name if frame is None else f"{source.name}-{frame:06}"


def _is_copied(source: InputSource) -> bool:
    """Say whether a data set gets the source's own file. Others are saved as JPEG."""
    return source.is_image and Path(source.label).suffix.lower() in _COMMON_SUFFIXES


class ResultFiles:
    """The files of one run. Those of one image may be written from any thread."""

    def __init__(
        self,
        folder: Path,
        stem: str,
        formats: frozenset[ResultFormat],
        labels: Sequence[str],
        ledger: Callable[[], Ledger],
        sources: Sequence[InputSource],
    ) -> None:
        self.folder = folder
        self.stem = stem
        self.formats = formats
        self._ledger = ledger
        self._labels = labels
        self._sources = {os.path.abspath(source.label): source for source in sources}
        # Earlier rows may hold stand-ins for these sources' folders, which spelling them makes known.
        self._stored_labels = {source.label: source.stored_label for source in sources}
        # CVAT calls the only subset of a data set "default". Each shard writes a subset of its own.
        self._subset = stem.removeprefix("detections").lstrip("-") or "default"

    @property
    def ledger(self) -> Ledger:
        return self._ledger()

    def as_stored(self, row: Row) -> Row:
        """Return a copy of a row that names its source as our files do."""
        return {**row, "source": self._stored_labels[row["source"]]}

    def _save_image(self, name: str, image: ImageLike) -> None:
        self.ledger.write(name, encode_image(load_image(image), Path(name).suffix))

    def _in_data_set(self, source: InputSource, frame: int | None) -> tuple[str, str]:
        """Return an image's name in the data set, and its path in the folder."""
        name = _frame_name(source, frame) + (Path(source.label).suffix if _is_copied(source) else ".jpg")
        return name, f"{DATA_SET}/images/{self._subset}/{name}"

    def save_pixels(self, source: InputSource, found: Detections, image: ImageLike) -> None:
        """Write the formats that need an image's pixels. A video's drawn frames go into a recording instead."""
        name = _frame_name(source, found.frame)
        if ResultFormat.IMAGES in self.formats and found.frame is None:
            self._save_image(name + (".png" if source.label.lower().endswith(".png") else ".jpg"), found.plot(image))
        if ResultFormat.VOC in self.formats and not source.is_image:
            self._save_image(f"{FRAMES}/{name}.jpg", image)
        if ResultFormat.CROPS in self.formats:
            for number, (label, crop) in enumerate(zip(found.labels, found.crops(image), strict=True)):
                self._save_image(f"crops/{portable_name(label)}/{name}-{number}.jpg", crop)
        if ResultFormat.COCO_DATASET in self.formats:
            _, path = self._in_data_set(source, found.frame)
            # Tools differ in whether they follow an EXIF turn, so such an image is saved upright.
            if _is_copied(source) and read_image_header(source.label).orientation == 1:
                with self.ledger.writing(path) as draft:
                    shutil.copyfile(source.label, draft)
            else:
                self._save_image(path, source.label if source.is_image else image)

    def save_classes(self) -> None:
        if self.formats & {ResultFormat.YOLO, ResultFormat.VOC} and not self.ledger.is_current("classes.txt"):
            self.ledger.write("classes.txt", labels_text(self._labels))

    def save_labels(self, row: Row) -> None:
        """Write the label files of one image or frame."""
        if "error" in row or not self.formats & {ResultFormat.YOLO, ResultFormat.VOC}:
            return
        source = self._sources[source_key(row["source"])]
        name = _frame_name(source, row.get("frame"))
        if ResultFormat.YOLO in self.formats:
            self.ledger.write(f"labels/{name}.txt", yolo_text(row))
        if ResultFormat.VOC in self.formats:
            frame = self.folder / FRAMES / f"{name}.jpg"
            image = anchored_path(source.label, source.root) if source.is_image else anchored_path(frame)
            self.ledger.write(f"Annotations/{name}.xml", voc_text(row, image))

    def _with_file_names(self, rows: Iterator[Row]) -> Iterator[tuple[str, Row]]:
        """Yield the rows, each with its image's name in the data set."""
        for row in (row for row in rows if "error" not in row):
            source = self._sources.get(source_key(row["source"]))
            name, path = self._in_data_set(source, row.get("frame")) if source else ("", "")
            if not self.ledger.is_current(path):
                raise YolotinyError(
                    f"The data set would lack {row['source']}, from before --resume. Give the earlier sources too."
                )
            yield name, row

    @cached_property
    def _stem_counts(self) -> Counter[int | str]:
        return Counter(coco_image_id(Path(source.label).stem) for source in self._sources.values())

    def _coco_name(self, label: str) -> str:
        """Name a source by its stem, which is COCO's id. Sources that share one are named by their paths."""
        stem = Path(label).stem
        return stem if self._stem_counts[coco_image_id(stem)] <= 1 else label

    def save_tables(self, lines: Path) -> None:
        """Write the formats that hold the whole run. One from before --resume is brought up to date too."""
        tables: dict[ResultFormat, tuple[str, Callable[[Iterator[Row], Path], None]]] = {
            ResultFormat.COCO: (
                f"{self.stem}.coco.json",
                lambda rows, path: write_coco(rows, path, self._labels, self._coco_name),
            ),
            ResultFormat.PARQUET: (f"{self.stem}.parquet", write_parquet),
            ResultFormat.CSV: (f"{self.stem}.csv", write_csv),
            ResultFormat.COCO_DATASET: (
                f"{DATA_SET}/annotations/instances_{self._subset}.json",
                lambda rows, path: write_coco_dataset(self._with_file_names(rows), path, self._labels),
            ),
        }
        for result_format, (name, write) in tables.items():
            if result_format in self.formats or self.ledger.is_current(name):
                with self.ledger.writing(name) as draft:
                    write(read_rows(lines), draft)

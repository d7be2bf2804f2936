"""The files that `predict` writes."""

import csv
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from yolotiny.concurrency.overlap import batches
from yolotiny.datasets.coco import usual_category_ids
from yolotiny.errors import YolotinyError
from yolotiny.extras import require
from yolotiny.files.text import printable, spreadsheet_text
from yolotiny.string_enum import StringEnum

# One line of `detections.jsonl`.
Row = dict[str, Any]


class ResultFormat(StringEnum):
    """What `--format` can ask for, beside `detections.jsonl`, which is always written."""

    IMAGES = "images"
    JSONL = "jsonl"
    COCO = "coco"
    YOLO = "yolo"
    PARQUET = "parquet"
    CSV = "csv"
    CROPS = "crops"
    VOC = "voc"
    COCO_DATASET = "coco-dataset"


# These have a file for each image. The others are made anew from the lines whenever a run ends.
PER_IMAGE_FORMATS = frozenset(
    {ResultFormat.IMAGES, ResultFormat.YOLO, ResultFormat.CROPS, ResultFormat.VOC, ResultFormat.COCO_DATASET}
)
# One row of `detections.csv` for each box.
CSV_COLUMNS = ("source", "frame", "time", "width", "height", "label", "class_id", "score", "x1", "y1", "x2", "y2")
_PARQUET_ROWS = 10_000


def error_row(source: str, message: str) -> Row:
    """Return the row of a source that could not be read."""
    return {"source": source, "width": None, "height": None, "detections": [], "error": message}


def read_rows(path: Path, *, whole_lines_only: bool = False) -> Iterator[Row]:
    """Yield the rows of a `detections.jsonl`."""
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if whole_lines_only and not line.endswith(b"\n"):
                return
            try:
                row = json.loads(line)
                row["source"], row["detections"]
            except (ValueError, KeyError, TypeError):
                raise YolotinyError(f"{path}, line {number}, is damaged. Remove that line, and run again.") from None
            yield row


def yolo_text(row: Row) -> str:
    """Return a row as a YOLO label file."""
    lines = []
    for found in row["detections"]:
        x1, y1, x2, y2 = np.divide(found["box"], [row["width"], row["height"]] * 2)
        lines.append(f"{found['class_id']} {(x1 + x2) / 2:.6f} {(y1 + y2) / 2:.6f} {x2 - x1:.6f} {y2 - y1:.6f}\n")
    return "".join(lines)


def _coco_box(found: dict[str, Any]) -> list[float]:
    x1, y1, x2, y2 = found["box"]
    return [x1, y1, round(x2 - x1, 2), round(y2 - y1, 2)]


def coco_image_id(name: str) -> int | str:
    return int(name) if name.isdecimal() else name


def write_coco(rows: Iterator[Row], path: Path, labels: Sequence[str], name_of: Callable[[str], str]) -> None:
    """Write COCO's result format, which pycocotools scores. `name_of` gives each source a name of its own."""
    category_ids = usual_category_ids(labels)
    with path.open("w", encoding="ascii") as file:
        file.write("[")
        separator = "\n"
        for row in rows:
            name = name_of(row["source"]) + (f"-{row['frame']:06}" if "frame" in row else "")
            for found in row["detections"]:
                entry = {
                    "image_id": coco_image_id(name),
                    "category_id": category_ids[found["class_id"]],
                    "bbox": _coco_box(found),
                    "score": found["score"],
                }
                file.write(separator + json.dumps(entry))
                separator = ",\n"
        file.write("\n]\n")


def write_coco_dataset(named_rows: Iterator[tuple[str, Row]], path: Path, labels: Sequence[str]) -> None:
    """Write a COCO annotation file, from each image's file name and its row."""
    images = []
    annotations: list[dict[str, Any]] = []
    for image_id, (name, row) in enumerate(named_rows, 1):
        images.append({"id": image_id, "file_name": name, "width": row["width"], "height": row["height"]})
        for found in row["detections"]:
            *_, width, height = box = _coco_box(found)
            ids = {"id": len(annotations) + 1, "image_id": image_id, "category_id": found["class_id"] + 1}
            shape = {"bbox": box, "area": round(width * height, 2), "segmentation": [], "iscrowd": 0}
            annotations.append({**ids, **shape, "score": found["score"]})
    categories = [{"id": number, "name": label, "supercategory": ""} for number, label in enumerate(labels, 1)]
    info = {"description": "Labelled by a model, with yolotiny"}
    content = {"info": info, "licenses": [], "images": images, "categories": categories, "annotations": annotations}
    with path.open("w", encoding="ascii") as file:
        json.dump(content, file)


def write_parquet(rows: Iterator[Row], path: Path) -> None:
    """Write one Parquet row for each image or frame."""
    arrow = require("pyarrow")
    parquet = require("pyarrow.parquet")
    text = arrow.string()
    whole = arrow.int32()
    real = arrow.float64()
    found = arrow.struct({"label": text, "class_id": whole, "score": real, "box": arrow.list_(real)})
    schema = arrow.schema(
        {
            "source": text,
            "frame": whole,
            "time": real,
            "width": whole,
            "height": whole,
            "detections": arrow.list_(found),
            "error": text,
        }
    )
    with parquet.ParquetWriter(path, schema) as writer:
        for group in batches(rows, _PARQUET_ROWS):
            for row in group:  # File names need not be valid UTF-8; Parquet's strings must.
                for key in row.keys() & {"source", "error"}:
                    row[key] = row[key].encode(errors="backslashreplace").decode()
            writer.write_table(arrow.Table.from_pylist(group, schema))


def write_csv(rows: Iterator[Row], path: Path) -> None:
    """Write one line for each box, and one without a box for an image that has none.

    The byte order mark makes Excel read the labels as UTF-8.
    """
    with path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(CSV_COLUMNS)
        for row in rows:
            image = [spreadsheet_text(row["source"]), row.get("frame"), row.get("time"), row["width"], row["height"]]
            boxes = [
                [spreadsheet_text(one["label"]), one["class_id"], one["score"], *one["box"]]
                for one in row["detections"]
            ]
            if "error" not in row:
                writer.writerows([*image, *box] for box in boxes or [[""] * 7])


def voc_text(row: Row, image: str) -> str:
    """Return a row as a Pascal VOC annotation of `image`, which labelling tools open."""
    root = ElementTree.Element("annotation")

    def add(parent: ElementTree.Element, **texts: object) -> None:
        for tag, text in texts.items():
            ElementTree.SubElement(parent, tag).text = printable(text)

    add(root, filename=Path(image).name, path=image)
    add(ElementTree.SubElement(root, "size"), width=row["width"], height=row["height"], depth=3)
    for found in row["detections"]:
        entry = ElementTree.SubElement(root, "object")
        add(entry, name=found["label"], difficult=0)
        x1, y1, x2, y2 = map(round, found["box"])
        add(ElementTree.SubElement(entry, "bndbox"), xmin=x1, ymin=y1, xmax=max(x2, x1 + 1), ymax=max(y2, y1 + 1))
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="unicode") + "\n"

"""The files that `predict` writes."""

import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from yolotiny.errors import YolotinyError
from yolotiny.support.extras import require
from yolotiny.support.files import replacing

Row = dict[str, Any]

FORMATS = ("pictures", "jsonl", "coco", "yolo", "parquet")
# COCO's 80 classes have ids up to 90.
_COCO_IDS = [number for number in range(1, 91) if number not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]
_PARQUET_ROWS = 10_000


def error_row(source: str, message: str) -> Row:
    return {"source": source, "width": None, "height": None, "detections": [], "error": message}


def read_rows(path: Path) -> Iterator[Row]:
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                row = json.loads(line)
                row["source"], row["detections"]
            except (ValueError, KeyError, TypeError):
                raise YolotinyError(f"{path}, line {number}, is damaged. Remove that line, and run again.") from None
            yield row


def yolo_text(row: Row) -> str:
    lines = []
    for found in row["detections"]:
        x1, y1, x2, y2 = np.divide(found["box"], [row["width"], row["height"]] * 2)
        lines.append(f"{found['class_id']} {(x1 + x2) / 2:.6f} {(y1 + y2) / 2:.6f} {x2 - x1:.6f} {y2 - y1:.6f}\n")
    return "".join(lines)


def write_coco(rows: Iterator[Row], path: Path, labels: Sequence[str]) -> None:
    is_coco = len(labels) == len(_COCO_IDS) and (labels[0], labels[-1]) == ("person", "toothbrush")
    with replacing(path) as draft, draft.open("w", encoding="ascii") as file:
        file.write("[")
        separator = "\n"
        for row in rows:
            stem = Path(row["source"]).stem + (f"-{row['frame']:06}" if "frame" in row else "")
            for found in row["detections"]:
                x1, y1, x2, y2 = found["box"]
                entry = {
                    "image_id": int(stem) if stem.isdecimal() else stem,
                    "category_id": _COCO_IDS[found["class_id"]] if is_coco else found["class_id"] + 1,
                    "bbox": [x1, y1, round(x2 - x1, 2), round(y2 - y1, 2)],
                    "score": found["score"],
                }
                file.write(separator + json.dumps(entry))
                separator = ",\n"
        file.write("\n]\n")


def write_parquet(rows: Iterator[Row], path: Path) -> None:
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
            "width": whole,
            "height": whole,
            "detections": arrow.list_(found),
            "error": text,
        }
    )
    with replacing(path) as draft, parquet.ParquetWriter(draft, schema) as writer:
        while group := [row for _, row in zip(range(_PARQUET_ROWS), rows, strict=False)]:
            for row in group:  # File names need not be valid UTF-8; Parquet's strings must.
                row.update(
                    {
                        key: row[key].encode(errors="backslashreplace").decode()
                        for key in ("source", "error")
                        if key in row
                    }
                )
            writer.write_table(arrow.Table.from_pylist(group, schema))


class VideoFile:
    """An mp4 that is begun with its first frame."""

    def __init__(self, path: Path, frame_rate: float, stack: ExitStack) -> None:
        self.path = path
        self.frame_rate = frame_rate
        self._stack = stack
        self._writer: Any = None

    def add(self, frame: np.ndarray) -> None:
        # The encoder would crop an odd side.
        frame = cv2.copyMakeBorder(frame, 0, frame.shape[0] % 2, 0, frame.shape[1] % 2, cv2.BORDER_REPLICATE)
        if self._writer is None:
            draft = self._stack.enter_context(replacing(self.path))
            writer = cv2.VideoWriter(str(draft), cv2.VideoWriter.fourcc(*"mp4v"), self.frame_rate, frame.shape[1::-1])
            if not writer.isOpened():
                raise YolotinyError(f"{self.path} cannot be written by this OpenCV. Use --format jsonl.")
            self._stack.callback(self._close, draft)
            self._writer = writer
        self._writer.write(frame)

    def _close(self, draft: Path) -> None:
        self._writer.release()
        # OpenCV reports no failed write.
        if not cv2.VideoCapture(str(draft)).isOpened():
            raise OSError("the finished video cannot be read back")


@contextmanager
def video_file(path: Path, frame_rate: float) -> Iterator[VideoFile]:
    """Whatever ends the block, Ctrl-C on a camera for one, the frames so far are kept."""
    stack = ExitStack()
    try:
        yield VideoFile(path, frame_rate, stack)
    finally:
        stack.close()

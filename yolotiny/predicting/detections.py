"""The result for one image."""

import math
import os
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from yolotiny.errors import YolotinyError, some
from yolotiny.extras import require
from yolotiny.images.loading import MAX_PIXELS, ImageLike, encode_image, load_with_size, rgb_as_bgr
from yolotiny.predicting.drawing import draw_boxes
from yolotiny.results import Result, Table

_LONGEST_SIDE_SHOWN = 1280


@dataclass(frozen=True, eq=False, repr=False)
class Detections(Result):
    """Parallel arrays, best first. `boxes` are x1, y1, x2, y2 in the source's pixels; `width` and `height` its size."""

    boxes: np.ndarray
    scores: np.ndarray
    class_ids: np.ndarray
    labels: np.ndarray
    width: int
    height: int
    # For a frame of a video: its number, its time in seconds from the start, and its pixels.
    frame: int | None = None
    time: float | None = None
    image: np.ndarray | None = None
    # The image's path, if it was read from one.
    source: str | None = None
    # The channel order of `image`, which is that of its Predictor's arrays.
    channels: str = "bgr"

    def __post_init__(self) -> None:
        if self.boxes.shape != (len(self), 4) or not self.scores.shape == self.class_ids.shape == self.labels.shape:
            raise YolotinyError("Detections need boxes of shape [N, 4], with N scores, N class ids and N labels.")

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, selection: Any) -> "Detections":
        """Select by an index, a slice, a list of indices or a boolean mask."""
        rows = np.atleast_1d(np.arange(len(self))[selection])
        return replace(
            self,
            boxes=self.boxes[rows],
            scores=self.scores[rows],
            class_ids=self.class_ids[rows],
            labels=self.labels[rows],
        )

    def _headline(self) -> str:
        counts = (f"{count} {label}" for label, count in Counter(self.labels.tolist()).most_common())
        place = self.source or ("an image" if self.frame is None else f"frame {self.frame}")
        return f"{some(counts) or 'nothing'} in {place} ({self.width}x{self.height})"

    def _columns(self) -> dict[str, np.ndarray]:
        corners = dict(zip(("x1", "y1", "x2", "y2"), self.boxes.T, strict=True))
        return {"label": self.labels, "class_id": self.class_ids, "score": self.scores, **corners}

    def _table(self) -> Table:
        columns = self._columns()
        return Table(list(columns), list(zip(*(column.tolist() for column in columns.values()), strict=True)))

    def _jpeg_or_png(self) -> bytes | None:
        if self.image is not None:
            pixels = rgb_as_bgr(self.image) if self.channels == "rgb" else self.image
        elif self.source and os.path.isfile(self.source):
            pixels = load_with_size(self.source, most_pixels=self._most_pixels).pixels
        else:
            return None
        step = math.ceil(max(pixels.shape) / _LONGEST_SIDE_SHOWN)
        return encode_image(self.plot(pixels[::step, ::step]), ".jpg")

    @property
    def _most_pixels(self) -> int:
        return max(MAX_PIXELS, self.width * self.height)

    def _on(self, image: ImageLike) -> tuple[np.ndarray, np.ndarray]:
        """Load the source, or a resized copy of it, and return its pixels and the boxes on them."""
        pixels = load_with_size(image, most_pixels=self._most_pixels).pixels
        return pixels, self.boxes * np.tile([pixels.shape[1] / self.width, pixels.shape[0] / self.height], 2)

    def plot(self, image: ImageLike) -> np.ndarray:
        """Return a copy of the image with the boxes drawn on it. An array keeps its channel order; the rest is BGR."""
        pixels, boxes = self._on(image)
        captions = [f"{label} {score:.2f}" for label, score in zip(self.labels, self.scores, strict=True)]
        return draw_boxes(pixels, boxes, self.class_ids, captions)

    def crops(self, image: ImageLike) -> list[np.ndarray]:
        """Return a copy of the pixels in each box. An array keeps its channel order; the rest is BGR."""
        pixels, boxes = self._on(image)
        last = np.array(pixels.shape[1::-1]) - 1
        starts = np.floor(boxes[:, :2]).astype(int).clip(0, last)
        stops = np.maximum(np.ceil(boxes[:, 2:]).astype(int), starts + 1)
        return [
            pixels[top:bottom, left:right].copy() for (left, top), (right, bottom) in zip(starts, stops, strict=True)
        ]

    def to_pandas(self) -> Any:
        """Return a DataFrame with a row for each box: label, class_id, score, x1, y1, x2, y2. It needs pandas."""
        return require("pandas", "to_pandas").DataFrame(self._columns())

    def to_supervision(self) -> Any:
        """Return the boxes as `supervision.Detections`, with the labels under `class_name`. It needs supervision."""
        return require("supervision", "to_supervision").Detections(
            xyxy=self.boxes.astype(np.float32),
            confidence=self.scores.astype(np.float32),
            class_id=self.class_ids.astype(int),
            data={"class_name": self.labels.copy()},
        )

    def to_json(self) -> dict[str, Any]:
        """Return plain data: the source's size, and each box with its label, class id and score."""
        columns = (self.labels, self.class_ids, self.scores.astype(float).round(5), self.boxes.astype(float).round(2))
        found = [
            {"label": label, "class_id": class_id, "score": score, "box": box}
            for label, class_id, score, box in zip(*(column.tolist() for column in columns), strict=True)
        ]
        moment = {} if self.frame is None else {"frame": self.frame, "time": self.time}
        return {**moment, "width": self.width, "height": self.height, "detections": found}

"""The result for one image."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from yolotiny.errors import YolotinyError
from yolotiny.predicting.drawing import draw_boxes
from yolotiny.support.extras import require
from yolotiny.support.images import MAX_PIXELS, ImageLike, load_with_size


@dataclass(frozen=True, eq=False)
class Detections:
    """Parallel arrays, best first. `boxes` are x1, y1, x2, y2 in the source's pixels; `width` and `height` its size."""

    boxes: np.ndarray
    scores: np.ndarray
    class_ids: np.ndarray
    labels: np.ndarray
    width: int
    height: int
    # For a frame of a video: its number, its time in seconds from the start, and its BGR pixels.
    frame: int | None = None
    time: float | None = None
    image: np.ndarray | None = field(default=None, repr=False)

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

    def _on(self, image: ImageLike) -> tuple[np.ndarray, np.ndarray]:
        """Load the source, or a resized copy of it, and return its pixels and the boxes on them."""
        pixels = load_with_size(image, most_pixels=max(MAX_PIXELS, self.width * self.height)).pixels
        return pixels, self.boxes * np.tile([pixels.shape[1] / self.width, pixels.shape[0] / self.height], 2)

    def plot(self, image: ImageLike) -> np.ndarray:
        """Return a BGR copy of the image with the boxes, labels and scores drawn on it."""
        pixels, boxes = self._on(image)
        captions = [f"{label} {score:.2f}" for label, score in zip(self.labels, self.scores, strict=True)]
        return draw_boxes(pixels, boxes, self.class_ids, captions)

    def crops(self, image: ImageLike) -> list[np.ndarray]:
        """Return a BGR copy of the pixels in each box."""
        pixels, boxes = self._on(image)
        last = np.array(pixels.shape[1::-1]) - 1
        starts = np.floor(boxes[:, :2]).astype(int).clip(0, last)
        stops = np.maximum(np.ceil(boxes[:, 2:]).astype(int), starts + 1)
        return [
            pixels[top:bottom, left:right].copy() for (left, top), (right, bottom) in zip(starts, stops, strict=True)
        ]

    def to_pandas(self) -> Any:
        """Return a DataFrame with a row for each box: label, class_id, score, x1, y1, x2, y2. It needs pandas."""
        corners = dict(zip(("x1", "y1", "x2", "y2"), self.boxes.T, strict=True))
        columns = {"label": self.labels, "class_id": self.class_ids, "score": self.scores, **corners}
        return require("pandas", "to_pandas").DataFrame(columns)

    def to_json(self) -> dict[str, Any]:
        """Return plain data: the source's size, and each box with its label, class id and score."""
        columns = (self.labels.tolist(), self.class_ids.tolist(), self.scores.tolist(), self.boxes.tolist())
        found = [
            {"label": label, "class_id": class_id, "score": round(score, 5), "box": [round(side, 2) for side in box]}
            for label, class_id, score, box in zip(*columns, strict=True)
        ]
        moment = {} if self.frame is None else {"frame": self.frame, "time": self.time}
        return {**moment, "width": self.width, "height": self.height, "detections": found}

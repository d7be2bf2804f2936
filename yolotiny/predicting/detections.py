"""The result for one image."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from yolotiny.errors import YolotinyError


@dataclass(frozen=True, eq=False)
class Detections:
    """Parallel arrays, best first. `boxes` are x1, y1, x2, y2 in the source's pixels; `width` and `height` its size."""

    boxes: np.ndarray
    scores: np.ndarray
    class_ids: np.ndarray
    labels: np.ndarray
    width: int
    height: int

    def __post_init__(self) -> None:
        if self.boxes.shape != (len(self), 4) or not self.scores.shape == self.class_ids.shape == self.labels.shape:
            raise YolotinyError("Detections need boxes of shape [N, 4], with N scores, N class ids and N labels.")

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, selection: Any) -> "Detections":
        """Select by an index, a slice, a list of indices or a boolean mask."""
        rows = np.atleast_1d(np.arange(len(self))[selection])
        arrays = (self.boxes, self.scores, self.class_ids, self.labels)
        boxes, scores, class_ids, labels = (array[rows] for array in arrays)
        return Detections(boxes, scores, class_ids, labels, self.width, self.height)

    def to_json(self) -> dict[str, Any]:
        columns = (self.labels.tolist(), self.class_ids.tolist(), self.scores.tolist(), self.boxes.tolist())
        found = [
            {"label": label, "class_id": class_id, "score": round(score, 5), "box": [round(side, 2) for side in box]}
            for label, class_id, score, box in zip(*columns, strict=True)
        ]
        return {"width": self.width, "height": self.height, "detections": found}

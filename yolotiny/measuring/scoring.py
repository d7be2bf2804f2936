"""COCO average precision, by faster-coco-eval."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from yolotiny.datasets.dataset import Sample
from yolotiny.predicting.detections import Detections
from yolotiny.support.extras import require

EVAL_SCORE = 0.005
EVAL_MAX_BOXES = 100
# One box, as COCO's JSON has it.
_Entry = dict[str, object]


@dataclass(frozen=True)
class Scores:
    """Precision as COCO samples it, from which AP and AP50 are means."""

    # Precision by IoU threshold (0.5 to 0.95), recall (0 to 1) and class; -1 for a class with no true box.
    precision: np.ndarray

    def _mean(self, values: np.ndarray) -> float:
        return float(values[values >= 0].mean()) if (values >= 0).any() else 0.0

    @property
    def ap(self) -> float:
        return self._mean(self.precision)

    @property
    def ap50(self) -> float:
        return self._mean(self.precision[0])

    def of_class(self, class_id: int) -> "Scores":
        return Scores(self.precision[..., class_id : class_id + 1])


def _entries(image: int, boxes: np.ndarray, class_ids: np.ndarray) -> list[_Entry]:
    return [
        {
            "image_id": image,
            "category_id": class_id + 1,
            "bbox": [x1, y1, x2 - x1, y2 - y1],
            "area": (x2 - x1) * (y2 - y1),
        }
        for (x1, y1, x2, y2), class_id in zip(boxes.tolist(), class_ids.tolist(), strict=True)
    ]


def score(samples: Sequence[Sample], found: Sequence[Detections], classes: int) -> Scores:
    """Score each picture's detections against its true boxes."""
    library = require("faster_coco_eval", "Measuring accuracy")
    truths = []
    guesses = []
    for image, (sample, detections) in enumerate(zip(samples, found, strict=True), 1):
        pairs = zip(_entries(image, sample.boxes, sample.class_ids), sample.ignored.tolist(), strict=True)
        truths += [{**entry, "iscrowd": int(ignored)} for entry, ignored in pairs]
        pairs = zip(_entries(image, detections.boxes, detections.class_ids), detections.scores.tolist(), strict=True)
        guesses += [{**entry, "iscrowd": 0, "score": value} for entry, value in pairs]

    def as_coco(entries: list[_Entry]) -> Any:
        images, categories = ([{"id": number} for number in range(1, count + 1)] for count in (len(samples), classes))
        annotations = [{**entry, "id": number} for number, entry in enumerate(entries, 1)]
        return library.COCO({"images": images, "categories": categories, "annotations": annotations})

    evaluator = library.COCOeval_faster(as_coco(truths), as_coco(guesses), "bbox", print_function=lambda *_: None)
    evaluator.params.areaRng = [[0, 1e10]]
    evaluator.params.areaRngLbl = ["all"]
    evaluator.params.maxDets = [max([EVAL_MAX_BOXES, *map(len, found)])]
    evaluator.evaluate()
    evaluator.accumulate()
    return Scores(np.asarray(evaluator.eval["precision"])[..., 0, 0])

"""The layout that vendors' converters want: for each head, one map of raw boxes and one of final scores."""

import math
from dataclasses import dataclass

import numpy as np

from yolotiny.spec.heads.arrays import NUMPY
from yolotiny.spec.heads.cells import rows_of
from yolotiny.spec.heads.head import PlacedHead, RowValues
from yolotiny.spec.layout import Layout, Named, ScoredBoxes, passing_classes
from yolotiny.spec.raw_heads import HeadLayout, Heads


def _as_map(rows: np.ndarray) -> np.ndarray:
    """Undo `rows_of`, and add the batch axis."""
    return rows.transpose(0, 3, 1, 2).reshape(1, -1, *rows.shape[1:3])


@dataclass(frozen=True)
class SplitLayout(Layout):
    """Two outputs for each head of `own`. Where a cell has several rows, their channels follow each other."""

    own: HeadLayout

    @property
    def pairs(self) -> list[tuple[PlacedHead, str, str]]:
        """Each head, with the names of its boxes and its classes. Vendors' decoders take the finest first."""
        named = zip(self.own.heads, self.own.names, strict=True)
        return [(head, f"{name}_boxes", f"{name}_classes") for head, name in named][::-1]

    @property
    def names(self) -> list[str]:
        return [name for _, *names in self.pairs for name in names]

    def named(self, heads: Heads) -> Named:
        """Turn one image's raw heads into outputs."""
        outputs = {}
        for (head, boxes, classes), raw in zip(self.pairs, heads[::-1], strict=True):
            row = RowValues(NUMPY, head.layer, rows_of(raw[0], head.layer))
            outputs[boxes] = _as_map(NUMPY.join([row[part] for part in head.layer.box_parts]))
            outputs[classes] = _as_map(head.layer.scores(NUMPY, row))
        return outputs

    def likely(self, outputs: Named, score: float) -> tuple[np.ndarray, np.ndarray]:
        boxes = []
        scores = []
        for head, box_name, class_name in self.pairs:
            layer = head.layer
            chances = rows_of(outputs[class_name][0], layer)
            slot, line, column = places = (chances.max(-1) > score).nonzero()
            raw = rows_of(outputs[box_name][0], layer)[places]
            row = {part: raw[:, slice(*layer.boxes_first[part])] for part in layer.box_parts}
            boxes.append(
                layer.boxes(NUMPY, row, np.stack([column, line], 1), head.stride, np.array(layer.priors)[slot])
            )
            scores.append(chances[places])
        return np.concatenate(boxes).astype(np.float32), np.concatenate(scores)

    def boxes(self, likely: tuple[np.ndarray, np.ndarray], score: float, *, multilabel: bool) -> ScoredBoxes:
        boxes, scores = likely
        rows, class_ids = passing_classes(scores, score, multilabel)
        return boxes[rows], scores[rows, class_ids], class_ids

    def decoded(self, outputs: Named) -> Named:
        """Return every row, as a graph that decodes would."""
        boxes, scores = self.likely(outputs, -math.inf)
        return {"boxes": boxes[None], "scores": scores[None]}

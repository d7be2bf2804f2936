"""Work out what a model file's outputs hold: raw heads, every row's box and scores, or final boxes."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from yolotiny.arrays import Shape, sigmoid
from yolotiny.errors import CheckFailedError
from yolotiny.importing.layouts import tables_in
from yolotiny.importing.outputs import as_corners
from yolotiny.predicting.file_engine import boxes_of_heads, boxes_of_rows, final_boxes
from yolotiny.runtimes.edge import Named
from yolotiny.runtimes.session import Heads
from yolotiny.spec.heads.cells import ScoredBoxes, rows_of
from yolotiny.spec.heads.head import PlacedHead
from yolotiny.spec.spec import Spec
from yolotiny.verifying.candidates.rows import Rows, logit

# From an output without its batch axis, to [C, H, W].
_Arrange = Callable[[np.ndarray], np.ndarray]
# Quantization may take a chance a little past 0 or 1.
_CHANCE_ROOM = 0.02
# Corners, a score and a class.
_DETECTION_WIDTH = 6
_MOST_DETECTIONS = 1000


def _arrangements(shape: Shape, per_cell: int) -> Iterator[tuple[Shape, _Arrange]]:
    """Yield each shape in which converters put out a head [C, H, W], with the way back."""
    channels, rows, columns = shape
    yield shape, lambda x: x
    yield (rows, columns, channels), lambda x: x.transpose(2, 0, 1)
    yield (per_cell, rows, columns, channels // per_cell), lambda x: x.transpose(0, 3, 1, 2).reshape(shape)
    yield (rows, columns, per_cell, channels // per_cell), lambda x: x.transpose(2, 3, 0, 1).reshape(shape)


def _part(raw: np.ndarray, head: PlacedHead, part: str) -> np.ndarray:
    """View one part of one image's raw output."""
    return rows_of(raw, head.layer)[..., slice(*head.layer.channels[part])]


def _are_chances(values: np.ndarray) -> bool:
    return bool(values.min() > -_CHANCE_ROOM and values.max() < 1 + _CHANCE_ROOM)


@dataclass(frozen=True)
class RawHeads:
    """Reads the raw heads of the last image in a batch."""

    heads: Sequence[PlacedHead]
    # For each head, the output that holds it.
    picks: Sequence[tuple[str, _Arrange]]
    # The parts to which the file has already applied the sigmoid.
    activated: tuple[str, ...] = ()

    @classmethod
    def find(cls, outputs: Named, heads: Sequence[PlacedHead], expected: Heads) -> "RawHeads | None":
        """Of the outputs that have a fitting shape, take the nearest to each of the `expected` heads."""
        picks = []
        for head, (wanted,) in zip(heads, expected, strict=True):
            options = [
                (np.abs(arrange(output[-1]) - wanted).mean(), name, arrange)
                for name, output in outputs.items()
                for shape, arrange in _arrangements(wanted.shape, head.layer.rows_per_cell)
                if output.shape[1:] == shape
            ]
            if not options:
                return None
            picks.append(min(options, key=lambda option: option[0])[1:])
        plain = cls(heads, picks)
        found = plain.read(outputs)

        def is_activated(part: str) -> bool:
            theirs, ours = (
                np.concatenate([_part(raw[0], head, part).ravel() for head, raw in zip(heads, one, strict=True)])
                for one in (found, expected)
            )
            # A part that is all zeros is dead, and not a chance.
            is_nearer = np.abs(theirs - sigmoid(ours)).mean() < np.abs(theirs - ours).mean()
            return _are_chances(theirs) and theirs.std() > 0 and is_nearer

        return replace(plain, activated=tuple(filter(is_activated, heads[0].layer.logit_parts)))

    def _changed(self, raws: Heads, change: Callable[[np.ndarray], np.ndarray]) -> Heads:
        copies = [np.array(raw, np.float32, order="C") for raw in raws]
        for head, raw in zip(self.heads, copies, strict=True):
            for image, part in itertools.product(raw, self.activated):
                _part(image, head, part)[...] = change(_part(image, head, part))
        return copies

    def read(self, outputs: Named) -> Heads:
        return self._changed([arrange(outputs[name][-1])[None] for name, arrange in self.picks], logit)

    def readable(self, expected: Heads) -> Heads:
        """Return the reference's heads with the loss that reading them through this file's sigmoid would bring."""
        return self._changed(expected, lambda values: logit(sigmoid(values)))

    def __call__(self, outputs: Named, spec: Spec, score: float) -> ScoredBoxes:
        return boxes_of_heads([raw[0] for raw in self.read(outputs)], spec, score)

    def __str__(self) -> str:
        text = f"its heads are {', '.join(name for name, _ in self.picks)}"
        if not self.activated:
            return text
        return f"{text}, with the sigmoid already applied to {', '.join(self.activated)}: do not apply it again"


def require_same_class_count(outputs: Named, heads: Sequence[PlacedHead], expected: Heads) -> None:
    """Refuse outputs that have a head's grid, and channels for another number of classes."""
    for head, wanted in zip(heads, expected, strict=True):
        grid = wanted.shape[2:]
        fitting = [one for one in outputs.values() if one.ndim == 4 and grid in (one.shape[2:], one.shape[1:3])]
        if len(fitting) != 1:
            continue
        channels = fitting[0].shape[1] if fitting[0].shape[2:] == grid else fitting[0].shape[3]
        classes = head.layer.classes + (channels - head.layer.width) / head.layer.rows_per_cell
        if classes >= 1 and classes != head.layer.classes:
            raise CheckFailedError(
                f"it has another class count: its head of stride {head.stride} has {channels} channels, which means "
                f"{classes:g} classes, where the bundle has {head.layer.classes}."
            )


@dataclass(frozen=True)
class _Columns:
    """Some columns of an output that lists the rows of all heads, and which of `tables_in` reads it."""

    output: str
    reading: int
    start: int
    stop: int

    def read(self, outputs: Named, shapes: Sequence[tuple[int, int]]) -> list[np.ndarray]:
        """Return them for each head, as [1, rows per cell, cells, columns]."""
        tables = tables_in(outputs[self.output][-1:].reshape(1, -1).astype(np.float32), shapes)
        table = next(itertools.islice(tables, self.reading, None))
        return [table.values[number][..., self.start : self.stop] for number in range(len(shapes))]


def _gap(theirs: Sequence[np.ndarray], ours: Sequence[np.ndarray]) -> float:
    pairs = zip(theirs, ours, strict=True)
    return float(np.nan_to_num(sum(np.abs(one - other).mean() for one, other in pairs), nan=np.inf))


@dataclass(frozen=True)
class DecodedRows:
    """Reads every row's box and scores, from a graph that decodes."""

    shapes: Sequence[tuple[int, int]]
    boxes: _Columns
    # Whether a box is a centre and a size; and what its numbers are multiplied by to give pixels.
    centred: bool
    scale: tuple[int, ...]
    # The classes, after an objectness if the graph has not multiplied by that.
    scores: _Columns
    classes: int

    @classmethod
    def find(cls, outputs: Named, expected: Sequence[Rows], size: tuple[int, int]) -> "DecodedRows | None":
        """Try each usual layout, and take the nearest to the `expected` rows of one image."""
        shapes = [(rows.boxes.shape[1], rows.boxes.shape[2]) for rows in expected]
        classes = expected[0].scores.shape[-1]
        boxes = []
        scores = []
        for name, output in outputs.items():
            for reading, table in enumerate(tables_in(output[-1:].reshape(1, -1), shapes)):
                width = table.values[0].shape[-1] if len(table.values) == len(shapes) else 0
                if width in (4, 4 + classes, 5 + classes):
                    boxes.append(_Columns(name, reading, 0, 4))
                if width in (classes, 4 + classes, 5 + classes):
                    scores.append(_Columns(name, reading, 0 if width == classes else 4, width))
        # Logits are no scores.
        scores = [columns for columns in scores if min(map(np.min, columns.read(outputs, shapes))) > -_CHANCE_ROOM]
        if not boxes or not scores:
            return None
        forms = itertools.product(boxes, (False, True), ((1, 1, 1, 1), size * 2))
        readers = [cls(shapes, columns, centred, scale, scores[0], classes) for columns, centred, scale in forms]
        best = min(readers, key=lambda one: _gap(one.read_boxes(outputs), [rows.boxes for rows in expected]))
        # Scores near zero hardly tell one order of the rows from another, so they are taken in that of the boxes.
        in_same_order = [replace(best, scores=columns) for columns in scores if columns.reading == best.boxes.reading]
        readers = in_same_order if best.boxes.output in {one.output for one in scores} else []
        readers = readers or [replace(best, scores=columns) for columns in scores]
        return min(readers, key=lambda one: _gap(one.read_scores(outputs), [rows.scores for rows in expected]))

    def read_boxes(self, outputs: Named) -> list[np.ndarray]:
        pixels = [values * self.scale for values in self.boxes.read(outputs, self.shapes)]
        return list(map(as_corners, pixels)) if self.centred else pixels

    def read_scores(self, outputs: Named) -> list[np.ndarray]:
        columns = self.scores.read(outputs, self.shapes)
        return [one[..., -self.classes :] * one[..., : -self.classes].prod(-1, keepdims=True) for one in columns]

    def __call__(self, outputs: Named, spec: Spec, score: float) -> ScoredBoxes:
        boxes = np.concatenate([one.reshape(-1, 4) for one in self.read_boxes(outputs)]).astype(np.float32)
        scores = np.concatenate([one.reshape(-1, self.classes) for one in self.read_scores(outputs)])
        return boxes_of_rows(boxes, scores, spec, score)

    def __str__(self) -> str:
        return f"it decodes in its graph, to {' and '.join(dict.fromkeys((self.boxes.output, self.scores.output)))}"


@dataclass(frozen=True)
class FinalBoxes:
    """Reads a graph that ends in a selection: as `export` writes it, or as rows of corners, score and class."""

    # The output that holds such rows.
    table: str | None

    @classmethod
    def find(cls, outputs: Named, classes: int) -> "FinalBoxes | None":
        if {"bbox", "bbox_num"} <= outputs.keys() or {"boxes", "scores", "class_ids", "counts"} <= outputs.keys():
            return cls(None)
        for name, output in outputs.items():
            is_table = (
                output.ndim == 3 and 0 < output.shape[1] <= _MOST_DETECTIONS and output.shape[2] == _DETECTION_WIDTH
            )
            if is_table and _are_chances(output[..., 4]) and np.isin(output[..., 5], range(classes)).all():
                return cls(name)
        return None

    def __call__(self, outputs: Named, spec: Spec, score: float) -> ScoredBoxes:
        if self.table is None:
            boxes, scores, class_ids = final_boxes(outputs)
        else:
            rows = outputs[self.table][-1].astype(np.float32)
            boxes, scores, class_ids = rows[:, :4], rows[:, 4], rows[:, 5].astype(np.intp)
        kept = (scores > score) & (class_ids < len(spec.labels))
        return boxes[kept], scores[kept], class_ids[kept]

    def __str__(self) -> str:
        return "it selects the final boxes in its graph"

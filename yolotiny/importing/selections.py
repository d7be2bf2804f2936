"""Recognise and check a graph's *selection*: the top-k, thresholds and NMS by which it chooses its detections.

Exporters spell these in many ways, so none is read. The graph is run on raw values that hold crowds of overlapping
boxes, and its detections must be those that some rule chooses from what our heads decode.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from yolotiny.boxes import iou
from yolotiny.importing.layouts.tables import possible_tables
from yolotiny.importing.nodes import Node
from yolotiny.importing.postprocessing import Recognised, TracedHead, UnknownPostprocessingError
from yolotiny.spec.heads.cells import rows_of
from yolotiny.spec.heads.head import CLASSES, PlacedHead
from yolotiny.spec.layer import grid_of
from yolotiny.spec.layout import Named, ScoredBoxes, part_of
from yolotiny.spec.raw_heads import HeadLayout
from yolotiny.spec.tables import TableLayout

_CROWDS = 3
_CROWD_SIDE = 3
_BACKGROUND_LOGIT = -12
_LEAST_SCORE = 0.01
# Only the best are compared, since a graph may drop the others before its NMS.
_MOST_COMPARED = 100
# Room for another runtime's rounding. Graphs that keep classes apart by moving their boxes far away round the most.
_SCORE_SHARE = 2e-3
_PIXELS = 0.05
_BOX_SHARE = 2e-4
_IOU_STEP = 0.01
_FAR_APART = 1e9

# From the values of the heads' sources, each [runs, C, H, W], to the outputs of each run.
RunSelection = Callable[[Mapping[Node, np.ndarray]], Sequence[Named]]


@dataclass(frozen=True)
class SelectionNumbers:
    """The constants in a selection. Running it shows which of them matter."""

    # Those of its NMS, if it has one.
    iou: float | None
    class_limit: int | None
    # Whatever scores are compared with, and every whole number.
    thresholds: Sequence[float]
    counts: Sequence[int]


@dataclass(frozen=True)
class Rule:
    """A way to choose detections."""

    multilabel: bool
    iou: float | None
    # Whether NMS lets boxes of different classes suppress each other, and whether it adds a pixel to each side.
    agnostic: bool
    adds_pixel: bool
    clips_first: bool
    class_limit: int | None
    score: float | None = None
    limit: int | None = None


def _cut_off(theirs: ScoredBoxes, rule: Rule) -> float:
    """Return the score below which a limit on the number of detections may have dropped some."""
    _, scores, class_ids = theirs
    groups = [scores[class_ids == class_id] for class_id in np.unique(class_ids)]
    full = [group for group in (scores, *groups) if len(group) in (rule.limit, rule.class_limit)]
    return max((float(group.min()) for group in full if len(group)), default=0)


class _Comparison:
    """One image's detections, and the boxes that they were chosen from."""

    def __init__(self, heads: Sequence[TracedHead], raws: Sequence[np.ndarray], rule: Rule, size: tuple[int, int]):
        self.rule = rule
        self.size = np.array(size)
        layout = HeadLayout(tuple(PlacedHead(head.stride, head.layer) for head in heads), "")
        self.least_score = max(rule.score or 0, _LEAST_SCORE)
        lowest = self.least_score * (1 - _SCORE_SHARE)
        cells = layout.likely(layout.named([raw[None] for raw in raws]), lowest)
        self.decoded = layout.boxes(cells, lowest, multilabel=True)
        self.offered = layout.boxes(cells, lowest, multilabel=rule.multilabel)

    def _clipped(self, boxes: np.ndarray) -> np.ndarray:
        return boxes.clip(0, np.tile(self.size - 1, 2))

    def _equal(self, found: ScoredBoxes, box: np.ndarray, score: float) -> np.ndarray:
        """Return the places in `found` that have this box, once both are clipped, and this score. Nearest first."""
        (places,) = np.isclose(found[1], score, rtol=_SCORE_SHARE, atol=0).nonzero()
        room = _PIXELS + _BOX_SHARE * np.abs(box).max()
        places = places[np.abs(self._clipped(found[0][places]) - self._clipped(box)).max(1) <= room]
        only_clipped = np.abs(found[0][places] - box).max(1) > room
        return places[np.lexsort((np.abs(found[1][places] - score), only_clipped))]

    def _as_nms_sees(self, found: ScoredBoxes, class_gap: float) -> np.ndarray:
        """Return boxes as the rule's NMS takes them, with each class moved `class_gap` further than the one before."""
        boxes = self._clipped(found[0]) if self.rule.clips_first else found[0]
        ordered = np.sort(boxes.reshape(-1, 2, 2), 1).reshape(-1, 4)
        moved = ordered + (0 if self.rule.agnostic else class_gap * found[2][:, None])
        return np.asarray(moved + np.array([0, 0, 1, 1]) * self.rule.adds_pixel)

    def _overlaps(self, first: ScoredBoxes, second: ScoredBoxes, class_gap: float) -> np.ndarray:
        return iou(self._as_nms_sees(first, class_gap)[:, None], self._as_nms_sees(second, class_gap))

    def _is_kept(self, kept: ScoredBoxes, box: np.ndarray, score: float, class_id: int) -> bool:
        classes = kept[2][self._equal(kept, box, score)]
        # Where two classes tie for a box's best, either may be reported.
        return class_id in classes if self.rule.multilabel else bool(len(classes))

    def faults(self, theirs: ScoredBoxes) -> tuple[int, int]:
        """Count the detections that break the rule, and those that were compared.

        Each of theirs must be one of ours, no two may overlap too much, and each of ours that they lack must
        overlap a better one that they have. That defines NMS, and leaves ties open.
        """
        best = np.sort(self.offered[1])[::-1]
        floor = max(self.least_score, _cut_off(theirs, self.rule), *best[_MOST_COMPARED : _MOST_COMPARED + 1])
        compared = part_of(theirs, theirs[1] > floor * (1 + _SCORE_SHARE))
        places = [
            next((place for place in self._equal(self.decoded, box, score) if self.decoded[2][place] == class_id), -1)
            for box, score, class_id in zip(*compared, strict=True)
        ]
        if -1 in places:
            return places.count(-1), len(places)
        wanted = part_of(self.offered, self.offered[1] > floor * (1 + 3 * _SCORE_SHARE))
        lacking = part_of(
            wanted, np.array([not self._is_kept(theirs, *one) for one in zip(*wanted, strict=True)], bool)
        )
        if self.rule.iou is None:
            return len(lacking[1]), len(places)
        kept = part_of(self.decoded, np.array(places, int))
        crowded = np.triu(self._overlaps(kept, kept, _FAR_APART) > self.rule.iou + _IOU_STEP, 1).any(0)
        is_better = kept[1] >= lacking[1][:, None] * (1 - _SCORE_SHARE)
        # Some graphs keep classes apart by only the input's size, so that very large boxes still meet.
        overlaps = self._overlaps(lacking, kept, float(self.size.max()))
        suppressed = ((overlaps > self.rule.iou - _IOU_STEP) & is_better).any(1)
        return int(crowded.sum() + (~suppressed).sum()), len(places)


def _detections(table: TableLayout, outputs: Named) -> ScoredBoxes:
    """Read a graph's detections, without the copies that a fixed batch makes."""
    rows = np.unique(np.column_stack(table.read(outputs, 0)), axis=0)
    return rows[:, :4], rows[:, 4], rows[:, 5]


@dataclass(frozen=True)
class Selection:
    """Where a graph's detections are, and the rule that they follow."""

    table: TableLayout
    rule: Rule
    # How many detections on random values showed that.
    compared: int = 0

    def faults(
        self,
        heads: Sequence[TracedHead],
        raws: Sequence[np.ndarray],
        runs: Sequence[Named],
        size: tuple[int, int],
    ) -> tuple[int, int]:
        """Count the detections that break the rule in these runs, and those that were compared."""
        counts = []
        for number, outputs in enumerate(runs):
            comparison = _Comparison(heads, [raw[number] for raw in raws], self.rule, size)
            counts.append(comparison.faults(_detections(self.table, outputs)))
        wrong, compared = np.sum(counts, 0).tolist()
        return wrong, compared


def _fill(rows: np.ndarray, head: TracedHead, random: np.random.Generator) -> None:
    """Give some rows high scores, for the first class and the last."""
    for part, (start, stop) in head.layer.channels.items():
        if part == CLASSES:
            rows[..., [start, stop - 1]] = random.normal(1, 1, (*rows.shape[:-1], 2))
        elif part not in head.layer.box_parts:
            rows[..., start:stop] = random.normal(3, 1, (*rows.shape[:-1], stop - start))


def _crowd_probes(heads: Sequence[TracedHead], size: tuple[int, int]) -> dict[Node, np.ndarray]:
    """Return raw values with a crowd of objects in each head. In one more run, the last, every cell holds one."""
    random = np.random.default_rng(0)
    probes: dict[Node, np.ndarray] = {}
    for head in heads:
        grid = grid_of(head.stride, size)
        # Positive values give every kind of head boxes that have an area.
        raw = 0.3 + 1.5 * np.abs(random.standard_normal((_CROWDS + 1, head.layer.width, *grid), np.float32))
        for number, output in enumerate(raw):
            rows = rows_of(output, head.layer)
            for part in head.layer.channels.keys() - head.layer.box_parts:
                rows[..., slice(*head.layer.channels[part])] += _BACKGROUND_LOGIT
            top, left = (random.integers(max(side - _CROWD_SIDE, 0) + 1) for side in grid)
            crowd = rows[:, top : top + _CROWD_SIDE, left : left + _CROWD_SIDE]
            _fill(crowd if number < _CROWDS else rows, head, random)
        edges = np.cumsum([source.width for source in head.sources])[:-1]
        probes |= zip(head.sources, np.split(raw, edges, 1), strict=True)
    return probes


def _rules(numbers: SelectionNumbers, clips: bool) -> Iterator[Rule]:
    """Yield the rules to try, the likeliest first. `clips` says that the graph clips its boxes, before NMS or after."""
    with_nms = (False, True) if numbers.iou is not None else (False,)
    ways = itertools.product(with_nms, [clips != other for other in with_nms], (True, False), with_nms)
    for agnostic, clips_first, multilabel, adds_pixel in ways:
        # Where classes suppress each other, a box can keep only its best.
        if not (agnostic and multilabel):
            yield Rule(multilabel, numbers.iou, agnostic, adds_pixel, clips_first, numbers.class_limit)


def _with_limits(rule: Rule, numbers: SelectionNumbers, found: Sequence[ScoredBoxes]) -> Rule:
    """Add the threshold that no detection is below, and the count that the fullest run stops at."""
    scores = np.concatenate([scores for _, scores, _ in found])
    score = max((number for number in numbers.thresholds if 0 < number <= scores.min(initial=1)), default=None)
    most = len(found[-1][1])
    return replace(rule, score=score, limit=most if most and most in numbers.counts else None)


def recognise_selection(
    recognised: Recognised, run: RunSelection, numbers: SelectionNumbers, size: tuple[int, int]
) -> Selection:
    """Return the rule by which a graph chooses among its heads' boxes, or raise UnknownPostprocessingError."""
    heads = recognised.heads
    probes = _crowd_probes(heads, size)
    runs = run(probes)
    raws = [head.raw(probes) for head in heads]
    failures = []
    for table in filter(lambda one: one.is_usual, possible_tables(runs, size, heads[0].layer.classes)):
        found = [_detections(table, outputs) for outputs in runs]
        for rule in _rules(numbers, recognised.clips):
            selection = Selection(table, _with_limits(rule, numbers, found))
            wrong, compared = selection.faults(heads, raws, runs[:_CROWDS], size)
            if compared and not wrong:
                return replace(selection, compared=compared)
            failures.append(wrong or np.inf)
    if not failures:
        raise UnknownPostprocessingError(
            "the outputs after its top-k or NMS are not rows of a box, a score and a class"
        )
    raise UnknownPostprocessingError(
        f"its boxes and scores agree with {heads[0].layer.title} heads, but after its top-k or NMS "
        f"{min(failures):g} detections differ from yolotiny's"
    )

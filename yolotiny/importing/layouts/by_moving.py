"""Decide on a layout with no reference and no labels: when the image moves, its boxes move with it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np

from yolotiny.concurrency.overlap import batches
from yolotiny.importing.layouts.tables import are_whole, gathered, possible_columns
from yolotiny.spec.layout import Named
from yolotiny.spec.preprocessing import GREY
from yolotiny.spec.tables import BoxColumns, ScoreColumns, ScoreForm

# From BGR canvases to each one's outputs.
RunAll = Callable[[Sequence[np.ndarray]], Sequence[Named]]

# A scene covers these shares of the canvas's sides: once wide, and once tall.
_SHAPES = ((0.75, 0.45), (0.45, 0.75))
# A scene is moved by whole cells of any usual head, and further along x than along y.
_STEP = 32
_SMALL_SIDE = 128
_BEST_BOXES = 10
_RIVALS = 100
# As shares of the shorter move: how far boxes may stray, and how much further they must under any other layout.
_MOST_STRAY = 0.25
_LEAST_LEAD = 0.15
# A corner that is read as a centre moves the boxes by half their width.
_MOST_OFF_CENTRE = 0.2
_MOST_MIRROR_GAP = 0.25
# In a wide scene the boxes are wider than in a tall one. This is the logarithm of that ratio, with room for chance.
_LEAST_WIDENING = -0.08
# In most rows, a detector sees nothing.
_QUIET = 0.05
_OBJECTNESS_LEAD = 20
_SUM_ROOM = 0.01
# A DETR has no more rows than this, and may be less quiet.
_MOST_QUERIES = 1000


class NoLayoutError(ValueError):
    """The outputs fit no layout, or more than one. The message says why, and what would settle it."""


@dataclass(frozen=True)
class _Ranked:
    """One run's outputs, with its rows and their scores, the best first."""

    outputs: Named
    rows: np.ndarray
    scores: np.ndarray

    def boxes(self, mapping: BoxColumns, count: int | None = None) -> np.ndarray:
        return mapping.of(self.outputs, self.rows[:count])


def _canvases(
    scene: np.ndarray, size: tuple[int, int], shares: tuple[float, float], move: np.ndarray
) -> list[np.ndarray]:
    width, height = sides = np.minimum(np.multiply(size, shares), size - move).astype(int).tolist()
    canvas = np.full((*size[::-1], 3), GREY, np.uint8)
    left, top = (size - move - sides) // 2
    canvas[top : top + height, left : left + width] = cv2.resize(scene, (width, height), interpolation=cv2.INTER_AREA)
    return [canvas, np.roll(canvas, move[::-1], (0, 1)), np.ascontiguousarray(canvas[:, ::-1])]


def _has_background(values: np.ndarray, place: int) -> bool:
    """Say whether one column of chances is what the others leave over, or is always 1, as YOLOv6's objectness is."""
    others = np.delete(values, place, 1)
    rests = (others.sum(1).clip(max=1), others.max(1), 0)
    return np.median(values[:, place]) > 0.5 and any(
        np.abs(values[:, place] + rest - 1).max() < _SUM_ROOM for rest in rests
    )


def _is_evident(mapping: ScoreColumns, runs: Sequence[Named]) -> bool:
    """Say whether the values themselves show a background class or an objectness."""
    values = np.concatenate([replace(mapping, objectness=None, background=None).of(outputs) for outputs in runs])
    if mapping.background is not None:
        return _has_background(values, mapping.background)
    if mapping.objectness and mapping.form is not ScoreForm.SOFTMAX:
        # Its classes are trained only where there is an object, so they stay high where there is none.
        best = values.max(1)
        chances = np.concatenate([ScoreColumns(mapping.objectness, mapping.form).of(outputs) for outputs in runs])
        usual = np.median(best)
        # A background class would be high there too, but would fall on an object.
        stays_high = np.median(best[np.argsort(chances[:, 0])[-_BEST_BOXES:]]) > usual / 2
        return bool(stays_high and usual > _QUIET and usual > _OBJECTNESS_LEAD * np.median(chances))
    return False


def _choose_scores(mappings: Sequence[ScoreColumns], runs: Sequence[Named], labels: int | None) -> ScoreColumns | None:
    """Choose among the mappings of the columns beside the boxes. `labels` is how many the user or the file names."""
    named = {one: gathered(one.class_ids, runs) for one in mappings if one.class_ids}
    named = {one: ids for one, ids in named.items() if not are_whole(gathered(one.columns, runs))}
    # An objectness that is always 1 is no class number, and an image's number is always 0.
    varied = [one for one, ids in named.items() if np.ptp(ids)]
    if varied or any(not ids.any() for ids in named.values()):
        return (varied or list(named))[0] if len(varied) <= 1 else None
    by_class = [one for one in mappings if not one.class_ids]
    # Beside one class, an objectness would make that class look like a background.
    for has_objectness in (False, True):
        evident = [one for one in by_class if bool(one.objectness) == has_objectness and _is_evident(one, runs)]
        if evident:
            return evident[0]
    for plain in by_class[:1]:
        scores = [plain.of(outputs) for outputs in runs]
        usual = np.median(np.concatenate(scores).max(1))
        is_quiet = usual < (_QUIET if max(map(len, scores)) > _MOST_QUERIES else 0.5)
        if is_quiet or (plain.classes == labels and plain.form is ScoreForm.CHANCES):
            return plain
    return None


def _nearest_gaps(expected: np.ndarray, found: np.ndarray) -> np.ndarray:
    """Return how many pixels each box is from the nearest that was found. One without an area has none."""
    gaps = np.abs(expected[:, None] - found).max(2).min(1, initial=np.inf)
    return np.where((expected[:, 2:] > expected[:, :2]).all(1), gaps, np.inf)


class _Behaviour:
    """Measures how the boxes of some trials behave, under any mapping of their columns."""

    def __init__(
        self, trials: Sequence[Sequence[Named]], scores: ScoreColumns, size: tuple[int, int], move: np.ndarray
    ) -> None:
        def ranked(outputs: Named) -> _Ranked:
            best = scores.of(outputs).max(1)
            rows = np.argsort(-best, kind="stable")[: np.count_nonzero(best > 0)]
            return _Ranked(outputs, rows, best[rows])

        self._still, self._moved, self._mirrored = (list(map(ranked, runs)) for runs in zip(*trials, strict=True))
        # Most of a DETR's best boxes are guesses, so the confident ones count far more.
        self._weights = [one.scores[:_BEST_BOXES].astype(float) ** 2 for one in self._still]
        self._may_be_selected = scores.class_ids is not None
        self._width = size[0]
        self._move = move

    def _quantile(self, values: Sequence[np.ndarray], share: float) -> float:
        """Return the weighted quantile of one value for each of the best boxes."""
        joined = np.nan_to_num(np.concatenate(values), nan=np.inf, posinf=np.inf)
        if len(joined) < _BEST_BOXES:
            return math.inf
        order = np.argsort(joined)
        reached = np.concatenate(self._weights)[order].cumsum()
        return float(joined[order[reached.searchsorted(share * reached[-1])]])

    def stray(self, mapping: BoxColumns) -> float:
        """Return how far the steadier of the best boxes are from where the move should take them, as a share of it."""
        gaps = [
            _nearest_gaps(still.boxes(mapping, _BEST_BOXES) + np.tile(self._move, 2), moved.boxes(mapping, _RIVALS))
            for still, moved in zip(self._still, self._moved, strict=True)
        ]
        return self._quantile(gaps, 0.25) / int(self._move.min())

    def _off_centre(self, mapping: BoxColumns) -> float:
        """Return how far from the middle all boxes of the scenes and their mirror images lie together, in widths."""
        boxes = np.concatenate([one.boxes(mapping) for one in (*self._still, *self._mirrored)])
        left, _, right, _ = boxes.clip(-self._width, 2 * self._width).T
        return float(abs((left + right).mean() - self._width) / 2 / (right - left).mean())

    def _mirror_gap(self, mapping: BoxColumns) -> float:
        """Return how far the best boxes are from their twins in the mirror images, in widths."""
        gaps = []
        for still, mirrored in zip(self._still, self._mirrored, strict=True):
            left, top, right, bottom = still.boxes(mapping, _BEST_BOXES).T
            twins = np.stack([self._width - right, top, self._width - left, bottom], 1)
            gaps.append(_nearest_gaps(twins, mirrored.boxes(mapping, _RIVALS)) / (right - left).clip(1))
        return self._quantile(gaps, 0.5)

    def _widening(self, mapping: BoxColumns) -> float:
        """Return how much wider, for their height, the best boxes are in the wide scenes than in the tall ones."""
        best = [one.boxes(mapping, _BEST_BOXES) for one in self._still]
        aspects = [np.log((boxes[:, 2:] - boxes[:, :2]).clip(1)) @ [1, -1] for boxes in best]
        means = []
        for shape in range(len(_SHAPES)):
            values, weights = (np.concatenate(one[shape :: len(_SHAPES)]) for one in (aspects, self._weights))
            means.append(np.average(values, weights=weights) if len(values) else math.nan)
        return float(np.nan_to_num(means[0] - means[1]))

    def fits(self, mapping: BoxColumns) -> bool:
        # A whole grid of rows is symmetric however poor the model. A selection is not, but has confident boxes.
        is_symmetric = not self._may_be_selected and self._off_centre(mapping) < _MOST_OFF_CENTRE
        is_mirrored = is_symmetric or self._mirror_gap(mapping) < _MOST_MIRROR_GAP
        return is_mirrored and self._widening(mapping) > _LEAST_WIDENING


@dataclass(frozen=True)
class FoundColumns:
    """Where a graph's boxes and scores are, and what showed that."""

    boxes: BoxColumns
    scores: ScoreColumns
    evidence: str
    # The highest class that any row named.
    highest_class: int


def find_by_moving(
    run: RunAll, scenes: Sequence[np.ndarray], size: tuple[int, int], labels: int | None
) -> FoundColumns:
    """Return the one mapping of a graph's outputs under which its boxes follow the image, or raise NoLayoutError."""
    move = np.array([2 * _STEP, _STEP]) // (1 if min(size) >= _SMALL_SIDE else 2)
    runs = run([canvas for scene in scenes for shares in _SHAPES for canvas in _canvases(scene, size, shares, move)])
    # Each is a scene as it is, moved, and mirrored.
    trials = list(batches(runs, 3))
    places = list(possible_columns(runs, size))
    if not places:
        raise NoLayoutError("they are not rows of a box and its scores")
    scored = [(boxes, scores) for boxes, mappings in places if (scores := _choose_scores(mappings, runs, labels))]
    if not scored:
        raise NoLayoutError(
            "most of their rows score high, and it is not clear which columns are classes. "
            "If every column beside the box is one, give that many --labels"
        )
    fitting = []
    # Wrong mappings overflow, and then simply do not fit.
    with np.errstate(all="ignore"):
        for boxes, scores in scored:
            behaviour = _Behaviour(trials, scores, size, move)
            near = [(stray, one) for one in boxes if (stray := behaviour.stray(one)) < _MOST_STRAY + _LEAST_LEAD]
            fitting += [(stray, one, scores) for stray, one in near if behaviour.fits(one)]
    fitting.sort(key=lambda entry: entry[0])
    if not fitting or fitting[0][0] > _MOST_STRAY:
        raise NoLayoutError(
            "under no layout do their boxes follow the image as it is moved, mirrored and stretched. They may be "
            "undecoded, or in an unusual order. If the model may have seen nothing, give --images that show its objects"
        )
    stray, boxes_found, scores = fitting[0]
    if fitting[1:] and fitting[1][0] < stray + _LEAST_LEAD:
        raise NoLayoutError(f"either {boxes_found}, or {fitting[1][1]}. Give --images that show the model's objects")
    pixels = stray * move.min()
    evidence = f"Only read so do its boxes follow {len(trials)} scenes that were moved, to within {pixels:.1f} pixels"
    highest = int(gathered(scores.class_ids, runs).max()) if scores.class_ids else 0
    return FoundColumns(boxes_found, scores, evidence, highest)

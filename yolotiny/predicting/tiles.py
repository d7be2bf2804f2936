"""Detect small objects in a large image, by cutting it into overlapping tiles."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass

import numpy as np

from yolotiny.boxes import shared_areas
from yolotiny.errors import YolotinyError, at_least
from yolotiny.images.loading import LoadedImage
from yolotiny.predicting.class_rules import ClassRules
from yolotiny.predicting.decoding import labelled
from yolotiny.predicting.detections import Detections
from yolotiny.predicting.engine import Engine
from yolotiny.predicting.work import plain_tasks
from yolotiny.spec.layout import ScoredBoxes
from yolotiny.spec.spec import Spec

# A tile shares at least this much of its side with the next. Any object up to that size lies whole in some tile.
_OVERLAP = 0.5
_SMALLEST_TILE = 32
MAX_TILES = 20_000
# A box that ends within this share of a tile's side from a cut is taken to be cut by it.
_EDGE = 0.02
# A cut box is a part of another if this share of it lies inside.
_INSIDE = 0.6


@dataclass(frozen=True)
class Area:
    """A rectangle of an image, in pixels."""

    left: int
    top: int
    right: int
    bottom: int


def _starts(length: int, tile: int) -> list[int]:
    count = math.ceil(max(length - tile, 0) / (tile * (1 - _OVERLAP))) + 1
    return np.linspace(0, max(length - tile, 0), count).round().astype(int).tolist()


def check_tile(tile: int | None) -> int | None:
    """Refuse a tile side that is too small to mean anything."""
    return tile if tile is None else at_least("tile", tile, _SMALLEST_TILE)


def tile_areas(width: int, height: int, tile: int) -> list[Area]:
    """Cover an image with evenly spaced tiles."""
    lefts = _starts(width, tile)
    tops = _starts(height, tile)
    if len(lefts) * len(tops) > MAX_TILES:
        raise YolotinyError(
            f"Tiles of {tile} would cut {width}x{height} into {len(lefts) * len(tops):,}; "
            f"the limit is {MAX_TILES:,}. Use larger tiles."
        )
    return [Area(left, top, min(left + tile, width), min(top + tile, height)) for top in tops for left in lefts]


def _is_cut(boxes: np.ndarray, sides: np.ndarray, width: int, height: int) -> np.ndarray:
    """Say which boxes reach or cross a side of their tile that is not a side of the image. Both broadcast."""
    is_seam = sides != [0, 0, width, height]
    margin = _EDGE * (sides[..., 2:] - sides[..., :2]).max(-1, keepdims=True)
    return (((boxes - sides) * [1, 1, -1, -1] <= margin) & is_seam).any(-1)


def _merged(
    found: ScoredBoxes, cut: np.ndarray, tiles: np.ndarray, nms: float, agnostic: bool
) -> tuple[ScoredBoxes, np.ndarray]:
    """Keep one box for each object. One that a tile saw whole wins, and the pieces of a larger one are joined.

    Also return, for each box, the number of tiles that saw it whole.
    """
    boxes, scores, class_ids = found
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)
    left = np.ones(len(scores), bool)
    kept = []
    votes = (~cut).astype(int)
    for place in np.lexsort((-scores, cut)):
        if not left[place]:
            continue
        left[place] = False
        kept.append(place)
        while True:
            near = np.flatnonzero(left & (boxes[:, 0] < boxes[place, 2]) & (boxes[:, 2] > boxes[place, 0]))
            near = near[tiles[near] != tiles[place]]
            shared = shared_areas(boxes[place], boxes[near])
            alike = (class_ids[near] == class_ids[place]) | agnostic
            same = alike & (shared > nms * (areas[place] + areas[near] - shared))
            # A piece of an object is easily taken for another class.
            piece = cut[near] & (shared > _INSIDE * areas[near]) & (alike | ~cut[place])
            joins = cut[place] & alike & (shared > _OVERLAP / 2 * np.minimum(areas[near], areas[place]))
            left[near[same | piece | joins]] = False
            votes[place] += len(set(tiles[near[same & ~cut[near]]]))
            if not joins.any():
                break
            pieces = boxes[[place, *near[joins]]]
            boxes[place] = [*pieces[:, :2].min(0), *pieces[:, 2:].max(0)]
            areas[place] = (boxes[place, 2:] - boxes[place, :2]).prod()
    kept.sort(key=lambda place: -scores[place])
    return (boxes[kept], scores[kept], class_ids[kept]), votes[kept]


def _tile_detections(
    engine: Engine, image: LoadedImage, areas: Sequence[Area], spec: Spec, rules: ClassRules
) -> Iterator[Detections]:
    # These are views, so only the tiles in flight are ever copied.
    tiles = (image.pixels[area.top : area.bottom, area.left : area.right] for area in areas)
    return engine.work_through(plain_tasks(tiles), spec, rules)


def detect_tiled(
    engine: Engine, image: LoadedImage, tile: int, spec: Spec, rules: ClassRules, most: int | None
) -> Detections:
    """Detect in each tile, and merge the results. The bundle's limit on boxes is for each tile; `most` is for all."""
    areas = tile_areas(image.width, image.height, tile)
    sides = np.array([astuple(area) for area in areas])
    columns = []
    for number, (area, one) in enumerate(zip(areas, _tile_detections(engine, image, areas, spec, rules), strict=True)):
        boxes = one.boxes + np.array([area.left, area.top] * 2, np.float32)
        cut = _is_cut(boxes, sides[number], image.width, image.height)
        columns.append((boxes, one.scores, one.class_ids, cut, np.full(len(one), number)))
    boxes, scores, class_ids, cut, numbers = (np.concatenate(column) for column in zip(*columns, strict=True))
    (boxes, scores, class_ids), votes = _merged(
        (boxes, scores, class_ids), cut, numbers, spec.same_object_iou, rules.agnostic or spec.rule.agnostic
    )
    # Several tiles look at each place. Without a vote, the false alarms of all of them would add up.
    witnesses = np.array([(~_is_cut(box, sides, image.width, image.height)).sum() for box in boxes], int)
    agreed = 2 * votes >= witnesses
    merged = boxes[agreed], scores[agreed], class_ids[agreed]
    return labelled(merged, spec, image.width, image.height)[:most]

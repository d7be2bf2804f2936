"""Recognise a graph's *post-processing*: whatever follows its last convolutions.

It is run by the graph's own runtime on random raw values, and each kind of head is tried against its outputs.
Random values reach every part of a formula, which the few objects in a real image do not.
"""

import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from yolotiny.importing.nodes import Node, joined
from yolotiny.importing.outputs import Account, InputScale, account_for
from yolotiny.spec.heads import FORMULAS, HEAD_KINDS
from yolotiny.spec.heads.anchors import AnchorHead, Masks
from yolotiny.spec.heads.head import Head
from yolotiny.spec.layer import grid_of

_PROBE_SPREAD = 1.5
# Enough runs are made to show about this many cells of the coarsest head.
_CELLS_WANTED = 128
_MOST_RUNS = 32
_MOST_SOURCES = 4
_MOST_EXPLAINED = 8

# From the values of the last convolutions, each [runs, C, H, W], to the outputs by name, each [runs, ...].
RunPostprocessing = Callable[[Mapping[Node, np.ndarray]], Mapping[str, np.ndarray]]


class UnknownPostprocessingError(ValueError):
    """No kind of head gives what a graph does. The message says what differs."""


@dataclass(frozen=True)
class Hints:
    """What the user, or a file beside the graph, says about the heads. It decides where the graph leaves a choice."""

    classes: int | None = None
    masks: Masks | None = None
    formula: str | None = None
    size: tuple[int, int] | None = None


@dataclass(frozen=True)
class TracedHead:
    """A head, on the nodes that are its sources."""

    layer: Head
    sources: tuple[Node, ...]

    @property
    def stride(self) -> int:
        return int(self.sources[0].stride)

    @property
    def node(self) -> Node:
        """Its raw output."""
        return joined(self.sources)

    def raw(self, values: Mapping[Node, np.ndarray]) -> np.ndarray:
        """Put its raw output together from the values of its sources."""
        return np.concatenate([values[source] for source in self.sources], 1)


@dataclass(frozen=True)
class Recognised:
    """A graph's heads, coarsest first."""

    heads: tuple[TracedHead, ...]
    # Whether the graph makes boxes. If not, the formula and any anchors are only assumed.
    decodes: bool = False
    clips: bool = False
    # Whether the graph puts the scores together from their parts.
    scores: bool = False

    def with_fields(self, changes: Mapping[str, Any]) -> "Recognised":
        """Return it with some fields of every head changed."""
        return replace(self, heads=tuple(replace(head, layer=replace(head.layer, **changes)) for head in self.heads))


def by_stride(sources: Sequence[Node]) -> list[list[Node]]:
    """Group nodes by their stride, coarsest first."""
    ordered = sorted(sources, key=lambda node: (-node.stride, node.order))
    return [list(group) for _, group in itertools.groupby(ordered, lambda node: node.stride)]


def _heads_on(sources: Sequence[Node], kind: type[Head], classes: int) -> Iterator[TracedHead]:
    """Yield each head of a kind on these sources, in each order of them that suits it."""
    for head in kind.of_width(sum(source.width for source in sources), classes):
        for order in itertools.permutations(sources) if len(sources) <= _MOST_SOURCES else ():
            if head.suits_sources([source.width for source in order]):
                yield TracedHead(head, order)


def _is_expected(heads: Sequence[TracedHead], hints: Hints) -> bool:
    """Say whether heads are of a shape that may be assumed."""
    if hints.masks and len(hints.masks) == len(heads) and isinstance(heads[0].layer, AnchorHead):
        return [head.layer.rows_per_cell for head in heads] == [len(mask) for mask in hints.masks]
    return all(head.layer.is_usual for head in heads)


def _proposals(levels: Sequence[Sequence[Node]], hints: Hints) -> list[tuple[TracedHead, ...]]:
    """List every set of heads that fits the widths of each level's sources, the likeliest first."""
    narrowest = min(sum(source.width for source in level) for level in levels)
    found = [
        heads
        for kind in HEAD_KINDS
        for classes in range(1, narrowest)
        for heads in zip(*(_heads_on(level, kind, classes) for level in levels), strict=False)
        if all(head.layer.channels == heads[0].layer.channels for head in heads)
    ]

    def doubt(heads: tuple[TracedHead, ...]) -> tuple[bool, ...]:
        first = heads[0].layer
        against_hints = hints.formula not in first.formulas, first.classes != hints.classes
        # Where a head has several convolutions, its classes have one to themselves.
        widths = [source.width for source in heads[0].sources]
        return not _is_expected(heads, hints), *against_hints, len(widths) > 1 and first.classes not in widths

    return sorted(found, key=doubt)


def assume_heads(levels: Sequence[Sequence[Node]], hints: Hints) -> Recognised | None:
    """Return the likeliest heads for raw outputs that nothing decodes, if their widths suit any."""
    # One tensor for each head could be nearly anything, and has always been a YOLO's.
    kind = FORMULAS.get(hints.formula or "", AnchorHead if len(levels[0]) == 1 else Head)
    for heads in _proposals(levels, hints):
        if isinstance(heads[0].layer, kind) and _is_expected(heads, hints):
            return Recognised(heads)
    return None


def _probes(levels: Sequence[Sequence[Node]], size: tuple[int, int]) -> dict[Node, np.ndarray]:
    random = np.random.default_rng(0)
    fewest_cells = math.prod(grid_of(int(levels[0][0].stride), size))
    runs = min(math.ceil(_CELLS_WANTED / fewest_cells), _MOST_RUNS)
    return {
        node: _PROBE_SPREAD * random.standard_normal((runs, node.width, *grid_of(int(node.stride), size)), np.float32)
        for level in levels
        for node in level
    }


def _nearness(account: Account) -> tuple[int, float]:
    return -account.columns, min((difference.share for difference in account.differences), default=0)


def recognise_postprocessing(
    sources: Sequence[Node], run: RunPostprocessing, frame: InputScale, hints: Hints, spare: Collection[str] = ()
) -> Recognised:
    """Return the heads that give what the post-processing does, or raise UnknownPostprocessingError.

    The outputs that are `spare` may hold anything.
    """
    levels = by_stride(sources)
    probes = _probes(levels, frame.size)
    outputs = run(probes)

    def account_of(heads: Sequence[TracedHead], quickly: bool) -> Account:
        raws = [(head.stride, head.raw(probes)) for head in heads]
        layers = [head.layer for head in heads]
        return account_for(outputs, layers, raws, frame, may_fit=True, spare=spare, quickly=quickly)

    # For each proposal that failed, the columns that it did explain.
    failed = {}
    for heads in _proposals(levels, hints):
        account = account_of(heads, quickly=True)
        if account.fault:
            failed[heads] = account.columns
        elif account.has_boxes or _is_expected(heads, hints):
            fitted = tuple(replace(head, layer=layer) for head, layer in zip(heads, account.heads, strict=True))
            return Recognised(fitted, account.has_boxes, account.clipped, account.has_scores)
    if not failed:
        widths = "; ".join(f"{[node.width for node in level]} at stride {level[0].stride}" for level in levels)
        raise UnknownPostprocessingError(f"no usual head fits the channels of its last convolutions ({widths})")
    likeliest = sorted(failed, key=lambda heads: -failed[heads])[:_MOST_EXPLAINED]
    nearest = min((account_of(heads, quickly=False) for heads in likeliest), key=_nearness)
    head = nearest.heads[0]
    agreed = [name for name, same in (("boxes", nearest.has_boxes), ("scores", nearest.has_scores)) if same]
    same = f"the {' and the '.join(agreed)} agree, but " if agreed else ""
    raise UnknownPostprocessingError(
        f"against the nearest, {head.title} heads for {head.classes} classes, {same}{nearest.fault}"
    )

"""The layout of a model that ends at its raw heads."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from yolotiny.errors import YolotinyError
from yolotiny.spec.heads.anchors import AnchorHead, Anchors, Masks, anchors_and_masks
from yolotiny.spec.heads.cells import Cells, SameFormula
from yolotiny.spec.heads.head import Head, PlacedHead
from yolotiny.spec.layer import grid_of
from yolotiny.spec.layout import Layout, Named, ScoredBoxes

# Raw heads, coarsest first, each [N, C, H, W].
Heads = list[np.ndarray]


@dataclass(frozen=True)
class HeadLayout(Layout):
    """One output for each head, coarsest first."""

    heads: tuple[PlacedHead, ...]
    # How messages name the model.
    name: str = field(compare=False)
    # Whether an output is [N, H, W, C], and not [N, C, H, W].
    channels_last: bool = field(default=False, compare=False)

    @cached_property
    def names(self) -> list[str]:
        """The names of the outputs."""
        return [f"head{number}" for number in range(len(self.heads))]

    @property
    def first_head(self) -> Head:
        """The coarsest head. The others are of the same kind, with the same parts in a row and the same floor."""
        return self.heads[0].layer

    def row_count(self, size: tuple[int, int]) -> int:
        """Count the rows of all heads at an input size."""
        return sum(head.layer.rows_per_cell * math.prod(grid_of(head.stride, size)) for head in self.heads)

    def named(self, heads: Sequence[np.ndarray]) -> Named:
        """Turn raw heads, each [N, C, H, W], into outputs."""
        laid_out = (head.transpose(0, 2, 3, 1) if self.channels_last else head for head in heads)
        return dict(zip(self.names, laid_out, strict=True))

    def raw(self, outputs: Named) -> list[np.ndarray]:
        """Undo `named`."""
        return [outputs[name].transpose(0, 3, 1, 2) if self.channels_last else outputs[name] for name in self.names]

    def likely(self, outputs: Named, score: float) -> list[Cells]:
        pairs = zip(self.raw(outputs), self.heads, strict=True)
        return [Cells.above(output[0], head.layer, score) for output, head in pairs]

    @cached_property
    def _groups(self) -> list[SameFormula]:
        runs = itertools.groupby(self.heads, lambda head: head.layer.formula_numbers)
        return [SameFormula(list(run)) for _, run in runs]

    def boxes(self, likely: Sequence[Cells], score: float, *, multilabel: bool) -> ScoredBoxes:
        if len(self._groups) == 1:
            return self._groups[0].decode(likely, score, multilabel)
        remaining = iter(likely)
        shares = [list(itertools.islice(remaining, group.count)) for group in self._groups]
        found = [group.decode(share, score, multilabel) for group, share in zip(self._groups, shares, strict=True)]
        boxes, scores, class_ids = (np.concatenate(column) for column in zip(*found, strict=True))
        return boxes, scores, class_ids

    @property
    def formula(self) -> str:
        """How the heads are decoded: once, or for each head where they differ."""
        formulas = [head.layer.formula for head in self.heads]
        return formulas[0] if len(set(formulas)) == 1 else "; ".join(formulas)

    @cached_property
    def _anchors_and_masks(self) -> tuple[Anchors, Masks]:
        heads = [head.layer for head in self.heads if isinstance(head.layer, AnchorHead)]
        if len({head.anchors for head in heads}) == 1:
            return heads[0].anchors, tuple(head.mask for head in heads)
        return anchors_and_masks([head.priors for head in heads])

    @property
    def anchors(self) -> Anchors:
        """One list for all heads, even where each has its own. It is empty for a kind of head without anchors."""
        return self._anchors_and_masks[0]

    @property
    def masks(self) -> Masks:
        return self._anchors_and_masks[1]

    def with_heads(self, heads: Sequence[Head]) -> "HeadLayout":
        """Return this layout with other heads on the same grids."""
        pairs = zip(self.heads, heads, strict=True)
        return replace(self, heads=tuple(PlacedHead(old.stride, replace(new, sources=())) for old, new in pairs))

    def with_formula(self, name: str) -> "HeadLayout":
        """Return this layout with its heads decoded by a named formula."""
        formulas = self.first_head.formulas
        if name not in formulas:
            raise YolotinyError(
                f"The formula {name} does not suit {self.name}, which has {self.first_head.title} heads. "
                f"Use one of: {', '.join(formulas)}."
            )
        return self.with_heads([replace(head.layer, **formulas[name]) for head in self.heads])

    def with_anchors(
        self, anchors: Anchors | None = None, masks: Sequence[Sequence[int]] | None = None
    ) -> "HeadLayout":
        """Return this layout with other anchors, or other masks for each head, coarsest first."""
        pool = anchors or self.anchors
        chosen = self.masks if masks is None else tuple(map(tuple, masks))
        heads = [head.layer for head in self.heads if isinstance(head.layer, AnchorHead)]
        if not heads:
            raise YolotinyError(
                f"{self.name} has {self.first_head.title} heads, which have no anchors. "
                "Leave out --anchors and --masks."
            )
        counts = [len(mask) for mask in self.masks]
        if [len(mask) for mask in chosen] != counts:
            raise YolotinyError(
                f"The masks do not fit {self.name}, whose heads have {counts} anchors, coarsest first. "
                'Give one group for each head, such as "3,4,5;0,1,2".'
            )
        for mask in chosen:
            if not all(0 <= slot < len(pool) for slot in mask):
                raise YolotinyError(
                    f"The mask {','.join(map(str, mask))} needs anchors beyond the {len(pool)} there are. "
                    "Masks count from 0: give more anchors or other masks."
                )
        return self.with_heads(
            [replace(head, anchors=pool, mask=mask) for head, mask in zip(heads, chosen, strict=True)]
        )

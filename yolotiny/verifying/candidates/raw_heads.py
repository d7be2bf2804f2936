"""Find a model's raw heads among a file's outputs, however a converter has laid them out."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from yolotiny.arrays import Shape, sigmoid
from yolotiny.errors import CheckFailedError
from yolotiny.importing.layouts.head_rows import tables_in
from yolotiny.importing.layouts.tables import are_chances
from yolotiny.spec.heads.cells import rows_of
from yolotiny.spec.heads.head import PlacedHead
from yolotiny.spec.layout import Layout, Likely, Named, ScoredBoxes
from yolotiny.spec.raw_heads import HeadLayout, Heads
from yolotiny.verifying.candidates.rows import logit


def _arrangements(head: PlacedHead, shape: Shape) -> Iterator[np.ndarray]:
    """Yield, for each way to lay out a head, where each value of its [C, H, W] lies in the flat output."""
    places = np.arange(math.prod(shape))[None]
    for table in tables_in(places, [(head.layer.rows_per_cell, shape[1] * shape[2])]):
        yield table.values[0][0].transpose(0, 2, 1).reshape(shape)


def _distance(found: np.ndarray, wanted: np.ndarray) -> float:
    """Each channel may be the raw one, or have been through a sigmoid."""
    gaps = [np.abs(found - one).mean((1, 2)) for one in (wanted, sigmoid(wanted))]
    return float(np.nan_to_num(np.minimum(*gaps).mean(), nan=np.inf))


def _part(raw: np.ndarray, head: PlacedHead, part: str) -> np.ndarray:
    """View one part of one image's raw output."""
    return rows_of(raw, head.layer)[..., slice(*head.layer.channels[part])]


@dataclass(frozen=True)
class RawHeads(Layout):
    """Reads raw heads in another converter's layout."""

    own: HeadLayout
    # For each head, the output that holds it, and where each of its values lies there.
    picks: Sequence[tuple[str, np.ndarray]]
    # The parts to which the file has already applied the sigmoid.
    activated: tuple[str, ...] = ()

    @classmethod
    def find(cls, outputs: Named, own: HeadLayout, expected: Heads) -> "RawHeads | None":
        """Of the outputs that have a fitting size, take the nearest to each of the `expected` heads."""
        heads = own.heads
        picks = []
        for head, (wanted,) in zip(heads, expected, strict=True):
            fitting = [name for name, output in outputs.items() if output.size == wanted.size]
            options = itertools.product(fitting, _arrangements(head, wanted.shape))
            if not fitting:
                return None
            picks.append(min(options, key=lambda one: _distance(outputs[one[0]].ravel()[one[1]], wanted)))
        plain = cls(own, picks)
        found = plain.raw(outputs)

        def is_activated(part: str) -> bool:
            theirs, ours = (
                np.concatenate([_part(raw[0], head, part).ravel() for head, raw in zip(heads, one, strict=True)])
                for one in (found, expected)
            )
            # A part that is all zeros is dead, and not a chance.
            is_nearer = np.abs(theirs - sigmoid(ours)).mean() < np.abs(theirs - ours).mean()
            return are_chances(theirs) and theirs.std() > 0 and is_nearer

        return replace(plain, activated=tuple(filter(is_activated, own.first_head.channels)))

    @property
    def heads(self) -> tuple[PlacedHead, ...]:
        return self.own.heads

    @property
    def misplaced_sigmoid(self) -> str | None:
        """Say so if the file has applied a sigmoid to parts that the model's decoding takes raw."""
        wrong = [part for part in self.activated if part not in self.own.first_head.logit_parts]
        cure = "Convert it again without that sigmoid."
        return (
            f"it has the right weights, but applies a sigmoid to {' and '.join(wrong)} too, which must stay raw. {cure}"
            if wrong
            else None
        )

    def _changed(self, raws: Heads, change: Callable[[np.ndarray], np.ndarray]) -> Heads:
        copies = [np.array(raw, np.float32, order="C") for raw in raws]
        for head, raw in zip(self.heads, copies, strict=True):
            for image, part in itertools.product(raw, self.activated):
                _part(image, head, part)[...] = change(_part(image, head, part))
        return copies

    def raw(self, outputs: Named) -> Heads:
        return self._changed([outputs[name].ravel()[places][None] for name, places in self.picks], logit)

    def likely(self, outputs: Named, score: float) -> Likely:
        return self.own.likely(self.own.named(self.raw(outputs)), score)

    def boxes(self, likely: Likely, score: float, *, multilabel: bool) -> ScoredBoxes:
        return self.own.boxes(likely, score, multilabel=multilabel)

    def readable(self, expected: Heads) -> Heads:
        """Return the reference's heads with the loss that reading them through this file's sigmoid would bring."""
        return self._changed(expected, lambda values: logit(sigmoid(values)))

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

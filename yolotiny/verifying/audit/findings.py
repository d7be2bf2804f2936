"""What one test of the audit found."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from yolotiny.network.blocks import Block, Part
from yolotiny.network.model import Model


@dataclass(frozen=True)
class Finding:
    """A layer that is off, the evidence, and the accident that is likely."""

    block: Block
    # Whether the evidence is strong enough for a refusal. Otherwise it is a warning.
    strong: bool
    text: str


@dataclass(frozen=True)
class Subject:
    """The model under audit, and the names under which the user knows its tensors."""

    model: Model
    names: Mapping[str, str]

    def array(self, block: Block, part: Part) -> np.ndarray:
        return self.model.weights[block.names[part]]

    def name(self, block: Block, part: Part = Part.KERNEL) -> str:
        """Name a tensor as the user's file does."""
        return self.names.get(block.names[part], block.names[part])

    def live_filters(self, block: Block) -> np.ndarray:
        """Say which filters were not pruned away."""
        kernel = self.array(block, Part.KERNEL)
        return np.asarray(kernel.reshape(len(kernel), -1).any(1))


def with_scale_and_offset_exchanged(model: Model, block: Block) -> Model:
    """Return the model as it would be if this block's scale and offset were exchanged."""
    scale = block.names[Part.SCALE]
    offset = block.names[Part.OFFSET]
    return replace(model, weights={**model.weights, scale: model.weights[offset], offset: model.weights[scale]})

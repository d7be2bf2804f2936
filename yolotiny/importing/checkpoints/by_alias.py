"""Match tensors to a network that knows their names: one that was read from a graph, or one of PaddleDetection's."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from yolotiny.arrays import Shape
from yolotiny.formats.checkpoint import Checkpoint, Tensor, TensorMapping
from yolotiny.importing.checkpoints.sizing import Fit, fit
from yolotiny.network.blocks import Part
from yolotiny.network.network import Aliases, Network


def _as_needed(tensor: Tensor, part: Part, shape: Shape) -> Tensor:
    """Bring a fully connected layer's matrix, or a vector with extra axes, to the shape of a block's tensor."""
    if part is Part.KERNEL and tensor.shape == (shape[1], shape[0]):
        return replace(tensor, array=tensor.array.T.reshape(shape))
    is_vector = tensor.array.size == math.prod(shape) == shape[0]
    return replace(tensor, array=tensor.array.reshape(shape)) if is_vector and tensor.shape != shape else tensor


def read_by_alias(network: Network, aliases: Aliases, stored: Mapping[str, Tensor]) -> TensorMapping:
    """Take each tensor by the first of its names that is stored. One that has no names is neutral."""
    mapping = {}
    for block in network.blocks:
        for part, name in block.names.items():
            shape = block.shapes[name]
            if aliases.get(name) == ():
                mapping[name] = Tensor(None, np.full(shape, part.neutral, np.float32), "float32", 0)
            elif found := [stored[alias] for alias in aliases.get(name, ()) if alias in stored]:
                mapping[name] = _as_needed(found[0], part, shape)
    return mapping


def _namings(network: Network, checkpoint: Checkpoint) -> Iterator[dict[str, Tensor]]:
    """Yield the tensors under their keys, under those without a wrapper's prefix, and under Paddle's own names."""
    tensors = checkpoint.named()
    yield tensors
    first = next(iter(network.aliases.values()), ())
    prefixes = {key.removesuffix(alias) for alias in first for key in tensors if key.endswith(f".{alias}")}
    if len(prefixes) == 1:
        (prefix,) = prefixes
        yield {key.removeprefix(prefix): tensor for key, tensor in tensors.items()}
    yield {name: tensors[key] for key, name in checkpoint.variable_names.items() if key in tensors}


def name_by_alias(template: Network, checkpoint: Checkpoint) -> Fit | None:
    """Return the mapping by the network's names. None if the checkpoint uses few or none of them."""
    named = sum(bool(names) for names in template.aliases.values())

    def hits(stored: Mapping[str, Tensor]) -> int:
        return sum(any(alias in stored for alias in names) for names in template.aliases.values())

    best = max(_namings(template, checkpoint), key=hits)
    if 2 * hits(best) <= min(named, len(checkpoint.named())):
        return None
    return fit(template, read_by_alias(template, template.aliases, best))

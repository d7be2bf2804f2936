"""Find the convolutions that only place boxes. They are needed only at the few cells whose score passes."""

from collections import Counter
from dataclasses import dataclass

from yolotiny.network.blocks import Block
from yolotiny.network.network import Network
from yolotiny.spec.heads.head import PlacedHead

# Putting the branches off has a cost of its own, about a millisecond, which fewer FLOPs would not earn back.
_LEAST_SHARE = 0.08
_FEWEST_FLOPS = 600_000_000


@dataclass(frozen=True)
class BoxBranch:
    """A chain of convolutions that makes one part of a head's rows, and that nothing else reads."""

    # Which of the head's sources it ends in, and how many there are.
    source: int
    sources: int
    part: str
    # In the order in which they run.
    blocks: tuple[Block, ...]


def _private_chain(network: Network, last: int) -> tuple[Block, ...]:
    """Return the plain convolutions that end in the layer `last`, as far back as each has only one reader."""
    readers = Counter(source for layer in network.layers for source in layer.sources)
    blocks = {block.index: block for block in network.blocks}
    chain: list[Block] = []
    while (block := blocks.get(last)) and readers[last] == 1:
        conv = block.conv
        if conv.groups > 1 or conv.stride > 1 or not conv.is_centred:
            break
        chain.insert(0, block)
        (last,) = conv.sources
    return tuple(chain)


def _branch_of(network: Network, head: PlacedHead) -> BoxBranch | None:
    layer = head.layer
    parts = {layer.channels[part]: part for part in layer.box_parts}
    start = 0
    for place, source in enumerate(layer.sources):
        stop = start + network.widths[source]
        if layer.rows_per_cell == 1 and (start, stop) in parts and (chain := _private_chain(network, source)):
            return BoxBranch(place, len(layer.sources), parts[start, stop], chain)
        start = stop
    return None


def box_branches(network: Network, size: tuple[int, int]) -> list[BoxBranch]:
    """Return a branch for each head, or none if they are not worth putting off."""
    branches = [branch for head in network.heads if (branch := _branch_of(network, head))]
    saved = network.flops(*size, [block for branch in branches for block in branch.blocks])
    pays = len(branches) == len(network.heads) and saved >= max(_FEWEST_FLOPS, _LEAST_SHARE * network.flops(*size))
    return branches if pays else []

"""Write a traced graph down as a `Network`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from yolotiny.importing.nodes import ancestors
from yolotiny.importing.postprocessing import TracedHead
from yolotiny.network.kinds import Layer
from yolotiny.network.layers import IMAGE, Conv, Shortcut
from yolotiny.network.network import Network
from yolotiny.spec.heads.anchors import Anchors, anchors_and_masks
from yolotiny.spec.partial_settings import parse_anchors

# YOLOv3-tiny's and YOLOv3's, by their number.
_USUAL_ANCHORS = {
    6: "10,14,23,27,37,58,81,82,135,169,344,319",
    9: "10,13,16,30,33,23,30,61,62,45,59,119,116,90,156,198,373,326",
}


def _assumed_anchors(counts: Sequence[int]) -> list[Anchors]:
    """Make up anchors for heads that the graph does not decode, the largest for the coarsest."""
    needed = sum(counts)
    if needed in _USUAL_ANCHORS:
        pool = parse_anchors(_USUAL_ANCHORS[needed])
    else:
        sides = [float(round(12 * 28 ** (place / needed))) + place for place in range(needed)]
        pool = tuple((side, side) for side in sides)
    stops = [needed - sum(counts[:place]) for place in range(len(counts))]
    return [pool[stop - count : stop] for stop, count in zip(stops, counts, strict=True)]


def _with_one_anchor_list(network: Network, decodes: bool) -> Network:
    if not network.layout.anchors:
        return network
    per_head = [head.layer.priors for head in network.heads]
    return network.with_anchors(*anchors_and_masks(per_head if decodes else _assumed_anchors(list(map(len, per_head)))))


def lift(heads: Sequence[TracedHead], decodes: bool, name: str, keys: Mapping[str, str]) -> Network:
    """Return the network that leads to these heads. `keys` holds the state dict's name for the graph's tensors."""
    nodes = ancestors(source for head in heads for source in head.sources)
    readers = Counter(source for node in nodes for source in node.inputs)
    readers.update(source for head in heads for source in head.sources)
    indices = {nodes[0]: IMAGE}
    layers: list[Layer] = []
    for node in nodes[1:]:
        assert node.layer is not None
        source = node.inputs[0]
        if node.activation and isinstance(source.layer, Conv | Shortcut) and readers[source] == 1:
            indices[node] = indices[source]
            before = layers[indices[node]]
            assert isinstance(before, Conv | Shortcut)
            layers[indices[node]] = replace(before, activation=node.activation)
        else:
            indices[node] = len(layers)
            sources = tuple(indices[source] for source in node.inputs)
            layers.append(replace(node.layer, sources=sources, place=node.layer.place or f"layer {len(layers)}"))
    for head in heads:
        sources = tuple(indices[source] for source in head.sources)
        layers.append(replace(head.layer, sources=sources, place=f"the head of stride {head.stride}"))
    network = _with_one_anchor_list(Network(tuple(layers), nodes[0].width, name), decodes)
    convolutions = [node for node in nodes if isinstance(node.layer, Conv)]
    aliases = {}
    for block, node in zip(network.blocks, convolutions, strict=True):
        for part, tensor in block.names.items():
            variable = node.tensors.get(part)
            aliases[tensor] = () if variable is None else (variable, keys.get(variable, variable))
    return replace(network, aliases=aliases)

"""Write a traced graph down as a `Network`."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from yolotiny.formats.checkpoint import MisfitError
from yolotiny.importing.nodes import Node, ancestors
from yolotiny.importing.tracing import Trace
from yolotiny.model.layers import IMAGE, Anchors, Conv, Layer, Shortcut, Yolo
from yolotiny.model.network import Masks, Network
from yolotiny.model.stated import parse_anchors

_USUAL_ANCHORS_PER_HEAD = 3
# YOLOv3-tiny's and YOLOv3's, by their number.
_USUAL_ANCHORS = {
    6: "10,14,23,27,37,58,81,82,135,169,344,319",
    9: "10,13,16,30,33,23,30,61,62,45,59,119,116,90,156,198,373,326",
}


def anchors_and_masks(per_head: Sequence[Anchors], known: Anchors = ()) -> tuple[Anchors, Masks]:
    """Turn each head's anchors into one list and masks. The `known` list is kept if it holds them all."""
    pool = list(known)
    if not all(anchor in pool for anchors in per_head for anchor in anchors):
        pool = list(dict.fromkeys(anchor for anchors in reversed(per_head) for anchor in anchors))
    return tuple(pool), tuple(tuple(pool.index(anchor) for anchor in anchors) for anchors in per_head)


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


def _yolo_layers(trace: Trace, indices: dict[Node, int], masks: Masks | None) -> list[Yolo]:
    counts = [_USUAL_ANCHORS_PER_HEAD] * len(trace.heads)
    if masks and len(masks) == len(counts) and all(masks):
        counts = [len(mask) for mask in masks]
    per_head = [head.anchors or () for head in trace.heads] if trace.decodes else _assumed_anchors(counts)
    pool, pool_masks = anchors_and_masks(per_head)
    layers = []
    for head, mask in zip(trace.heads, pool_masks, strict=True):
        per_anchor, rest = divmod(head.node.width, max(len(mask), 1))
        if rest or per_anchor <= 5 or not mask:
            raise MisfitError(
                f"{trace.graph.path}: its output {head.variable} has {head.node.width} channels, which is not "
                f"{len(mask)} anchors times 5 + classes. If it is a YOLO head, say with --masks how many anchors "
                "each head has.",
                500,
            )
        layers.append(Yolo((indices[head.node],), per_anchor - 5, pool, mask, head.scale_xy, place=head.variable))
    return layers


def lift(trace: Trace, masks: Masks | None = None) -> Network:
    """Return the network that a graph computes. `masks` tell the anchors of heads that the graph does not decode."""
    nodes = ancestors(head.node for head in trace.heads)
    readers = Counter(source for node in nodes for source in node.inputs)
    readers.update(head.node for head in trace.heads)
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
    layers += _yolo_layers(trace, indices, masks)
    network = Network(tuple(layers), nodes[0].width, Path(trace.graph.path).name)
    convolutions = [node for node in nodes if isinstance(node.layer, Conv)]
    aliases = {}
    for block, node in zip(network.blocks, convolutions, strict=True):
        for part, name in block.names.items():
            variable = node.tensors.get(part)
            aliases[name] = () if variable is None else (variable, trace.graph.keys.get(variable, variable))
    return replace(network, aliases=aliases)

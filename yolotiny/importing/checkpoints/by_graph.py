"""Compare a frozen graph with a network, layer by layer. Where they agree, the graph names every tensor."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass

from yolotiny.formats.cfg.writing import layer_entries
from yolotiny.formats.checkpoint import MismatchError
from yolotiny.importing.nodes import Node, NodeOperations, image_node
from yolotiny.network.layers import Conv, Multiply, Route, Shortcut
from yolotiny.network.network import Aliases, Network
from yolotiny.network.walk import walk

# Activations are easily changed; other layers mean a more distant network.
_ACTIVATION_DISTANCE = 0.01


@dataclass(frozen=True, order=True)
class _Difference:
    """Sorts so that the first is the one that explains most."""

    # Nearer the image than a difference in structure, the two are out of step, and what differs explains nothing.
    out_of_step: bool
    depth: int
    distance: float
    text: str


def _words(node: Node) -> str:
    """Describe a node without its width, which the tensors' shapes settle. Two do the same if these are equal."""
    layer = node.layer
    if layer is None:
        return "the image"
    fields = {name: value for name, value in asdict(layer).items() if name not in ("sources", "place")}
    kind, entries = layer_entries(layer) or (layer.kind(), fields)
    if isinstance(layer, Conv):
        del entries["filters"], entries["activation"]
        entries["groups"] = "all" if layer.is_depthwise(node.inputs[0].width) else layer.groups
    if isinstance(layer, Route):
        entries["inputs"] = len(node.inputs)
    return " ".join([f"[{kind}]", *(f"{key}={value}" for key, value in entries.items())])


def _place(node: Node) -> str:
    """Name the convolution at or before a node of our own network."""
    while node.layer is not None and not isinstance(node.layer, Conv):
        node = node.inputs[0]
    return node.layer.place if node.layer else "the input"


def _ordered_inputs(node: Node) -> list[Node]:
    commutes = isinstance(node.layer, Shortcut | Multiply)
    return sorted(node.inputs, key=lambda source: source.depth) if commutes else list(node.inputs)


def _mismatch(network: Network, path: str, cause: str, distance: float) -> MismatchError:
    return MismatchError(
        f"{path} is another network than {network.name}: {cause}. "
        "Leave out --arch, and the network is read from the graph.",
        distance,
    )


def match_graph(network: Network, heads: Sequence[Node], path: str) -> Aliases:
    """Return the graph's name for each of the network's tensors, or raise MismatchError with the first difference.

    `heads` are the raw outputs of the graph at `path`, coarsest first.
    """
    expected = walk(network, NodeOperations(), image_node(network.planes))
    if len(heads) != len(expected):
        raise _mismatch(network, path, f"it has {len(heads)} heads, not {len(expected)}", 500)
    names: dict[str, tuple[str, ...]] = {}
    differences = []
    paired: dict[Node, Node] = {}
    pending = [(ours, head, True) for ours, head in zip(expected, heads, strict=True)]
    while pending:
        ours, theirs, in_step = pending.pop()
        if ours in paired:
            if paired[ours] is not theirs:
                text = f"the output of {_place(ours)} is wired to other layers"
                differences.append(_Difference(not in_step, ours.depth, 1, text))
            continue
        paired[ours] = theirs
        if _words(ours) != _words(theirs):
            slight = bool(ours.activation and theirs.activation)
            text = f"at {_place(ours)} it has {_words(theirs)} where the network has {_words(ours)}"
            differences.append(_Difference(not in_step, ours.depth, _ACTIVATION_DISTANCE if slight else 1, text))
            in_step &= slight
        for part, name in ours.tensors.items():
            names[name] = (theirs.tensors[part],) if part in theirs.tensors else ()
        if len(ours.inputs) == len(theirs.inputs):
            pairs = zip(_ordered_inputs(ours), _ordered_inputs(theirs), strict=True)
            pending += [(one, other, in_step) for one, other in pairs]
    if differences:
        raise _mismatch(network, path, min(differences).text, sum(entry.distance for entry in differences))
    return names

"""Size a network to a reading, and list where the two disagree."""

from dataclasses import dataclass

from yolotiny.errors import YolotinyError
from yolotiny.formats.checkpoint import Reading
from yolotiny.model.layers import Block, Shape
from yolotiny.model.network import Network


@dataclass(frozen=True)
class Fit:
    network: Network
    reading: Reading
    missing: list[str]
    misshapen: list[str]

    @property
    def faults(self) -> int:
        return len(self.missing) + len(self.misshapen)


def _filters(block: Block, reading: Reading) -> int | None:
    for name, shape in reversed(block.shapes.items()):
        if name in reading and len(reading[name].shape) == len(shape) and reading[name].shape[0]:
            return reading[name].shape[0]
    return None


def _classes(template: Network, reading: Reading) -> int | None:
    anchors = {head.yolo.sources[0]: len(head.yolo.mask) for head in template.heads}
    for block in template.head_blocks:
        per_anchor, rest = divmod(_filters(block, reading) or 0, anchors[block.index])
        if per_anchor > 5 and not rest:
            return per_anchor - 5
    return None


def fit(template: Network, reading: Reading) -> Fit:
    """The class count always follows the tensors; the other widths do only for a built-in."""
    stored = {block.index: _filters(block, reading) for block in template.blocks if template.built_in}
    try:
        network = template.resized({i: width for i, width in stored.items() if width}, _classes(template, reading))
    except YolotinyError:
        network = template
    shapes = network.shapes(unread=True)
    missing = [name for name in network.shapes() if name not in reading]
    return Fit(
        network, reading, missing, [name for name in shapes if name in reading and reading[name].shape != shapes[name]]
    )


def could_be_kernel(template: Network, block: Block, shape: Shape) -> bool:
    expected = block.shapes[block.kernel]
    if template.built_in:
        return len(shape) == 4 and shape[2:] == expected[2:] and (block.conv.groups == 1 or shape[1] == 1)
    return shape == expected or (shape[1:] == expected[1:] and block in template.head_blocks)


Numbering = list[tuple[Block, int, int]]


def numberings(template: Network) -> list[Numbering]:
    """The ways a file may number the blocks: each with its convolution's and its batch norm's number.

    Unread layers may be stored, or pruned with their numbers skipped, or never have been built.
    """

    def numbered(blocks: tuple[Block, ...]) -> Numbering:
        return [(block, i, sum(bool(earlier.norm) for earlier in blocks[:i])) for i, block in enumerate(blocks)]

    whole = numbered(template.blocks)
    unread = template.unread_blocks
    if not unread:
        return [whole]
    return [whole, [entry for entry in whole if entry[0] not in unread], numbered(template.live_blocks)]

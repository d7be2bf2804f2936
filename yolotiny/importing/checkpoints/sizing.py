"""Size a network to a mapping, and list where the two disagree."""

from dataclasses import dataclass

from yolotiny.arrays import Shape
from yolotiny.errors import YolotinyError
from yolotiny.formats.checkpoint import TensorMapping
from yolotiny.network.blocks import Block
from yolotiny.network.network import Network


@dataclass(frozen=True)
class Fit:
    """A network sized to a mapping, and the tensors on which the two still disagree."""

    network: Network
    mapping: TensorMapping
    missing: list[str]
    misshapen: list[str]

    @property
    def faults(self) -> int:
        return len(self.missing) + len(self.misshapen)


def _filters(block: Block, mapping: TensorMapping) -> int | None:
    for name, shape in reversed(block.shapes.items()):
        if name in mapping and len(mapping[name].shape) == len(shape) and mapping[name].shape[0]:
            return mapping[name].shape[0]
    return None


def _classes(template: Network, mapping: TensorMapping) -> int | None:
    """Work out the class count from the first stored block whose filters depend on it."""
    with_one = template.head_filters(1)
    with_two = template.head_filters(2)
    for block in template.head_blocks:
        per_class = with_two[block.index] - with_one[block.index]
        further, rest = divmod((_filters(block, mapping) or 0) - with_one[block.index], per_class or 1)
        if per_class and further >= 0 and not rest:
            return further + 1
    return None


def fit(template: Network, mapping: TensorMapping) -> Fit:
    """Size a network to a mapping. The class count always follows the tensors; other widths do only for a built-in."""
    stored = {block.index: _filters(block, mapping) for block in template.blocks if template.built_in}
    try:
        network = template.resized({i: width for i, width in stored.items() if width}, _classes(template, mapping))
    except YolotinyError:
        network = template
    shapes = network.shapes(unread=True)
    missing = [name for name in network.shapes() if name not in mapping]
    misshapen = [name for name in shapes if name in mapping and mapping[name].shape != shapes[name]]
    return Fit(network, mapping, missing, misshapen)


def could_be_kernel(template: Network, block: Block, shape: Shape) -> bool:
    """Say whether a block's kernel could have this shape, given which widths are free."""
    expected = block.shapes[block.kernel]
    if template.built_in:
        return len(shape) == 4 and shape[2:] == expected[2:] and (block.conv.groups == 1 or shape[1] == 1)
    return shape == expected or (shape[1:] == expected[1:] and block in template.head_blocks)


Numbering = list[tuple[Block, int, int]]


def numberings(template: Network) -> list[Numbering]:
    """List the ways a file may number the blocks: each with its convolution's and its batch norm's number.

    Unread layers may be stored, or pruned with their numbers skipped, or never have been built.
    """

    def numbered(blocks: tuple[Block, ...]) -> Numbering:
        return [(block, i, sum(bool(earlier.norm) for earlier in blocks[:i])) for i, block in enumerate(blocks)]

    whole = numbered(template.blocks)
    unread = template.unread_blocks
    if not unread:
        return [whole]
    return [whole, [entry for entry in whole if entry[0] not in unread], numbered(template.live_blocks)]

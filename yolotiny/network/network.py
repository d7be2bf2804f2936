"""An immutable list of layers, and everything that follows from it."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property

import numpy as np

from yolotiny.arrays import Shape
from yolotiny.errors import YolotinyError
from yolotiny.network.blocks import Block
from yolotiny.network.kinds import Layer
from yolotiny.network.layers import IMAGE, Conv
from yolotiny.spec.heads.anchors import Anchors
from yolotiny.spec.heads.head import Head, PlacedHead
from yolotiny.spec.layer import WHOLE, LayerError, grid_of
from yolotiny.spec.raw_heads import HeadLayout
from yolotiny.spec.spec import MAX_SIDE

MAX_LAYERS = 1000
MAX_VALUES = 400_000_000

# For each tensor, the names that checkpoints may store it under. With none, it is not stored and is neutral.
Aliases = Mapping[str, tuple[str, ...]]


@dataclass(frozen=True)
class Network:
    """A detector without its weights. Two are equal when they have the same layers on the same input."""

    layers: tuple[Layer, ...]
    # The input's channels: 3, or 1 for grey.
    planes: int
    name: str = field(compare=False)
    # A built-in takes its widths from the checkpoint.
    built_in: bool = field(default=False, compare=False)
    aliases: Aliases = field(default_factory=dict, compare=False, repr=False)
    # Each layer's width and stride, by index.
    widths: dict[int, int] = field(init=False, compare=False, repr=False)
    strides: dict[int, Fraction] = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        if len(self.layers) > MAX_LAYERS:
            raise self._refusal(self.layers[MAX_LAYERS], f"the limit is {MAX_LAYERS:,} layers")
        self._measure_layers()
        if not self.heads:
            raise YolotinyError(f"{self.name} has no [yolo] section, so it detects nothing. Use a detector's cfg.")
        for head in self.heads:
            layer = head.layer
            if layer.classes != self.classes:
                raise self._refusal(layer, f"classes={layer.classes}, but another head has {self.classes}")
            first = self.first_head
            if (type(layer), layer.channels, layer.floor(0.5)) != (type(first), first.channels, first.floor(0.5)):
                raise self._refusal(layer, "this head is of another kind than the coarsest")
        values = sum(math.prod(shape) for shape in self.shapes(unread=True).values())
        if values > MAX_VALUES:
            raise YolotinyError(f"{self.name} has {values:,} weights; the limit is {MAX_VALUES:,}. Check its filters.")

    def _measure_layers(self) -> None:
        widths = {IMAGE: self.planes}
        strides = {IMAGE: Fraction(1)}
        for index, layer in enumerate(self.layers):
            if not layer.sources or not all(source in widths for source in layer.sources):
                raise self._refusal(layer, "this reads no layer, or one that does not come before it")
            try:
                widths[index] = layer.output_width([widths[source] for source in layer.sources])
                stride = layer.output_stride([strides[source] for source in layer.sources])
            except LayerError as error:
                raise self._refusal(layer, str(error)) from None
            if stride.denominator != 1 or stride > MAX_SIDE:
                raise self._refusal(layer, f"this has stride {stride}; whole strides up to {MAX_SIDE} are supported")
            strides[index] = stride
        object.__setattr__(self, "widths", widths)
        object.__setattr__(self, "strides", strides)

    def _refusal(self, layer: Layer, cause: str) -> YolotinyError:
        return YolotinyError(f"{self.name}, {layer.place}: {cause}. Correct it, or use another network.")

    @cached_property
    def heads(self) -> tuple[PlacedHead, ...]:
        """The heads, coarsest first."""
        found = [
            PlacedHead(int(self.strides[index]), layer, index)
            for index, layer in enumerate(self.layers)
            if isinstance(layer, Head)
        ]
        return tuple(sorted(found, key=lambda head: -head.stride))

    @property
    def first_head(self) -> Head:
        """The coarsest head. The others are of the same kind, with the same parts in a row and the same floor."""
        return self.heads[0].layer

    @cached_property
    def layout(self) -> HeadLayout:
        """Its heads as the outputs of a model file, without their places among the layers."""
        heads = tuple(PlacedHead(head.stride, replace(head.layer, sources=())) for head in self.heads)
        return HeadLayout(heads, self.name)

    @property
    def classes(self) -> int:
        return self.first_head.classes

    def ancestors(self, indices: Iterable[int]) -> set[int]:
        """Return the given layers and all that they read."""
        needed = set(indices)
        for index in reversed(range(len(self.layers))):
            if index in needed:
                needed.update(self.layers[index].sources)
        return needed - {IMAGE}

    @cached_property
    def blocks(self) -> tuple[Block, ...]:
        """Every convolution, with the names of its tensors."""
        found: list[Block] = []
        norms = 0
        for index, layer in enumerate(self.layers):
            if isinstance(layer, Conv):
                norm = f"batch_norm_{norms}" if layer.batch_norm else None
                found.append(Block(index, layer, self.widths[layer.sources[0]], f"conv2d_{len(found)}", norm))
                norms += layer.batch_norm
        return tuple(found)

    @cached_property
    def live_blocks(self) -> tuple[Block, ...]:
        """The blocks that some head depends on."""
        live = self.ancestors(head.index for head in self.heads)
        return tuple(block for block in self.blocks if block.index in live)

    @property
    def unread_blocks(self) -> tuple[Block, ...]:
        """The blocks that no head depends on."""
        live = {block.index for block in self.live_blocks}
        return tuple(block for block in self.blocks if block.index not in live)

    def _last_conv(self, index: int) -> int:
        """Return the index of the last convolution at or before a layer."""
        while index != IMAGE and not isinstance(self.layers[index], Conv):
            index = self.layers[index].sources[0]
        return index

    @property
    def head_blocks(self) -> tuple[Block, ...]:
        """The last block before each source of each head."""
        last = {self._last_conv(source) for head in self.heads for source in head.layer.sources}
        return tuple(block for block in self.blocks if block.index in last)

    def by_head_block(self, head: PlacedHead, values: np.ndarray) -> list[tuple[Block, np.ndarray]]:
        """Share out one value for each of a head's channels among the blocks that make them."""
        blocks = {block.index: block for block in self.blocks}
        sources = head.layer.sources
        shares = np.split(values, np.cumsum([self.widths[source] for source in sources])[:-1])
        pairs = [(blocks.get(self._last_conv(source)), share) for source, share in zip(sources, shares, strict=True)]
        return [(block, share) for block, share in pairs if block and block.conv.filters == len(share)]

    def head_filters(self, classes: int) -> dict[int, int]:
        """Return the filters that each of `head_blocks` needs for a class count, by layer index."""
        filters: dict[int, int] = {}
        for head in self.heads:
            sources = head.layer.sources
            _, widths = head.layer.with_classes(classes, [self.widths[source] for source in sources])
            filters |= dict(zip(map(self._last_conv, sources), widths, strict=True))
        return filters

    @property
    def backbone_end(self) -> int:
        """The last layer that every head reads, short of a head's own convolution."""
        shared = set.intersection(*(self.ancestors([head.index]) for head in self.heads))
        own = {block.index for block in self.head_blocks} | {head.index for head in self.heads}
        return max(shared - own, default=IMAGE)

    def shapes(self, *, unread: bool = False) -> dict[str, Shape]:
        """Return the shape of each tensor, by name. With `unread`, also of those that no head depends on."""
        blocks = self.blocks if unread else self.live_blocks
        return {name: shape for block in blocks for name, shape in block.shapes.items()}

    def _may_round_up(self, stride: Fraction) -> bool:
        """Say whether the grid of this stride may end in partial cells, as PicoDet's coarsest does at 416 pixels."""
        for index, layer in enumerate(self.layers):
            reads = stride in (self.strides[source] for source in layer.sources)
            writes = self.strides[index] == stride
            if reads and self.strides[index] not in (stride, WHOLE):
                return False
            if writes and not reads and not (isinstance(layer, Conv) and layer.is_centred):
                return False
        return not self.first_head.needs_whole_cells

    @cached_property
    def size_step(self) -> int:
        """The number that input sides must be multiples of."""
        strides = sorted(set(self.strides.values()) - {WHOLE})
        if len(self.heads) > 1 and self._may_round_up(strides[-1]):
            strides.pop()
        return math.lcm(*map(int, strides))

    def cells(self, index: int, width: int, height: int) -> int:
        """Count the cells of a layer's grid at this input size."""
        stride = int(self.strides[index])
        return math.prod(grid_of(stride, (width, height))) if stride else 1

    def flops(self, width: int, height: int, blocks: Iterable[Block] | None = None) -> int:
        """Count the multiplications and additions for one image, in these convolutions or in all that are live."""
        return sum(
            2 * math.prod(block.shapes[block.kernel]) * self.cells(block.index, width, height)
            for block in (self.live_blocks if blocks is None else blocks)
        )

    def resized(self, filters: Mapping[int, int], classes: int | None = None) -> "Network":
        """Change widths, by layer index. Heads follow `classes`, and depthwise layers their input."""
        classes = classes or self.classes
        wanted = {**filters, **self.head_filters(classes)}
        layers: list[Layer] = []
        widths = {IMAGE: self.planes}
        for index, layer in enumerate(self.layers):
            inputs = [widths[source] for source in layer.sources]
            if isinstance(layer, Head):
                layer, _ = layer.with_classes(classes, [self.widths[source] for source in layer.sources])
            elif isinstance(layer, Conv) and layer.is_depthwise(self.widths[layer.sources[0]]):
                layer = replace(layer, filters=inputs[0], groups=inputs[0])
            elif isinstance(layer, Conv):
                layer = replace(layer, filters=wanted.get(index, layer.filters))
            try:
                widths[index] = layer.output_width(inputs)
            except LayerError as error:
                raise self._refusal(layer, str(error)) from None
            layers.append(layer)
        return replace(self, layers=tuple(layers))

    def with_layout(self, layout: HeadLayout) -> "Network":
        """Return this network with other heads on the same sources."""
        layers = list(self.layers)
        for old, new in zip(self.heads, layout.heads, strict=True):
            layers[old.index] = replace(new.layer, sources=old.layer.sources, place=old.layer.place)
        return replace(self, layers=tuple(layers))

    def with_anchors(self, anchors: Anchors | None = None, masks: Sequence[Sequence[int]] | None = None) -> "Network":
        """Return this network with other anchors, or other masks for each head, coarsest first."""
        return self.with_layout(self.layout.with_anchors(anchors, masks))

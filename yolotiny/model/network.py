"""An immutable list of layers, and everything that follows from it."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property

from yolotiny.errors import YolotinyError
from yolotiny.model.blocks import Block
from yolotiny.model.layers import IMAGE, WHOLE, Anchors, Conv, Head, Layer, LayerError, Yolo
from yolotiny.support.arrays import Shape

MAX_LAYERS = 1000
MAX_SIDE = 4096
MAX_VALUES = 400_000_000

Masks = tuple[tuple[int, ...], ...]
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
            if head.yolo.classes != self.classes:
                raise self._refusal(head.yolo, f"classes={head.yolo.classes}, but another head has {self.classes}")
        values = sum(math.prod(shape) for shape in self.shapes(unread=True).values())
        if values > MAX_VALUES:
            raise YolotinyError(f"{self.name} has {values:,} weights; the limit is {MAX_VALUES:,}. Check its filters.")

    def _measure_layers(self) -> None:
        widths = {IMAGE: self.planes}
        strides = {IMAGE: Fraction(1)}
        for index, layer in enumerate(self.layers):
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
    def heads(self) -> tuple[Head, ...]:
        """The heads, coarsest first."""
        found = [
            Head(index, int(self.strides[index]), layer)
            for index, layer in enumerate(self.layers)
            if isinstance(layer, Yolo)
        ]
        return tuple(sorted(found, key=lambda head: -head.stride))

    @property
    def classes(self) -> int:
        return self.heads[0].yolo.classes

    @property
    def anchors(self) -> Anchors:
        return self.heads[0].yolo.anchors

    @property
    def masks(self) -> Masks:
        return tuple(head.yolo.mask for head in self.heads)

    @property
    def head_names(self) -> list[str]:
        return [f"head{number}" for number in range(len(self.heads))]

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

    def _head_conv(self, head: Head) -> int:
        """Return the index of the last convolution before a head."""
        index = head.index
        while index != IMAGE and not isinstance(self.layers[index], Conv):
            index = self.layers[index].sources[0]
        return index

    @property
    def head_blocks(self) -> tuple[Block, ...]:
        """The blocks whose width depends on the class count."""
        last = {self._head_conv(head) for head in self.heads}
        return tuple(block for block in self.blocks if block.index in last)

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

    @cached_property
    def size_step(self) -> int:
        """The number that input sides must be multiples of."""
        return math.lcm(*(int(stride) for stride in self.strides.values() if stride != WHOLE))

    def check_size(self, width: int, height: int) -> None:
        """Refuse an input size that the strides do not divide, naming the nearest that work."""
        step = self.size_step
        if max(width, height) > MAX_SIDE:
            raise YolotinyError(f"The input size {width}x{height} is past the limit of {MAX_SIDE}. Use a smaller one.")
        if min(width, height) < 1 or width % step or height % step:
            below = "x".join(str(max(step, side - side % step)) for side in (width, height))
            above = "x".join(str(max(step, side + -side % step)) for side in (width, height))
            raise YolotinyError(
                f"The input size {width}x{height} does not suit {self.name}, whose strides need multiples of {step}. "
                f"Use {' or '.join(dict.fromkeys((below, above)))}."
            )

    def cells(self, index: int, width: int, height: int) -> int:
        """Count the cells of a layer's grid at this input size."""
        stride = int(self.strides[index])
        return width * height // stride**2 if stride else 1

    def flops(self, width: int, height: int) -> int:
        """Count the multiplications and additions in the live convolutions, for one image."""
        return sum(
            2 * math.prod(block.shapes[block.kernel]) * self.cells(block.index, width, height)
            for block in self.live_blocks
        )

    def resized(self, filters: Mapping[int, int], classes: int | None = None) -> "Network":
        """Change widths, by layer index. Heads follow `classes`, and depthwise layers their input."""
        classes = classes or self.classes
        wanted = dict(filters)
        for head in self.heads:
            wanted[self._head_conv(head)] = len(head.yolo.mask) * (classes + 5)
        layers: list[Layer] = []
        widths = {IMAGE: self.planes}
        for index, layer in enumerate(self.layers):
            inputs = [widths[source] for source in layer.sources]
            if isinstance(layer, Yolo):
                layer = replace(layer, classes=classes)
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

    def with_anchors(
        self,
        anchors: Anchors | None = None,
        masks: Sequence[Sequence[int]] | None = None,
        scales: Sequence[float] | None = None,
    ) -> "Network":
        """Return this network with other anchors, or other masks or `scale_x_y` for each head, coarsest first."""
        counts = [len(mask) for mask in self.masks]
        if masks is not None and [len(mask) for mask in masks] != counts:
            raise YolotinyError(
                f"The masks do not fit {self.name}, whose heads have {counts} anchors, coarsest first. "
                'Give one group for each head, such as "3,4,5;0,1,2".'
            )
        layers = list(self.layers)
        for number, head in enumerate(self.heads):
            pool = anchors or head.yolo.anchors
            mask = tuple(masks[number]) if masks else head.yolo.mask
            if not all(0 <= slot < len(pool) for slot in mask):
                raise YolotinyError(
                    f"The mask {','.join(map(str, mask))} needs anchors beyond the {len(pool)} there are. "
                    "Masks count from 0: give more anchors or other masks."
                )
            scale = scales[number] if scales else head.yolo.scale_xy
            layers[head.index] = replace(head.yolo, anchors=pool, mask=mask, scale_xy=scale)
        return replace(self, layers=tuple(layers))

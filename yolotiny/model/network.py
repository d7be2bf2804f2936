"""An immutable list of layers, and everything that follows from it."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property

from yolotiny.errors import YolotinyError
from yolotiny.model.layers import (
    IMAGE,
    Anchors,
    Block,
    Conv,
    Head,
    Layer,
    MaxPool,
    Route,
    Shape,
    Shortcut,
    Upsample,
    Yolo,
)

MAX_SIDE = 4096
MAX_VALUES = 400_000_000


@dataclass(frozen=True)
class Network:
    layers: tuple[Layer, ...]
    planes: int
    size: tuple[int, int] = field(compare=False)
    name: str = field(compare=False)
    # A built-in takes its widths and class count from the checkpoint.
    built_in: bool = field(default=False, compare=False)
    # Preprocessing and thresholds that the cfg states.
    stated: Mapping[str, str] = field(default_factory=dict, compare=False)
    widths: dict[int, int] = field(init=False, compare=False, repr=False)
    strides: dict[int, Fraction] = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "widths", {IMAGE: self.planes})
        object.__setattr__(self, "strides", {IMAGE: Fraction(1)})
        for index, layer in enumerate(self.layers):
            self.widths[index] = self._width(layer)
            self.strides[index] = self._stride(layer)
        if not self.heads:
            raise YolotinyError(f"{self.name} has no [yolo] section, so it detects nothing. Use a detector's cfg.")
        for head in self.heads:
            if head.yolo.classes != self.classes:
                raise self._refusal(head.yolo, f"classes={head.yolo.classes}, but another head has {self.classes}")
        if (values := sum(math.prod(shape) for shape in self.shapes(unread=True).values())) > MAX_VALUES:
            raise YolotinyError(f"{self.name} has {values:,} weights; the limit is {MAX_VALUES:,}. Check its filters.")

    def _refusal(self, layer: Layer, cause: str) -> YolotinyError:
        return YolotinyError(f"{self.name}, line {layer.line}: {cause}. Correct the cfg.")

    def _width(self, layer: Layer) -> int:
        inputs = [self.widths[source] for source in layer.sources]
        if isinstance(layer, Conv):
            if inputs[0] % layer.groups or layer.filters % layer.groups:
                cause = f"groups={layer.groups} must divide {inputs[0]} input channels and {layer.filters} filters"
                raise self._refusal(layer, cause)
            return layer.filters
        if isinstance(layer, Route):
            if any(width % layer.groups for width in inputs):
                raise self._refusal(layer, f"groups={layer.groups} does not divide the channels {inputs}")
            return sum(inputs) // layer.groups
        if isinstance(layer, Yolo) and inputs[0] != (needed := len(layer.mask) * (layer.classes + 5)):
            cause = f"classes={layer.classes} with {len(layer.mask)} anchors needs filters={needed} in the layer before"
            raise self._refusal(layer, f"{cause}, not {inputs[0]}")
        return inputs[0]

    def _stride(self, layer: Layer) -> Fraction:
        stride, *others = (self.strides[source] for source in layer.sources)
        if any(other != stride for other in others):
            kind = "shortcut" if isinstance(layer, Shortcut) else "route"
            listed = ", ".join(map(str, (stride, *others)))
            raise self._refusal(layer, f"this {kind} joins layers of different sizes (strides {listed})")
        if isinstance(layer, Conv | MaxPool):
            padding = layer.padding * (2 if isinstance(layer, Conv) else 1)
            if not 0 < layer.size - padding <= layer.stride:
                raise self._refusal(
                    layer, "padding that shrinks or grows the grid is not supported (is pad=1 missing?)"
                )
            stride *= layer.stride
        if isinstance(layer, Upsample):
            stride /= layer.factor
        if stride.denominator != 1 or stride > MAX_SIDE:
            raise self._refusal(layer, f"this layer has stride {stride}; whole strides up to {MAX_SIDE} are supported")
        return stride

    @cached_property
    def heads(self) -> tuple[Head, ...]:
        """Coarsest first."""
        found = [Head(i, int(self.strides[i]), x) for i, x in enumerate(self.layers) if isinstance(x, Yolo)]
        return tuple(sorted(found, key=lambda head: -head.stride))

    @property
    def classes(self) -> int:
        return self.heads[0].yolo.classes

    @property
    def head_names(self) -> list[str]:
        return [f"head{number}" for number in range(len(self.heads))]

    def ancestors(self, indices: Iterable[int]) -> set[int]:
        """The given layers and all that they read."""
        needed = set(indices)
        for index in reversed(range(len(self.layers))):
            if index in needed:
                needed.update(self.layers[index].sources)
        return needed - {IMAGE}

    @cached_property
    def blocks(self) -> tuple[Block, ...]:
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
        live = self.ancestors(head.index for head in self.heads)
        return tuple(block for block in self.blocks if block.index in live)

    @property
    def unread_blocks(self) -> tuple[Block, ...]:
        live = {block.index for block in self.live_blocks}
        return tuple(block for block in self.blocks if block.index not in live)

    @property
    def head_blocks(self) -> tuple[Block, ...]:
        """The convolutions whose width depends on the class count."""
        outputs = {head.yolo.sources[0] for head in self.heads}
        return tuple(block for block in self.blocks if block.index in outputs)

    @property
    def backbone_end(self) -> int:
        """The last layer that every head reads, short of a head's own convolution."""
        shared = set.intersection(*(self.ancestors([head.index]) for head in self.heads))
        own = {block.index for block in self.head_blocks} | {head.index for head in self.heads}
        return max(shared - own, default=IMAGE)

    def shapes(self, *, unread: bool = False) -> dict[str, Shape]:
        blocks = self.blocks if unread else self.live_blocks
        return {name: shape for block in blocks for name, shape in block.shapes.items()}

    @property
    def size_step(self) -> int:
        """Input sides must be multiples of this."""
        return math.lcm(*(int(stride) for stride in self.strides.values()))

    def check_size(self, width: int, height: int) -> None:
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

    def head_shapes(self, batch: int, width: int, height: int) -> list[Shape]:
        return [(batch, self.widths[head.index], height // head.stride, width // head.stride) for head in self.heads]

    def flops(self, width: int, height: int) -> int:
        """Multiplications and additions in the convolutions that are read, for one image."""
        return sum(
            2 * math.prod(block.shapes[block.kernel]) * width * height // int(self.strides[block.index]) ** 2
            for block in self.live_blocks
        )

    def resized(self, filters: Mapping[int, int], classes: int | None = None) -> "Network":
        """Change widths, by layer index. Heads follow `classes`, and depthwise layers their input."""
        classes = classes or self.classes
        wanted = {**filters, **{head.yolo.sources[0]: len(head.yolo.mask) * (classes + 5) for head in self.heads}}
        layers = list(self.layers)
        widths = {IMAGE: self.planes}
        for index, layer in enumerate(self.layers):
            inputs = [widths[source] for source in layer.sources]
            widths[index] = sum(inputs) // layer.groups if isinstance(layer, Route) else inputs[0]
            if isinstance(layer, Yolo):
                layers[index] = replace(layer, classes=classes)
            elif isinstance(layer, Conv) and 1 < layer.groups == layer.filters == self.widths[layer.sources[0]]:
                layers[index] = replace(layer, filters=inputs[0], groups=inputs[0])
            elif isinstance(layer, Conv):
                widths[index] = wanted.get(index, layer.filters)
                layers[index] = replace(layer, filters=widths[index])
        return replace(self, layers=tuple(layers))

    def with_anchors(
        self,
        anchors: Anchors | None = None,
        masks: Sequence[Sequence[int]] | None = None,
        scales: Sequence[float] | None = None,
    ) -> "Network":
        """Return this network with other anchors, or other masks or `scale_x_y` for each head, coarsest first."""
        counts = [len(head.yolo.mask) for head in self.heads]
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

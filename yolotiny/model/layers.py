"""The kinds of layer. `sources` are indices of earlier layers; -1 is the image."""

from dataclasses import dataclass, field

ACTIVATIONS = ("leaky", "relu", "linear")
LEAKY_SLOPE = 0.1
NORM_EPSILON = 1e-5
IMAGE = -1

Shape = tuple[int, ...]
Anchors = tuple[tuple[float, float], ...]


@dataclass(frozen=True)
class Layer:
    sources: tuple[int, ...]
    line: int = field(default=0, compare=False, kw_only=True)


@dataclass(frozen=True)
class Conv(Layer):
    filters: int
    size: int
    stride: int
    padding: int
    groups: int
    batch_norm: bool
    activation: str


@dataclass(frozen=True)
class MaxPool(Layer):
    size: int
    stride: int
    padding: int

    @property
    def pads(self) -> tuple[int, int]:
        """Cells before and after. Darknet puts the smaller half first; cells that no window reaches are left out."""
        before = self.padding // 2
        return before, max(0, self.size - self.stride - before)


@dataclass(frozen=True)
class Upsample(Layer):
    factor: int


@dataclass(frozen=True)
class Route(Layer):
    groups: int
    group: int


@dataclass(frozen=True)
class Shortcut(Layer):
    activation: str


@dataclass(frozen=True)
class Dropout(Layer):
    probability: float


@dataclass(frozen=True)
class Yolo(Layer):
    classes: int
    anchors: Anchors
    mask: tuple[int, ...]
    scale_xy: float


@dataclass(frozen=True)
class Block:
    """A convolution with its bias or batch norm, under the names that Paddle 1.x gives them."""

    index: int
    conv: Conv
    inputs: int
    name: str
    norm: str | None

    @property
    def kernel(self) -> str:
        return f"{self.name}.w_0"

    @property
    def names(self) -> dict[str, str]:
        """Tensor names by part, in the order of a Darknet file."""
        if self.norm is None:
            return {"bias": f"{self.name}.b_0", "kernel": self.kernel}
        suffixes = {"offset": "b_0", "scale": "w_0", "mean": "w_1", "variance": "w_2"}
        return {**{part: f"{self.norm}.{suffix}" for part, suffix in suffixes.items()}, "kernel": self.kernel}

    @property
    def shapes(self) -> dict[str, Shape]:
        conv = self.conv
        kernel = (conv.filters, self.inputs // conv.groups, conv.size, conv.size)
        return {name: kernel if part == "kernel" else (conv.filters,) for part, name in self.names.items()}


@dataclass(frozen=True)
class Head:
    index: int
    stride: int
    yolo: Yolo

    @property
    def anchors(self) -> Anchors:
        return tuple(self.yolo.anchors[slot] for slot in self.yolo.mask)

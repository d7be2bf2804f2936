"""A convolution together with the tensors that it stores."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from yolotiny.arrays import Shape
from yolotiny.network.layers import Conv
from yolotiny.string_enum import StringEnum

# A network's tensors, as float32, under the names that its blocks give them.
Weights = Mapping[str, np.ndarray]


class Part(StringEnum):
    """The tensors that a block may have, in the order of a Darknet file."""

    BIAS = "bias"
    OFFSET = "offset"
    SCALE = "scale"
    MEAN = "mean"
    VARIANCE = "variance"
    KERNEL = "kernel"

    @property
    def neutral(self) -> float:
        """The value at which this part changes nothing. For a kernel, that holds if it is depthwise and 1x1."""
        return 1.0 if self in (Part.SCALE, Part.VARIANCE, Part.KERNEL) else 0.0


_NORM_SUFFIXES = {Part.OFFSET: "b_0", Part.SCALE: "w_0", Part.MEAN: "w_1", Part.VARIANCE: "w_2"}
NORM_PARTS = tuple(_NORM_SUFFIXES)


@dataclass(frozen=True)
class Block:
    """A convolution with its bias and batch norm, under the names that Paddle 1.x gives them."""

    index: int
    conv: Conv
    # The width of its input.
    inputs: int
    name: str
    norm: str | None

    @property
    def kernel(self) -> str:
        return f"{self.name}.w_0"

    @cached_property
    def names(self) -> dict[Part, str]:
        """The name of each of its tensors."""
        names = {}
        if self.conv.bias:
            names[Part.BIAS] = f"{self.name}.b_0"
        if self.norm:
            names |= {part: f"{self.norm}.{suffix}" for part, suffix in _NORM_SUFFIXES.items()}
        names[Part.KERNEL] = self.kernel
        return names

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        """The shape of each of its tensors, by name."""
        conv = self.conv
        kernel = (conv.filters, self.inputs // conv.groups, conv.size, conv.size)
        return {name: kernel if part is Part.KERNEL else (conv.filters,) for part, name in self.names.items()}

    @property
    def depthwise(self) -> bool:
        return self.conv.is_depthwise(self.inputs)

    @property
    def window_values(self) -> int:
        """The number of input values that one filter sees."""
        return self.inputs // self.conv.groups * self.conv.size**2

    def parts(self, weights: Weights) -> dict[Part, np.ndarray]:
        """Pick its own tensors out of a network's."""
        return {part: weights[name] for part, name in self.names.items()}

    def gain(self, weights: Weights) -> np.ndarray:
        """Return the factor by which the batch norm multiplies each filter, or ones if there is none."""
        if not self.norm:
            return np.ones(self.conv.filters, np.float32)
        parts = self.parts(weights)
        return parts[Part.SCALE] / np.sqrt(parts[Part.VARIANCE] + np.float32(self.conv.epsilon))

    def folded(self, weights: Weights) -> tuple[np.ndarray, np.ndarray]:
        """Return the kernel and the bias of one plain convolution that does what this block does."""
        parts = self.parts(weights)
        kernel = parts[Part.KERNEL]
        bias = parts.get(Part.BIAS, np.zeros(len(kernel), np.float32))
        if not self.norm:
            return kernel, bias
        gain = self.gain(weights)
        return kernel * gain[:, None, None, None], parts[Part.OFFSET] + (bias - parts[Part.MEAN]) * gain


def sample_windows(x: np.ndarray, block: Block, image: np.ndarray, row: np.ndarray, column: np.ndarray) -> np.ndarray:
    """Return what a block's kernel sees of [N, C, H, W] at these cells of its output, one row for each."""
    conv = block.conv
    height, width = x.shape[2:]
    windows = np.zeros((len(image), block.inputs, conv.size, conv.size), np.float32)
    for down, across in np.ndindex(conv.size, conv.size):
        y = row * conv.stride + down - conv.padding
        z = column * conv.stride + across - conv.padding
        inside = (y >= 0) & (y < height) & (z >= 0) & (z < width)
        windows[inside, :, down, across] = x[image[inside], :, y[inside], z[inside]]
    return windows.reshape(len(image), -1)

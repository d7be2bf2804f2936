"""ncnn's two files: the layers as text, and their weights end to end."""

import itertools
import struct
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from typing_extensions import assert_never

from yolotiny.arrays import Shape
from yolotiny.exporting.targets import ultralytics_layout
from yolotiny.exporting.targets.layer_arrays import DecodingOperations, head_sources
from yolotiny.exporting.targets.target import ExportRequest, Quantized
from yolotiny.network.activations import (
    Activation,
    HardSigmoid,
    HardSwish,
    Leaky,
    Linear,
    Mish,
    Relu,
    Relu6,
    Scaled,
    Sigmoid,
    Swish,
)
from yolotiny.network.blocks import Block
from yolotiny.network.layers import AveragePool, Bilinear, MaxPool
from yolotiny.network.operations import Composite, Sides, fixed_sides
from yolotiny.network.walk import walk
from yolotiny.runtimes.choices import NumberFormat
from yolotiny.spec.layer import grid_of
from yolotiny.spec.tables import ULTRALYTICS_OUTPUT

_MAGIC = 7767517
_FLOAT16_TAG = 0x01306B47
_INT8_TAG = 0x000D4B38
_ADD = 0
_MULTIPLY = 2
_SQRT = 5
_EXP = 7
# A layer's settings go by number. A list's number is this much below zero.
_LIST_BASE = -23300
# The setting that holds each side of a shape, by the number of axes.
_AXIS_SETTINGS = {1: (0,), 2: (1, 0), 3: (2, 1, 0), 4: (2, 11, 1, 0)}
_Settings = dict[int, int | float | list[int] | list[float]]


@dataclass
class _Layer:
    """A layer with one output, which has its name."""

    kind: str
    name: str
    inputs: list["_Layer"]
    width: int
    spec: _Settings


def _spelled(spec: _Settings) -> list[str]:
    def number(value: float) -> str:
        # ncnn tells a float from an integer by its spelling, and reads at most 15 characters.
        return f"{value:.8e}" if isinstance(value, float) else str(value)

    return [
        f"{_LIST_BASE - key}={','.join(map(number, [len(value), *value]))}"
        if isinstance(value, list)
        else f"{key}={number(value)}"
        for key, value in spec.items()
    ]


def _integer_kernels(quantized: Quantized) -> dict[str, tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Return for each convolution in int8 its kernel's levels, the step of each filter, and that of its input."""
    import onnx

    from yolotiny.formats.onnx.editing import arrays_of
    from yolotiny.formats.onnx.levels import integer_convolutions

    graph = onnx.load_from_string(quantized.graph).graph
    stored = arrays_of(graph)
    return {
        name: (stored[kernel.input[0]], stored[kernel.input[1]].ravel(), stored[source.input[1]])
        for name, (source, kernel) in integer_convolutions(graph).items()
    }


class _NcnnGraph(DecodingOperations[_Layer]):
    def __init__(self, request: ExportRequest) -> None:
        self.weights = request.lifted.weights
        self.size = request.model.spec.size
        self.half = request.number_format is NumberFormat.FP16
        self._integers = _integer_kernels(request.quantized) if request.quantized else {}
        # The shape of each composite layer's input, by its name.
        self._shapes: dict[str, Shape] = {}
        self.layers: list[_Layer] = []
        self.stored: list[bytes] = []
        # The convolution whose own activation comes next, and can be made a part of it.
        self._unfinished: _Layer | None = None

    def layer(self, kind: str, inputs: list[_Layer], spec: _Settings, width: int | None = None) -> _Layer:
        self.layers.append(_Layer(kind, f"{kind.lower()}_{len(self.layers)}", inputs, width or inputs[0].width, spec))
        return self.layers[-1]

    def _store(self, tag: int, kernel: np.ndarray, *floats: ArrayLike) -> None:
        values = kernel.tobytes()
        self.stored += [struct.pack("<I", tag), values, bytes(-len(values) % 4)]
        self.stored += [np.asarray(one, "<f4").tobytes() for one in floats]

    def _store_integers(self, block: Block, bias: np.ndarray) -> None:
        """ncnn takes the reciprocals of the steps: one for each filter, or for each group where there are several."""
        levels, steps, input_step = self._integers[block.name]
        shared = steps.reshape(block.conv.groups, -1).max(1) if block.conv.groups > 1 else steps
        gains = steps / shared.repeat(len(steps) // len(shared))
        kernel = np.rint(levels * gains[:, None, None, None]).astype(np.int8)
        self._store(_INT8_TAG, kernel, bias, 1 / shared, 1 / input_step)

    def conv(self, x: _Layer, block: Block) -> _Layer:
        conv = block.conv
        kernel, bias = block.folded(self.weights)
        if block.name in self._integers:
            self._store_integers(block, bias)
        else:
            self._store(_FLOAT16_TAG if self.half else 0, kernel.astype("<f2" if self.half else "<f4"), bias)
        before, after = conv.pads
        spec: _Settings = {
            0: conv.filters,
            1: conv.size,
            3: conv.stride,
            4: before,
            14: before,
            15: after,
            16: after,
        }
        spec |= {5: 1, 6: kernel.size}
        if conv.groups > 1:
            spec[7] = conv.groups
        if block.name in self._integers:
            spec[8] = 1 if conv.groups > 1 else 2
        self._unfinished = self.layer(
            "ConvolutionDepthWise" if conv.groups > 1 else "Convolution", [x], spec, conv.filters
        )
        return self._unfinished

    def _rectified(self, x: _Layer, slope: float, follows_conv: bool) -> _Layer:
        if not follows_conv:
            return self.layer("ReLU", [x], {0: slope})
        x.spec |= {9: 2, 10: [slope]} if slope else {9: 1}
        return x

    def activate(self, x: _Layer, activation: Activation) -> _Layer:
        follows_conv = x is self._unfinished
        self._unfinished = None
        match activation:
            case Linear():
                return x
            case Relu():
                return self._rectified(x, 0.0, follows_conv)
            case Leaky(slope):
                return self._rectified(x, float(slope), follows_conv)
            case Relu6():
                return self.layer("Clip", [x], {0: 0.0, 1: 6.0})
            case HardSigmoid(slope, offset):
                return self.layer("HardSigmoid", [x], {0: float(slope), 1: float(offset)})
            case HardSwish():
                return self.layer("HardSwish", [x], {0: 1 / 6, 1: 0.5})
            case Sigmoid():
                return self.layer("Sigmoid", [x], {})
            case Swish():
                return self.layer("Swish", [x], {})
            case Mish():
                return self.layer("Mish", [x], {})
            case Scaled(gain, shift):
                product = self.layer("BinaryOp", [x], {0: _MULTIPLY, 1: 1, 2: float(gain)})
                return self.layer("BinaryOp", [product], {0: _ADD, 1: 1, 2: float(shift)})
            case _:
                assert_never(activation)

    def _pool(self, x: _Layer, pool: MaxPool | AveragePool) -> _Layer:
        before, after = pool.pads
        if pool.zero_padded:
            x = self.layer("Padding", [x], {0: before, 1: after, 2: before, 3: after})
            before = after = 0
        window: _Settings = {1: pool.size, 2: pool.stride, 3: before, 13: before, 14: after, 15: after}
        # Setting 5 keeps ncnn from adding padding of its own.
        return self.layer("Pooling", [x], {0: int(isinstance(pool, AveragePool)), **window, 5: 1})

    def max_pool(self, x: _Layer, pool: MaxPool) -> _Layer:
        return self._pool(x, pool)

    def average_pool(self, x: _Layer, pool: AveragePool) -> _Layer:
        return self._pool(x, pool)

    def global_pool(self, x: _Layer) -> _Layer:
        return self.layer("Reshape", [self.layer("Pooling", [x], {0: 1, 4: 1})], {0: 1, 1: 1, 2: x.width})

    def upsample(self, x: _Layer, factor: int) -> _Layer:
        return self.layer("Interp", [x], {0: 1, 1: float(factor), 2: float(factor)})

    def bilinear(self, x: _Layer, layer: Bilinear) -> _Layer:
        return self.layer(
            "Interp", [x], {0: 2, 1: float(layer.factor), 2: float(layer.factor), 6: int(layer.align_corners)}
        )

    def tile(self, x: _Layer, factor: int) -> _Layer:
        return self.layer("Concat", [self.layer("Concat", [x] * factor, {0: 1})] * factor, {0: 2})

    def concat(self, parts: list[_Layer]) -> _Layer:
        return self.layer("Concat", parts, {0: 0}, sum(part.width for part in parts))

    def channels(self, x: _Layer, start: int, stop: int) -> _Layer:
        return self.layer("Crop", [x], {9: [start], 10: [stop], 11: [0]}, stop - start)

    def add(self, x: _Layer, y: _Layer) -> _Layer:
        return self.layer("BinaryOp", [x, y], {0: _ADD})

    def multiply(self, x: _Layer, y: _Layer) -> _Layer:
        return self.layer("BinaryOp", [x, y], {0: _MULTIPLY})

    def composite(self, x: _Layer, layer: Composite, width: int, stride: int) -> _Layer:
        self._shapes[x.name] = (1, width, *grid_of(stride, self.size))
        return super().composite(x, layer, width, stride)

    def reshape(self, x: _Layer, shape: Sides, like: _Layer | None = None) -> _Layer:
        sides = fixed_sides(shape, self._shapes[like.name] if like else ())
        return self.layer("Reshape", [x], dict(zip(_AXIS_SETTINGS[len(sides)], sides, strict=True)), sides[0])

    def transpose(self, x: _Layer, axes: Sequence[int]) -> _Layer:
        # ncnn numbers the orders as a dictionary would list them.
        orders = list(itertools.permutations(range(len(axes))))
        return self.layer("Permute", [x], {0: orders.index(tuple(axes))})

    def matmul(self, x: _Layer, y: _Layer) -> _Layer:
        return self.layer("MatMul", [x, y], {})

    def softmax(self, x: _Layer) -> _Layer:
        # Without setting 1, ncnn takes the file for an old one, whose softmax had a fault.
        return self.layer("Softmax", [x], {0: 2, 1: 1})

    def numbers(self, values: np.ndarray) -> _Layer:
        self.stored.append(values.astype("<f4").tobytes())
        return self.layer("MemoryData", [], dict(zip(_AXIS_SETTINGS[3], values.shape, strict=True)), len(values))

    def exp(self, x: _Layer) -> _Layer:
        return self.layer("UnaryOp", [x], {0: _EXP})

    def sqrt(self, x: _Layer) -> _Layer:
        return self.layer("UnaryOp", [x], {0: _SQRT})

    def side_by_side(self, parts: list[_Layer]) -> _Layer:
        return self.layer("Concat", parts, {0: 2})

    def text(self) -> str:
        """Spell the layers. An output may have one reader only, so one with more is followed by a Split."""
        readers = Counter(source.name for layer in self.layers for source in layer.inputs)
        taken: dict[str, int] = defaultdict(int)
        lines: list[list[object]] = []
        for layer in self.layers:
            inputs = []
            for source in layer.inputs:
                inputs.append(f"{source.name}_{taken[source.name]}" if readers[source.name] > 1 else source.name)
                taken[source.name] += 1
            lines.append([layer.kind, layer.name, len(inputs), 1, *inputs, layer.name, *_spelled(layer.spec)])
            if (count := readers[layer.name]) > 1:
                copies = [f"{layer.name}_{number}" for number in range(count)]
                lines.append(["Split", f"split_{layer.name}", 1, count, layer.name, *copies])
        outputs = len(self.layers) + sum(count for count in readers.values() if count > 1)
        body = "".join(" ".join(map(str, line)) + "\n" for line in lines)
        return f"{_MAGIC}\n{len(lines)} {outputs}\n{body}"


def write_ncnn(request: ExportRequest, folder: Path) -> None:
    """Write `model.param` and `model.bin`."""
    network = request.lifted.network
    spec = request.model.spec
    graph = _NcnnGraph(request)
    _, planes, height, width = request.input_shape
    sides: _Settings = {} if spec.preprocessing.canvases else {0: width, 1: height, 2: planes}
    image = graph.layer("Input", [], sides, planes)
    image.name = request.input_name
    if request.is_ultralytics:
        # Such code lends ncnn its own array, and a layer that works in place would crash on that. This copies it.
        copy = graph.concat([graph.channels(image, 0, 1), graph.channels(image, 1, planes)])
        heads = head_sources(network, graph, ultralytics_layout.own_input(graph, copy, spec.preprocessing))
        ultralytics_layout.decoded_output(spec, heads).name = ULTRALYTICS_OUTPUT
    else:
        for name, head in zip(network.layout.names, walk(network, graph, image), strict=True):
            head.name = name
    (folder / "model.param").write_bytes(graph.text().encode())
    (folder / "model.bin").write_bytes(b"".join(graph.stored))

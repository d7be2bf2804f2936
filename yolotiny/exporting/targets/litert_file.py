"""A `.tflite` file, written without TensorFlow, in operators that LiteRT's quantiser can all make int8."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from typing_extensions import assert_never

from yolotiny.arrays import Shape
from yolotiny.errors import YolotinyError
from yolotiny.exporting.targets import ultralytics_layout
from yolotiny.exporting.targets.flatbuffer import FlatModel, Value
from yolotiny.exporting.targets.layer_arrays import DecodingOperations, head_sources
from yolotiny.exporting.targets.litert_int8 import IN_FLOAT, quantized_litert
from yolotiny.exporting.targets.target import ExportRequest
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
from yolotiny.network.composites.space_to_depth import BlockOrder, SpaceToDepth
from yolotiny.network.layers import AveragePool, Bilinear, MaxPool, Window
from yolotiny.network.model import Model
from yolotiny.network.numpy_ops import NumpyOperations
from yolotiny.network.operations import Composite, Sides, fixed_sides
from yolotiny.network.walk import walk
from yolotiny.runtimes.choices import NumberFormat
from yolotiny.spec.layer import grid_of
from yolotiny.spec.tables import ULTRALYTICS_OUTPUT

_SAME = 0
_VALID = 1
_FUSED_RELU = 1
_FUSED_RELU6 = 3
_SYMMETRIC = 1


class _LiteGraph(DecodingOperations[Value]):
    def __init__(self, request: ExportRequest) -> None:
        self.request = request
        self.flat = FlatModel()
        # The convolution whose own activation comes next, and can be made a part of it.
        self._unfinished: Value | None = None

    def _parameter(self, array: np.ndarray) -> Value:
        if self.request.number_format is not NumberFormat.FP16:
            return self.flat.constant(array)
        return self.flat.operator("DEQUANTIZE", [self.flat.constant(array, "float16")], array.shape)

    def _padded(self, x: Value, window: Window, *, mirrored: bool = False) -> Value:
        before, after = window.pads
        if not before and not after:
            return x
        batch, height, width, channels = x.shape
        inputs = [x, self.flat.constant([[0, 0], [before, after], [before, after], [0, 0]], "int32")]
        shape = batch, height + before + after, width + before + after, channels
        if mirrored:
            return self.flat.operator("MIRROR_PAD", inputs, shape, "MirrorPadOptions", mode=_SYMMETRIC)
        return self.flat.operator("PAD", inputs, shape, "PadOptions")

    @staticmethod
    def _pads_as_same(window: Window) -> bool:
        return window.padding == max(window.size - window.stride, 0) // 2

    @staticmethod
    def _strided(x: Value, window: Window, channels: int) -> Shape:
        return x.shape[0], *grid_of(window.stride, (x.shape[2], x.shape[1])), channels

    def conv(self, x: Value, block: Block) -> Value:
        conv = block.conv
        kernel, bias = block.folded(self.request.lifted.weights)
        if self.request.quantized:
            kernel = self.request.quantized.kernels.get(block.name, kernel)
        same = self._pads_as_same(conv)
        source = x if same else self._padded(x, conv)
        settings = {"padding": _SAME if same else _VALID, "strideW": conv.stride, "strideH": conv.stride}
        if block.depthwise:
            inputs = [source, self._parameter(kernel.transpose(1, 2, 3, 0)), self._parameter(bias)]
            shape = self._strided(x, conv, conv.filters)
            options = "DepthwiseConv2DOptions"
            parts = [
                self.flat.operator(
                    "DEPTHWISE_CONV_2D", inputs, shape, options, block.name, depthMultiplier=1, **settings
                )
            ]
        else:
            # Microcontrollers and accelerators have no grouped convolution.
            parts = []
            share = block.inputs // conv.groups
            for group, (filters, biases) in enumerate(
                zip(np.split(kernel, conv.groups), np.split(bias, conv.groups), strict=True)
            ):
                own = self.channels(source, group * share, (group + 1) * share) if conv.groups > 1 else source
                inputs = [own, self._parameter(filters.transpose(0, 2, 3, 1)), self._parameter(biases)]
                shape = self._strided(x, conv, len(filters))
                parts.append(self.flat.operator("CONV_2D", inputs, shape, "Conv2DOptions", block.name, **settings))
        self._unfinished = parts[0] if len(parts) == 1 else None
        return self._unfinished or self.concat(parts)

    def _affine(self, x: Value, gain: float, shift: float, fused: int = 0) -> Value:
        if gain != 1:
            x = self.multiply(x, self.flat.constant(gain))
        if not shift and not fused:
            return x
        return self.flat.operator(
            "ADD", [x, self.flat.constant(shift)], x.shape, "AddOptions", fusedActivationFunction=fused
        )

    def _rectified(self, x: Value, fused: int, follows_conv: bool) -> Value:
        if not follows_conv:
            return self._affine(x, 1, 0, fused)
        self.flat.graph.operators[-1].builtinOptions.fusedActivationFunction = fused
        return x

    def _leaky(self, x: Value, slope: float) -> Value:
        if self.request.number_format is not NumberFormat.INT8:
            return self.flat.operator("LEAKY_RELU", [x], x.shape, "LeakyReluOptions", alpha=slope)
        # The quantiser would leave that operator in float.
        return self.add(self._affine(x, slope, 0), self._affine(x, 1 - slope, 0, _FUSED_RELU))

    def _mish(self, x: Value) -> Value:
        """With s = sigmoid(-x), tanh(softplus(x)) is (1 - s^2) / (1 + s^2), which cannot overflow."""
        s = self.flat.operator("LOGISTIC", [self._affine(x, -1, 0)], x.shape)
        square = self.multiply(s, s)
        gate = self.flat.operator(
            "DIV", [self._affine(square, -1, 1), self._affine(square, 1, 1)], x.shape, "DivOptions"
        )
        return self.multiply(x, gate)

    def activate(self, x: Value, activation: Activation) -> Value:
        follows_conv = x is self._unfinished
        self._unfinished = None
        match activation:
            case Linear():
                return x
            case Relu():
                return self._rectified(x, _FUSED_RELU, follows_conv)
            case Leaky(slope):
                return self._leaky(x, slope)
            case Relu6():
                return self._rectified(x, _FUSED_RELU6, follows_conv)
            case HardSigmoid(slope, offset):
                return self._affine(self._affine(x, 6 * slope, 6 * offset, _FUSED_RELU6), 1 / 6, 0)
            case HardSwish() if self.request.number_format is NumberFormat.INT8:
                # A Coral has no HARD_SWISH, and would leave all that follows one to the CPU.
                return self.multiply(x, self.activate(x, HardSigmoid(1 / 6, 0.5)))
            case HardSwish():
                return self.flat.operator("HARD_SWISH", [x], x.shape)
            case Sigmoid():
                return self.flat.operator("LOGISTIC", [x], x.shape)
            case Swish():
                return self.multiply(x, self.flat.operator("LOGISTIC", [x], x.shape))
            case Mish():
                return self._mish(x)
            case Scaled(gain, shift):
                return self._affine(x, gain, shift)
            case _:
                assert_never(activation)

    def _pool(self, kind: str, x: Value, pool: MaxPool | AveragePool, padded: Value | None) -> Value:
        """Pool `padded` as it is, or else `x` with LiteRT's own padding, whose cells do not count."""
        window = {"strideW": pool.stride, "strideH": pool.stride, "filterWidth": pool.size, "filterHeight": pool.size}
        shape = self._strided(x, pool, x.shape[3])
        return self.flat.operator(
            kind, [padded or x], shape, "Pool2DOptions", "", padding=_VALID if padded else _SAME, **window
        )

    def max_pool(self, x: Value, pool: MaxPool) -> Value:
        if self._pads_as_same(pool) and not pool.zero_padded:
            return self._pool("MAX_POOL_2D", x, pool, None)
        # Mirrored cells repeat some that are in the window anyway, so they change no maximum.
        if 2 * max(pool.pads) > pool.size and not pool.zero_padded:
            raise YolotinyError(
                f"LiteRT cannot pad the max pool at {pool.place}, of size {pool.size}, by {pool.pads}. "
                "Export --to onnx, openvino or ncnn, which can."
            )
        return self._pool("MAX_POOL_2D", x, pool, self._padded(x, pool, mirrored=not pool.zero_padded))

    def average_pool(self, x: Value, pool: AveragePool) -> Value:
        if self._pads_as_same(pool) and not pool.zero_padded:
            return self._pool("AVERAGE_POOL_2D", x, pool, None)
        y = self._pool("AVERAGE_POOL_2D", x, pool, self._padded(x, pool))
        if pool.zero_padded:
            return y
        covered = NumpyOperations({}).average_pool(np.ones((1, 1, *x.shape[1:3])), replace(pool, zero_padded=True))
        return self.multiply(y, self.flat.constant(1 / covered.transpose(0, 2, 3, 1)))

    def global_pool(self, x: Value) -> Value:
        inputs = [x, self.flat.constant([1, 2], "int32")]
        return self.flat.operator("MEAN", inputs, (x.shape[0], 1, 1, x.shape[3]), "ReducerOptions", keepDims=True)

    def _resized(self, x: Value, factor: int, kind: str, options: str, **settings: Any) -> Value:
        shape = x.shape[0], x.shape[1] * factor, x.shape[2] * factor, x.shape[3]
        return self.flat.operator(kind, [x, self.flat.constant(shape[1:3], "int32")], shape, options, **settings)

    def upsample(self, x: Value, factor: int) -> Value:
        return self._resized(x, factor, "RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighborOptions")

    def bilinear(self, x: Value, layer: Bilinear) -> Value:
        places = {"alignCorners": layer.align_corners, "halfPixelCenters": not layer.align_corners}
        return self._resized(x, layer.factor, "RESIZE_BILINEAR", "ResizeBilinearOptions", **places)

    def _joined(self, parts: list[Value], axis: int) -> Value:
        shape = list(parts[0].shape)
        shape[axis] = sum(part.shape[axis] for part in parts)
        return self.flat.operator("CONCATENATION", parts, tuple(shape), "ConcatenationOptions", axis=axis)

    def tile(self, x: Value, factor: int) -> Value:
        return self._joined([self._joined([x] * factor, 1)] * factor, 2)

    def concat(self, parts: list[Value]) -> Value:
        return self._joined(parts, 3 if parts[0].channels_last else 1)

    def channels(self, x: Value, start: int, stop: int) -> Value:
        axis = 3 if x.channels_last else 1
        starts = [start if place == axis else 0 for place in range(len(x.shape))]
        shape = (*x.shape[:axis], stop - start, *x.shape[axis + 1 :])
        inputs = [x, self.flat.constant(starts, "int32"), self.flat.constant(shape, "int32")]
        return self.flat.operator("SLICE", inputs, shape, "SliceOptions")

    def add(self, x: Value, y: Value) -> Value:
        return self.flat.operator("ADD", [x, y], x.shape, "AddOptions")

    def multiply(self, x: Value, y: Value) -> Value:
        return self.flat.operator("MUL", [x, y], x.shape, "MulOptions")

    def composite(self, x: Value, layer: Composite, width: int, stride: int) -> Value:
        """Lowered, space to depth has five axes, and a Coral would leave all that follows it to the CPU."""
        if not isinstance(layer, SpaceToDepth):
            return super().composite(x, layer, width, stride)
        factor = layer.factor
        shape = x.shape[0], x.shape[1] // factor, x.shape[2] // factor, width * factor**2
        blocks = self.flat.operator("SPACE_TO_DEPTH", [x], shape, "SpaceToDepthOptions", blockSize=factor)
        # LiteRT's order is row, column, channel. Any other is cut from that, in runs of neighbouring channels.
        axes = [BlockOrder.ROW_COLUMN_CHANNEL.split(", ").index(axis) for axis in layer.order.split(", ")]
        wanted = np.arange(shape[3]).reshape(factor, factor, width).transpose(axes).ravel()
        runs = np.split(wanted, np.flatnonzero(np.diff(wanted) != 1) + 1)
        if len(runs) == 1:
            return blocks
        return self.concat([self.channels(blocks, int(run[0]), int(run[-1]) + 1) for run in runs])

    def _permuted(self, x: Value, axes: Sequence[int], *, channels_last: bool) -> Value:
        shape = tuple(x.shape[axis] for axis in axes)
        y = self.flat.operator("TRANSPOSE", [x, self.flat.constant(axes, "int32")], shape, "TransposeOptions")
        return replace(y, channels_last=channels_last)

    def _channels_first(self, x: Value) -> Value:
        return self._permuted(x, (0, 3, 1, 2), channels_last=False) if x.channels_last else x

    def reshape(self, x: Value, shape: Sides, like: Value | None = None) -> Value:
        sides = fixed_sides(shape, tuple(like.shape[axis] for axis in (0, 3, 1, 2)) if like else ())
        rest = math.prod(x.shape[1:]) // abs(math.prod(sides))
        whole = (x.shape[0], *(rest if side == -1 else side for side in sides))
        return self.flat.operator("RESHAPE", [self._channels_first(x), self.flat.constant(whole, "int32")], whole)

    def to_grid(self, x: Value, width: int, like: Value, shrink: int = 1) -> Value:
        return self._permuted(super().to_grid(x, width, like, shrink), (0, 2, 3, 1), channels_last=True)

    def transpose(self, x: Value, axes: Sequence[int]) -> Value:
        return self._permuted(self._channels_first(x), (0, *(axis + 1 for axis in axes)), channels_last=False)

    def matmul(self, x: Value, y: Value) -> Value:
        x, y = map(self._channels_first, (x, y))
        return self.flat.operator("BATCH_MATMUL", [x, y], (*x.shape[:3], y.shape[3]), "BatchMatMulOptions")

    def softmax(self, x: Value) -> Value:
        x = self._channels_first(x)
        return self.flat.operator("SOFTMAX", [x], x.shape, "SoftmaxOptions", beta=1.0)

    def numbers(self, values: np.ndarray) -> Value:
        return replace(self.flat.constant(values[None]), channels_last=False)

    def exp(self, x: Value) -> Value:
        return self.flat.operator("EXP", [x], x.shape)

    def sqrt(self, x: Value) -> Value:
        return self.flat.operator("SQRT", [x], x.shape)

    def side_by_side(self, parts: list[Value]) -> Value:
        return self._joined(parts, 3)


def _as_ultralytics(graph: _LiteGraph, image: Value, model: Model) -> Value:
    graph.flat.scope = IN_FLOAT
    own = ultralytics_layout.own_input(graph, image, model.spec.preprocessing)
    graph.flat.scope = ""
    heads = head_sources(model.network, graph, own)
    graph.flat.scope = IN_FLOAT
    return ultralytics_layout.decoded_output(model.spec, heads, unit=model.spec.size)


def write_litert(request: ExportRequest, folder: Path) -> None:
    """Write `model.tflite`."""
    network = request.lifted.network
    graph = _LiteGraph(request)
    batch, planes, height, width = request.input_shape
    image = graph.flat.tensor(request.input_name, (batch, height, width, planes))
    if request.is_ultralytics:
        outputs = {ULTRALYTICS_OUTPUT: _as_ultralytics(graph, image, request.lifted)}
    else:
        outputs = dict(zip(network.layout.names, walk(network, graph, image), strict=True))
    model = graph.flat.finish({request.input_name: image}, outputs)
    path = folder / "model.tflite"
    path.write_bytes(quantized_litert(model, request) if request.number_format is NumberFormat.INT8 else model)
    if request.is_ultralytics:
        ultralytics_layout.append_metadata(path, ultralytics_layout.metadata(request.model.spec, batch))

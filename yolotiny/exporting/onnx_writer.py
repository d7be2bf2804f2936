"""Write ONNX straight from the network, and give any raw-heads model its final names and metadata."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx
from onnx import helper
from typing_extensions import assert_never

from yolotiny.arrays import Shape
from yolotiny.bundle.manifest import Manifest, manifest_to_plain
from yolotiny.errors import CheckFailedError, gist
from yolotiny.files.disk import sha256
from yolotiny.formats.onnx.nodes import OPSET, OnnxNodes, declare
from yolotiny.formats.onnx.parameters import GRAPH_HASH_KEY
from yolotiny.formats.tensor_files import RECORD_KEY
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
from yolotiny.network.blocks import Block, Part, Weights
from yolotiny.network.layers import AveragePool, Bilinear, MaxPool, Side, Window
from yolotiny.network.model import AnyModel, Model
from yolotiny.network.network import Network
from yolotiny.network.operations import Composite, Operations, Sides, fixed_sides
from yolotiny.network.walk import walk
from yolotiny.spec.layer import grid_of
from yolotiny.spec.spec import INPUT_NAME, Spec


def _geometry(window: Window) -> dict[str, list[int]]:
    before, after = window.pads
    return {"kernel_shape": [window.size] * 2, "strides": [window.stride] * 2, "pads": [before, before, after, after]}


class OnnxLayers(OnnxNodes, Operations[str]):
    """A network's layers as plain operators, which every opset from 11 on has."""

    def __init__(
        self, weights: Weights, *, opset: int = OPSET, size: tuple[int, int] | None = None, prefix: str = ""
    ) -> None:
        """With a fixed `size`, every shape is a constant, as vendors' converters prefer."""
        super().__init__(prefix, opset)
        self.weights = weights
        self._size = size
        # At a fixed size, the shape of each composite layer's input.
        self._shapes: dict[str, Shape] = {}

    def conv(self, x: str, block: Block) -> str:
        parts = block.parts(self.weights)
        stored = {part: self.constant(array, name=block.names[part]) for part, array in parts.items()}
        inputs = [stored[part] for part in (Part.KERNEL, Part.BIAS) if part in stored]
        conv = block.conv
        x = self.node("Conv", x, *inputs, name=block.name, group=conv.groups, dilations=[1, 1], **_geometry(conv))
        if Part.MEAN not in stored:
            return x
        statistics = [stored[part] for part in (Part.SCALE, Part.OFFSET, Part.MEAN, Part.VARIANCE)]
        return self.node("BatchNormalization", x, *statistics, name=block.norm, epsilon=float(conv.epsilon))

    def activate(self, x: str, activation: Activation) -> str:
        match activation:
            case Linear():
                return x
            case Relu():
                return self.node("Relu", x)
            case Leaky(slope):
                return self.node("LeakyRelu", x, alpha=float(slope))
            case Relu6():
                return self.node("Clip", x, self.constant(0), self.constant(6))
            case HardSigmoid(slope, offset):
                return self.node("HardSigmoid", x, alpha=float(slope), beta=float(offset))
            case HardSwish():
                return self.multiply(x, self.node("HardSigmoid", x, alpha=1 / 6, beta=0.5))
            case Sigmoid():
                return self.node("Sigmoid", x)
            case Swish():
                return self.multiply(x, self.node("Sigmoid", x))
            case Mish():
                return self.multiply(x, self.node("Tanh", self.node("Softplus", x)))
            case Scaled(gain, shift):
                return self.add(self.multiply(x, self.constant(gain)), self.constant(shift))
            case _:
                assert_never(activation)

    def _padded(self, x: str, pool: MaxPool | AveragePool) -> str:
        before, after = pool.pads
        return self.node("Pad", x, self.integers(0, 0, before, before, 0, 0, after, after))

    def max_pool(self, x: str, pool: MaxPool) -> str:
        geometry: Any = _geometry(pool)
        if not pool.zero_padded:
            return self.node("MaxPool", x, **geometry)
        # Runtimes merge a Pad into the pool right after it, and then its zeros no longer count. With a Max between
        # the two, which changes nothing, they leave both alone.
        kept = self.node("Max", self._padded(x, pool), self.constant(-1e30))
        return self.node("MaxPool", kept, **{**geometry, "pads": [0, 0, 0, 0]})

    def average_pool(self, x: str, pool: AveragePool) -> str:
        geometry: Any = _geometry(pool)
        if not pool.zero_padded:
            return self.node("AveragePool", x, count_include_pad=0, **geometry)
        # OpenCV 4 ignores `count_include_pad`, so the zeros are put there first.
        unpadded = {**geometry, "pads": [0, 0, 0, 0]}
        return self.node("AveragePool", self._padded(x, pool), count_include_pad=1, **unpadded)

    def global_pool(self, x: str) -> str:
        return self.node("GlobalAveragePool", x)

    def _resized(self, x: str, factor: int, **method: Any) -> str:
        # Before opset 13 the region of interest may be empty, but not left out.
        region = "" if self.opset >= 13 else self.constant([])
        return self.node("Resize", x, region, self.constant([1, 1, factor, factor]), **method)

    def upsample(self, x: str, factor: int) -> str:
        return self._resized(
            x, factor, mode="nearest", coordinate_transformation_mode="asymmetric", nearest_mode="floor"
        )

    def bilinear(self, x: str, layer: Bilinear) -> str:
        places = "align_corners" if layer.align_corners else "half_pixel"
        return self._resized(x, layer.factor, mode="linear", coordinate_transformation_mode=places)

    def tile(self, x: str, factor: int) -> str:
        return self.node("Concat", *[self.node("Concat", *[x] * factor, axis=2)] * factor, axis=3)

    def concat(self, parts: list[str]) -> str:
        return self.node("Concat", *parts, axis=1)

    def channels(self, x: str, start: int, stop: int) -> str:
        return self.part(x, 1, start, stop)

    def add(self, x: str, y: str) -> str:
        return self.node("Add", x, y)

    def multiply(self, x: str, y: str) -> str:
        return self.node("Mul", x, y)

    def composite(self, x: str, layer: Composite, width: int, stride: int) -> str:
        if self._size:
            self._shapes[x] = (0, width, *grid_of(stride, self._size))
        return super().composite(x, layer, width, stride)

    def _computed_side(self, side: Side, like: str) -> str:
        cells = self.node("Gather", self.node("Shape", like), self.integers(side.axis))
        return self.node("Div", cells, self.integers(side.divisor)) if side.divisor > 1 else cells

    def reshape(self, x: str, shape: Sides, like: str | None = None) -> str:
        # A side of 0 keeps the batch.
        if like is None or like in self._shapes:
            return self.node("Reshape", x, self.integers(0, *fixed_sides(shape, self._shapes.get(like or "", ()))))
        sides = [self._computed_side(side, like) if isinstance(side, Side) else self.integers(side) for side in shape]
        return self.node("Reshape", x, self.node("Concat", self.integers(0), *sides, axis=0))

    def transpose(self, x: str, axes: Sequence[int]) -> str:
        return self.node("Transpose", x, perm=[0, *(axis + 1 for axis in axes)])

    def matmul(self, x: str, y: str) -> str:
        return self.node("MatMul", x, y)

    def softmax(self, x: str) -> str:
        return self.node("Softmax", x, axis=3)


def name_interface(model: onnx.ModelProto, network: Network) -> onnx.ModelProto:
    """Give the input and the heads their stable names, with the batch and the size left free."""
    graph = model.graph
    renamed = dict(zip((output.name for output in graph.output), network.layout.names, strict=True))
    for node in graph.node:
        node.input[:] = [renamed.get(name, name) for name in node.input]
        node.output[:] = [renamed.get(name, name) for name in node.output]
    del graph.input[:], graph.output[:], graph.value_info[:]
    graph.input.append(declare(INPUT_NAME, ["batch", network.planes, "height", "width"]))
    for name, head in zip(network.layout.names, network.heads, strict=True):
        graph.output.append(declare(name, ["batch", network.widths[head.index], f"{name}_rows", f"{name}_columns"]))
    return model


def build_onnx(model: Model, *, opset: int = OPSET, size: tuple[int, int] | None = None) -> onnx.ModelProto:
    """Return the ONNX model from normalised input to raw heads. With a `size`, it runs at that one only."""
    graph = OnnxLayers(model.weights, opset=opset, size=size)
    heads = walk(model.network, graph, INPUT_NAME)
    return name_interface(graph.model([], [declare(name, None) for name in heads]), model.network)


def float_graph(model: AnyModel, opset: int = OPSET) -> onnx.ModelProto:
    """Return any model as ONNX, with its batch norms folded where we know its layers."""
    return build_onnx(model.folded(), opset=opset) if isinstance(model, Model) else onnx.load_from_string(model.graph)


def save_onnx(model: onnx.ModelProto, path: Path, spec: Spec, manifest: Manifest | None = None, **stated: Any) -> None:
    """Check a model and write it. Its metadata gets what is `stated`, the licence, and any manifest with its hash."""
    metadata = {key: str(value) for key, value in stated.items()}
    metadata |= {"license": spec.license} if spec.license else {}
    if manifest is not None:
        metadata[RECORD_KEY] = json.dumps(manifest_to_plain(manifest))
        metadata[GRAPH_HASH_KEY] = sha256(model.graph.SerializeToString())
    if metadata:
        helper.set_model_props(model, metadata)
    data = model.SerializeToString()
    try:
        onnx.checker.check_model(data)
    except onnx.checker.ValidationError as error:
        raise CheckFailedError(f"{path.name} is not valid ONNX: {gist(error)}. Try --onnx-only.") from error
    path.write_bytes(data)

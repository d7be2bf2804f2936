"""Write ONNX straight from the network, and give any raw-heads model its final names and metadata."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from yolotiny.bundle.manifest import INPUT_NAME, Manifest
from yolotiny.errors import CheckFailedError, gist
from yolotiny.formats.tensor_files import GRAPH_HASH_KEY, RECORD_KEY
from yolotiny.model.layers import LEAKY_SLOPE, NORM_EPSILON, Block, MaxPool
from yolotiny.model.network import Network
from yolotiny.model.numpy_ops import Arrays
from yolotiny.model.walk import Operations, walk
from yolotiny.support.files import sha256

OPSET = 13
IR_VERSION = 7


class OnnxGraph(Operations[str]):
    def __init__(self, arrays: Arrays, *, fold_norms: bool = False) -> None:
        self.arrays = arrays
        self.fold_norms = fold_norms
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []

    def constant(self, value: Any, dtype: type = np.float32, name: str | None = None) -> str:
        name = name or f"constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def integers(self, *values: int) -> str:
        return self.constant(values, np.int64)

    def node(self, kind: str, *inputs: str, name: str | None = None, **attributes: Any) -> str:
        name = name or f"{kind.lower()}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [name], name, **attributes))
        return name

    def part(self, x: str, axis: int, start: int, stop: int) -> str:
        return self.node("Slice", x, self.integers(start), self.integers(stop), self.integers(axis))

    def conv(self, x: str, block: Block) -> str:
        conv = block.conv
        part = {part: self.arrays[name] for part, name in block.names.items()}
        if block.norm and self.fold_norms:
            gain = part["scale"] / np.sqrt(part["variance"] + NORM_EPSILON)
            part = {"kernel": part["kernel"] * gain[:, None, None, None], "bias": part["offset"] - part["mean"] * gain}
        stored = {key: self.constant(array, name=block.names.get(key)) for key, array in part.items()}
        geometry = {"kernel_shape": [conv.size] * 2, "strides": [conv.stride] * 2, "pads": [conv.padding] * 4}
        weights = [stored[key] for key in ("kernel", "bias") if key in stored]
        x = self.node("Conv", x, *weights, name=block.name, group=conv.groups, dilations=[1, 1], **geometry)
        if "mean" not in stored:
            return x
        statistics = (stored[key] for key in ("scale", "offset", "mean", "variance"))
        return self.node("BatchNormalization", x, *statistics, name=block.norm, epsilon=NORM_EPSILON)

    def relu(self, x: str) -> str:
        return self.node("Relu", x)

    def leaky(self, x: str) -> str:
        return self.node("LeakyRelu", x, alpha=LEAKY_SLOPE)

    def max_pool(self, x: str, pool: MaxPool) -> str:
        before, after = pool.pads
        pads = [before, before, after, after]
        return self.node("MaxPool", x, kernel_shape=[pool.size] * 2, strides=[pool.stride] * 2, pads=pads)

    def upsample(self, x: str, factor: int) -> str:
        modes = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return self.node("Resize", x, "", self.constant([1, 1, factor, factor]), **modes)

    def concat(self, parts: list[str]) -> str:
        return self.node("Concat", *parts, axis=1)

    def channels(self, x: str, start: int, stop: int) -> str:
        return self.part(x, 1, start, stop)

    def add(self, x: str, y: str) -> str:
        return self.node("Add", x, y)

    def model(self, inputs: Sequence[onnx.ValueInfoProto], outputs: Sequence[onnx.ValueInfoProto]) -> onnx.ModelProto:
        graph = helper.make_graph(self.nodes, "yolotiny", inputs, outputs, self.constants)
        opsets = [helper.make_opsetid("", OPSET)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION, producer_name="yolotiny")


def declare(name: str, shape: Sequence[int | str] | None, dtype: int = TensorProto.FLOAT) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, dtype, shape)


def name_interface(model: onnx.ModelProto, network: Network) -> onnx.ModelProto:
    """Give the input and the heads their stable names, with the batch and the size left free."""
    graph = model.graph
    renamed = dict(zip((output.name for output in graph.output), network.head_names, strict=True))
    for node in graph.node:
        node.input[:] = [renamed.get(name, name) for name in node.input]
        node.output[:] = [renamed.get(name, name) for name in node.output]
    del graph.input[:], graph.output[:], graph.value_info[:]
    graph.input.append(declare(INPUT_NAME, ["batch", network.planes, "height", "width"]))
    for name, head in zip(network.head_names, network.heads, strict=True):
        graph.output.append(declare(name, ["batch", network.widths[head.index], f"{name}_rows", f"{name}_columns"]))
    return model


def build_onnx(network: Network, arrays: Arrays, *, fold_norms: bool = False) -> onnx.ModelProto:
    graph = OnnxGraph(arrays, fold_norms=fold_norms)
    heads = walk(network, graph, INPUT_NAME)
    return name_interface(graph.model([], [declare(name, None) for name in heads]), network)


def save_onnx(model: onnx.ModelProto, path: Path, manifest: Manifest | None = None) -> None:
    if manifest is not None:
        seal = sha256(model.graph.SerializeToString())
        helper.set_model_props(model, {RECORD_KEY: json.dumps(manifest.to_json()), GRAPH_HASH_KEY: seal})
    data = model.SerializeToString()
    try:
        onnx.checker.check_model(data)
    except onnx.checker.ValidationError as error:
        raise CheckFailedError(f"{path.name} is not valid ONNX: {gist(error)}. Try --onnx-only.") from error
    path.write_bytes(data)

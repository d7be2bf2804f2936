"""Quantize each convolution's own result, before its activation. ONNX Runtime computes in integers only then.

OpenVINO needs none of these quantizers, and takes them out again.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import onnx
from onnx import helper

from yolotiny.formats.onnx.editing import add_constant, arrays_of, attributes_of, set_nodes
from yolotiny.formats.onnx.levels import KEEP_LEVELS, convolutions_between_quantizers, dequantizers
from yolotiny.optimizing.quantization.convolutions import convolutions_of, values_of
from yolotiny.runtimes.artifact import UNROUNDED, range_of

Range = tuple[float, float]
_LEVELS = 255
# The first step of SiLU, Mish and the hard swish. Below `_CLOSED` each gives about 0.
_GATES = {"Sigmoid", "HardSigmoid", "HardSwish", "Softplus"}
_CLOSED = -6.0
# Above 0, none of them gives less than its input less this.
_GATE_LOSS = 0.4


def result_ranges(model: onnx.ModelProto, inputs: Iterable[np.ndarray]) -> dict[str, Range]:
    """Return the least and the largest value of each convolution of a float graph."""
    convolutions = convolutions_of(model)
    runs = values_of(model, [one.output for one in convolutions], inputs)
    extremes = np.array([[(result.min(), result.max()) for result in results] for results in runs])
    ranges = zip(extremes.min((0, 2)).tolist(), extremes.max((0, 2)).tolist(), strict=True)
    return dict(zip((one.name for one in convolutions), ranges, strict=True))


class _Placer:
    def __init__(self, graph: onnx.GraphProto) -> None:
        self._graph = graph
        self._stored = arrays_of(graph)
        self._readers: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        for node in graph.node:
            for name in node.input:
                self._readers[name].append(node)

    def is_quantized(self, name: str) -> bool:
        """Say whether only quantizers read a tensor. ONNX Runtime merges a rectifier with the one after it."""
        return all(
            reader.op_type == "QuantizeLinear"
            or (reader.op_type in ("Relu", "Clip") and self.is_quantized(reader.output[0]))
            for reader in self._readers[name]
        )

    def has_one_range(self, node: onnx.NodeProto) -> bool:
        return self._stored[node.input[1]].size == 1

    def _range_after(self, node: onnx.NodeProto) -> Range:
        """Return the range that is left of a node's result once it is quantized."""
        readers = self._readers[node.output[0]]
        if len(readers) != 1 or readers[0].op_type != "QuantizeLinear" or not self.has_one_range(readers[0]):
            return -np.inf, np.inf
        step, zero_point = (self._stored[name] for name in readers[0].input[1:])
        return range_of(zero_point.dtype, step.item(), zero_point.item())

    def useful_range(self, result: str, seen: Range) -> Range:
        """Leave out of a result's range what its activation and the next quantizer would discard."""
        readers = self._readers[result]
        kinds = {reader.op_type for reader in readers}
        low, high = self._range_after(readers[-1])
        if kinds == {"LeakyRelu"} and len(readers) == 1:
            return max(seen[0], low / attributes_of(readers[0]).get("alpha", 0.01)), min(seen[1], high)
        if kinds & _GATES and kinds <= _GATES | {"Mul"}:
            is_swish = readers[-1].op_type in ("Mul", "HardSwish")
            return max(seen[0], _CLOSED), min(seen[1], high + _GATE_LOSS if is_swish else np.inf)
        return seen

    def levels_for(self, name: str, covered: Range) -> list[str]:
        """Store the step and the zero point that cover a range, and return their names."""
        low, high = min(covered[0], 0), max(covered[1], 1e-6)
        step = (high - low) / _LEVELS
        return [
            add_constant(self._graph, f"{name}/step", np.array(step, np.float32)),
            add_constant(self._graph, f"{name}/zero_point", np.array(round(-low / step), np.uint8)),
        ]


def _rounding(name: str, levels: Sequence[str]) -> list[onnx.NodeProto]:
    return [
        helper.make_node("QuantizeLinear", [name + UNROUNDED, *levels], [f"{name}/levels"]),
        helper.make_node("DequantizeLinear", [f"{name}/levels", *levels], [name]),
    ]


def with_quantized_results(quantized: onnx.ModelProto, ranges: Mapping[str, Range]) -> onnx.ModelProto:
    """Return a copy in which every operator between two integer convolutions can read and write bytes."""
    copy = onnx.ModelProto()
    copy.CopyFrom(quantized)
    graph = copy.graph
    placer = _Placer(graph)
    integers = convolutions_between_quantizers(graph)
    on_levels = dequantizers(graph)
    added: dict[str, Sequence[str]] = {}
    for node in graph.node:
        for name in (name for name in node.output if not placer.is_quantized(name)):
            if node.name in integers and placer.has_one_range(integers[node.name][0]):
                added[name] = placer.levels_for(name, placer.useful_range(name, ranges[node.name]))
            elif node.op_type == "Sigmoid" and node.input[0] in added:
                added[name] = placer.levels_for(name, (0, 1))
            elif node.op_type in KEEP_LEVELS and name in on_levels and placer.has_one_range(on_levels[name]):
                added[name] = on_levels[name].input[1:]
    nodes = []
    for node in graph.node:
        roundings = [one for name in node.output if name in added for one in _rounding(name, added[name])]
        node.output[:] = [name + UNROUNDED if name in added else name for name in node.output]
        nodes += [node, *roundings]
    set_nodes(graph, nodes)
    return copy

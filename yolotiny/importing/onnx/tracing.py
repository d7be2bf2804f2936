"""Follow an ONNX graph's operators, and keep what each value stands for."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from yolotiny.formats.checkpoint import Tensor
from yolotiny.formats.onnx.graphs import OnnxGraph, Operator
from yolotiny.importing.nodes import Node, image_node
from yolotiny.importing.onnx.array_operators import MOVING, ON_CONSTANTS, ON_SAMPLES, compute, result_size
from yolotiny.importing.onnx.inputs import Inputs
from yolotiny.importing.onnx.operands import Call, Constant, Operand, Weights
from yolotiny.importing.onnx.operators import OPERATORS
from yolotiny.importing.operands import NOT_UNDERSTOOD, Unsupported, cause_of
from yolotiny.importing.samples import Sampler, SampleValues, require_small
from yolotiny.spec.layer import LayerError

# For all of a graph's operators together.
MAX_COMPUTED_VALUES = 400_000_000
_BOX_NUMBERS = 4
_FEWEST_TRANSFORMER_PRODUCTS = 6
_REARRANGED = "values are rearranged in a way that no supported layer does"


def _sums_bins(graph: OnnxGraph, operator: Operator) -> bool:
    """Say whether a convolution follows a softmax, or has one filter whose weights count up."""
    before = operator
    while before.reads and (before is operator or before.kind in MOVING) and before.reads[0] in graph.writers:
        before = graph.writers[before.reads[0]]
    kernels = (graph.constants[name] for name in operator.reads[1:2] if name in graph.constants)
    counts_up = any(kernel.size > 2 and (np.diff(kernel.ravel()) == 1).all() for kernel in kernels)
    return before.kind == "Softmax" or counts_up


def is_convolution(graph: OnnxGraph, operator: Operator) -> bool:
    """Say whether an operator is a convolution of the network, and not the single filter that sums a side's bins."""
    if operator.kind not in ("Conv", "ConvTranspose"):
        return False
    return not _sums_bins(graph, operator)


def is_fully_connected(graph: OnnxGraph, operator: Operator) -> bool:
    """Say whether an operator multiplies by learned weights, and not by the small matrix that turns or sums a box."""
    matrices = (graph.constants[name] for name in operator.reads if name in graph.constants)
    is_learned = any(matrix.ndim == 2 and min(matrix.shape) > _BOX_NUMBERS for matrix in matrices)
    return operator.kind in ("MatMul", "Gemm") and is_learned


def is_transformer(graph: OnnxGraph) -> bool:
    """Say whether a graph has the fully connected layers and the attention of a DETR."""
    counts = graph.summary.operators
    products = sum(is_fully_connected(graph, operator) for operator in graph.operators)
    return "GridSample" in counts or (products >= _FEWEST_TRANSFORMER_PRODUCTS and counts.get("Softmax", 0) >= 2)


class Tracer:
    """Goes through the operators in order. One that cannot be followed is an error only if a head depends on it."""

    def __init__(self, graph: OnnxGraph, stored: Mapping[str, Tensor], inputs: Inputs, size: tuple[int, int]) -> None:
        self.graph = graph
        self.weights = Weights(stored)
        self._sampler = Sampler(size, inputs.batch)
        self._computed_values = 0
        self.operands: dict[str, Operand] = {name: Constant(name, values) for name, values in graph.constants.items()}
        for port in inputs.others:
            self.operands[port.name] = Unsupported(f"the input {port.name}", "a network must not depend on it")
        image = image_node(inputs.planes)
        self.operands[inputs.image.name] = image
        if inputs.channels_last:
            laid_out = self._sampler.values(image).transpose(0, 2, 3, 1)
            self.operands[inputs.image.name] = SampleValues(
                frozenset([image]), laid_out, f"the input {inputs.image.name}"
            )
        # For each node, the first value that held it.
        self.holders: dict[Node, str] = {}

    def _values(self, operand: Operand) -> np.ndarray:
        if isinstance(operand, Node):
            return self._sampler.values(operand)
        if isinstance(operand, SampleValues | Constant):
            return operand.values
        raise LayerError("it is not supported on this kind of input")

    def _compute(self, call: Call) -> list[np.ndarray]:
        inputs = list(map(self._values, call.given))
        count = result_size(call.operator, inputs)
        require_small(count)
        self._computed_values += count
        if self._computed_values > MAX_COMPUTED_VALUES:
            raise LayerError(
                f"following the graph this far takes more than the limit of {MAX_COMPUTED_VALUES:,} values"
            )
        return compute(call.operator, inputs, call.opset)

    def _folded(self, call: Call) -> list[Operand]:
        operator = call.operator
        if operator.kind not in ON_CONSTANTS:
            raise LayerError("this operator is not supported on constants")
        constants = [operand for operand in call.given if isinstance(operand, Constant)]
        # A bias may be reshaped by way of a tensor's shape, and is still the stored one.
        keeps_values = operator.kind in ("Identity", "Cast", "Reshape", "Squeeze", "Unsqueeze", "Transpose")
        from_shape = any(constant.from_shape for constant in (constants[:1] if keeps_values else constants))
        names = [constants[0].name] if keeps_values else operator.outputs
        return [Constant(name, values, from_shape) for name, values in zip(names, self._compute(call), strict=True)]

    def _sampled(self, call: Call) -> list[Operand]:
        return [*self._sampler.results(call.given, self._compute(call), call.place)]

    def _as_layers(self, call: Call) -> list[Operand]:
        if call.operator.kind not in OPERATORS:
            raise LayerError("this operator is not supported")
        with np.errstate(all="ignore"):
            results = OPERATORS[call.operator.kind](call)
        return results if isinstance(results, list) else [results]  # type: ignore[list-item]

    def _results(self, call: Call, in_network: bool) -> Sequence[Operand] | Unsupported:
        kind = call.operator.kind
        # Reshaping a pooled layer needs no shape, so one that cannot be followed does no harm there.
        needed = call.given[:1] if kind in ("Reshape", "Expand") and isinstance(call.first, Node) else call.given
        if refused := next((operand for operand in needed if isinstance(operand, Unsupported)), None):
            return refused
        if all(isinstance(operand, Constant) for operand in call.given):
            ways = [self._folded]
        else:
            ways = [self._as_layers, self._sampled] if in_network and kind in ON_SAMPLES else [self._as_layers]
        causes = []
        for follow in ways:
            try:
                return follow(call)
            except NOT_UNDERSTOOD as error:
                causes.append(cause_of(error))
        sample = next((operand for operand in call.given if isinstance(operand, SampleValues)), None)
        if sample and kind in OPERATORS and len(ways) == 1:
            return Unsupported(sample.place, _REARRANGED)
        return Unsupported(call.place, causes[-1])

    def run(self) -> None:
        graph = self.graph
        convolutions = [operator for operator in graph.operators if is_convolution(graph, operator)]
        # Sample values are needed only on the way to a convolution. The post-processing is run by ONNX Runtime.
        in_network = set(graph.upstream(name for operator in convolutions for name in operator.inputs))
        for operator in graph.operators:
            if operator.kind == "Constant" and operator.outputs[0] in self.operands:
                continue
            operands = [self.operands[name] if name else None for name in operator.inputs]
            call = Call(operator, operands, graph.summary.opset, self._sampler, self.weights)
            results = self._results(call, operator in in_network)
            if isinstance(results, Unsupported):
                results = [results] * len(operator.outputs)
            self.operands |= dict.fromkeys(operator.outputs, Unsupported(call.place, "only one output is supported"))
            for name, result in zip(operator.outputs, results, strict=False):
                self.operands[name] = result
                if isinstance(result, Node):
                    self.holders.setdefault(result, name)

    def postprocessing_of(self, names: Iterable[str]) -> tuple[list[Operator], set[Node]]:
        """Go back from values to the nearest layers. Returns the operators on the way, in order, and those layers."""
        names = list(names)
        known = {name for name, operand in self.operands.items() if isinstance(operand, Node | Constant)}
        operators = self.graph.upstream(names, stop=known)
        reached = (self.operands[name] for name in (*names, *(name for one in operators for name in one.reads)))
        return operators, {operand for operand in reached if isinstance(operand, Node)}

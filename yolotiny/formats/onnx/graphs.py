"""The graph of an ONNX model from another tool: its operators in running order, its constants and its metadata."""

import graphlib
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from yolotiny.errors import YolotinyError, some
from yolotiny.formats.programs import operator_place, require_few_operators

STANDARD_DOMAINS = ("", "ai.onnx")


def _text(name: str | bytes) -> str:
    # Protobuf hands over as bytes what is not valid text.
    return name if isinstance(name, str) else name.decode()


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    """Yield the branches or the body of an operator."""
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def nested_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """Yield a graph, and every graph inside it."""
    yield graph
    for node in graph.node:
        for inner in subgraphs(node):
            yield from nested_graphs(inner)


def _given_names(graph: onnx.GraphProto) -> set[str]:
    """Name the values that a graph has before any operator runs."""
    return {value.name for value in graph.input} | {tensor.name for tensor in graph.initializer}


def _outer_names(graph: onnx.GraphProto) -> set[str]:
    """Name the values that a subgraph takes from the graphs around it."""
    graphs = list(nested_graphs(graph))
    read = {name for one in graphs for node in one.node for name in node.input}
    read |= {value.name for one in graphs for value in one.output}
    written = {name for one in graphs for node in one.node for name in node.output}
    written |= {name for one in graphs for name in _given_names(one)}
    return read - written


@dataclass(frozen=True, eq=False)
class Operator:
    """One node of a graph."""

    # Its position in the file.
    number: int
    proto: onnx.NodeProto = field(repr=False)

    @cached_property
    def kind(self) -> str:
        """Its name, after its domain if that is not ONNX's own."""
        kind = _text(self.proto.op_type)
        return kind if self.proto.domain in STANDARD_DOMAINS else f"{_text(self.proto.domain)}.{kind}"

    @cached_property
    def inputs(self) -> list[str]:
        """An optional input that is left out has an empty name."""
        return list(map(_text, self.proto.input))

    @cached_property
    def outputs(self) -> list[str]:
        return list(map(_text, self.proto.output))

    @cached_property
    def reads(self) -> list[str]:
        """Every value that it needs, those of its branches too."""
        outer = sorted(_text(name) for graph in subgraphs(self.proto) for name in _outer_names(graph))
        return [name for name in (*self.inputs, *outer) if name]

    @cached_property
    def attributes(self) -> dict[str, Any]:
        values = {attribute.name: helper.get_attribute_value(attribute) for attribute in self.proto.attribute}
        return {name: value.decode() if isinstance(value, bytes) else value for name, value in values.items()}

    @property
    def inner_kinds(self) -> set[str]:
        """The kinds of operator in its branches."""
        graphs = (graph for branch in subgraphs(self.proto) for graph in nested_graphs(branch))
        return {node.op_type for graph in graphs for node in graph.node}

    @property
    def place(self) -> str:
        return operator_place(self.number, self.kind, self.outputs)


@dataclass(frozen=True)
class DeclaredPort:
    """An input or an output, as the file declares it. A free side is its name, or `?`."""

    name: str
    dtype: str
    shape: tuple[int | str, ...]

    @classmethod
    def of(cls, value: onnx.ValueInfoProto) -> "DeclaredPort":
        tensor = value.type.tensor_type
        dtype = np.dtype(helper.tensor_dtype_to_np_dtype(tensor.elem_type)).name if tensor.elem_type else "?"
        sides = (side.dim_value if side.dim_value > 0 else _text(side.dim_param) or "?" for side in tensor.shape.dim)
        return cls(_text(value.name), dtype, tuple(sides))

    def __str__(self) -> str:
        return f"{self.name} {self.dtype} [{', '.join(map(str, self.shape))}]"


@dataclass(frozen=True)
class OnnxSummary:
    """What any ONNX file says about itself."""

    producer: str
    opset: int
    inputs: list[DeclaredPort]
    outputs: list[DeclaredPort]
    # How often each operator occurs, the commonest first.
    operators: dict[str, int]
    metadata: dict[str, str]


def summarise(model: onnx.ModelProto) -> OnnxSummary:
    """Describe a model. Raises ValueError if it names no opset."""
    opsets = [entry.version for entry in model.opset_import if entry.domain in STANDARD_DOMAINS]
    if not opsets:
        raise ValueError("it names no opset")
    graph = model.graph
    # Older files list their weights among the inputs.
    stored = {tensor.name for tensor in graph.initializer}
    kinds = Counter(Operator(0, node).kind for node in graph.node)
    return OnnxSummary(
        producer=f"{_text(model.producer_name)} {_text(model.producer_version)}".strip(),
        opset=max(opsets),
        inputs=[DeclaredPort.of(value) for value in graph.input if value.name not in stored],
        outputs=list(map(DeclaredPort.of, graph.output)),
        operators=dict(kinds.most_common()),
        metadata={_text(entry.key): _text(entry.value) for entry in model.metadata_props},
    )


def stored_tensors(graph: onnx.GraphProto) -> Iterator[tuple[str, onnx.TensorProto]]:
    """Yield each initializer, and the tensor of each Constant, under the name of its value."""
    for tensor in graph.initializer:
        yield _text(tensor.name), tensor
    for node in graph.node:
        if node.op_type == "Constant" and node.output:
            yield from ((_text(node.output[0]), one.t) for one in node.attribute if one.HasField("t"))


def _in_running_order(graph: onnx.GraphProto, path: str) -> list[Operator]:
    operators = [Operator(number, node) for number, node in enumerate(graph.node)]
    known = _given_names(graph)
    writers: dict[str, Operator] = {}
    for operator in operators:
        for name in filter(None, operator.outputs):
            if name in known or writers.setdefault(name, operator) is not operator:
                raise ValueError(f"{operator.place} writes {name}, which is written twice")
    wanted = [*(name for operator in operators for name in operator.reads), *(value.name for value in graph.output)]
    if missing := [name for name in dict.fromkeys(wanted) if name not in known and name not in writers]:
        raise ValueError(f"nothing writes {some(missing)}")
    earlier = {operator: [writers[name] for name in operator.reads if name in writers] for operator in operators}
    if all(other.number < operator.number for operator, others in earlier.items() for other in others):
        return operators
    try:
        return list(graphlib.TopologicalSorter(earlier).static_order())
    except graphlib.CycleError as error:
        raise YolotinyError(
            f"{path} has a cycle: {error.args[1][0].place} depends on its own result. Export the model again."
        ) from None


@dataclass
class OnnxGraph:
    """A model whose data is all in memory, and whose float16 has been widened to float32."""

    path: str
    # As the file was, before widening.
    summary: OnnxSummary
    model: onnx.ModelProto = field(repr=False)
    operators: list[Operator] = field(repr=False)
    constants: Mapping[str, np.ndarray] = field(repr=False)
    was_half: bool
    # The model as it was before it was restored to float, if it was quantized.
    quantized: bytes | None = field(default=None, repr=False)
    # The thresholds of an NMS plugin that was cut off, by our names.
    plugin_settings: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, path: str, summary: OnnxSummary, model: onnx.ModelProto, was_half: bool) -> "OnnxGraph":
        """Raises ValueError if the graph is not whole."""
        require_few_operators(sum(len(graph.node) for graph in nested_graphs(model.graph)), path)
        constants = {name: numpy_helper.to_array(tensor) for name, tensor in stored_tensors(model.graph)}
        return cls(path, summary, model, _in_running_order(model.graph, path), constants, was_half)

    @cached_property
    def writers(self) -> dict[str, Operator]:
        """The operator that writes each value."""
        return {name: operator for operator in self.operators for name in operator.outputs if name}

    def upstream(self, names: Iterable[str], stop: Container[str] = ()) -> list[Operator]:
        """Return the operators that these values depend on, in order, going no further back than those in `stop`."""
        found: set[Operator] = set()
        pending = list(names)
        while pending:
            name = pending.pop()
            writer = self.writers.get(name)
            if writer and name not in stop and writer not in found:
                found.add(writer)
                pending += writer.reads
        return [operator for operator in self.operators if operator in found]

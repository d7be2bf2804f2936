"""Give a user's own graph our input and our decoded outputs, so that every runtime and runner reads it alike."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx
from onnx import TensorProto, helper, version_converter

from yolotiny.concurrency.children import in_child
from yolotiny.formats.onnx.editing import add_constant, arrays_of, drop_unused, rename_values, set_nodes
from yolotiny.formats.onnx.graphs import OnnxGraph
from yolotiny.formats.onnx.nodes import OPSET, OnnxNodes, declare
from yolotiny.importing.onnx.inputs import Inputs
from yolotiny.importing.onnx.onnx_runs import SourceModel
from yolotiny.spec.spec import INPUT_NAME
from yolotiny.spec.tables import BoxColumns, Columns, ScoreColumns, ScoreForm, TableLayout

_OUTPUTS = ("boxes", "scores")
_PREFIX = "yolotiny."


def _at_opset(data: bytes) -> bytes:
    return version_converter.convert_version(onnx.load_from_string(data), OPSET).SerializeToString()


def _tidied(source: OnnxGraph) -> onnx.ModelProto:
    """Return a copy in running order and at an opset that can be quantized, with each constant as an initializer."""
    model = onnx.load_from_string(source.model.SerializeToString())
    set_nodes(model.graph, (operator.proto for operator in source.operators))
    drop_unused(model.graph)
    opset = max(source.summary.opset, OPSET)
    del model.opset_import[:], model.metadata_props[:]
    model.opset_import.append(helper.make_opsetid("", source.summary.opset))
    model.ir_version = helper.find_min_ir_version_for([helper.make_opsetid("", opset)])
    if source.summary.opset < opset:
        # The converter is native code, which may crash on an odd file.
        model = onnx.load_from_string(in_child(_at_opset, model.SerializeToString()))
    graph = model.graph
    arrays = arrays_of(graph)
    set_nodes(graph, (node for node in graph.node if node.output[0] not in arrays))
    del graph.initializer[:]
    for name, values in arrays.items():
        add_constant(graph, name, values)
    # These may hold the author's paths.
    for part in (model, graph, *graph.node):
        part.ClearField("doc_string")
    for node in graph.node:
        node.ClearField("metadata_props")
        # The quantizer knows an operator by its name, which a file need not give.
        node.name = f"source/{node.output[0]}"
    return model


def _feed(nodes: OnnxNodes, inputs: Inputs, size: tuple[int, int], names: Mapping[str, str]) -> None:
    """Make the graph's own inputs from ours."""
    x = nodes.node("Transpose", INPUT_NAME, perm=[0, 2, 3, 1]) if inputs.channels_last else INPUT_NAME
    if inputs.batch > 1:
        x = nodes.node("Concat", *[x] * inputs.batch, axis=0)
    if inputs.image.dtype == "uint8":
        x = nodes.node("Cast", x, to=TensorProto.UINT8)
    nodes.node("Identity", x, name=names.get(inputs.image.name, inputs.image.name))
    for name, values in inputs.other_values(size).items():
        nodes.constant(values, values.dtype.type, name)


class _Decoding(OnnxNodes):
    """Says in operators what `TableLayout` does in NumPy."""

    def __init__(self, opset: int, batch: int, names: Mapping[str, str]) -> None:
        super().__init__(f"{_PREFIX}after_", opset)
        self._batch = batch
        self._names = names

    def _columns(self, columns: Columns) -> str:
        x = self._names.get(columns.output, columns.output)
        x = self.node("Cast", self.part(x, 0, 0, 1) if self._batch > 1 else x, to=TensorProto.FLOAT)
        x = self.node(
            "Reshape", x, self.integers(1, *((columns.width, -1) if columns.transposed else (-1, columns.width)))
        )
        x = self.part(x, 1 if columns.transposed else 2, columns.start, columns.stop)
        return self.node("Transpose", x, perm=[0, 2, 1]) if columns.transposed else x

    def boxes(self, mapping: BoxColumns) -> str:
        return self.node("MatMul", self._columns(mapping.columns), self.constant(mapping.to_corners))

    def scores(self, mapping: ScoreColumns, classes: int) -> str:
        x = self._columns(mapping.columns)
        if mapping.form is not ScoreForm.CHANCES:
            x = self.node("Sigmoid", x) if mapping.form is ScoreForm.SIGMOID else self.node("Softmax", x, axis=2)
        if mapping.background is not None:
            x = self.part(x, 2, mapping.wanted.start, mapping.wanted.stop)
        if mapping.objectness:
            x = self.node("Mul", x, self.scores(ScoreColumns(mapping.objectness, mapping.form), 1))
        if mapping.class_ids:
            is_class = self.node("Equal", self._columns(mapping.class_ids), self.constant(np.arange(classes)))
            x = self.node("Mul", x, self.node("Cast", is_class, to=TensorProto.FLOAT))
        return x


def wrapped(source: SourceModel, layout: TableLayout, rows: int | None) -> onnx.ModelProto:
    """Return the graph from one normalised image to `TableLayout.decoded`. It has so many `rows`, or any number."""
    model = _tidied(source.graph)
    graph = model.graph
    names = {name: f"{_PREFIX}source_{name}" for name in (INPUT_NAME, *_OUTPUTS)}
    rename_values(graph, names)
    before = OnnxNodes(f"{_PREFIX}before_")
    _feed(before, source.inputs, source.size, names)
    after = _Decoding(model.opset_import[0].version, source.inputs.batch, names)
    decoded = after.boxes(layout.box_columns), after.scores(layout.score_columns, layout.classes)
    del graph.input[:], graph.output[:]
    graph.input.append(declare(INPUT_NAME, [1, source.inputs.planes, *source.size[::-1]]))
    for name, value, width in zip(_OUTPUTS, decoded, (4, layout.classes), strict=True):
        graph.output.append(declare(after.node("Identity", value, name=name), [1, rows or "rows", width]))
    set_nodes(graph, [*before.nodes, *graph.node, *after.nodes])
    graph.initializer.extend([*before.constants, *after.constants])
    drop_unused(graph)
    return model


def with_score_columns(graph: bytes, class_ids: Sequence[int]) -> bytes:
    """Return a wrapped graph that puts out the scores of these classes only. What it computes stays the same."""
    model = onnx.load_from_string(graph)
    scores = model.graph.output[1]
    # A bundle's classes may be narrowed again, so the names must differ each time.
    prefix = f"{_PREFIX}classes_{len(model.graph.node)}_"
    rename_values(model.graph, {scores.name: f"{prefix}all"})
    nodes = OnnxNodes(prefix, model.opset_import[0].version)
    scores.name = nodes.node("Gather", f"{prefix}all", nodes.integers(*class_ids), name=_OUTPUTS[1], axis=2)
    nodes.nodes[-1].name = prefix
    scores.type.tensor_type.shape.dim[2].dim_value = len(class_ids)
    model.graph.node.extend(nodes.nodes)
    model.graph.initializer.extend(nodes.constants)
    return model.SerializeToString()

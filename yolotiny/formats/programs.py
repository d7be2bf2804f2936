"""Paddle's two graph formats, the protobuf ProgramDesc and the PIR JSON, read into one form."""

import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from yolotiny.arrays import Shape
from yolotiny.errors import YolotinyError
from yolotiny.formats.protobuf import CutShortError, parse

MAX_OPERATORS = 50_000
DTYPES = {
    0: "bool",
    1: "int16",
    2: "int32",
    3: "int64",
    4: "float16",
    5: "float32",
    6: "float64",
    19: "uint64",
    20: "uint8",
    21: "int8",
    22: "bfloat16",
    23: "complex64",
    24: "complex128",
    36: "uint16",
    37: "uint32",
    38: "uint64",
}
_DENSE_TENSOR = 7
# The field that holds an attribute's value, by the attribute's kind.
_ATTRIBUTE_FIELDS = {
    0: "i",
    1: "f",
    2: "s",
    3: "ints",
    4: "floats",
    6: "b",
    9: "l",
    11: "longs",
    12: "doubles",
    15: "double",
}
_RESULT_SLOTS = ("Out", "Output", "Y")
# An operator's role: forward, or forward and part of the loss. The others belong to training.
_FORWARD_ROLES = (0, 256)

_PIR_DTYPES = {
    **{f"t_f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"t_i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    "t_bf16": "bfloat16",
    "t_ui8": "uint8",
    "t_bool": "bool",
}
# PIR passes inputs by position. These are the slots, or the attributes, that ProgramDesc has for them.
_PIR_SLOTS = {
    "batch_norm": ("X", "Mean", "Variance", "Scale", "Bias"),
    "sync_batch_norm": ("X", "Mean", "Variance", "Scale", "Bias"),
    "affine_channel": ("X", "Scale", "Bias"),
    "bilinear_interp": ("X", "OutSize", "SizeTensor", "Scale"),
    "clip": ("X", "min", "max"),
    "concat": ("X", "axis"),
    "conv2d": ("Input", "Filter"),
    "depthwise_conv2d": ("Input", "Filter"),
    "dropout": ("X", "Seed", "dropout_prob"),
    "matrix_nms": ("BBoxes", "Scores"),
    "mean": ("X", "dim"),
    "multiclass_nms3": ("BBoxes", "Scores", "RoisNum"),
    "nearest_interp": ("X", "OutSize", "SizeTensor", "Scale"),
    "pad": ("X", "pad_value"),
    "pad3d": ("X", "paddings"),
    "pool2d": ("X", "ksize"),
    "reshape": ("X", "shape"),
    "scale": ("X", "scale"),
    "slice": ("Input", "starts", "ends"),
    "split": ("X", "sections", "axis"),
    "split_with_num": ("X", "axis"),
    "squeeze": ("X", "axes"),
    "strided_slice": ("Input", "starts", "ends", "strides"),
    "tile": ("X", "repeat_times"),
    "unsqueeze": ("X", "axes"),
}

# A number, a word, or a list of numbers.
AttributeValue = Any


@dataclass(frozen=True)
class Op:
    """One operator of the forward pass."""

    kind: str
    # Its place among all the program's operators, from 0.
    number: int
    # The variables that it reads, by slot.
    inputs: dict[str, list[str]]
    # The variables that hold its result. Side results, such as a batch's statistics, are left out.
    outputs: list[str]
    attributes: dict[str, AttributeValue]

    @property
    def place(self) -> str:
        return operator_place(self.number, self.kind, self.outputs)


@dataclass
class Graph:
    """A program's forward pass, and the variables that it declares."""

    path: str
    # The file's bytes, so that Paddle can be asked to run the very same graph.
    data: bytes = field(repr=False)
    is_pir: bool
    ops: list[Op] = field(default_factory=list)
    # The type and shape of each stored variable.
    parameters: dict[str, tuple[str, Shape]] = field(default_factory=dict)
    shapes: dict[str, Shape] = field(default_factory=dict)
    dtypes: dict[str, str] = field(default_factory=dict)
    # The state-dict key of each stored variable, where the export recorded it.
    keys: dict[str, str] = field(default_factory=dict)


def dtype_and_shape(description: Any) -> tuple[str, Shape]:
    """Read a TensorDescription message."""
    if not description.HasField("dtype") or description.dtype not in DTYPES:
        raise ValueError("its element type is unknown")
    return DTYPES[description.dtype], tuple(description.dims)


def operator_place(number: int, kind: str, outputs: Sequence[str]) -> str:
    """Say where a user finds an operator in a viewer such as Netron."""
    writes = f", which writes {outputs[0]}" if outputs else ""
    return f"operator {number} ({kind}{writes})"


def require_few_operators(count: int, path: str) -> None:
    if count > MAX_OPERATORS:
        raise YolotinyError(f"{path} has {count:,} operators; the limit is {MAX_OPERATORS:,}. Give a smaller model.")


def _attribute(message: Any) -> AttributeValue:
    if message.kind not in _ATTRIBUTE_FIELDS:
        return None
    value = getattr(message, _ATTRIBUTE_FIELDS[message.kind])
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value if isinstance(value, int | float) else list(value)


def _slots(slots: Any) -> dict[str, list[str]]:
    return {slot.name.decode(): [name.decode() for name in slot.variables] for slot in slots if slot.variables}


def read_program(data: bytes, path: str) -> Graph:
    """Read a `__model__` or `.pdmodel` file."""
    graph = Graph(path, data, is_pir=False)
    blocks = parse("Program", data).blocks
    if not blocks or not blocks[0].ops:
        raise ValueError("it holds no operators")
    require_few_operators(len(blocks[0].ops), path)
    for variable in (variable for block in blocks for variable in block.vars):
        if variable.type.kind == _DENSE_TENSOR and variable.type.HasField("dense"):
            name = variable.name.decode()
            dtype, graph.shapes[name] = dtype_and_shape(variable.type.dense.tensor)
            graph.dtypes[name] = dtype
            if variable.persistable:
                graph.parameters[name] = dtype, graph.shapes[name]
    for number, op in enumerate(blocks[0].ops):
        kind = op.type.decode()
        attributes = {entry.name.decode(): _attribute(entry) for entry in op.attrs}
        if attributes.get("op_role", 0) in _FORWARD_ROLES and not kind.endswith("_grad"):
            written = _slots(op.outputs)
            results = [written[slot] for slot in _RESULT_SLOTS if slot in written]
            outputs = results[0] if results else [name for names in written.values() for name in names]
            graph.ops.append(Op(kind, number, _slots(op.inputs), outputs, attributes))
    return graph


def pir_ops(document: Any) -> list[Any]:
    """Return the list of operators in a parsed PIR file."""
    return document["program"]["regions"][0]["blocks"][0]["ops"]


def _pir_value(attribute: Any) -> AttributeValue:
    value = attribute.get("D") if isinstance(attribute, dict) else attribute
    return [_pir_value(item) for item in value] if isinstance(value, list) else value


class _PirReader:
    """Reads PIR's numbered values as ProgramDesc's named variables, and its constants as attributes."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        # The variables that each value stands for: several for a list.
        self.names: dict[int, list[str]] = {}
        self.constants: dict[int, AttributeValue] = {}

    def parameter(self, op: Any) -> None:
        name = str(op["A"][3])
        dtype, shape, *_ = op["O"]["TT"]["D"]
        self.graph.parameters[name] = _PIR_DTYPES[dtype["#"].partition(".")[2]], tuple(map(int, shape))
        self.names[op["O"]["%"]] = [name]

    def _variables(self, output: Any) -> list[str]:
        name = f"%{output['%']}"
        declared = output.get("TT", {})
        if declared.get("#") == "0.t_vec":
            return [f"{name}.{place}" for place in range(len(declared["D"]))]
        if declared.get("#") == "0.t_dtensor":
            self.graph.shapes[name] = tuple(map(int, declared["D"][1]))
            self.graph.dtypes[name] = _PIR_DTYPES.get(declared["D"][0]["#"].partition(".")[2], "")
        return [name]

    def operator(self, op: Any, number: int) -> None:
        # Value 0 stands for an input that was left out. One that is not known yet is read before it is written.
        reads = [value["%"] for value in op.get("I", ())]
        read = [self.names.get(value, [f"%{value}"] if value else []) for value in reads]
        writes = [value["%"] for value in op.get("O", ())]
        if op["#"] == "0.combine":
            self.names[writes[0]] = [name for names in read for name in names]
            return
        if op["#"] == "0.split":
            self.names |= {value: [name] for value, name in zip(writes, read[0], strict=True)}
            return
        self.names |= {output["%"]: self._variables(output) for output in op.get("O", ())}
        kind = op["#"].partition(".")[2].rstrip("_")
        attributes = {entry["N"]: _pir_value(entry["AT"]) for entry in op.get("A", ())}
        if kind in ("full", "full_int_array"):
            self.constants[writes[0]] = attributes["value"]
        inputs = {}
        slots = itertools.chain(_PIR_SLOTS.get(kind, ("X", "Y")), (f"input {place}" for place in itertools.count()))
        for slot, value, names in zip(slots, reads, read, strict=False):
            if value in self.constants and slot not in ("X", "Y", "Input"):
                attributes[slot] = self.constants[value]
            elif names:
                inputs[slot] = names
        if not kind.endswith("_grad"):
            results = writes if kind == "yolo_box" else writes[:1]
            outputs = [name for value in results for name in self.names[value]]
            self.graph.ops.append(Op(kind, number, inputs, outputs, attributes))


def read_pir(data: bytes, path: str) -> Graph:
    """Read a `.json` program of Paddle 3."""
    try:
        document = json.loads(data)
    except json.JSONDecodeError as error:
        if error.pos >= len(error.doc) - 64 and error.doc.count("{") > error.doc.count("}"):
            raise CutShortError("its JSON ends too early") from error
        raise
    if document["base_code"]["magic"] != "pir":
        raise ValueError("it is not a PIR program")
    require_few_operators(len(pir_ops(document)), path)
    reader = _PirReader(Graph(path, data, is_pir=True))
    for number, op in enumerate(pir_ops(document)):
        if op["#"] == "p":
            reader.parameter(op)
        else:
            reader.operator(op, number)
    return reader.graph

"""Paddle's two graph formats, the protobuf ProgramDesc and the PIR JSON, read into one form."""

import json
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from yolotiny.formats.protobuf import Message, integers, parse, text
from yolotiny.model.layers import Shape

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
_PIR_DTYPES = {
    **{f"t_f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"t_i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    "t_bf16": "bfloat16",
    "t_ui8": "uint8",
    "t_bool": "bool",
}
# PIR passes inputs by position. These are the slots, or the attributes, that ProgramDesc has for them.
_PIR_SLOTS = {
    "conv2d": ("Input", "Filter"),
    "depthwise_conv2d": ("Input", "Filter"),
    "batch_norm": ("X", "Mean", "Variance", "Scale", "Bias"),
    "pool2d": ("X", "ksize"),
    "concat": ("X", "axis"),
    "scale": ("X", "scale"),
    "slice": ("Input", "starts", "ends"),
    "nearest_interp": ("X", "OutSize", "SizeTensor", "Scale"),
}


@dataclass(frozen=True)
class Op:
    kind: str
    inputs: dict[str, list[str]]
    output: str | None
    attributes: dict[str, Any]


@dataclass
class Graph:
    path: str
    ops: list[Op] = field(default_factory=list)
    # The type and shape of each stored variable.
    parameters: dict[str, tuple[str, Shape]] = field(default_factory=dict)
    shapes: dict[str, Shape] = field(default_factory=dict)


def tensor_description(data: memoryview) -> tuple[str, Shape]:
    message = parse(data)
    if len(message[1]) != 1 or not isinstance(message[1][0], int) or message[1][0] not in DTYPES:
        raise ValueError("its element type is unknown")
    return DTYPES[message[1][0]], tuple(integers(message[2]))


def _attribute(message: Message) -> Any:
    kind = message[2][0]
    if kind in (1, 4, 12, 15):
        dtype, number = {1: ("<f4", 4), 4: ("<f4", 7), 12: ("<f8", 16), 15: ("<f8", 19)}[kind]
        values = np.frombuffer(b"".join(message[number]), dtype).tolist()
        return values[0] if kind in (1, 15) and values else values
    if kind == 2:
        return text(message[5][0])
    if kind in (3, 11):
        return integers(message[6] + message[15])
    return next(iter(integers(message[3] + message[10] + message[13])), None)


def _slots(entries: list[memoryview]) -> dict[str, list[str]]:
    return {text(slot[1][0]): [text(name) for name in slot[2]] for slot in map(parse, entries) if slot[2]}


def read_program(data: bytes, path: str) -> Graph:
    graph = Graph(path)
    for number, block in enumerate(map(parse, parse(data)[1])):
        for variable in map(parse, block[3]):
            name = text(variable[1][0])
            kind = parse(variable[2][0])
            if kind[1] == [_DENSE_TENSOR] and kind[3]:
                dtype, graph.shapes[name] = tensor_description(parse(kind[3][0])[1][0])
                if variable[3] == [1]:
                    graph.parameters[name] = dtype, graph.shapes[name]
        for op in map(parse, block[4] if number == 0 else ()):
            outputs = _slots(op[2])
            output = next((outputs[slot][0] for slot in ("Out", "Output", "Y") if slot in outputs), None)
            attributes = {text(entry[1][0]): _attribute(entry) for entry in map(parse, op[4])}
            graph.ops.append(Op(text(op[3][0]), _slots(op[1]), output, attributes))
    if not graph.ops:
        raise ValueError("it holds no operators")
    return graph


def _pir_value(attribute: Any) -> Any:
    value = attribute.get("D") if isinstance(attribute, dict) else attribute
    return [_pir_value(item) for item in value] if isinstance(value, list) else value


def read_pir(data: bytes, path: str) -> Graph:
    document = json.loads(data)
    graph = Graph(path)
    if document["base_code"]["magic"] != "pir":
        raise ValueError("it is not a PIR program")
    names: dict[int, list[str]] = {}
    constants: dict[int, Any] = {}
    for op in document["program"]["regions"][0]["blocks"][0]["ops"]:
        if op["#"] == "p":
            name = str(op["A"][3])
            (dtype, shape, *_) = op["O"]["TT"]["D"]
            graph.parameters[name] = _PIR_DTYPES[dtype["#"].partition(".")[2]], tuple(map(int, shape))
            names[op["O"]["%"]] = [name]
            continue
        kind = op["#"].partition(".")[2].rstrip("_")
        attributes = {entry["N"]: _pir_value(entry["AT"]) for entry in op.get("A", ())}
        reads = [value["%"] for value in op.get("I", ())]
        writes = [value["%"] for value in op.get("O", ())]
        names.update({value: [f"%{value}"] for value in writes})
        if kind in ("full", "full_int_array"):
            constants[writes[0]] = attributes["value"]
        elif kind == "combine":
            names[writes[0]] = [name for value in reads for name in names[value]]
        elif kind == "data":
            graph.shapes[f"%{writes[0]}"] = tuple(map(int, attributes["shape"]))
        else:
            slots = dict(zip(_PIR_SLOTS.get(kind, ("X", "Y")), reads, strict=False))
            attributes |= {slot: constants[value] for slot, value in slots.items() if value in constants}
            inputs = {slot: names[value] for slot, value in slots.items() if value in names and value not in constants}
            graph.ops.append(Op(kind, inputs, f"%{writes[0]}" if writes else None, attributes))
    return graph

"""Cut a Paddle graph, in either format, to the part between some variables and some others."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from yolotiny.formats.programs import Graph, pir_ops
from yolotiny.importing.paddle.tracing import Variable
from yolotiny.runtimes.paddle_inference import parse_program

_FEED_KIND = 9
_FETCH_KIND = 10
_INT = 0
_BOOLEAN = 6


@dataclass(frozen=True)
class Subgraph:
    """What to keep of a graph."""

    wanted: Sequence[Variable]
    # Variables that are fed from outside and not computed, with the name under which each is fed.
    replaced: Mapping[Variable, str]
    # New values for attributes of these names.
    thresholds: Mapping[str, float]


def _names(slots: Any) -> set[str]:
    return {name for slot in slots for name in slot.arguments}


def _copy_op(block: Any, kind: str, source: str, target: str, column: int | None = None) -> Any:
    op = type(block).FromString(b"").ops.add(type=kind)
    op.inputs.add(parameter="X", arguments=[source])
    op.outputs.add(parameter="Out", arguments=[target])
    if column is not None:
        op.attrs.add(name="col", type=_INT, i=column)
    return op


def _declare_like(block: Any, name: str, other: str) -> None:
    declared = next(variable for variable in block.vars if variable.name == other)
    block.vars.add(name=name).type.CopyFrom(declared.type)


def _set_for_inference(op: Any) -> None:
    """A training program's batch norms and dropouts would otherwise act as in training."""
    if op.type == "sync_batch_norm":
        op.type = "batch_norm"
    if op.type in ("batch_norm", "dropout"):
        wanted = {"is_test": True, "trainable_statistics": False}
        for attribute in [attribute for attribute in op.attrs if attribute.name in wanted]:
            op.attrs.remove(attribute)
        for name, value in wanted.items():
            op.attrs.add(name=name, type=_BOOLEAN, b=value)


def _under_todays_name(block: Any, op: Any) -> None:
    """Respell the operators of Paddle 1.x that later versions have dropped, or given another meaning."""
    attributes = {attribute.name: attribute for attribute in op.attrs}
    if op.type == "expand" and "expand_times" in attributes:
        op.type = "tile"
        attributes["expand_times"].name = "repeat_times"
    if op.type == "pad2d":
        op.type = "pad"
        attributes["paddings"].ints[:] = [0, 0, 0, 0, *attributes["paddings"].ints]
    if op.type in ("multiclass_nms", "multiclass_nms2"):
        op.type = "multiclass_nms3"
        result = op.outputs[0].arguments[0]
        for slot in sorted({"Index", "NmsRoisNum"} - {slot.parameter for slot in op.outputs}):
            _declare_like(block, f"{result}.{slot}", result)
            op.outputs.add(parameter=slot, arguments=[f"{result}.{slot}"])


def _cut_program(data: bytes, cut: Subgraph, parameter: str) -> tuple[bytes, list[str]]:
    program = parse_program(data)
    del program.blocks[1:]
    block = program.blocks[0]
    # Each wanted variable is copied as soon as it is written, since a later operator may write it again.
    copies = {variable: f"yolotiny.output{place}" for place, variable in enumerate(cut.wanted)}
    for variable, name in {**cut.replaced, **copies}.items():
        _declare_like(block, name, variable.name)
    needed: set[str] = set()
    kept = []
    for number, op in reversed(list(enumerate(block.ops))):
        for variable, name in copies.items():
            if variable.operator == number:
                kept.append(_copy_op(block, "assign", variable.name, name))
                needed.add(variable.name)
        for variable, name in cut.replaced.items():
            if variable.operator == number:
                op = _copy_op(block, "assign", name, variable.name)
        if op.type != "feed" and needed & _names(op.outputs):
            needed = needed - _names(op.outputs) | _names(op.inputs)
            _set_for_inference(op)
            _under_todays_name(block, op)
            for attribute in op.attrs:
                if attribute.name in cut.thresholds:
                    attribute.f = cut.thresholds[attribute.name]
            kept.append(op)
    used = set().union(*(_names(op.inputs) | _names(op.outputs) for op in kept)) | {parameter}
    variables = [variable for variable in block.vars if variable.name in used]
    parameters = [variable.name for variable in variables if variable.persistable]
    feeds = [
        _copy_op(block, "feed", "feed", name, column) for column, name in enumerate(sorted(needed - {*parameters}))
    ]
    fetches = [_copy_op(block, "fetch", name, "fetch", column) for column, name in enumerate(copies.values())]
    del block.ops[:], block.vars[:]
    block.vars.extend(variables)
    for name, kind in (("feed", _FEED_KIND), ("fetch", _FETCH_KIND)):
        block.vars.add(name=name, persistable=True).type.type = kind
    block.ops.extend([*feeds, *reversed(kept), *fetches])
    return program.SerializeToString(), parameters


def _pir_outputs(op: Any) -> list[Any]:
    return [op["O"]] if op["#"] == "p" else op.get("O", [])


def _pir_number(ops: Sequence[Any], variable: Variable) -> int:
    """Return the number of a variable's value. `%7.1` is the second of a list, which a later operator takes apart."""
    number, _, place = variable.name.removeprefix("%").partition(".")
    if not place:
        return int(number)
    return next(op["O"][int(place)]["%"] for op in ops if op["#"] == "0.split" and op["I"][0]["%"] == int(number))


def _pir_fetch(output: Any, column: int, number: int) -> Any:
    attributes = [
        {"AT": {"#": "0.a_str", "D": f"output{column}"}, "N": "name"},
        {"AT": {"#": "0.a_i32", "D": column}, "N": "col"},
    ]
    return {"#": "1.fetch", "A": attributes, "I": [{"%": output["%"]}], "O": [{**output, "%": number}], "OA": []}


def _pir_input(template: Any, output: Any, name: str) -> Any:
    """Make an input that writes `output`, from the graph's input for its image."""
    op = json.loads(json.dumps({**template, "O": [output]}))
    for attribute in op["A"]:
        if attribute["N"] in ("name", "shape"):
            attribute["AT"]["D"] = name if attribute["N"] == "name" else output["TT"]["D"][1]
    return op


def _cut_pir(data: bytes, cut: Subgraph, parameter: str) -> tuple[bytes, list[str]]:
    document = json.loads(data)
    ops = pir_ops(document)
    outputs = {output["%"]: output for op in ops for output in _pir_outputs(op)}
    wanted = [_pir_number(ops, variable) for variable in cut.wanted]
    replaced = {_pir_number(ops, variable): name for variable, name in cut.replaced.items()}
    needed = {*wanted, *(op["O"]["%"] for op in ops if op["#"] == "p" and op["A"][3] == parameter)}
    kept = []
    for op in reversed(ops):
        if any(output["%"] in needed and output["%"] not in replaced for output in _pir_outputs(op)):
            needed |= {value["%"] for value in op.get("I", ())}
            for attribute in op.get("A", ()) if op["#"] != "p" else ():
                if attribute["N"] in cut.thresholds:
                    attribute["AT"]["D"] = cut.thresholds[attribute["N"]]
            kept.append(op)
    image = next(op for op in ops if op["#"] == "1.data" and len(op["O"][0]["TT"]["D"][1]) == 4)
    feeds = [_pir_input(image, outputs[number], name) for number, name in replaced.items()]
    fetches = [_pir_fetch(outputs[value], column, max(outputs) + 1 + column) for column, value in enumerate(wanted)]
    ops[:] = [*feeds, *reversed(kept), *fetches]
    return json.dumps(document).encode(), [op["A"][3] for op in kept if op["#"] == "p"]


def cut_graph(graph: Graph, cut: Subgraph, parameter: str) -> tuple[bytes, list[str]]:
    """Return the graph's file with `cut.wanted` as its outputs, and the names of the parameters that it still has.

    Paddle cannot load a model without parameters, so `parameter` stays in any case.
    """
    return (_cut_pir if graph.is_pir else _cut_program)(graph.data, cut, parameter)

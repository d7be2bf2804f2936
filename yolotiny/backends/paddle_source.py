"""Run a user's own graph in Paddle, cut at its raw heads. Paddle may abort on it, so this is for a child process."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from yolotiny.backends.backend import Heads
from yolotiny.backends.paddle_backend import let_crashes_end_the_process, open_predictor, run_predictor
from yolotiny.exporting.paddle_writer import parse_program
from yolotiny.formats.programs import Graph, pir_ops
from yolotiny.formats.records import write_record

_FEED_KIND = 9
_FETCH_KIND = 10
_INT = 0
_BOOLEAN = 6


def _names(slots: Any) -> set[str]:
    return {name for slot in slots for name in slot.arguments}


def _add_holder_op(block: Any, kind: str, source: str, target: str, column: int) -> None:
    op = block.ops.add(type=kind)
    op.inputs.add(parameter="X", arguments=[source])
    op.outputs.add(parameter="Out", arguments=[target])
    op.attrs.add(name="col", type=_INT, i=column)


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


def _under_todays_name(op: Any) -> None:
    """Respell the operators of Paddle 1.x that later versions have dropped, or given another meaning."""
    attributes = {attribute.name: attribute for attribute in op.attrs}
    if op.type == "expand" and "expand_times" in attributes:
        op.type = "tile"
        attributes["expand_times"].name = "repeat_times"
    if op.type == "pad2d":
        op.type = "pad"
        attributes["paddings"].ints[:] = [0, 0, 0, 0, *attributes["paddings"].ints]


def _cut_program(data: bytes, image: str, heads: Sequence[tuple[str, int]]) -> tuple[bytes, list[str]]:
    program = parse_program(data)
    del program.blocks[1:]
    block = program.blocks[0]
    needed: set[str] = set()
    kept = []
    for number, op in reversed(list(enumerate(block.ops))):
        needed |= {name for name, last in heads if last == number}
        if op.type != "feed" and needed & _names(op.outputs):
            needed |= _names(op.inputs)
            _set_for_inference(op)
            _under_todays_name(op)
            kept.append(op)
    used = needed.union(*(_names(op.outputs) for op in kept))
    variables = [variable for variable in block.vars if variable.name in used]
    del block.ops[:], block.vars[:]
    block.vars.extend(variables)
    for name, kind in (("feed", _FEED_KIND), ("fetch", _FETCH_KIND)):
        block.vars.add(name=name, persistable=True).type.type = kind
    _add_holder_op(block, "feed", "feed", image, 0)
    block.ops.extend(reversed(kept))
    for column, (name, _) in enumerate(heads):
        _add_holder_op(block, "fetch", name, "fetch", column)
    return program.SerializeToString(), [variable.name for variable in variables if variable.persistable]


def _pir_outputs(op: Any) -> list[Any]:
    return [op["O"]] if op["#"] == "p" else op.get("O", [])


def _pir_fetch(output: Any, column: int, number: int) -> Any:
    attributes = [
        {"AT": {"#": "0.a_str", "D": f"head{column}"}, "N": "name"},
        {"AT": {"#": "0.a_i32", "D": column}, "N": "col"},
    ]
    return {"#": "1.fetch", "A": attributes, "I": [{"%": output["%"]}], "O": [{**output, "%": number}], "OA": []}


def _cut_pir(data: bytes, heads: Sequence[tuple[str, int]]) -> tuple[bytes, list[str]]:
    document = json.loads(data)
    ops = pir_ops(document)
    outputs = {output["%"]: output for op in ops for output in _pir_outputs(op)}
    wanted = [int(name.removeprefix("%")) for name, _ in heads]
    needed = set(wanted)
    kept = []
    for op in reversed(ops):
        if any(output["%"] in needed for output in _pir_outputs(op)):
            needed |= {value["%"] for value in op.get("I", ())}
            kept.append(op)
    fetches = [_pir_fetch(outputs[value], column, max(outputs) + 1 + column) for column, value in enumerate(wanted)]
    ops[:] = [*reversed(kept), *fetches]
    return json.dumps(document).encode(), [op["A"][3] for op in kept if op["#"] == "p"]


def run_source(
    graph: Graph, image_name: str, heads: Sequence[tuple[str, int]], values: Mapping[str, np.ndarray], image: np.ndarray
) -> Heads:
    """Return the raw heads for `image`. Each of `heads` is a variable, and the operator that writes it.

    The cut model is written into the current folder.
    """
    let_crashes_end_the_process()
    data, parameters = _cut_pir(graph.data, heads) if graph.is_pir else _cut_program(graph.data, image_name, heads)
    path = Path("cut.json" if graph.is_pir else "cut.pdmodel")
    path.write_bytes(data)
    path.with_suffix(".pdiparams").write_bytes(b"".join(write_record(values[name]) for name in sorted(parameters)))
    return run_predictor(open_predictor(path), image)

"""Frozen models: a graph that names the tensors, and the file or files that hold them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from yolotiny.arrays import Shape
from yolotiny.errors import YolotinyError, gist, some
from yolotiny.files.disk import read_bytes
from yolotiny.formats.checkpoint import COPY_AGAIN, MALFORMED, MAX_CHECKPOINT_BYTES, Checkpoint, Format
from yolotiny.formats.damage import blame_transfer, shift_advice, shift_of, text_mode_problem
from yolotiny.formats.kinds import Kind, kind_of
from yolotiny.formats.programs import Graph, read_pir, read_program
from yolotiny.formats.protobuf import CutShortError
from yolotiny.formats.quantized import dequantize
from yolotiny.formats.records import read_records, record_size
from yolotiny.formats.unpickling import plain_data

_MAX_GRAPH_BYTES = 64 << 20


def _state_dict_keys(info: Path) -> dict[str, str]:
    """Read `.pdiparams.info`. It is optional and only adds names, so one that cannot be read counts as absent."""
    try:
        entries = plain_data(read_bytes(info, _MAX_GRAPH_BYTES), str(info))
        return {name: str(entry["structured_name"]) for name, entry in entries.items() if "structured_name" in entry}
    except (YolotinyError, *MALFORMED):
        return {}


def read_graph(path: Path) -> Graph:
    """Read a graph in either of Paddle's formats."""
    data = read_bytes(path, _MAX_GRAPH_BYTES)
    is_pir = kind_of(path) is Kind.PIR
    try:
        graph = read_pir(data, str(path)) if is_pir else read_program(data, str(path))
    except MALFORMED as error:
        converted = None if is_pir else text_mode_problem(data, str(path))
        cause = "is truncated" if isinstance(error, CutShortError) else "is a damaged graph"
        raise YolotinyError(converted or f"{path} {cause}: {gist(error)}. {COPY_AGAIN}") from error
    graph.keys = _state_dict_keys(path.with_suffix(".pdiparams.info"))
    return graph


def read_record_file(path: Path, name_at: Callable[[list[Shape]], str | None]) -> Checkpoint:
    """Read a file of records.

    If it is cut, `name_at` is given the shapes so far and names the tensor that was to come, or None if none was.
    """
    data = read_bytes(path, MAX_CHECKPOINT_BYTES)
    checkpoint = Checkpoint(str(path), Format.PADDLE_SINGLE_FILE)
    checkpoint.tensors, cut = read_records(data)
    if cut:
        name = name_at([*(tensor.shape for tensor in checkpoint.tensors), cut.shape or ()])
        checkpoint.truncated = name is not None and cut.inside_tensor
        checkpoint.problems.append(cut.explain(str(path), name or "", complete=name is None))
    return blame_transfer(checkpoint, data)


def read_named_records(path: Path, names: Sequence[str]) -> Checkpoint:
    """Read a file of records that should hold these variables, in this order. Any others are named `#` and a place."""
    checkpoint = read_record_file(path, lambda shapes: dict(enumerate(names, 1)).get(len(shapes)))
    checkpoint.tensors = [
        replace(tensor, name=names[place] if place < len(names) else f"#{place}")
        for place, tensor in enumerate(checkpoint.tensors)
    ]
    return checkpoint


def with_graph(checkpoint: Checkpoint, graph: Graph) -> Checkpoint:
    """Join parameters to their graph, and hold them to it."""
    if checkpoint.format is not Format.PDPARAMS:
        checkpoint.format = Format.PADDLE_FROZEN_PIR if graph.is_pir else Format.PADDLE_FROZEN
    checkpoint.graph = graph
    if not checkpoint.problems:
        dequantize(checkpoint, graph)
    checkpoint.problems = checkpoint.problems or _check_against_graph(checkpoint, graph)
    return checkpoint


def read_frozen(graph_file: Path, parameter_file: Path) -> Checkpoint:
    """Read a graph and its combined parameter file, which holds the variables in the string order of their names."""
    graph = read_graph(graph_file)
    return with_graph(read_named_records(parameter_file, sorted(graph.parameters)), graph)


def _check_against_graph(checkpoint: Checkpoint, graph: Graph) -> list[str]:
    """Compare each tensor's type, shape and size with what the graph declares."""
    tensors = {str(tensor.name): tensor for tensor in checkpoint.tensors}
    path = checkpoint.path
    names = [name for name in sorted(graph.parameters) if name in tensors]
    declared = [graph.parameters[name] for name in names]
    found = [(tensors[name].dtype, tensors[name].shape) for name in names]
    wrong = [name for name, one, other in zip(names, declared, found, strict=True) if one != other]
    problems = []
    if wrong:
        # A kernel makes the clearest example.
        name = next((name for name in wrong if len(graph.parameters[name][1]) == 4), wrong[0])
        dtype, shape = graph.parameters[name]
        size = record_size(tuple(map(abs, shape)), dtype)
        direction = shift_of(declared, found)
        problems.append(
            f"{path}: {name} holds {tensors[name].describe()}; its graph {graph.path} needs {dtype} {list(shape)} "
            f"({size:,} bytes). In all, {len(wrong)} of {len(names)} tensors differ from the graph. "
            + (shift_advice(direction) if direction else "These parameters belong to another graph: export both again.")
        )
    if missing := sorted(set(graph.parameters) - set(tensors)):
        problems.append(f"{path} is missing tensors that {graph.path} needs: {some(missing, 1000)}. {COPY_AGAIN}")
    if extra := [name for name in tensors if name.startswith("#")]:
        problems.append(
            f"{path} holds {len(extra)} trailing tensors beyond those that {graph.path} declares. "
            "Export the graph and its parameters again, together."
        )
    return problems

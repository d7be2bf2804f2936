"""Frozen models: a graph that names the tensors, and the file or files that hold them."""

from dataclasses import replace

from yolotiny.errors import YolotinyError, gist, some
from yolotiny.formats.checkpoint import COPY_AGAIN, MALFORMED, Checkpoint
from yolotiny.formats.damage import shift_advice, shift_of, text_mode_problem
from yolotiny.formats.programs import Graph, read_pir, read_program
from yolotiny.formats.records import record_size


def read_graph(data: bytes, path: str, kind: str) -> Graph:
    try:
        return read_pir(data, path) if kind == "pir" else read_program(data, path)
    except MALFORMED as error:
        converted = kind == "program" and text_mode_problem(data, path)
        raise YolotinyError(converted or f"{path} is a damaged graph: {gist(error)}. {COPY_AGAIN}") from error


def name_by_graph(checkpoint: Checkpoint, graph: Graph) -> None:
    """A combined file holds the graph's variables in the plain string order of their names."""
    names = sorted(graph.parameters)
    names += [f"#{place}" for place in range(len(names), len(checkpoint.tensors))]
    checkpoint.tensors = [replace(tensor, name=name) for tensor, name in zip(checkpoint.tensors, names, strict=False)]


def check_against_graph(checkpoint: Checkpoint, graph: Graph) -> list[str]:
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

"""Prove that the network which we read from a graph computes what that graph does in Paddle."""

import math
from pathlib import Path

import numpy as np

from yolotiny.backends.paddle_source import run_source
from yolotiny.bundle.reference import seeded_case
from yolotiny.errors import UnavailableError
from yolotiny.importing.by_graph import match_graph
from yolotiny.importing.loading import Imported
from yolotiny.importing.tracing import Trace
from yolotiny.proving.proofs import prove_outputs
from yolotiny.support.children import ChildFailedError, in_child
from yolotiny.support.extras import require_installed


def _graph_values(imported: Imported, trace: Trace) -> dict[str, np.ndarray]:
    """Return the graph's parameters: its own, or those of the checkpoint that was loaded into its network."""
    binding = imported.binding
    owner = imported.checkpoint if imported.checkpoint.graph else binding.candidate.frozen
    values = {str(tensor.name): tensor.array for tensor in owner.tensors} if owner else {}
    if imported.checkpoint.graph:
        return values
    for ours, theirs in match_graph(binding.network, trace).items():
        for name in theirs:
            shape = trace.graph.parameters[name][1]
            array = binding.arrays[ours]
            if array.size != math.prod(shape):
                raise UnavailableError(f"{trace.graph.path} was made for other widths or another class count")
            # A fully connected layer stores its kernel the other way round.
            values[name] = np.ascontiguousarray(array[:, :, 0, 0].T if len(shape) == 2 else array).reshape(shape)
    return values


def prove_source(imported: Imported, trace: Trace) -> str:
    """Run the user's own graph in Paddle, cut at the heads, and hold our reference to it."""
    require_installed("paddle", "Running the source's own graph")
    graph = trace.graph
    values = _graph_values(imported, trace)
    if any(
        graph.parameters[name][0] != "float32"
        for name in values.keys() & graph.parameters.keys()
        if values[name].ndim == 4
    ):
        raise UnavailableError(f"{graph.path} is not in float32, so Paddle would not give the same figures")
    case = seeded_case(imported.model, trace.stated.size or imported.model.settings.size)
    heads = [(head.variable, head.last_operator) for head in trace.heads]
    try:
        found = in_child(run_source, graph, trace.image, heads, values, case.image)
    except ChildFailedError as error:
        # Each version of Paddle has dropped some operators of the ones before.
        raise UnavailableError(f"this Paddle cannot run {graph.path} ({error})") from error
    detail = prove_outputs(lambda _: found, [case], graph.path, lambda: "It was not read as Paddle runs it.")
    return f"Paddle's run of {Path(graph.path).name} is {detail}"

"""Read the network and its heads from a Paddle graph."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from yolotiny.arrays import tidy
from yolotiny.errors import UnavailableError, some
from yolotiny.formats.checkpoint import MismatchError
from yolotiny.formats.programs import Graph
from yolotiny.importing.nodes import Node, ancestors
from yolotiny.importing.outputs import InputScale
from yolotiny.importing.paddle.paddle_postprocessing import (
    DECODERS,
    Postprocessing,
    Suppression,
    find_postprocessing,
    last_convolutions,
    raw_outputs,
    stated_heads,
    unread_plain_convolutions,
)
from yolotiny.importing.paddle.paddle_runs import SourceGraph
from yolotiny.importing.paddle.tracing import Tracer, Variable, fixed_size
from yolotiny.importing.postprocessing import (
    Hints,
    Recognised,
    by_stride,
    recognise_postprocessing,
)
from yolotiny.importing.traces import SIZE_INPUTS, Trace, assume_raw_heads, no_heads, worded
from yolotiny.spec.partial_settings import PartialSettings

_USUAL_SIZE = (416, 416)


@dataclass(frozen=True)
class PaddleTrace(Trace):
    """A Paddle graph's network, with what it takes to run the graph itself."""

    source: SourceGraph
    postprocessing: Postprocessing
    # The variable that holds each source of each head.
    variables: Mapping[Node, Variable] = field(repr=False)

    @property
    def graph(self) -> Graph:
        return self.source.graph

    @property
    def from_paddledetection(self) -> bool:
        return any(name in SIZE_INPUTS for name in self.source.inputs.values())


def _stated(graph: Graph, image: str, found: Recognised, suppression: Suppression | None) -> PartialSettings:
    """Read the size, and the thresholds and rules of the operators that decode and suppress."""
    attributes = [op.attributes for op in graph.ops if op.kind == "yolo_box" or "nms" in op.kind]

    def numbers(*names: str) -> list[float]:
        found = (entry.get(name) for entry in attributes for name in names)
        return [tidy(value) for value in found if isinstance(value, int | float) and value > 0]

    most = max(numbers("keep_top_k"), default=None)
    background = suppression.op.attributes.get("background_label", -1) if suppression else -1
    return PartialSettings(
        size=fixed_size(graph, image),
        score=max(numbers("conf_thresh", "score_threshold", "post_threshold"), default=None),
        nms=max(numbers("nms_threshold"), default=None),
        max_boxes=None if most is None else int(most),
        clip_before_nms=found.clips or None,
        background=background if 0 <= background < found.heads[0].layer.classes else None,
        matrix_sigma=suppression.matrix_sigma if suppression else None,
    )


def _source_graph(tracer: Tracer, values: Mapping[str, np.ndarray], heads: Sequence[Node]) -> SourceGraph:
    path = tracer.graph.path
    if not heads:
        raise no_heads(path)
    images = [tracer.images[node] for node in ancestors(heads) if node.layer is None]
    if len(images) != 1:
        raise MismatchError(f"{path} reads several images, {some(images)}. Give a model that reads one.", 500)
    return SourceGraph(tracer.graph, values, images[0], tracer.inputs)


def _probed(
    tracer: Tracer,
    source: SourceGraph,
    postprocessing: Postprocessing,
    sources: Sequence[Node],
    size: tuple[int, int],
    hints: Hints,
) -> Recognised:
    def run(probes: Mapping[Node, np.ndarray]) -> dict[str, np.ndarray]:
        given = {tracer.holders[node]: values for node, values in probes.items()}
        try:
            results = source.run_on_probes(given, postprocessing.outputs, size)
        except UnavailableError as error:
            raise UnavailableError(
                f"{source.graph.path} decodes its boxes in plain operators, and only running them shows how. {error}"
            ) from error
        return {variable.name: np.stack(results[variable]) for variable in postprocessing.outputs}

    return recognise_postprocessing(sources, run, InputScale(size), hints)


def _read(graph: Graph, values: Mapping[str, np.ndarray], hints: Hints) -> PaddleTrace:
    tracer = Tracer(graph, values)
    tracer.run(graph.ops)
    found = stated_heads(tracer)
    if found:
        sources = [head.sources[0] for head in found.heads]
        postprocessing = find_postprocessing(tracer, sources)
    else:
        postprocessing = find_postprocessing(tracer)
        sources = last_convolutions(tracer, postprocessing) if tracer.fetched else unread_plain_convolutions(tracer)
    source = _source_graph(tracer, values, sources)
    size = fixed_size(graph, source.image)
    if found is None:
        if raw := raw_outputs(tracer, postprocessing, sources) if tracer.fetched else sources:
            found = assume_raw_heads(graph.path, raw, lambda node: tracer.holders[node].name, hints)
            postprocessing = Postprocessing()
        else:
            size = size or hints.size or _USUAL_SIZE
            found = _probed(tracer, source, postprocessing, sources, size, hints)
    variables = {node: tracer.holders[node] for head in found.heads for node in head.sources}
    stated = _stated(graph, source.image, found, postprocessing.suppression)
    return PaddleTrace(graph.path, found.heads, found.decodes, stated, size, source, postprocessing, variables)


def trace_graph(graph: Graph, values: Mapping[str, np.ndarray], hints: Hints) -> PaddleTrace:
    """Find the network and the heads in a graph, or raise MismatchError with what stands in the way.

    `values` holds its parameters. Post-processing in plain operators is run in Paddle, which needs those that it reads.
    """
    with worded(graph.path):
        return _read(graph, values, hints)


def own_heads(graph: Graph, planes: int, *, end_to_end: bool) -> list[Node]:
    """Return the raw heads, coarsest first, of a graph that we wrote."""
    with worded(graph.path):
        tracer = Tracer(graph, {})
        if not end_to_end:
            tracer.run(graph.ops)
            return list(map(tracer.layer, tracer.fetched))
        # It normalises plane by plane, and joins them.
        start = next(place for place, op in enumerate(graph.ops) if op.kind == "concat")
        tracer.take_as_image(graph.ops[start].outputs[0], planes)
        tracer.run(graph.ops[start + 1 :])
        # Decoding starts by turning each head channels-last. Up to format 2, it was `yolo_box`.
        read = (
            tracer.operands[step.first] for step in tracer.steps.values() if step.op.kind in ("transpose2", *DECODERS)
        )
        heads = [operand for operand in read if isinstance(operand, Node)]
        if len(heads) < sum(op.kind in DECODERS for op in graph.ops):
            # A head with squared sizes was rewritten on its way there.
            heads = [node for level in by_stride(unread_plain_convolutions(tracer)) for node in level]
        return heads

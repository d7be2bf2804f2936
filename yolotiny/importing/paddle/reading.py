"""Read the network and its heads from a Paddle graph."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from yolotiny.errors import UnavailableError, gist, some
from yolotiny.formats.checkpoint import COPY_AGAIN, MisfitError
from yolotiny.formats.programs import Graph
from yolotiny.importing.endings import (
    Hints,
    Recognised,
    TracedHead,
    UnknownEndingError,
    assume_heads,
    by_stride,
    recognise_ending,
)
from yolotiny.importing.nodes import Node, ancestors
from yolotiny.importing.paddle.ending import (
    DECODERS,
    Ending,
    find_ending,
    last_convolutions,
    raw_outputs,
    stated_heads,
    unread_plain_convolutions,
)
from yolotiny.importing.paddle.running import SourceGraph
from yolotiny.importing.paddle.tracing import NOT_UNDERSTOOD, Tracer, Variable, fixed_size
from yolotiny.model.activations import tidy
from yolotiny.model.layers import Conv, Route
from yolotiny.model.partial_settings import PartialSettings

# Only PaddleDetection's and PaddleX's exports take one of these beside the image.
_SIZE_INPUTS = ("im_shape", "im_size", "scale_factor")
_USUAL_SIZE = (416, 416)


@dataclass(frozen=True)
class Trace:
    """A graph, as far as it is a network with heads."""

    source: SourceGraph
    # Coarsest first.
    heads: tuple[TracedHead, ...]
    # Whether the graph says how boxes are made. If not, the formula and any anchors are only assumed.
    decodes: bool
    ending: Ending
    # The variable that holds each source of each head.
    variables: Mapping[Node, Variable] = field(repr=False)
    # The input size and the thresholds, where the graph fixes them.
    stated: PartialSettings
    # A size at which the graph is known to run, if it may not run at all others.
    size: tuple[int, int] | None

    @property
    def graph(self) -> Graph:
        return self.source.graph

    @property
    def nodes(self) -> list[Node]:
        """The raw output of each head."""
        return [head.node for head in self.heads]

    @property
    def from_paddledetection(self) -> bool:
        return any(name in _SIZE_INPUTS for name in self.source.inputs.values())


@contextmanager
def _worded(graph: Graph) -> Iterator[None]:
    try:
        yield
    except UnknownEndingError as error:
        raise MisfitError(
            f"{graph.path} ends in a decoding that no kind of head reproduces: {error}. Export the model without its "
            "post-processing, and choose the decoding with --formula; the manual's page on formats lists those.",
            400,
        ) from error
    except NOT_UNDERSTOOD as error:
        raise MisfitError(
            f"{graph.path} has an operator that cannot be understood ({gist(error)}). {COPY_AGAIN}"
        ) from error


def _stated(graph: Graph, image: str, clips: bool) -> PartialSettings:
    """Read the size, and the thresholds of the operators that decode and suppress."""
    attributes = [op.attributes for op in graph.ops if op.kind == "yolo_box" or "nms" in op.kind]

    def numbers(*names: str) -> list[float]:
        found = (entry.get(name) for entry in attributes for name in names)
        return [tidy(value) for value in found if isinstance(value, int | float) and value > 0]

    most = max(numbers("keep_top_k"), default=None)
    return PartialSettings(
        size=fixed_size(graph, image),
        score=max(numbers("conf_thresh", "score_threshold", "post_threshold"), default=None),
        nms=max(numbers("nms_threshold"), default=None),
        max_boxes=None if most is None else int(most),
        clip_before_nms=clips or None,
    )


def _source_graph(tracer: Tracer, values: Mapping[str, np.ndarray], heads: Sequence[Node]) -> SourceGraph:
    path = tracer.graph.path
    if not heads:
        raise MisfitError(
            f"{path} has no detection heads, so it is a backbone only, or a classifier. Give a detector.", 500
        )
    images = [tracer.images[node] for node in ancestors(heads) if node.layer is None]
    if len(images) != 1:
        raise MisfitError(f"{path} reads several pictures, {some(images)}. Give a model that reads one.", 500)
    return SourceGraph(tracer.graph, values, images[0], tracer.inputs)


def _parts(node: Node) -> Sequence[Node]:
    """Return the convolutions that a raw output joins, or else that output itself."""
    joins = isinstance(node.layer, Route) and all(isinstance(part.layer, Conv) for part in node.inputs)
    return node.inputs if joins else [node]


def _assumed(tracer: Tracer, outputs: Sequence[Node], hints: Hints) -> Recognised:
    """Choose heads for raw outputs: one for all that share a stride, or else one for each."""
    together = by_stride([part for node in outputs for part in _parts(node)])
    apart = [[node] for level in by_stride(outputs) for node in level]
    if found := assume_heads(together, hints) or assume_heads(apart, hints):
        return found
    listed = some(f"{tracer.holders[node].name} has {node.width}" for (node,) in apart)
    raise MisfitError(
        f"{tracer.graph.path}: the channels of its outputs fit no usual head ({listed}). If they are YOLO heads, "
        "say with --masks how many anchors each has; otherwise name their kind with --formula.",
        500,
    )


def _probed(
    tracer: Tracer, source: SourceGraph, ending: Ending, sources: Sequence[Node], size: tuple[int, int], hints: Hints
) -> Recognised:
    def run(probes: Mapping[Node, np.ndarray]) -> dict[str, np.ndarray]:
        given = {tracer.holders[node]: values for node, values in probes.items()}
        try:
            results = source.run_on_probes(given, ending.outputs, size)
        except UnavailableError as error:
            raise UnavailableError(
                f"{source.graph.path} decodes its boxes in plain operators, and only running them shows how. {error}"
            ) from error
        return {variable.name: np.stack(results[variable]) for variable in ending.outputs}

    return recognise_ending(sources, run, size, hints)


def _read(graph: Graph, values: Mapping[str, np.ndarray], hints: Hints) -> Trace:
    tracer = Tracer(graph, values)
    tracer.run(graph.ops)
    found = stated_heads(tracer)
    if found:
        sources = [head.sources[0] for head in found.heads]
        ending = find_ending(tracer, sources)
    else:
        ending = find_ending(tracer)
        sources = last_convolutions(tracer, ending) if tracer.fetched else unread_plain_convolutions(tracer)
    source = _source_graph(tracer, values, sources)
    size = fixed_size(graph, source.image)
    if found is None:
        if raw := raw_outputs(tracer, ending, sources) if tracer.fetched else sources:
            found = _assumed(tracer, raw, hints)
            ending = Ending()
        else:
            size = size or hints.size or _USUAL_SIZE
            found = _probed(tracer, source, ending, sources, size, hints)
    variables = {node: tracer.holders[node] for head in found.heads for node in head.sources}
    return Trace(source, found.heads, found.decodes, ending, variables, _stated(graph, source.image, found.clips), size)


def trace_graph(graph: Graph, values: Mapping[str, np.ndarray], hints: Hints) -> Trace:
    """Find the network and the heads in a graph, or raise MisfitError with what stands in the way.

    `values` holds its parameters. An ending in plain operators is run in Paddle, which needs those that it reads.
    """
    with _worded(graph):
        return _read(graph, values, hints)


def own_heads(graph: Graph, planes: int, *, end_to_end: bool) -> list[Node]:
    """Return the raw heads, coarsest first, of a graph that we wrote."""
    with _worded(graph):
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

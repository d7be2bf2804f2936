"""Read the network, its heads and its settings from an ONNX graph."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from yolotiny.errors import UnavailableError
from yolotiny.formats.checkpoint import Checkpoint, Tensor
from yolotiny.formats.onnx.graphs import OnnxGraph
from yolotiny.importing.families import USUAL_SIZE, Family, Marks, family_of, likely_formula, scores_by_objectness
from yolotiny.importing.nodes import Node
from yolotiny.importing.onnx.graph_marks import declared_input
from yolotiny.importing.onnx.inputs import find_inputs
from yolotiny.importing.onnx.metadata import stated_in
from yolotiny.importing.onnx.onnx_postprocessing import (
    Postprocessing,
    find_postprocessing,
    last_convolutions,
    only_moves,
    selection_numbers,
)
from yolotiny.importing.onnx.onnx_runs import SourceModel, stacked
from yolotiny.importing.onnx.refusals import require_readable
from yolotiny.importing.onnx.tracing import Tracer
from yolotiny.importing.outputs import InputScale
from yolotiny.importing.postprocessing import Hints, Recognised, by_stride, recognise_postprocessing
from yolotiny.importing.selections import Selection, recognise_selection
from yolotiny.importing.traces import SIZE_INPUTS, Trace, assume_raw_heads, worded
from yolotiny.spec.layout import Named
from yolotiny.spec.partial_settings import PartialSettings
from yolotiny.spec.spec import NO_NMS


@dataclass(frozen=True)
class OnnxTrace(Trace):
    """An ONNX graph's network, with its family and what it takes to run the graph itself."""

    source: SourceModel
    postprocessing: Postprocessing
    selection: Selection | None
    family: Family
    # The value that holds each source of each head.
    names: Mapping[Node, str] = field(repr=False)
    # The weights, by the names that the nodes use.
    tensors: Mapping[str, Tensor] = field(repr=False)

    def tensors_in(self, checkpoint: Checkpoint) -> Mapping[str, Tensor]:
        return self.tensors

    def warnings(self) -> Iterator[str]:
        if warning := self.family.licence_warning(self.path, self.stated.license):
            yield warning


class _Reader:
    """Follows one graph at one input size."""

    def __init__(self, graph: OnnxGraph, stored: Mapping[str, Tensor], hints: Hints) -> None:
        self.graph = graph
        self.in_metadata = stated_in(graph.summary.metadata, graph.path)
        labels = self.in_metadata.labels
        self.hints = replace(hints, classes=len(labels)) if labels and not hints.classes else hints
        inputs = find_inputs(graph)
        # A graph of free size may still hold the grid of the size that it was exported for.
        size = inputs.size_near(self.in_metadata.size or hints.size or USUAL_SIZE)
        self.source = SourceModel(graph, inputs, size)
        self.frame = InputScale.of_onnx(size)
        self.tracer = Tracer(graph, stored, inputs, size)
        self.tracer.run()
        self.postprocessing = find_postprocessing(self.tracer, inputs.image.name)

    def _run(self, probes: Mapping[Node, np.ndarray], wanted: Sequence[str]) -> list[Named]:
        given = {self.tracer.holders[node]: values for node, values in probes.items()}
        try:
            return self.source.run_on_probes(given, wanted)
        except UnavailableError as error:
            raise UnavailableError(
                f"{self.graph.path} goes on after its raw heads, and only running that shows what it does. {error}"
            ) from error

    def _marks(self, found: Recognised) -> Marks:
        summary = self.graph.summary
        from_paddle = "paddle" in summary.producer.lower() or any(port.name in SIZE_INPUTS for port in summary.inputs)
        has_anchor_axis = any(len(port.shape) == 5 for port in summary.outputs)
        return Marks(found.heads, from_paddle, summary.metadata, self.postprocessing.has_top_k, has_anchor_axis)

    def _with_likely_formula(self, found: Recognised) -> Recognised:
        """Fill in what the graph leaves to its family's own code."""
        if not found.decodes and (name := likely_formula(self._marks(found))):
            found = found.with_fields(found.heads[0].layer.formulas[name])
        if not found.scores and scores_by_objectness(self._marks(found)):
            found = found.with_fields({"objectness_only": True})
        return found

    def _heads(self) -> Recognised:
        tracer = self.tracer
        postprocessing = self.postprocessing
        sources = last_convolutions(tracer, postprocessing)
        is_bare = all(tracer.operands[name] in sources for name in postprocessing.dense)
        # Running it shows the order of a head's sources, but nothing of a lone one that is only moved.
        if only_moves(tracer, postprocessing, sources) and (is_bare or len(by_stride(sources)) == len(sources)):
            return assume_raw_heads(self.graph.path, sources, tracer.holders.__getitem__, self.hints)

        def run(probes: Mapping[Node, np.ndarray]) -> Named:
            return stacked(self._run(probes, postprocessing.per_cell), postprocessing.per_cell)

        return recognise_postprocessing(sources, run, self.frame, self.hints, postprocessing.spare)

    def _selection(self, found: Recognised) -> Selection | None:
        postprocessing = self.postprocessing
        if not postprocessing.selected:
            return None
        numbers = selection_numbers(self.tracer, postprocessing)
        return recognise_selection(
            found, lambda probes: self._run(probes, postprocessing.detections), numbers, self.source.size
        )

    def _stated(self, found: Recognised, selection: Selection | None) -> PartialSettings:
        size = self.source.inputs.fixed_size or (self.in_metadata.size and self.source.size)
        stated = replace(self.in_metadata, **self.graph.plugin_settings, size=size, clip_before_nms=found.clips or None)
        declared = declared_input(self.source.inputs)
        stated = replace(stated, normalize=declared.normalize, channels=declared.channels)
        if selection is None:
            shapes = [port.shape for port in self.graph.summary.outputs]
            is_one_table = len(shapes) == 1 and shapes[0][1:-1] == (4 + found.heads[0].layer.classes,)
            return replace(stated, came_as_ultralytics=(found.decodes and is_one_table) or None)
        rule = selection.rule
        without_nms = NO_NMS if self.postprocessing.has_top_k else None
        return replace(
            stated,
            score=rule.score,
            nms=without_nms if rule.iou is None else rule.iou,
            max_boxes=rule.limit,
            multilabel=rule.multilabel,
            clip_before_nms=rule.clips_first or None,
            agnostic=rule.agnostic or None,
        )

    def read(self) -> OnnxTrace:
        found = self._with_likely_formula(self._heads())
        selection = self._selection(found)
        return OnnxTrace(
            path=self.graph.path,
            heads=found.heads,
            decodes=found.decodes,
            stated=self._stated(found, selection),
            size=self.source.size,
            source=self.source,
            postprocessing=self.postprocessing,
            selection=selection,
            family=family_of(self._marks(found)),
            names={node: self.tracer.holders[node] for head in found.heads for node in head.sources},
            tensors=self.tracer.weights.tensors,
        )


def trace_onnx(graph: OnnxGraph, stored: Mapping[str, Tensor], hints: Hints) -> OnnxTrace:
    """Find the network and the heads in a graph, or raise MismatchError with what stands in the way.

    `stored` holds its tensors as the file does. What does more than move raw heads is run in ONNX Runtime.
    """
    require_readable(graph)
    with worded(graph.path):
        return _Reader(graph, stored, hints).read()

"""Find where a traced ONNX graph's network stops, and what its post-processing puts out."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from yolotiny.arrays import tidy
from yolotiny.formats.onnx.graphs import OnnxGraph, Operator
from yolotiny.importing.nodes import Node, ancestors
from yolotiny.importing.onnx.array_operators import MOVING
from yolotiny.importing.onnx.operands import Constant, single_number
from yolotiny.importing.onnx.tracing import Tracer, is_convolution, is_fully_connected
from yolotiny.importing.operands import Unsupported, not_a_network
from yolotiny.importing.selections import SelectionNumbers
from yolotiny.importing.traces import no_heads, unread_convolutions

_NMS = "NonMaxSuppression"
_COMPARING = ("Greater", "GreaterOrEqual", "Less", "LessOrEqual")
# With these, a selection has begun: what they make no longer holds every score of every cell.
_SELECTING = (_NMS, "TopK", "ArgMax", "NonZero", "Compress")
_PREPARING = ("ReduceMax", *_COMPARING)


@dataclass(frozen=True)
class Postprocessing:
    """What a graph does with its raw heads."""

    # The outputs that hold something for every cell.
    dense: tuple[str, ...]
    # The outputs that hold chosen detections, the operators that choose, and the values that they choose from.
    selected: tuple[str, ...] = ()
    selecting: tuple[Operator, ...] = ()
    offered: tuple[str, ...] = ()

    @property
    def per_cell(self) -> list[str]:
        """The values to hold our heads to."""
        return list(dict.fromkeys((*self.dense, *self.offered)))

    @property
    def detections(self) -> tuple[str, ...]:
        """The outputs that hold its detections. Where only each cell's best class is chosen, the boxes stay dense."""
        drops_rows = any(operator.kind in _SELECTING and operator.kind != "ArgMax" for operator in self.selecting)
        return self.selected if drops_rows else (*self.dense, *self.selected)

    @property
    def spare(self) -> set[str]:
        """Those of them that may hold anything, since no user sees them."""
        return set(self.offered) - set(self.dense)

    @property
    def has_top_k(self) -> bool:
        return any(operator.kind == "TopK" for operator in self.selecting)


def downstream(graph: OnnxGraph, names: Iterable[str], *, through_shapes: bool) -> set[str]:
    """Return these values, and all that depend on them."""
    found = set(names)
    for operator in graph.operators:
        if not found.isdisjoint(operator.reads) and (through_shapes or operator.kind not in ("Shape", "Size")):
            found.update(operator.outputs)
    return found


def find_postprocessing(tracer: Tracer, image: str) -> Postprocessing:
    """Sort the outputs that depend on the image's pixels by whether they pass a selection."""
    graph = tracer.graph
    from_pixels = downstream(graph, [image], through_shapes=False)
    outputs = list(dict.fromkeys(port.name for port in graph.summary.outputs if port.name in from_pixels))
    operators = [
        operator for operator in tracer.postprocessing_of(outputs)[0] if not from_pixels.isdisjoint(operator.reads)
    ]
    if not any(operator.kind in _SELECTING for operator in operators):
        return Postprocessing(tuple(outputs))
    starts = [name for one in operators if one.kind in (*_SELECTING, *_PREPARING) for name in one.outputs]
    chosen = downstream(graph, starts, through_shapes=True)
    selected = [name for name in outputs if name in chosen]
    selecting = [operator for operator in graph.upstream(selected) if not chosen.isdisjoint(operator.outputs)]
    offered = [name for operator in selecting for name in operator.reads if name in from_pixels and name not in chosen]
    dense = [name for name in outputs if name not in chosen]
    return Postprocessing(tuple(dense), tuple(selected), tuple(selecting), tuple(dict.fromkeys(offered)))


def last_convolutions(tracer: Tracer, postprocessing: Postprocessing) -> list[Node]:
    """Return the convolutions that the outputs depend on, and that no other convolution does."""
    graph = tracer.graph
    operators, nodes = tracer.postprocessing_of([*postprocessing.dense, *postprocessing.selected])
    for operator in operators:
        result = tracer.operands[operator.outputs[0]]
        has_weights = is_convolution(graph, operator) or is_fully_connected(graph, operator)
        if isinstance(result, Unsupported) and has_weights:
            raise not_a_network(graph.path, result)
    sources = unread_convolutions(ancestors(nodes))
    if not sources:
        raise no_heads(graph.path)
    return sources


def only_moves(tracer: Tracer, postprocessing: Postprocessing, sources: Sequence[Node]) -> bool:
    """Say whether the outputs are nothing but the raw heads, in whatever shape."""
    operators, nodes = tracer.postprocessing_of([*postprocessing.dense, *postprocessing.selected])
    after = set(ancestors(nodes)) - set(ancestors(sources))
    return all(operator.kind in MOVING for operator in operators) and not any(node.activation for node in after)


def _numbers_in(tracer: Tracer, names: Collection[str]) -> Iterator[float]:
    """Yield those of the values that are a single fixed number."""
    for name in filter(None, names):
        if (number := single_number(tracer.operands[name])) is not None:
            yield number


def selection_numbers(tracer: Tracer, postprocessing: Postprocessing) -> SelectionNumbers:
    """Read the constants of a graph's selection."""
    suppressions = [operator for operator in postprocessing.selecting if operator.kind == _NMS]
    compared = [
        name for operator in postprocessing.selecting if operator.kind in _COMPARING for name in operator.inputs
    ]
    compared += [name for operator in suppressions for name in operator.inputs[4:]]
    ious = {tidy(number) for operator in suppressions for number in _numbers_in(tracer, operator.inputs[3:4])}
    if suppressions and len(ious) != 1:
        raise not_a_network(tracer.graph.path, Unsupported(suppressions[0].place, "the IoU is not one fixed number"))
    limits = [int(number) for operator in suppressions for number in _numbers_in(tracer, operator.inputs[2:3])]
    read = (tracer.operands[name] for operator in postprocessing.selecting for name in operator.reads)
    whole = [one.values.ravel()[:8] for one in read if isinstance(one, Constant) and one.values.dtype.kind in "iu"]
    # Up to opset 9, a top-k holds its count as an attribute.
    counts = [operator.attributes["k"] for operator in postprocessing.selecting if "k" in operator.attributes]
    return SelectionNumbers(
        iou=min(ious, default=None),
        class_limit=min(limits, default=None),
        thresholds=[tidy(number) for number in _numbers_in(tracer, compared)],
        counts=[*counts, *(number for values in whole for number in values.tolist())],
    )

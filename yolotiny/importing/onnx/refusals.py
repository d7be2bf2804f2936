"""Name what an ONNX model is, where it is not a detector of upright boxes."""

import math
from dataclasses import dataclass

import onnx

from yolotiny.formats.checkpoint import MismatchError
from yolotiny.formats.onnx.graphs import OnnxGraph
from yolotiny.importing.onnx.tracing import MAX_COMPUTED_VALUES, is_convolution, is_transformer

OLDEST_OPSET = 9
_WITHOUT = "Export a model without it."
_FILLING = ("ConstantOfShape", "Expand", "Tile")
_LOOPS = ("Loop", "Scan")
# The filters of a last convolution that give a box, in the families that Ultralytics builds on.
_BOX_WIDTHS = (4, 64)


@dataclass(frozen=True)
class _OtherModel:
    """A kind of model that we do not read."""

    title: str
    advice: str = "Export a model that was trained for detection, such as yolo11n.pt."

    def refusal(self, path: str, verb: str, detail: str = "") -> MismatchError:
        lines = [f"{path} {verb} {self.title}. yolotiny reads only detectors of upright boxes. {self.advice}", detail]
        return MismatchError("\n".join(filter(None, lines)), 500)


_SEGMENTATION = _OtherModel("a segmentation model")
_POSE = _OtherModel("a pose model, which finds keypoints")
_ORIENTED = _OtherModel("a model of oriented boxes (OBB)")
_CLASSIFIER = _OtherModel("a classification model, which has no detection heads")
_TASKS = {"segment": _SEGMENTATION, "semantic": _SEGMENTATION, "pose": _POSE, "obb": _ORIENTED, "classify": _CLASSIFIER}


def _task(graph: OnnxGraph) -> str:
    return graph.summary.metadata.get("task", "").strip().lower()


def require_readable(graph: OnnxGraph) -> None:
    """Refuse at once what the file itself says that we cannot read."""
    path = graph.path
    if other := _TASKS.get(_task(graph)):
        raise other.refusal(path, "is")
    if graph.summary.opset < OLDEST_OPSET:
        raise MismatchError(
            f"{path} has opset {graph.summary.opset}. Export it again with opset {OLDEST_OPSET} or later.", 400
        )
    _require_known_operators(graph)


def _require_known_operators(graph: OnnxGraph) -> None:
    """Refuse an operator that is not ONNX's own, or could take all time or memory, if an output depends on it."""
    for operator in graph.upstream(port.name for port in graph.summary.outputs):
        if operator.kind.startswith("com.microsoft"):
            raise MismatchError(
                f"{graph.path} was optimised by ONNX Runtime, and only that knows {operator.place}. Give the original.",
                400,
            )
        if not onnx.defs.has(operator.kind):
            raise MismatchError(f"{graph.path} has {operator.place}: this operator is unknown. {_WITHOUT}", 400)
        if any(kind in _LOOPS for kind in (operator.kind, *operator.inner_kinds)):
            raise MismatchError(f"{graph.path} has {operator.place}: a loop is not supported. {_WITHOUT}", 400)
        shape = graph.constants.get(operator.inputs[-1]) if operator.kind in _FILLING else None
        if shape is not None and math.prod(shape.ravel().tolist()) > MAX_COMPUTED_VALUES:
            raise MismatchError(
                f"{graph.path} has {operator.place}: the limit is {MAX_COMPUTED_VALUES:,} values. {_WITHOUT}", 400
            )


def _last_filters(graph: OnnxGraph) -> list[int]:
    """Return the filters of each convolution that no other depends on, in the file's order."""
    convolutions = [operator for operator in graph.operators if is_convolution(graph, operator)]
    inner = set(graph.upstream(name for operator in convolutions for name in operator.reads))
    kernels = (graph.constants.get(one.reads[1]) for one in convolutions if one not in inner and len(one.reads) > 1)
    return [len(kernel) for kernel in kernels if kernel is not None and kernel.ndim]


def _likely_kind(graph: OnnxGraph) -> _OtherModel | None:
    counts = graph.summary.operators
    shapes = [port.shape for port in graph.summary.outputs]
    filters = _last_filters(graph)
    batch = graph.summary.inputs[0].shape[:1] if graph.summary.inputs else ()
    # It has one row for each image, where a detector without a batch axis has one for each cell.
    is_one_row = (
        len(shapes) == 1 and len(shapes[0]) >= 2 and set(shapes[0][2:]) <= {1} and shapes[0][:1] in (batch, (1,))
    )
    if is_one_row and "NonMaxSuppression" not in counts:
        return _CLASSIFIER
    if "Cos" in counts and "Sin" in counts and not is_transformer(graph):
        return _ORIENTED
    ranks = sorted(map(len, shapes))
    # Beside its rows, an instance segmenter puts out a grid of prototypes. A semantic one puts out just a grid.
    is_fine_grid = ranks == [4] and any(port.shape[2:] == shapes[0][2:] for port in graph.summary.inputs)
    boxes = sum(count in _BOX_WIDTHS for count in filters)
    if ranks == [3, 4] or is_fine_grid or (len(shapes) > 1 and boxes and len(filters) == 3 * boxes + 1):
        return _SEGMENTATION
    has_third_branch = boxes and len(filters) == 3 * boxes and filters[0] in _BOX_WIDTHS and filters[-1] > 1
    return _POSE if has_third_branch else None


def by_likely_kind(graph: OnnxGraph, mismatch: MismatchError) -> MismatchError:
    """Return the refusal of a graph that could not be read, with what it seems to be in front of the cause."""
    other = None if _task(graph) in _TASKS else _likely_kind(graph)
    return other.refusal(graph.path, "looks like", f"In detail: {mismatch}") if other else mismatch

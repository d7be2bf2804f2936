"""Import an ONNX detector that cannot be read as a network: keep its graph, and find out what its outputs hold."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from yolotiny.bundle.names import MANIFEST
from yolotiny.bundle.records import settings_from_plain
from yolotiny.concurrency.children import ChildFailedError
from yolotiny.errors import NoNetworkError, YolotinyError, log, some
from yolotiny.extras import require_installed
from yolotiny.files.disk import packaged
from yolotiny.formats.checkpoint import Checkpoint, MismatchError
from yolotiny.formats.onnx.editing import arrays_of
from yolotiny.formats.onnx.graphs import OnnxGraph
from yolotiny.formats.onnx.thresholds import built_in_score
from yolotiny.images.drawn import drawn_scenes
from yolotiny.images.finding import list_images
from yolotiny.importing.choices import Choices, Chosen
from yolotiny.importing.families import USUAL_SIZE, Family
from yolotiny.importing.layouts.by_moving import FoundColumns, NoLayoutError, find_by_moving
from yolotiny.importing.normalization import load_canvases
from yolotiny.importing.onnx.graph_marks import declared_input, graph_evidence, graph_family
from yolotiny.importing.onnx.inputs import Inputs, find_inputs
from yolotiny.importing.onnx.metadata import stated_in
from yolotiny.importing.onnx.onnx_runs import SourceModel
from yolotiny.importing.onnx.wrapping import wrapped
from yolotiny.importing.values import not_finite
from yolotiny.network.model import GraphModel
from yolotiny.spec.layout import Named
from yolotiny.spec.partial_settings import PartialSettings
from yolotiny.spec.preprocessing import NORMALIZATIONS, Preprocessing, Resize
from yolotiny.spec.spec import NO_NMS, Origin
from yolotiny.spec.tables import TableLayout

_MOST_SCENES = 6
_CHOOSING = ("TopK", "NonMaxSuppression")
_FILTERING = ("NonZero", "Compress")


@dataclass(frozen=True)
class ImportedGraph:
    """A model without a network, and how it was got out of its file."""

    model: GraphModel
    checkpoint: Checkpoint
    # The user's own graph, and what showed its layout. A bundle that is frozen again has neither.
    source: SourceModel | None = None
    evidence: str = ""

    @property
    def kernels(self) -> dict[str, np.ndarray]:
        return _kernels(onnx.load_from_string(self.model.graph), self.model.weights)


def probe_scenes(paths: Sequence[Path], size: tuple[int, int]) -> list[np.ndarray]:
    """Return a few of the user's images, or else the demo's and some drawn ones."""
    given = paths or list_images(packaged("demo"))
    scenes = list(load_canvases(Preprocessing(*size), given, _MOST_SCENES))
    return (scenes + drawn_scenes(*size))[:_MOST_SCENES]


def _own_size(graph: OnnxGraph, inputs: Inputs) -> tuple[int, int] | None:
    """Return the size to which a graph itself resizes its image. Its boxes are then in the pixels of that."""
    for operator in graph.operators:
        sides = graph.constants.get(operator.inputs[-1]) if operator.inputs[:1] == [inputs.image.name] else None
        if operator.kind == "Resize" and len(operator.inputs) == 4 and sides is not None and sides.size == 4:
            height, width = sides[1:3] if inputs.channels_last else sides[2:]
            return int(width), int(height)
    return None


def _counted_classes(source: SourceModel, found: FoundColumns, is_guessing: bool) -> int:
    """Count the classes of a graph whose rows only name theirs, by the scores from which it chooses."""
    earlier = source.graph.upstream(port.name for port in source.graph.summary.outputs)
    # Each is some scores, and the axis of their classes. The shortest axis of a sigmoid is only a guess.
    offered: list[tuple[str, int | None]] = [
        *((one.inputs[1], 1) for one in earlier if one.kind == "NonMaxSuppression"),
        *((one.inputs[0], one.attributes.get("axis", 0)) for one in earlier if one.kind == "ArgMax"),
        *[(one.outputs[0], None) for one in earlier if is_guessing and one.kind in ("Sigmoid", "Softmax")][-1:],
    ]
    blank = np.zeros((1, source.inputs.planes, *source.size[::-1]), np.float32)
    values = source.run_on_images(blank, list(dict(offered)))[0] if offered else {}
    shapes = [(values[name].shape, axis) for name, axis in offered]
    counts = [min(shape[1:]) if axis is None else shape[axis] for shape, axis in shapes if axis or len(shape) == 3]
    # An NMS across classes is given only each box's best score, which looks like one class.
    return next((count for count in counts if count > found.highest_class), 0)


def _with_classes(source: SourceModel, found: FoundColumns, chosen: Chosen) -> int:
    """Return the class count, and make the labels fit it where a list names the background too."""
    labels = chosen.stated.labels
    scores = found.scores
    if scores.classes is None:
        counted = _counted_classes(source, found, is_guessing=not labels)
        if not labels and not counted:
            raise YolotinyError(
                f"{source.graph.path} does not say how many classes it has. Give their names with --labels."
            )
        return max(counted or found.highest_class + 1, len(labels or ()))
    if labels and scores.background is not None and len(labels) == len(scores.columns):
        chosen.stated = replace(chosen.stated, labels=labels[scores.wanted])
    return scores.classes


def _find_columns(
    source: SourceModel, steps: Preprocessing, scenes: Sequence[np.ndarray], labels: int | None
) -> tuple[FoundColumns, set[int]]:
    """Return what the outputs hold, and how many rows they had."""
    runs: list[Named] = []

    def run(canvases: Sequence[np.ndarray]) -> list[Named]:
        names = [port.name for port in source.graph.summary.outputs]
        runs.extend(source.run_on_images(steps.to_input(np.stack(canvases)), names, revealing=True))
        return runs

    found = find_by_moving(run, scenes, source.size, labels)
    if source.inputs.batch > 1 and runs[0][found.boxes.columns.output].shape[0] != 1:
        raise NoLayoutError("they list the boxes of a whole batch together. Export it with a batch of 1")
    return found, {len(found.boxes.of(outputs)) for outputs in runs}


def _float_tensors(model: onnx.ModelProto) -> dict[str, np.ndarray]:
    return {
        name: values for name, values in arrays_of(model.graph).items() if values.dtype == np.float32 and values.size
    }


def _kernels(model: onnx.ModelProto, tensors: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return the weights of a graph's convolutions and products. Other constants may rightly be infinite."""
    weighted = (node for node in model.graph.node if node.op_type in ("Conv", "ConvTranspose", "Gemm", "MatMul"))
    return {name: tensors[name] for node in weighted for name in node.input[1:] if name in tensors}


def _from_files(
    checkpoint: Checkpoint, graph: OnnxGraph, inputs: Inputs, family: Family, own: PartialSettings
) -> Chosen:
    """Offer every source but the user's flags. `own` holds what the graph's operators fix."""
    defaults = replace(family.defaults, size=inputs.size_near(family.defaults.size or USUAL_SIZE))
    if own.size != inputs.fixed_size:
        # It resizes the image itself.
        defaults = replace(defaults, resize=Resize.STRETCH, padding=None)
    chosen = Chosen(defaults)
    chosen.offer(PartialSettings(family=family.name or None), Origin.INFERRED)
    chosen.offer_deploy_configs([checkpoint])
    in_metadata = stated_in(graph.summary.metadata, graph.path)
    for stated in (replace(in_metadata, **graph.plugin_settings), declared_input(inputs), own):
        chosen.offer_graph(stated, graph.path)
    if not family.defaults.size:
        chosen.guesses.add("size")
    return chosen


def _columns_under_some_input(
    source: SourceModel, chosen: Chosen, paths: Sequence[Path]
) -> tuple[FoundColumns, set[int]]:
    """Test the layout. A wrong normalisation may hide it, so with the user's images an assumed one gives way."""
    steps = chosen.preprocessing(source.inputs.planes)
    find = partial(
        _find_columns, source, scenes=probe_scenes(paths, source.size), labels=len(chosen.stated.labels or ()) or None
    )
    try:
        return find(steps)
    except NoLayoutError:
        is_open = paths and chosen.origins["normalize"] is Origin.ASSUMED
        for other in (one for one in NORMALIZATIONS.values() if is_open and one != steps.normalize):
            with suppress(NoLayoutError):
                found = find(replace(steps, normalize=other))
                chosen.offer(PartialSettings(normalize=other), Origin.ASSUMED)
                chosen.guesses.add("normalize")
                return found
        raise


def import_graph(checkpoint: Checkpoint, obstacle: str, choices: Choices, paths: Sequence[Path]) -> ImportedGraph:
    """Import a graph as it is. Its layout is tested on the images at `paths`, or else on our own."""
    graph = checkpoint.onnx
    assert graph is not None
    no_network = f"{graph.path} cannot be read as a network: {obstacle}."
    if problems := not_finite(_kernels(graph.model, _float_tensors(graph.model)), graph.path):
        raise YolotinyError(problems[0])
    require_installed("onnxruntime", f"{no_network} Running it as it is")
    inputs = find_inputs(graph)
    own_size = inputs.fixed_size or _own_size(graph, inputs)
    family = graph_family(graph, inputs)
    kinds = {operator.kind for operator in graph.upstream(port.name for port in graph.summary.outputs)}
    threshold = built_in_score(graph.model)
    nms = NO_NMS if kinds.intersection(_CHOOSING) else None
    own = PartialSettings(size=own_size, score=threshold or None, nms=nms)
    chosen = _from_files(checkpoint, graph, inputs, family, own)
    chosen.offer_choices(choices)
    steps = chosen.preprocessing(inputs.planes)
    size = steps.width, steps.height
    if size != (own_size or inputs.size_near(size)):
        raise NoNetworkError(
            graph.path, obstacle, f"Another --size than {'x'.join(map(str, own_size or inputs.size_near(size)))}"
        )
    if inputs.image.dtype == "uint8" and steps.normalize.name != "none":
        raise YolotinyError(f"{graph.path} takes whole pixel values. Leave out --normalize, --mean and --std.")
    source = SourceModel(graph, replace(inputs, hides_size=size[0] != size[1]), size)
    try:
        chosen.offer_evidence(graph_evidence(source), family)
        found, row_counts = _columns_under_some_input(source, chosen, paths)
        classes = _with_classes(source, found, chosen)
        is_filtered = bool(kinds.intersection(("NonMaxSuppression", *_FILTERING)))
        layout = TableLayout(found.boxes, found.scores, classes, is_filtered or bool(nms), threshold)
        model = wrapped(source, layout, None if is_filtered else max(row_counts))
    except (NoLayoutError, ChildFailedError) as error:
        outputs = some(graph.summary.outputs)
        raise MismatchError(
            f"{no_network}\nNor can its outputs ({outputs}) be read as they are: {error}.", 400
        ) from None
    except MismatchError as error:
        raise MismatchError(f"{no_network}\n{error}", 400) from None
    log.warning(
        "%s Its own graph is kept and run as it is, so nothing independent checks what it computes.", no_network
    )
    if warning := family.licence_warning(graph.path, chosen.stated.license):
        log.warning("%s", warning)
    ours = replace(TableLayout.decoded(classes), selected=layout.selected, built_in_score=threshold)
    spec = chosen.spec(ours, classes, inputs.planes, graph.path)
    columns = layout.box_columns.columns
    is_one_table = columns.transposed and columns.width == 4 + classes
    spec = replace(spec, source_layout=layout, came_as_ultralytics=is_one_table)
    kept = GraphModel(spec, model.SerializeToString(), _float_tensors(model), obstacle)
    return ImportedGraph(kept, checkpoint, source, found.evidence)


def reimport_graph(checkpoint: Checkpoint, obstacle: str, choices: Choices) -> ImportedGraph:
    """Take the graph of a bundle without a network, to freeze it again with other settings."""
    assert checkpoint.recorded and checkpoint.own_graph
    old, _ = settings_from_plain(checkpoint.recorded)
    chosen = Chosen()
    chosen.offer_recorded(old, old.stated(), MANIFEST)
    chosen.offer_choices(choices)
    if chosen.stated.size != old.size:
        raise NoNetworkError(checkpoint.path, obstacle, "Another --size")
    spec = chosen.spec(old.layout, len(old.labels), old.preprocessing.planes, checkpoint.path)
    model = onnx.load_from_string(checkpoint.own_graph)
    kept = GraphModel(
        replace(spec, source_layout=old.source_layout), checkpoint.own_graph, _float_tensors(model), obstacle
    )
    return ImportedGraph(kept, checkpoint)

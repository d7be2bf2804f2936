"""Checks that run the user's ONNX file as a whole: for a model without a network, and for one that was quantized."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from yolotiny.bundle.reference import case_of, with_lowered_threshold
from yolotiny.concurrency.children import ChildFailedError, in_child
from yolotiny.errors import log
from yolotiny.extras import installed
from yolotiny.importing.layouts.tables import possible_tables
from yolotiny.importing.onnx.graph_models import ImportedGraph, probe_scenes
from yolotiny.importing.onnx.onnx_runs import SourceModel, run_onnx
from yolotiny.network.model import GraphModel
from yolotiny.spec.agreement import is_too_many, unlike_best
from yolotiny.spec.spec import Spec
from yolotiny.verifying.checks import Check, Status, require_that, run_check

# A file that scores this much less than its restored form has lost its scores.
_LOST_SHARE = 0.1
_CLEAR_SCORE = 0.02


def _inputs(spec: Spec, size: tuple[int, int], paths: Sequence[Path]) -> np.ndarray:
    return spec.preprocessing.to_input(np.stack(probe_scenes(paths, size)))


def _check_wrapped(model: GraphModel, source: SourceModel, paths: Sequence[Path]) -> str:
    """Hold the graph that we ship to the user's own file, read in NumPy by the layout that was found."""
    spec = model.spec
    assert spec.source_layout is not None
    images = _inputs(spec, spec.size, paths)
    theirs = source.run_on_images(images, [port.name for port in source.graph.summary.outputs], revealing=True)
    lowered = with_lowered_threshold(model)
    ours = [case_of(lowered, image[None]).named(spec) for image in images]
    counts = [unlike_best(spec.source_layout, *pair, spec.size, spec.layout) for pair in zip(theirs, ours, strict=True)]
    wrong, count = np.sum(counts, 0).tolist()
    name = Path(source.graph.path).name
    require_that(
        count and not is_too_many(wrong, count), f"{wrong} of the best {count} boxes differ from those of {name}."
    )
    return f"its best {count} boxes on {len(images)} images are those of ONNX Runtime's run of {name}"


def check_graph(imported: ImportedGraph, paths: Sequence[Path]) -> list[Check]:
    """Check a model without a network against its source, and say what nothing could check."""
    model = imported.model
    skipped = Check(
        "network", Status.SKIP, f"there is no Paddle model, and no reference but the file itself: {model.obstacle}"
    )
    if imported.source is None:
        return [skipped]
    warn_of_lost_scores(imported.source, model.spec, paths)
    layout = Check("layout", Status.PASS, f"{model.spec.source_layout}. {imported.evidence}")
    return [skipped, layout, run_check("source graph", partial(_check_wrapped, model, imported.source, paths))]


def warn_of_lost_scores(source: SourceModel, spec: Spec, paths: Sequence[Path]) -> None:
    """Say so if a quantized file itself finds nothing where its restored form does."""
    graph = source.graph
    if graph.quantized is None or not installed("onnxruntime"):
        return
    names = [port.name for port in graph.summary.outputs]
    images = _inputs(spec, source.size, paths)
    restored = source.run_on_images(images, names)
    table = spec.source_layout or next(possible_tables(restored, source.size, len(spec.labels)), None)
    try:
        stored = in_child(run_onnx, graph.quantized, list(map(source.inputs.feeds, images)))
    except ChildFailedError as error:
        log.warning("ONNX Runtime cannot run %s itself (%s). Its restored form runs.", graph.path, error)
        return
    if table is None:
        return
    runs = restored, [dict(zip(names, outputs, strict=True)) for outputs in stored]
    ours, theirs = (max(float(table.score_columns.of(one).max(initial=0)) for one in side) for side in runs)
    if ours > _CLEAR_SCORE and theirs < _LOST_SHARE * ours:
        log.warning(
            "%s itself finds nothing: its best score is %.2f, where the restored model's is %.2f. Its quantization "
            "has lost the scores, so do not ship that file.",
            *(graph.path, theirs, ours),
        )

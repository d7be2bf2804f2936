"""Hold an imported model to its source: run the user's own ONNX file in ONNX Runtime, down to its real outputs."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from yolotiny.errors import CheckFailedError
from yolotiny.extras import require_installed
from yolotiny.importing.onnx.onnx_network import OnnxTrace
from yolotiny.importing.onnx.onnx_runs import stacked
from yolotiny.importing.outputs import InputScale
from yolotiny.network.model import Model
from yolotiny.spec.layout import Named
from yolotiny.spec.preprocessing import NORMALIZATIONS
from yolotiny.verifying.model_file_checks import check_outputs
from yolotiny.verifying.sources.as_graph import warn_of_lost_scores
from yolotiny.verifying.sources.comparing import NO_BOXES, SAME_BOXES, require_accounted, source_case


def _check_postprocessing(trace: OnnxTrace, runs: Sequence[Named], raws: Sequence[np.ndarray]) -> str:
    """Hold the graph's outputs to what our heads make of its raw values, and say what was compared."""
    postprocessing = trace.postprocessing
    size = trace.source.size
    outputs = stacked(runs, postprocessing.per_cell)
    account = require_accounted(trace, outputs, raws, InputScale.of_onnx(size), postprocessing.spare)
    if trace.selection is None:
        return SAME_BOXES if account.has_boxes else NO_BOXES
    wrong, compared = trace.selection.faults(trace.heads, raws, runs, size)
    if wrong:
        raise CheckFailedError(
            f"{trace.path}: its boxes agree with yolotiny's, but after its top-k or NMS {wrong} detections differ. "
            "Export it without those."
        )
    return f"{SAME_BOXES}, as do {compared} detections on images and {trace.selection.compared} on random values"


def check_in_onnxruntime(model: Model, trace: OnnxTrace, paths: Sequence[Path]) -> str:
    """Run the user's own file on images, and compare its raw heads, boxes, scores and detections with ours."""
    require_installed("onnxruntime", "Running the source's own graph")
    source = trace.source
    model = model.at_size(source.size)
    if source.inputs.image.dtype == "uint8":
        # Only whole pixel values can be fed, whatever normalisation was asked for.
        model = replace(model, spec=model.spec.with_preprocessing(normalize=NORMALIZATIONS["none"]))
    warn_of_lost_scores(source, model.spec, paths)
    case = source_case(model, paths)
    names = list(trace.names.values())
    runs = source.run_on_images(case.image, [*names, *trace.postprocessing.per_cell, *trace.postprocessing.detections])
    held = stacked(runs, names)
    sources = {node: held[name][:, 0] for node, name in trace.names.items()}
    raws = [head.raw(sources) for head in trace.heads]
    heads = check_outputs(
        lambda _: model.network.layout.named(raws),
        [case],
        model.spec,
        trace.path,
        lambda: "It was not read as ONNX Runtime runs it.",
    )
    widened = ", in float32," if source.graph.was_half else ""
    postprocessing = _check_postprocessing(trace, runs, raws)
    return f"ONNX Runtime's run of {Path(trace.path).name}{widened} is {heads.detail}; {postprocessing}"

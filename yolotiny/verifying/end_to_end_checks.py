"""Hold the end-to-end models to the Predictor's own decoding of the reference heads."""

import math
import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from yolotiny.bundle.names import CLASS_SCORES_CONSTANT
from yolotiny.bundle.reference import Case, Reference
from yolotiny.errors import CheckFailedError
from yolotiny.predicting.decoding import final_boxes
from yolotiny.runtimes.choices import Runtime
from yolotiny.runtimes.session import split_batch
from yolotiny.spec.agreement import ROUNDING, revealing_score
from yolotiny.spec.layout import ScoredBoxes
from yolotiny.spec.spec import INPUT_NAME, Spec


def lowered_score(case: Case, spec: Spec) -> float:
    """Find a threshold that lets some of a case's boxes through."""
    runs = split_batch(case.named(spec))
    return revealing_score(
        np.concatenate([spec.layout.read(one, -math.inf, multilabel=spec.multilabel)[1] for one in runs])
    )


def revealing(case: Case, spec: Spec) -> Spec:
    """Return settings under which a case shows some boxes, and no rounding can change which."""
    return spec.with_thresholds(max(lowered_score(case, spec), 1e-5), None, None)


def _run_onnx(path: Path, lowered: Spec | None, pixels: np.ndarray) -> list[ScoredBoxes]:
    import onnx

    from yolotiny.exporting.onnx_suppression import SCORE_CONSTANT
    from yolotiny.runtimes.onnxruntime_session import open_onnx

    model = onnx.load(path)
    changed = {SCORE_CONSTANT: lowered.floors[:1], CLASS_SCORES_CONSTANT: lowered.floors} if lowered else {}
    for constant in model.graph.initializer:
        if constant.name in changed:
            constant.CopyFrom(onnx.numpy_helper.from_array(changed[constant.name], constant.name))
    outputs = open_onnx(model.SerializeToString(), 1).run(None, {INPUT_NAME: pixels})
    return [(boxes[:count], scores[:count], ids[:count]) for boxes, scores, ids, count in zip(*outputs, strict=True)]


def _lower_thresholds(program: Any, lowered: Spec) -> None:
    for op in program.blocks[0].ops:
        holds_class_scores = any(CLASS_SCORES_CONSTANT in slot.arguments for slot in op.outputs)
        for attribute in op.attrs:
            if attribute.name in ("conf_thresh", "score_threshold", "post_threshold"):
                attribute.f = lowered.score
            elif holds_class_scores:
                # Paddle 2 lists a constant's values as floats, and Paddle 3 as scalars.
                attribute.floats[:] = [lowered.score] * len(attribute.floats)
                for scalar in attribute.scalars:
                    scalar.r = lowered.score


def _run_paddle(path: Path, lowered: Spec | None, pixels: np.ndarray) -> list[ScoredBoxes]:
    from yolotiny.runtimes.paddle_inference import open_predictor, parse_program, run_predictor

    program = parse_program(path.read_bytes())
    if lowered:
        _lower_thresholds(program, lowered)
    with tempfile.TemporaryDirectory(prefix="yolotiny-") as scratch:
        (copy := Path(scratch, path.name)).write_bytes(program.SerializeToString())
        shutil.copyfile(path.with_suffix(".pdiparams"), copy.with_suffix(".pdiparams"))
        rows, counts = run_predictor(open_predictor(copy), pixels)
    parts = np.split(rows.reshape(-1, 6)[: counts.sum()] if counts.sum() else np.empty((0, 6)), np.cumsum(counts)[:-1])
    return [(part[:, 2:], part[:, 1], part[:, 0]) for part in parts]


def check_end_to_end(path: Path, backend: Runtime, spec: Spec, reference: Reference) -> str:
    """Check that a model from pixels to boxes finds the Predictor's boxes, at its own threshold and at a lower one."""
    run = _run_paddle if backend is Runtime.PADDLE else _run_onnx
    compared = 0
    revealed = [(case, revealing(case, spec)) for case in (reference.main, reference.second)]
    for case, lowered in [(reference.second, None), *revealed]:
        pixels = np.stack([spec.preprocessing.to_pixels(image)[..., ::-1] for image in case.image])
        for row, found in enumerate(run(path, lowered, pixels)):
            expected = final_boxes(split_batch(case.named(spec))[row], lowered or spec, case.size)
            if wrong := ROUNDING.unmatched(expected, found, case.size):
                raise CheckFailedError(
                    f"{path}: {wrong} boxes differ from the Predictor's {len(expected[1])} at {case}."
                )
            compared += len(expected[1])
    return f"{compared} boxes equal the Predictor's at {reference.main} and {reference.second}"

"""Hold an imported model to its source: run the user's own graph in Paddle, down to its real outputs."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from yolotiny.boxes import iou, nms
from yolotiny.bundle.reference import Case
from yolotiny.errors import CheckFailedError, UnavailableError
from yolotiny.importing.checkpoints.by_graph import match_graph
from yolotiny.importing.loading import Imported
from yolotiny.importing.outputs import InputScale
from yolotiny.importing.paddle.paddle_network import PaddleTrace
from yolotiny.importing.paddle.paddle_postprocessing import Suppression
from yolotiny.importing.paddle.paddle_runs import Results
from yolotiny.spec.agreement import ROUNDING
from yolotiny.spec.box_rules import matrix_decay
from yolotiny.spec.layout import ScoredBoxes, part_of
from yolotiny.spec.spec import NO_NMS, Origin
from yolotiny.verifying.end_to_end_checks import lowered_score
from yolotiny.verifying.model_file_checks import check_outputs
from yolotiny.verifying.sources.comparing import NO_BOXES, SAME_BOXES, other_decoding, require_accounted, source_case

# The graph is told that each image was this many times as wide and as high, so that its scaling back is checked too.
_SCALE = (4, 2)


def _graph_values(imported: Imported, trace: PaddleTrace) -> dict[str, np.ndarray]:
    """Return the graph's parameters: its own, or those of the checkpoint that was loaded into its network."""
    binding = imported.binding
    values = dict(trace.source.values)
    if imported.checkpoint.graph:
        return values
    for ours, theirs in match_graph(binding.network, trace.nodes, trace.path).items():
        for name in theirs:
            shape = trace.graph.parameters[name][1]
            array = binding.arrays[ours]
            if array.size != math.prod(shape):
                raise UnavailableError(f"{trace.path} was made for other widths or another class count")
            # A fully connected layer stores its kernel the other way round.
            values[name] = np.ascontiguousarray(array[:, :, 0, 0].T if len(shape) == 2 else array).reshape(shape)
    return values


def _decayed(found: ScoredBoxes, grown: np.ndarray, sigma: float) -> np.ndarray:
    """Return the scores after Matrix NMS. Paddle measures an overlap on the `grown` boxes, if the real ones touch."""
    boxes, scores, class_ids = found
    lowered = scores.copy()
    for class_id in np.unique(class_ids):
        (places,) = (class_ids == class_id).nonzero()
        places = places[np.argsort(-scores[places], kind="stable")]
        reaches = (boxes[places, None, :2] <= boxes[places, 2:]).all(2)
        lowered[places] *= matrix_decay(iou(grown[places, None], grown[places]) * (reaches & reaches.T), sigma)
    return lowered


def _kept_by(suppression: Suppression, boxes: np.ndarray, scores: np.ndarray, score: float) -> ScoredBoxes:
    """Run our NMS on the inputs of the graph's, [rows, 4] and [classes, rows], with that operator's settings."""
    settings = suppression.op.attributes
    passing = scores > score
    if 0 <= settings["background_label"] < len(scores):
        passing[settings["background_label"]] = False
    if settings["nms_top_k"] >= 0:
        passing &= np.argsort(np.argsort(-scores, 1, kind="stable"), 1) < settings["nms_top_k"]
    class_ids, rows = passing.nonzero()
    found = boxes[rows], scores[class_ids, rows], class_ids
    if suppression.is_adaptive:
        return found
    # Unless it is `normalized`, the operator counts both end pixels of each side.
    grown = found[0] + (0 if settings.get("normalized", True) else np.array([0, 0, 1, 1]))
    limit = settings["keep_top_k"] if settings["keep_top_k"] >= 0 else None
    if suppression.matrix_sigma is None:
        return part_of(found, nms(grown, found[1], settings["nms_threshold"], class_ids=class_ids, limit=limit))
    lowered = _decayed(found, grown, suppression.matrix_sigma)
    boxes, lowered, class_ids = part_of((found[0], lowered, class_ids), lowered > score)
    return part_of((boxes, lowered, class_ids), nms(boxes, lowered, NO_NMS, limit=limit))


def _as_detections(results: Sequence[np.ndarray]) -> Iterator[ScoredBoxes]:
    """Yield each way to read a graph's last outputs as rows of class, score and box."""
    count, rest = divmod(sum(result.size for result in results), 6)
    if count == 0:
        # With nothing to report, some versions put out a single -1.
        yield np.empty((0, 4)), np.empty(0), np.empty(0)
    elif not rest and all(result.size % count == 0 for result in results):
        for order in itertools.permutations(results[:3]):
            rows = np.concatenate([result.reshape(count, -1) for result in order], 1)
            for scale in ((1, 1), _SCALE):
                yield rows[:, 2:] / (scale * 2), rows[:, 1], rows[:, 0]


def _comparable(found: ScoredBoxes, least_score: float) -> ScoredBoxes:
    """Leave out boxes without area, which no user sees, and those that a limit on boxes may have cut off."""
    boxes, scores, _ = found
    return part_of(found, (boxes[:, 2:] > boxes[:, :2]).all(1) & (scores > least_score))


def _wrong_detections(suppression: Suppression, theirs: ScoredBoxes, ours: ScoredBoxes) -> int:
    if suppression.is_adaptive:
        # It keeps others than ours does. But it can only choose among the same boxes.
        return sum(
            not np.isclose(ours[0][ours[2] == class_id], box, rtol=1e-4, atol=0.05).all(1).any()
            for box, class_id in zip(theirs[0], theirs[2], strict=True)
        )
    full = [found[1].min() for found in (theirs, ours) if 0 < len(found[1]) == suppression.op.attributes["keep_top_k"]]
    least_score = max(full, default=0)
    return ROUNDING.unmatched(_comparable(ours, least_score), _comparable(theirs, least_score))


def _check_suppression(suppression: Suppression, results: Results, score: float, path: str) -> int:
    """Hold the graph's final detections to our NMS. Returns how many it has."""
    total = 0
    for run, (boxes, scores) in enumerate(zip(results[suppression.boxes], results[suppression.scores], strict=True)):
        ours = _kept_by(suppression, boxes[0], scores[0], score)
        mappings = list(_as_detections([results[variable][run] for variable in suppression.results]))
        wrong = min((_wrong_detections(suppression, theirs, ours) for theirs in mappings), default=None)
        if wrong != 0:
            cause = f"{wrong} detections differ" if wrong else "its outputs are not rows of class, score and box"
            raise CheckFailedError(
                f"{path}: its boxes agree with yolotiny's up to {suppression.op.place}, but after that {cause}. "
                "Export it without what follows its NMS."
            )
        total += len(mappings[0][1])
    return total


def _check_postprocessing(
    trace: PaddleTrace, results: Results, raws: Sequence[np.ndarray], case: Case, score: float
) -> str:
    """Hold the graph's outputs to what our heads make of its raw values, and say what was compared."""
    path = trace.path
    outputs = {variable.name: np.stack(results[variable]) for variable in trace.postprocessing.outputs}
    account = require_accounted(trace, outputs, raws, InputScale(case.size, ((1, 1), _SCALE)))
    suppression = trace.postprocessing.suppression
    if suppression is None:
        return SAME_BOXES if account.has_boxes else NO_BOXES
    if suppression.boxes.name not in account.corner_outputs or suppression.scores.name not in account.score_outputs:
        raise other_decoding(trace, f"{suppression.op.place} is given other values than corners and scores")
    count = _check_suppression(suppression, results, score, path)
    if suppression.is_adaptive:
        return f"every box and score before its NMS equals yolotiny's, and its {count} detections are among them"
    return f"{SAME_BOXES}, as do its {count} detections"


def check_in_paddle(imported: Imported, trace: PaddleTrace, paths: Sequence[Path]) -> str:
    """Run the user's own graph on images, and compare its raw heads, boxes, scores and detections with ours."""
    graph = trace.graph
    values = _graph_values(imported, trace)
    if any(dtype != "float32" for dtype, shape in graph.parameters.values() if len(shape) == 4):
        raise UnavailableError(f"{graph.path} is not in float32, so Paddle would not give the same figures")
    model = imported.model.at_size(trace.size or imported.model.spec.size)
    case = source_case(model, paths)
    suppression = trace.postprocessing.suppression
    if suppression and suppression.is_adaptive and model.spec.origins["nms"] is not Origin.GIVEN:
        raise CheckFailedError(
            f"{graph.path} lowers its NMS threshold from box to box (nms_eta), which yolotiny cannot. "
            "Choose one threshold with --nms."
        )
    # A lower threshold only adds detections, and with none to compare the check could not fail.
    score = float(np.float32(min(trace.stated.score or 1, lowered_score(case, model.spec)))) if suppression else 0
    wanted = [*trace.variables.values(), *trace.postprocessing.outputs, *(suppression.results if suppression else ())]
    results = replace(trace.source, values=values).run_on_images(case.image, wanted, _SCALE, score)
    sources = {node: np.concatenate(results[variable]) for node, variable in trace.variables.items()}
    raws = [head.raw(sources) for head in trace.heads]
    heads = check_outputs(
        lambda _: model.network.layout.named(raws),
        [case],
        model.spec,
        graph.path,
        lambda: "It was not read as Paddle runs it.",
    )
    postprocessing = (
        _check_postprocessing(trace, results, raws, case, score)
        if trace.postprocessing.outputs
        else "it ends at its raw heads"
    )
    return f"Paddle's run of {Path(graph.path).name} is {heads.detail}; {postprocessing}"

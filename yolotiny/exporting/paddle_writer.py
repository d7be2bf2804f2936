"""Build the static graph, load the parameters, clone the test program and save the inference model."""

import json
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from yolotiny.bundle.names import CLASS_SCORES_CONSTANT
from yolotiny.errors import YolotinyError, gist
from yolotiny.exporting.paddle_arrays import PaddleArrays
from yolotiny.extras import require
from yolotiny.files.ascii_paths import ascii_target
from yolotiny.formats.programs import pir_ops
from yolotiny.formats.records import record_size
from yolotiny.network.model import Model
from yolotiny.network.network import Network
from yolotiny.network.paddle_ops import PaddleOperations, PaddleTensor
from yolotiny.network.walk import walk
from yolotiny.runtimes.paddle_inference import parse_program
from yolotiny.spec.box_rules import MATRIX_CANDIDATES
from yolotiny.spec.heads.in_graphs import decode_in_graph
from yolotiny.spec.preprocessing import GREY_WEIGHTS, Channels
from yolotiny.spec.spec import INPUT_NAME, Spec

# Paddle's mode and default programs belong to the whole process.
_ONE_AT_A_TIME = threading.Lock()

# The feeds and the fetches of a graph.
Ends = tuple[list[PaddleTensor], list[PaddleTensor]]
_Builder = Callable[[PaddleOperations, Model], Ends]


def load_paddle() -> Any:
    """Import Paddle, or say how to do without it."""
    return require("paddle", "Writing a Paddle model (--onnx-only does without)")


def _is_paddle_3(paddle: Any) -> bool:
    return hasattr(paddle.pir_utils, "OldIrGuard")


@contextmanager
def _static_mode(paddle: Any, pir: bool) -> Iterator[None]:
    """Switch Paddle to building static graphs for the block, and leave its mode as it was afterwards."""
    with _ONE_AT_A_TIME, ExitStack() as stack:
        if paddle.in_dynamic_mode():
            # Unlike enable_static and disable_static, this guard brings back the caller's own tracer and device.
            stack.enter_context(paddle.base.framework._dygraph_guard(None))
        if _is_paddle_3(paddle):
            stack.enter_context(paddle.pir_utils.IrGuard() if pir else paddle.pir_utils.OldIrGuard())
        stack.enter_context(warnings.catch_warnings())
        # Arithmetic on variables warns that it has broadcast as NumPy does since Paddle 2.0.
        warnings.filterwarnings("ignore", "(?s).*The behavior of expression", DeprecationWarning)
        stack.enter_context(paddle.utils.unique_name.guard())
        stack.enter_context(paddle.static.scope_guard(paddle.static.Scope()))
        yield


def _raw_heads(ops: PaddleOperations, model: Model) -> Ends:
    image = ops.paddle.static.data(INPUT_NAME, [None, model.network.planes, None, None], "float32")
    return [image], walk(model.network, ops, image)


def _normalised(paddle: Any, spec: Spec, image: Any) -> Any:
    steps = spec.preprocessing
    planes = paddle.split(paddle.transpose(paddle.cast(image, "float32"), [0, 3, 1, 2]), 3, axis=1)
    if steps.planes == 1:
        weighted = [paddle.scale(plane, weight) for plane, weight in zip(planes, GREY_WEIGHTS, strict=True)]
        planes = [paddle.cast(paddle.cast(paddle.scale(paddle.add_n(weighted), 1.0, 0.5), "int32"), "float32")]
    ordered = zip(planes if steps.channels == Channels.RGB else planes[::-1], *steps.mean_and_divisor, strict=True)
    scaled = [paddle.scale(x, 1 / float(divisor), -float(mean), bias_after_scale=False) for x, mean, divisor in ordered]
    return paddle.concat(scaled, 1)


def add_decoding(
    ops: PaddleOperations, network: Network, x: PaddleTensor, size: tuple[int, int] | None = None
) -> tuple[PaddleTensor, PaddleTensor]:
    """Add the network and its decoding. Returns boxes [N, rows, 4] in input pixels, and scores [N, rows, classes]."""
    return decode_in_graph(PaddleArrays(ops), network.heads, walk(network, ops, x), size)


def box_sides(ops: PaddleOperations, pairs: PaddleTensor) -> PaddleTensor:
    """Turn [N, 2], a height and a width, into [N, 1, 4]: the one that goes with each of x1, y1, x2, y2."""
    height, width = (ops.channels(pairs, axis, axis + 1) for axis in (0, 1))
    return ops.paddle.reshape(ops.concat([width, height] * 2), [-1, 1, 4])


def clipped(ops: PaddleOperations, boxes: PaddleTensor, sizes: PaddleTensor) -> PaddleTensor:
    """Clip boxes to images whose heights and widths are `sizes`."""
    return ops.operator(
        ops.paddle.minimum, "elementwise_min", ops.functional.relu(boxes), box_sides(ops, sizes), axis=-1
    )


def _best_class_only(ops: PaddleOperations, scores: PaddleTensor) -> PaddleTensor:
    """Set all but each row's best score to zero."""
    best = PaddleArrays(ops).largest(scores)
    # A score is at most 1, so this rounds up to 1 for any that is below the best, and is 0 for the best.
    is_below = ops.operator(ops.paddle.ceil, "ceil", best - scores)
    return scores - scores * is_below


def _above_class_scores(ops: PaddleOperations, scores: PaddleTensor, spec: Spec) -> PaddleTensor:
    """Set each score to zero that does not exceed its class's threshold."""
    block = ops.paddle.static.default_main_program().global_block()
    floors = ops.paddle.assign(spec.floors, block.create_var(name=CLASS_SCORES_CONSTANT, dtype="float32"))
    # Both are from 0 to 1, so this rounds up to 1 for a score above its threshold, and is 0 for any other.
    return scores * ops.operator(ops.paddle.ceil, "ceil", ops.functional.relu(scores - floors))


def _require_expressible(spec: Spec) -> None:
    """Refuse a rule that Paddle's NMS operators cannot hold."""
    rule = spec.rule
    if rule.agnostic:
        cause = "lets boxes of different classes suppress each other"
        flag = "--no-agnostic"
    elif rule.is_matrix and spec.class_scores:
        cause = "has Matrix NMS and a threshold for each class"
        flag = "one --score"
    else:
        return
    raise YolotinyError(
        f"This model {cause}, which no Paddle operator does. "
        f"Use ONNX (--onnx-only, or --to onnx), or freeze it with {flag}."
    )


def add_suppression(ops: PaddleOperations, spec: Spec, boxes: PaddleTensor, scores: PaddleTensor) -> list[PaddleTensor]:
    """Add NMS. Returns rows of class, score and box, and their count for each image."""
    _require_expressible(spec)
    paddle = ops.paddle
    rule = spec.rule
    if not spec.multilabel:
        scores = _best_class_only(ops, scores)
    if spec.class_scores:
        scores = _above_class_scores(ops, scores, spec)
    shared = {
        "score_threshold": spec.lowest_score,
        "keep_top_k": spec.max_boxes,
        "background_label": -1 if rule.background is None else rule.background,
        # This only stops the operator from adding a pixel to each side.
        "normalized": True,
    }
    if rule.matrix_sigma is None:
        kind, counts = "multiclass_nms3", "NmsRoisNum"
        own = {"nms_threshold": spec.nms, "nms_top_k": -1, "nms_eta": 1.0}
    else:
        kind, counts = "matrix_nms", "RoisNum"
        decay = {"use_gaussian": bool(rule.matrix_sigma), "gaussian_sigma": float(rule.matrix_sigma)}
        own = {"post_threshold": spec.lowest_score, "nms_top_k": MATRIX_CANDIDATES, **decay}
    inputs = {"BBoxes": boxes, "Scores": paddle.transpose(scores, [0, 2, 1])}
    block = paddle.static.default_main_program().global_block()
    outputs = {
        slot: block.create_var(name=f"nms_{slot}", dtype=dtype)
        for slot, dtype in (("Out", "float32"), ("Index", "int32"), (counts, "int32"))
    }
    block.append_op(type=kind, inputs=inputs, outputs=outputs, attrs={**shared, **own})
    return [outputs["Out"], outputs[counts]]


def _detections(ops: PaddleOperations, model: Model) -> Ends:
    spec = model.spec
    paddle = ops.paddle
    image = paddle.static.data(INPUT_NAME, [None, None, None, 3], "uint8")
    x = _normalised(paddle, spec, image)
    boxes, scores = add_decoding(ops, model.network, x)
    if spec.clip_before_nms:
        size = paddle.reshape(paddle.slice(paddle.shape(x), [0], [2], [4]), [1, 2])
        boxes = clipped(ops, boxes, paddle.cast(size, "float32"))
    return [image], add_suppression(ops, spec, boxes, scores)


def _save(model: Model, prefix: Path, build: _Builder, pir: bool) -> None:
    paddle = load_paddle()
    if pir and not _is_paddle_3(paddle):
        raise YolotinyError(
            f"--paddle-format pir needs Paddle 3, and this is {paddle.__version__}. Leave the flag out."
        )
    with _static_mode(paddle, pir):
        static = paddle.static
        place = paddle.CPUPlace()
        main = static.Program()
        startup = static.Program()
        executor = static.Executor(place)
        with static.program_guard(main, startup):
            parameters = {
                name: static.create_parameter(
                    shape, "float32", attr=paddle.ParamAttr(name, paddle.nn.initializer.Constant(), trainable=False)
                )
                for name, shape in model.network.shapes().items()
            }
            feeds, fetches = build(PaddleOperations(parameters), model)
        for name in parameters:
            static.global_scope().var(name).get_tensor().set(np.asarray(model.weights[name]), place)
        # PIR has no clone(for_test=True); this graph was built for testing from the start.
        test = main if pir else main.clone(for_test=True)
        try:
            static.save_inference_model(str(prefix), feeds, fetches, executor, program=test)
        except (RuntimeError, ValueError, SystemError) as error:
            raise OSError(f"Paddle could not save it ({gist(error)})") from error


def _tidy_program(path: Path, outputs: list[str]) -> None:
    """Give the outputs stable names, and drop the call stacks, which hold this machine's paths."""
    program = parse_program(path.read_bytes())
    block = program.blocks[0]
    fetched = [op.inputs[0].arguments[0] for op in block.ops if op.type == "fetch"]
    renamed = dict(zip(fetched, outputs, strict=True))
    for variable in block.vars:
        variable.name = renamed.get(variable.name, variable.name)
    block.vars.sort(key=lambda variable: variable.name)
    for op in block.ops:
        for slot in (*op.inputs, *op.outputs):
            slot.arguments[:] = [renamed.get(name, name) for name in slot.arguments]
        for attribute in [attribute for attribute in op.attrs if attribute.name == "op_callstack"]:
            op.attrs.remove(attribute)
        op.attrs.sort(key=lambda attribute: attribute.name)
    path.write_bytes(program.SerializeToString())


def _tidy_pir(path: Path, outputs: list[str]) -> None:
    document = json.loads(path.read_bytes())
    names = iter(outputs)
    for op in pir_ops(document):
        for attribute in op["A"] if op["#"] == "1.fetch" else ():
            if attribute["N"] == "name":
                attribute["AT"]["D"] = next(names)
    path.write_text(json.dumps(document, separators=(",", ":")))


def save_graph(model: Model, graph: Path, build: _Builder, outputs: list[str]) -> None:
    """Save a graph and its parameters, as PIR if its name ends in `.json`.

    Paddle reports no failed write, so the caller must read the files back.
    """
    pir = graph.suffix == ".json"
    with ascii_target(graph) as target:
        _save(model, target.with_suffix(""), build, pir)
    parameters = graph.with_suffix(".pdiparams")
    written = parameters.stat().st_size
    needed = sum(map(record_size, model.network.shapes().values()))
    if written < needed:
        raise OSError(f"Paddle wrote only {written:,} bytes of {parameters.name}, which needs {needed:,}")
    (_tidy_pir if pir else _tidy_program)(graph, outputs)


def write_paddle(model: Model, graph: Path) -> None:
    """Write the model from normalised input to raw heads."""
    save_graph(model, graph, _raw_heads, model.network.layout.names)


def write_paddle_end_to_end(model: Model, graph: Path) -> None:
    """Write the model from uint8 RGB pixels to final boxes."""
    save_graph(model, graph, _detections, ["detections", "counts"])

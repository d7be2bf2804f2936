"""Build the static graph, load the parameters, clone the test program and save the inference model."""

import json
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from yolotiny.bundle.manifest import END_TO_END_PADDLE, INPUT_NAME, PADDLE_GRAPHS, PADDLE_PARAMETERS
from yolotiny.errors import YolotinyError, gist
from yolotiny.formats.records import record_size
from yolotiny.model.numpy_ops import Arrays
from yolotiny.model.paddle_ops import ANCHOR_UNITS, PaddleOperations
from yolotiny.model.preprocessing import GREY_WEIGHTS
from yolotiny.model.settings import Settings
from yolotiny.model.walk import walk
from yolotiny.support.extras import require

# Paddle's mode and default programs belong to the whole process.
_ONE_AT_A_TIME = threading.Lock()

# From Paddle, the settings and the parameters: the feed and the fetches.
_Builder = Callable[[Any, Settings, dict[str, Any]], tuple[Any, list[Any]]]


def load_paddle() -> Any:
    return require("paddle", "Writing a Paddle model (--onnx-only does without)")


def _is_paddle_3(paddle: Any) -> bool:
    return hasattr(paddle.pir_utils, "OldIrGuard")


@contextmanager
def _static_mode(paddle: Any, pir: bool) -> Iterator[None]:
    with _ONE_AT_A_TIME, ExitStack() as stack:
        if paddle.in_dynamic_mode():
            # Unlike enable_static and disable_static, this guard brings back the caller's own tracer and device.
            stack.enter_context(paddle.base.framework._dygraph_guard(None))
        if _is_paddle_3(paddle):
            stack.enter_context(paddle.pir_utils.IrGuard() if pir else paddle.pir_utils.OldIrGuard())
        stack.enter_context(paddle.utils.unique_name.guard())
        stack.enter_context(paddle.static.scope_guard(paddle.static.Scope()))
        yield


def _raw_heads(paddle: Any, settings: Settings, parameters: dict[str, Any]) -> tuple[Any, list[Any]]:
    image = paddle.static.data(INPUT_NAME, [None, settings.network.planes, None, None], "float32")
    return image, walk(settings.network, PaddleOperations(parameters), image)


def _normalised(paddle: Any, settings: Settings, image: Any) -> Any:
    steps = settings.preprocessing
    planes = paddle.split(paddle.transpose(paddle.cast(image, "float32"), [0, 3, 1, 2]), 3, axis=1)
    if steps.planes == 1:
        weighted = [paddle.scale(plane, weight) for plane, weight in zip(planes, GREY_WEIGHTS, strict=True)]
        planes = [paddle.cast(paddle.cast(paddle.scale(paddle.add_n(weighted), 1.0, 0.5), "int32"), "float32")]
    ordered = zip(planes if steps.channels == "rgb" else planes[::-1], *steps.mean_and_divisor, strict=True)
    scaled = [paddle.scale(x, 1 / float(divisor), -float(mean), bias_after_scale=False) for x, mean, divisor in ordered]
    return paddle.concat(scaled, 1)


def _detections(paddle: Any, settings: Settings, parameters: dict[str, Any]) -> tuple[Any, list[Any]]:
    network = settings.network
    image = paddle.static.data(INPUT_NAME, [None, None, None, 3], "uint8")
    shape = paddle.shape(x := _normalised(paddle, settings, image))
    sizes = paddle.tile(paddle.reshape(paddle.slice(shape, [0], [2], [4]), [1, 2]), [shape[0], 1])
    boxes = []
    scores = []
    for head, output in zip(network.heads, walk(network, PaddleOperations(parameters), x), strict=True):
        anchors = [round(side * ANCHOR_UNITS) for anchor in head.anchors for side in anchor]
        decoding = (anchors, network.classes, settings.score, head.stride * ANCHOR_UNITS)
        box, score = paddle.vision.ops.yolo_box(output, sizes, *decoding, clip_bbox=False, scale_x_y=head.yolo.scale_xy)
        boxes.append(box)
        scores.append(paddle.transpose(score, [0, 2, 1]))
    inputs = {"BBoxes": paddle.concat(boxes, 1), "Scores": paddle.concat(scores, 2)}
    block = paddle.static.default_main_program().global_block()
    outputs = {
        slot: block.create_var(name=f"nms_{slot}", dtype=dtype)
        for slot, dtype in (("Out", "float32"), ("Index", "int32"), ("NmsRoisNum", "int32"))
    }
    limits = {"score_threshold": settings.score, "nms_threshold": settings.nms, "keep_top_k": settings.max_boxes}
    # `normalized` only stops the operator from adding a pixel to each side.
    fixed = {"background_label": -1, "nms_top_k": -1, "nms_eta": 1.0, "normalized": True}
    block.append_op(type="multiclass_nms3", inputs=inputs, outputs=outputs, attrs={**limits, **fixed})
    return image, [outputs["Out"], outputs["NmsRoisNum"]]


def _save(settings: Settings, arrays: Arrays, prefix: Path, build: _Builder, pir: bool) -> None:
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
                for name, shape in settings.network.shapes().items()
            }
            feed, fetches = build(paddle, settings, parameters)
        for name in parameters:
            static.global_scope().var(name).get_tensor().set(np.asarray(arrays[name]), place)
        # PIR has no clone(for_test=True); this graph was built for testing from the start.
        test = main if pir else main.clone(for_test=True)
        try:
            static.save_inference_model(str(prefix), [feed], fetches, executor, program=test)
        except (RuntimeError, ValueError, SystemError) as error:
            raise OSError(f"Paddle could not save it ({gist(error)})") from error


def parse_program(data: bytes) -> Any:
    return require("paddle.base.proto.framework_pb2").ProgramDesc.FromString(data)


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
    for op in document["program"]["regions"][0]["blocks"][0]["ops"]:
        for attribute in op["A"] if op["#"] == "1.fetch" else ():
            if attribute["N"] == "name":
                attribute["AT"]["D"] = next(names)
    path.write_text(json.dumps(document, separators=(",", ":")))


def write_paddle(settings: Settings, arrays: Arrays, folder: Path, paddle_format: str) -> None:
    """Paddle reports no failed write, so the caller must read the files back."""
    pir = paddle_format == "pir"
    graph = folder / PADDLE_GRAPHS[paddle_format]
    _save(settings, arrays, graph.with_suffix(""), _raw_heads, pir)
    written = (folder / PADDLE_PARAMETERS).stat().st_size
    if written < (needed := sum(record_size(array.shape) for array in arrays.values())):
        raise OSError(f"Paddle wrote only {written:,} bytes of {PADDLE_PARAMETERS}, which needs {needed:,}")
    (_tidy_pir if pir else _tidy_program)(graph, settings.network.head_names)


def write_paddle_end_to_end(settings: Settings, arrays: Arrays, folder: Path) -> None:
    graph = folder / END_TO_END_PADDLE
    _save(settings, arrays, graph.with_suffix(""), _detections, pir=False)
    _tidy_program(graph, ["detections", "counts"])

"""Paddle Lite's `.nb` files, and a model as PaddleDetection exports it."""

import shutil
import tempfile
from pathlib import Path

import yaml

from yolotiny.arrays import tidy
from yolotiny.concurrency.children import ChildFailedError, in_child
from yolotiny.errors import YolotinyError
from yolotiny.exporting.paddle_writer import (
    Ends,
    add_decoding,
    add_suppression,
    box_sides,
    clipped,
    save_graph,
    write_paddle,
)
from yolotiny.exporting.targets.target import ExportRequest, Outputs
from yolotiny.extras import require
from yolotiny.network.activations import Activation, HardSwish, Relu6, Sigmoid, Swish
from yolotiny.network.model import Model
from yolotiny.network.paddle_ops import PaddleOperations, PaddleTensor
from yolotiny.network.walk import walk
from yolotiny.spec.preprocessing import Channels
from yolotiny.spec.spec import INPUT_NAME, Spec

_LITE_PLACES = ("x86", "arm")


class _LiteOperations(PaddleOperations):
    """Spells out three activations. Paddle 3 no longer writes their constants, and Paddle Lite aborts without them."""

    def activate(self, x: PaddleTensor, activation: Activation) -> PaddleTensor:
        if isinstance(activation, Relu6):
            return self.paddle.clip(x, 0.0, 6.0)
        if isinstance(activation, HardSwish):
            return self.multiply(x, self.paddle.clip(self.paddle.scale(x, 1 / 6, 0.5), 0.0, 1.0))
        if isinstance(activation, Swish):
            return self.multiply(x, super().activate(x, Sigmoid()))
        return super().activate(x, activation)


def _heads_for_lite(ops: PaddleOperations, model: Model) -> Ends:
    spec = model.spec
    width, height = spec.size
    image = ops.paddle.static.data(INPUT_NAME, [1, model.network.planes, height, width], "float32")
    return [image], walk(model.network, _LiteOperations(ops.tensors), image)


def _optimize_for_lite(graph: Path, place: str) -> None:
    optimizer = require("paddlelite.lite").Opt()
    optimizer.set_model_file(str(graph))
    optimizer.set_param_file(str(graph.with_suffix(".pdiparams")))
    optimizer.set_valid_places(place)
    optimizer.set_model_type("naive_buffer")
    optimizer.set_optimize_out(str(graph.with_name(place)))
    optimizer.run()


def write_paddle_lite(request: ExportRequest, folder: Path) -> None:
    """Write `model.x86.nb` and `model.arm.nb`. Paddle Lite aborts on whatever it cannot take, so it runs in a child."""
    with tempfile.TemporaryDirectory(prefix="yolotiny-") as scratch:
        graph = Path(scratch, "model.pdmodel")
        save_graph(request.lifted, graph, _heads_for_lite, request.lifted.network.layout.names)
        for place in _LITE_PLACES:
            try:
                in_child(_optimize_for_lite, graph, place)
            except ChildFailedError as error:
                raise YolotinyError(
                    f"Paddle Lite cannot take this network for {place} ({error}). Use another target."
                ) from error
            shutil.copyfile(graph.with_name(f"{place}.nb"), folder / f"model.{place}.nb")


def _detections(ops: PaddleOperations, model: Model) -> Ends:
    """Take PaddleDetection's three inputs. Its images are always RGB."""
    spec = model.spec
    paddle = ops.paddle
    width, height = spec.size
    resized = paddle.static.data("im_shape", [None, 2], "float32")
    image = paddle.static.data(INPUT_NAME, [None, 3, height, width], "float32")
    factors = paddle.static.data("scale_factor", [None, 2], "float32")
    x = image
    if spec.preprocessing.channels is Channels.BGR:
        x = ops.concat([ops.channels(image, plane, plane + 1) for plane in (2, 1, 0)])
    boxes, scores = add_decoding(ops, model.network, x, spec.size)
    if spec.clip_before_nms:
        boxes = clipped(ops, boxes, resized)
    # Paddle drops an input that nothing reads, and pipelines feed all three.
    scales = box_sides(ops, factors + paddle.scale(resized, 0.0))
    return [resized, image, factors], add_suppression(ops, spec, boxes / scales, scores)


def _infer_cfg(spec: Spec) -> str:
    steps = spec.preprocessing
    size = [steps.height, steps.width]
    letterbox = steps.keeps_aspect
    resize = {"type": "Resize", "target_size": size, "keep_ratio": letterbox, "interp": steps.interpolation.opencv_code}
    # PaddleDetection pads on the right and below, also for a model that we centre.
    pad = [{"type": "Pad", "size": list(size), "fill_value": [float(steps.padding)] * 3}] if letterbox else []
    normalize = {
        "type": "NormalizeImage",
        "is_scale": True,
        "mean": [tidy(value / 255) for value in steps.normalize.mean],
        "std": [tidy(value / 255) for value in steps.normalize.std],
    }
    content = {
        "mode": "paddle",
        "draw_threshold": spec.lowest_score,
        "metric": "COCO",
        "use_dynamic_shape": False,
        "arch": "YOLO",
        "min_subgraph_size": 3,
        "Preprocess": [resize, *pad, normalize, {"type": "Permute"}],
        "label_list": list(spec.labels),
    }
    # Escaped to ASCII, labels survive PaddleDetection's reading it in the system's own encoding.
    return yaml.safe_dump(content, sort_keys=False)


def write_paddledetection(request: ExportRequest, folder: Path) -> None:
    """Write `model.pdmodel`, `model.pdiparams` and `infer_cfg.yml`. The check also asks for the raw heads."""
    if request.lifted.network.planes != 3:
        raise YolotinyError(
            "PaddleDetection's pipelines feed three channels, and this model takes one. Use another target."
        )
    graph = folder / "model.pdmodel"
    if request.outputs is Outputs.HEADS:
        write_paddle(request.lifted, graph)
        return
    save_graph(request.lifted, graph, _detections, ["bbox", "bbox_num"])
    (folder / "infer_cfg.yml").write_bytes(_infer_cfg(request.model.spec).encode())

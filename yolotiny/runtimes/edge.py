"""Open a model file from any converter in its own runtime. These libraries may abort, so use a child process."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any

import cv2
import numpy as np

from yolotiny.bundle.variants import NumberFormat
from yolotiny.exporting.targets.description import Port
from yolotiny.exporting.targets.target import Runtime
from yolotiny.extras import require
from yolotiny.files.ascii_paths import ascii_source
from yolotiny.runtimes.machine import usable_cores
from yolotiny.runtimes.onnxruntime_session import open_session
from yolotiny.runtimes.openvino.core import core
from yolotiny.runtimes.paddle_inference import let_crashes_end_the_process, open_predictor, run_named
from yolotiny.spec.heads.anchors import Anchors
from yolotiny.spec.spec import INPUT_NAME

Named = dict[str, np.ndarray]
_NCNN_HALF_TAG = b"\x47\x6b\x30\x01"


class ModelFile(ABC):
    """A loaded model with one image as its input."""

    input: Port
    # The lowest precision in which it stores its weights.
    number_format = NumberFormat.FP32
    # The real values that a quantizer on its input covers, if it has one.
    quantized_range: tuple[float, float] | None = None
    # For each raw head that a last layer of the file decodes: that layer's anchors, and its input pixels for a cell.
    decoded_with: Mapping[str, tuple[Anchors, float]] = MappingProxyType({})

    @abstractmethod
    def run(self, tensor: np.ndarray) -> Named:
        """Return the outputs by name. Quantised ones are turned into real numbers."""


def _lowest(has_int8: bool, has_half: bool) -> NumberFormat:
    return NumberFormat.INT8 if has_int8 else NumberFormat.FP16 if has_half else NumberFormat.FP32


def _only(inputs: Sequence[Any]) -> Any:
    if len(inputs) != 1:
        raise ValueError(f"it has {len(inputs)} inputs, where one image is expected")
    return inputs[0]


def _range_of(dtype: Any, scale: float, zero_point: int) -> tuple[float, float]:
    levels = np.iinfo(dtype)
    return (levels.min - zero_point) * scale, (levels.max - zero_point) * scale


def _first_onnx_quantizer(graph: Any, name: str) -> tuple[float, float] | None:
    from onnx import TensorProto, numpy_helper

    stored = {one.name: one for one in graph.initializer if one.data_location != TensorProto.EXTERNAL}
    for node in graph.node:
        if node.op_type == "QuantizeLinear" and node.input[0] == name and len(stored.keys() & node.input[1:]) == 2:
            scale, zero_point = (numpy_helper.to_array(stored[one]).ravel()[0] for one in node.input[1:])
            return _range_of(zero_point.dtype, float(scale), int(zero_point)) if zero_point.dtype.kind in "iu" else None
    return None


class _OnnxRuntimeFile(ModelFile):
    def __init__(self, path: Path) -> None:
        import onnx

        self._session = open_session(path, usable_cores())
        port = _only(self._session.get_inputs())
        shape = tuple(side if isinstance(side, int) else -1 for side in port.shape)
        self.input = Port(port.name, shape, {"float": "float32"}.get(port.type[7:-1], port.type[7:-1]))
        graph = onnx.load(path, load_external_data=False).graph
        is_quantised = any(re.match("(De)?[Qq]uantize|QLinear|ConvInteger", node.op_type) for node in graph.node)
        self.number_format = _lowest(
            is_quantised, any(one.data_type == onnx.TensorProto.FLOAT16 for one in graph.initializer)
        )
        self.quantized_range = _first_onnx_quantizer(graph, port.name)

    def run(self, tensor: np.ndarray) -> Named:
        names = [output.name for output in self._session.get_outputs()]
        return dict(zip(names, self._session.run(names, {self.input.name: tensor}), strict=True))


class _OpenCvFile(ModelFile):
    def __init__(self, path: Path) -> None:
        self._net = cv2.dnn.readNetFromONNX(np.fromfile(path, np.uint8))
        self.input = Port(INPUT_NAME, (), "float32")

    def run(self, tensor: np.ndarray) -> Named:
        names = self._net.getUnconnectedOutLayersNames()
        self._net.setInput(tensor)
        return dict(zip(names, map(np.array, self._net.forward(names)), strict=True))


def _output_name(port: Any, place: int) -> str:
    """Return the name that an OpenVINO output was declared under. Merged nodes leave it others too."""
    declared = port.node.friendly_name.partition("/sink_port")[0]
    return declared if declared in port.names else min(port.names, key=len, default=f"output{place}")


class _OpenVinoFile(ModelFile):
    def __init__(self, path: Path) -> None:
        model = core().read_model(path)
        port = _only(model.inputs)
        shape = tuple(side.get_length() if side.is_static else -1 for side in port.partial_shape)
        self.input = Port(INPUT_NAME, shape, port.element_type.to_dtype().name)
        is_quantised = any(node.get_type_name() == "FakeQuantize" for node in model.get_ops())
        types = {
            node.get_output_element_type(0).get_type_name()
            for node in model.get_ops()
            if node.get_type_name() == "Constant"
        }
        self.number_format = _lowest(is_quantised, "f16" in types)
        for reader in (one.get_node() for one in port.get_target_inputs()):
            limits = [one.get_node() for one in reader.input_values()[1:3]]
            if reader.get_type_name() == "FakeQuantize" and all(one.get_type_name() == "Constant" for one in limits):
                self.quantized_range = float(limits[0].data.min()), float(limits[1].data.max())
        self._model = core().compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})

    def run(self, tensor: np.ndarray) -> Named:
        results = self._model(tensor).items()
        return {_output_name(port, place): value for place, (port, value) in enumerate(results)}


def _ncnn_detection_layer(text: str) -> dict[str, tuple[Anchors, float]]:
    """Read the layer in which ncnn's Darknet converter ends a model: the blobs that it decodes, and by what."""
    line = re.search(r"^Yolov3DetectionOutput\s.*", text, re.MULTILINE)
    if line is None:
        return {}
    _, _, inputs, outputs, *rest = line[0].split()
    blobs = rest[: int(inputs)]
    lists = {}
    for key, _, listed in (entry.partition("=") for entry in rest[int(inputs) + int(outputs) :]):
        values = [float(value) for value in listed.split(",") if value]
        # In the older spelling, a list has a key of -23300 less its number, and starts with its length.
        lists[-23300 - int(key) if int(key) < 0 else int(key)] = values[1:] if int(key) < 0 else values
    sides, mask, scales = lists[4], lists[5], lists[6]
    anchors = [(sides[2 * int(slot)], sides[2 * int(slot) + 1]) for slot in mask]
    count = len(anchors) // len(blobs)
    return {blob: (tuple(anchors[place * count :][:count]), scales[place]) for place, blob in enumerate(blobs)}


class _NcnnFile(ModelFile):
    def __init__(self, path: Path) -> None:
        self._ncnn = require("ncnn")
        self._net = net = self._ncnn.Net()
        net.opt.use_fp16_packed = net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = False
        net.opt.use_bf16_storage = False
        weights = path.with_suffix(".bin")
        with ascii_source(path, weights.suffix) as source:
            if net.load_param(str(source)) or net.load_model(str(source.with_suffix(weights.suffix))):
                raise ValueError(f"it and {weights.name} do not load: one is missing, cut short or from another model")
        text = path.read_text(errors="replace")
        sides = re.search(r"^Input\s.* 0=(\d+) 1=(\d+) 2=(\d+)", text, re.MULTILINE)
        shape = (1, *map(int, sides.groups()[::-1])) if sides else ()
        self.input = Port(_only(net.input_names()), shape, "float32")
        is_quantised = re.search(r"^Convolution.* 8=[1-9]", text, re.MULTILINE) is not None
        self.number_format = _lowest(is_quantised, weights.read_bytes().startswith(_NCNN_HALF_TAG))
        self.decoded_with = _ncnn_detection_layer(text)
        # That layer gives nothing where nothing is found, so the heads before it are read.
        self._outputs = list(self.decoded_with or net.output_names())

    def run(self, tensor: np.ndarray) -> Named:
        with self._net.create_extractor() as extractor:
            extractor.input(self.input.name, self._ncnn.Mat(tensor[0]).clone())
            return {name: np.array(extractor.extract(name)[1])[None] for name in self._outputs}


class _LiteRtFile(ModelFile):
    def __init__(self, path: Path) -> None:
        library = require("ai_edge_litert.interpreter")
        self._model = library.Interpreter(model_content=path.read_bytes(), num_threads=usable_cores())
        self._model.allocate_tensors()
        self._port = port = _only(self._model.get_input_details())
        self.input = Port(
            port["name"], tuple(port["shape"].tolist()), np.dtype(port["dtype"]).name, *port["quantization"]
        )
        types = {np.dtype(one["dtype"]).name for one in self._model.get_tensor_details() if np.prod(one["shape"]) > 1}
        self.number_format = _lowest(
            bool(types & {"int8", "uint8"} - {self.input.dtype}) or bool(self.input.scale), "float16" in types
        )
        if self.input.scale:
            self.quantized_range = _range_of(port["dtype"], self.input.scale, self.input.zero_point)

    def run(self, tensor: np.ndarray) -> Named:
        self._model.set_tensor(self._port["index"], tensor)
        self._model.invoke()
        outputs = {}
        for port in self._model.get_output_details():
            scale, zero_point = port["quantization"]
            values = self._model.get_tensor(port["index"]).astype(np.float32)
            outputs[port["name"]] = (values - zero_point) * np.float32(scale or 1)
        return outputs


class _PaddleLiteFile(ModelFile):
    def __init__(self, path: Path) -> None:
        lite = require("paddlelite.lite")
        config = lite.MobileConfig()
        config.set_model_from_file(str(path))
        self._predictor = lite.create_paddle_predictor(config)
        self.input = Port(INPUT_NAME, (), "float32")

    def run(self, tensor: np.ndarray) -> Named:
        # Its wheel was built for NumPy 1, and under NumPy 2 copies arrays wrongly without a word. Lists are safe.
        given = self._predictor.get_input(0)
        given.resize(tensor.shape)
        given.set_float_data(tensor.ravel().tolist())
        self._predictor.run()
        outputs = {
            name: self._predictor.get_output(place) for place, name in enumerate(self._predictor.get_output_names())
        }
        return {name: np.array(one.float_data(), np.float32).reshape(one.shape()) for name, one in outputs.items()}


class _PaddleFile(ModelFile):
    def __init__(self, path: Path) -> None:
        let_crashes_end_the_process()
        self._predictor = open_predictor(path)
        self.input = Port(INPUT_NAME, (), "float32")

    def run(self, tensor: np.ndarray) -> Named:
        predictor = self._predictor
        sizes = np.tile(np.array(tensor.shape[2:], np.float32), (len(tensor), 1))
        inputs = {INPUT_NAME: tensor, "im_shape": sizes, "scale_factor": np.ones_like(sizes)}
        return dict(zip(predictor.get_output_names(), run_named(predictor, inputs), strict=True))


# Each runtime's package, and what opens a file in it.
RUNTIMES: dict[Runtime, tuple[str, Callable[[Path], ModelFile]]] = {
    Runtime.ONNXRUNTIME: ("onnxruntime", _OnnxRuntimeFile),
    Runtime.OPENCV: ("cv2", _OpenCvFile),
    Runtime.OPENVINO: ("openvino", _OpenVinoFile),
    Runtime.NCNN: ("ncnn", _NcnnFile),
    Runtime.LITERT: ("ai_edge_litert", _LiteRtFile),
    Runtime.PADDLE_LITE: ("paddlelite", _PaddleLiteFile),
    Runtime.PADDLE: ("paddle", _PaddleFile),
}


def open_model_file(runtime: Runtime, path: Path) -> ModelFile:
    """Load a file in a runtime."""
    return RUNTIMES[runtime][1](path)

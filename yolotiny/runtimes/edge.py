"""The runtimes of small devices: ncnn, LiteRT and Paddle Lite. The last two take one image at a time, on every core."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from yolotiny.extras import require
from yolotiny.files.ascii_paths import ascii_source
from yolotiny.runtimes.artifact import Port, StoredAs, narrowest, range_of
from yolotiny.runtimes.machine import cpu_flags
from yolotiny.runtimes.session import Session, only_input
from yolotiny.spec.heads.anchors import Anchors
from yolotiny.spec.layout import Named

_NCNN_HALF_TAG = b"\x47\x6b\x30\x01"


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


def _is_ncnn_int8(path: Path) -> bool:
    return re.search(rb"^Convolution.* 8=[1-9]", path.read_bytes(), re.MULTILINE) is not None


class NcnnSession(Session):
    """One copy of the model for every core at once, and for streams one that each core runs by itself."""

    def _new_copy(self, threads: int) -> Any:
        net = self._ncnn.Net()
        net.opt.use_fp16_packed = net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = False
        net.opt.use_bf16_storage = False
        net.opt.num_threads = threads
        path = self.artifact.checked()
        # With VNNI, plain int8 sums take half the time of Winograd's.
        net.opt.use_winograd_convolution = not (_is_ncnn_int8(path) and "avx512_vnni" in cpu_flags())
        weights = path.with_suffix(".bin")
        with ascii_source(path, weights.suffix) as source:
            if net.load_param(str(source)) or net.load_model(str(source.with_suffix(weights.suffix))):
                raise ValueError(f"it and {weights.name} do not load: one is missing, cut short or from another model")
        return net

    def _copy(self, threads: int) -> Any:
        with self._lock, self.loading():
            if threads not in self._copies:
                self._copies[threads] = self._new_copy(threads)
        return self._copies[threads]

    def _load(self) -> None:
        self._ncnn = require("ncnn")
        self._copies: dict[int, Any] = {}
        net = self._copy(self.options.threads)
        path = self.artifact.path
        weights = path.with_suffix(".bin")
        text = path.read_text(errors="replace")
        sides = re.search(r"^Input\s.* 0=(\d+) 1=(\d+) 2=(\d+)", text, re.MULTILINE)
        shape = (1, *map(int, sides.groups()[::-1])) if sides else ()
        self.input = Port(only_input(net.input_names()), shape, "float32")
        number_format = narrowest(_is_ncnn_int8(path), weights.read_bytes().startswith(_NCNN_HALF_TAG))
        self.stored_as = StoredAs(number_format, decoded_with=_ncnn_detection_layer(text))
        # That layer gives nothing where nothing is found, so the heads before it are read.
        self._outputs = list(self.stored_as.decoded_with or net.output_names())

    def run(self, tensor: np.ndarray, *, streaming: bool = False) -> Named:
        with self._copy(1 if streaming else self.options.threads).create_extractor() as extractor:
            extractor.input(self.input.name, self._ncnn.Mat(tensor[0]).clone())
            return {name: np.array(extractor.extract(name)[1])[None] for name in self._outputs}


class LiteRtSession(Session):
    def _load(self) -> None:
        library = require("ai_edge_litert.interpreter")
        self._model = library.Interpreter(model_content=self.artifact.read_bytes(), num_threads=self.options.threads)
        self._model.allocate_tensors()
        self._port = port = only_input(self._model.get_input_details())
        dtype = np.dtype(port["dtype"]).name
        self.input = Port(port["name"], tuple(port["shape"].tolist()), dtype, *port["quantization"])
        types = {np.dtype(one["dtype"]).name for one in self._model.get_tensor_details() if np.prod(one["shape"]) > 1}
        is_quantized = bool(types & {"int8", "uint8"} - {dtype}) or bool(self.input.scale)
        covered = range_of(dtype, self.input.scale, self.input.zero_point) if self.input.scale else None
        self.stored_as = StoredAs(narrowest(is_quantized, "float16" in types), covered)

    def run(self, tensor: np.ndarray, *, streaming: bool = False) -> Named:
        outputs = {}
        with self._lock:
            self._model.set_tensor(self._port["index"], tensor)
            self._model.invoke()
            for port in self._model.get_output_details():
                scale, zero_point = port["quantization"]
                values = self._model.get_tensor(port["index"]).astype(np.float32)
                outputs[port["name"]] = (values - zero_point) * np.float32(scale or 1)
        return outputs


class PaddleLiteSession(Session):
    def _load(self) -> None:
        lite = require("paddlelite.lite")
        config = lite.MobileConfig()
        config.set_model_from_file(str(self.artifact.checked()))
        self._predictor = lite.create_paddle_predictor(config)

    def run(self, tensor: np.ndarray, *, streaming: bool = False) -> Named:
        with self._lock:
            # Its wheel was built for NumPy 1, and under NumPy 2 copies arrays wrongly without a word. Lists are safe.
            given = self._predictor.get_input(0)
            given.resize(tensor.shape)
            given.set_float_data(tensor.ravel().tolist())
            self._predictor.run()
            names = self._predictor.get_output_names()
            outputs = {name: self._predictor.get_output(place) for place, name in enumerate(names)}
            return {name: np.array(one.float_data(), np.float32).reshape(one.shape()) for name, one in outputs.items()}

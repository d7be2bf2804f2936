"""ONNX through OpenCV's dnn module, which every install has."""

import threading

import cv2
import numpy as np

from yolotiny.runtimes.session import Backend, BackendOptions, Heads


def _model_bytes(options: BackendOptions) -> np.ndarray:
    """Return the ONNX file. OpenCV 4 works out its shapes as it loads, and needs a size that the strides divide."""
    if not cv2.__version__.startswith("4."):
        return np.fromfile(options.model(), np.uint8)
    import onnx

    model = onnx.load_from_string(options.model().read_bytes())
    _, _, height, width = model.graph.input[0].type.tensor_type.shape.dim
    width.dim_value, height.dim_value = options.spec.size
    return np.frombuffer(model.SerializeToString(), np.uint8)


class OpenCvBackend(Backend):
    """One network, which one thread at a time may use."""

    def __init__(self, options: BackendOptions) -> None:
        super().__init__(options)
        # OpenCV has one pool for the whole process, so it is only ever made smaller.
        cv2.setNumThreads(min(options.threads, cv2.getNumThreads()))
        self._net = cv2.dnn.readNetFromONNX(_model_bytes(options))
        self._outputs = sorted(self._net.getUnconnectedOutLayersNames(), key=lambda name: (len(name), name))
        self._lock = threading.Lock()

    def raw(self, image: np.ndarray, *, streaming: bool = False) -> Heads:
        with self._lock:
            self._net.setInput(image)
            return [np.array(output) for output in self._net.forward(self._outputs)]

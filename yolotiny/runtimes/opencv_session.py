"""ONNX through OpenCV's dnn module, which every install has."""

import cv2
import numpy as np

from yolotiny.runtimes.artifact import Artifact
from yolotiny.runtimes.session import Session
from yolotiny.spec.layout import Named


def _model_bytes(artifact: Artifact) -> bytes:
    """Return the ONNX file. OpenCV 4 works out its shapes as it loads, and needs a size that the strides divide."""
    if not (cv2.__version__.startswith("4.") and artifact.is_flexible):
        return artifact.read_bytes()
    import onnx

    model = onnx.load_from_string(artifact.read_bytes())
    _, _, height, width = model.graph.input[0].type.tensor_type.shape.dim
    width.dim_value, height.dim_value = artifact.spec.size
    return model.SerializeToString()


class OpenCvSession(Session):
    """One network, which one thread at a time may use."""

    def _load(self) -> None:
        # OpenCV has one pool for the whole process, so it is only ever made smaller.
        cv2.setNumThreads(min(self.options.threads, cv2.getNumThreads()))
        self._net = cv2.dnn.readNetFromONNX(np.frombuffer(_model_bytes(self.artifact), np.uint8))
        self._outputs = sorted(self._net.getUnconnectedOutLayersNames(), key=lambda name: (len(name), name))

    def run(self, tensor: np.ndarray, *, streaming: bool = False) -> Named:
        with self._lock:
            self._net.setInput(tensor)
            return self._named(self._outputs, list(map(np.array, self._net.forward(self._outputs))))

"""Run a model that has no bundle yet."""

import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from yolotiny.exporting.onnx_writer import build_onnx
from yolotiny.measuring.accuracy import for_scoring
from yolotiny.predicting.detections import Detections
from yolotiny.predicting.pipeline import detect_with
from yolotiny.runtimes.machine import usable_cores
from yolotiny.runtimes.onnxruntime_session import open_session
from yolotiny.spec.spec import INPUT_NAME, Model

_TIMED_RUNS = 30


class LoadedModel:
    """A model in ONNX Runtime."""

    def __init__(self, model: Model, threads: int | None = None) -> None:
        self._spec = for_scoring(model.spec)
        self._session = open_session(build_onnx(model.folded()).SerializeToString(), threads or usable_cores())

    def heads(self, inputs: np.ndarray) -> list[np.ndarray]:
        return self._session.run(None, {INPUT_NAME: inputs})

    def detect(self, path: Path) -> Detections:
        """Detect in an image, at the thresholds for AP."""
        return detect_with(self.heads, path, self._spec)

    def seconds(self) -> float:
        """Time one run of the network."""
        steps = self._spec.preprocessing
        inputs = steps.to_input(np.zeros((1, steps.height, steps.width, 3), np.uint8))
        start = time.perf_counter()
        self.heads(inputs)
        return time.perf_counter() - start


def best_times(models: Sequence[Model]) -> list[float]:
    """Return each model's best time in seconds. They take turns, so that a busy moment hurts all alike."""
    runners = [LoadedModel(model) for model in models]
    return np.min([[runner.seconds() for runner in runners] for _ in range(_TIMED_RUNS)], 0).tolist()

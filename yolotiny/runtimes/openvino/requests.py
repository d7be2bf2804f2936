"""OpenVINO's inference requests: each has buffers of its own, and serves one thread at a time."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, Generic, TypeVar

import numpy as np

from yolotiny.extras import require

R = TypeVar("R")


class Request:
    """A request for a model with one input. It shows outputs that are `channels_last` as [N, C, H, W]."""

    def __init__(self, model: Any, channels_last: bool) -> None:
        self._channels_last = channels_last
        self._request = model.create_infer_request()
        # With a free shape, the outputs move whenever any request of the same model has run on a larger input.
        self._outputs_move = any(port.get_partial_shape().is_dynamic for port in (*model.inputs, *model.outputs))
        self._input = np.empty(0)
        self._views: list[np.ndarray] = []

    def _feed(self, data: np.ndarray) -> None:
        if data.shape != self._input.shape:
            self._input = np.empty(data.shape, data.dtype)
            self._request.set_input_tensor(require("openvino").Tensor(self._input, shared_memory=True))
        # For a small network, the copy costs less than binding a new tensor and asking for the outputs again.
        self._input[...] = data

    def _outputs(self) -> list[np.ndarray]:
        if self._outputs_move or not self._views:
            arrays = [tensor.data for tensor in self._request.output_tensors]
            self._views = [one.transpose(0, 3, 1, 2) for one in arrays] if self._channels_last else arrays
        return self._views

    def run(self, data: np.ndarray) -> list[np.ndarray]:
        """Return the outputs, which the next run overwrites."""
        self._feed(data)
        self._request.infer(share_outputs=True)
        return self._outputs()

    def start(self, data: np.ndarray) -> None:
        """Queue a run on OpenVINO's own threads, which never wait for Python's lock."""
        self._feed(data)
        self._request.start_async()

    def wait(self) -> list[np.ndarray]:
        """Return the outputs of the run that was started."""
        self._request.wait()
        return self._outputs()


class Compiled(Generic[R]):
    """A model that is compiled on first use, while other threads go on with other models, and its idle requests."""

    def __init__(self, compile_model: Callable[[], Callable[[], R]]) -> None:
        """`compile_model` returns the function that makes a request."""
        self._maker = cache(compile_model)
        self._lock = threading.Lock()
        self._idle: list[R] = []

    def take(self) -> R:
        with self._lock:
            return self._idle.pop() if self._idle else self._maker()()

    def give_back(self, request: R) -> None:
        self._idle.append(request)

    @contextmanager
    def borrowed(self) -> Iterator[R]:
        request = self.take()
        yield request
        self.give_back(request)

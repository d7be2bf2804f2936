"""Paddle Inference."""

from pathlib import Path

import numpy as np

from yolotiny.concurrency.children import ChildFailedError, in_child
from yolotiny.errors import log
from yolotiny.extras import require
from yolotiny.files.cache import recall, remember
from yolotiny.files.disk import sha256
from yolotiny.runtimes.choices import NumberFormat
from yolotiny.runtimes.machine import describe
from yolotiny.runtimes.paddle_inference import let_crashes_end_the_process, open_predictor, run_named, run_predictor
from yolotiny.runtimes.session import Session
from yolotiny.spec.agreement import difference
from yolotiny.spec.layout import Named
from yolotiny.spec.preprocessing import Preprocessing
from yolotiny.spec.spec import INPUT_NAME


def _onednn_agrees(graph: Path, planes: int, height: int, width: int) -> bool:
    let_crashes_end_the_process()
    plain = open_predictor(graph)
    fast = open_predictor(graph, onednn=True)
    for shape in ((1, planes, height, width), (2, planes, width, height)):
        image = np.random.default_rng(0).random(shape, np.float32)
        pairs = zip(run_predictor(fast, image), run_predictor(plain, image), strict=True)
        if any(gap > allowed for gap, allowed in (difference(*pair) for pair in pairs)):
            return False
    return True


def _onednn_is_safe(graph: Path, steps: Preprocessing) -> bool:
    """Try oneDNN in a child process, once for each graph and machine. It crashes the process on some graphs."""
    if graph.suffix == ".json":
        return False
    key = f"oneDNN {sha256(graph.read_bytes())} {require('paddle').__version__} {describe()}"
    if (verdict := recall(key)) is not None:
        return bool(verdict == b"safe")
    try:
        safe = in_child(_onednn_agrees, graph.absolute(), steps.planes, steps.height, steps.width)
    except ChildFailedError:
        safe = False
    remember(key, b"safe" if safe else b"unsafe")
    return safe


class PaddleSession(Session):
    """A bundle runs with oneDNN where that is safe, which is several times faster. Any other graph runs as it is."""

    def _use_onednn(self, graph: Path) -> bool:
        if self.options.gpu is not None or not (self.artifact.is_flexible and self.options.tries_onednn):
            return False
        if not (safe := _onednn_is_safe(graph, self.artifact.spec.preprocessing)):
            log.warning("oneDNN is not safe for %s, so Paddle runs without it, several times slower.", graph)
        return safe

    def _load(self) -> None:
        if not self.artifact.is_flexible:
            let_crashes_end_the_process()
        graph = self.artifact.checked()
        gpu = self.options.gpu
        onednn = self._use_onednn(graph)
        half = self.artifact.number_format is NumberFormat.FP16
        # Paddle's own kernels only slow down with more threads.
        self._predictor = open_predictor(
            graph, self.options.threads if onednn else 1, onednn=onednn, gpu=gpu, half=half
        )
        if gpu is not None:
            self.run_blank()

    def run(self, tensor: np.ndarray, *, streaming: bool = False) -> Named:
        # PaddleDetection's graphs are told that each image is a source of its own size.
        sizes = np.tile(np.array(tensor.shape[2:], np.float32), (len(tensor), 1))
        inputs = {INPUT_NAME: tensor, "im_shape": sizes, "scale_factor": np.ones_like(sizes)}
        with self._lock:
            return self._named(self._predictor.get_output_names(), run_named(self._predictor, inputs))

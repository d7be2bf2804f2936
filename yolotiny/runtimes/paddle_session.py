"""Paddle Inference."""

import threading
from contextlib import suppress
from pathlib import Path

import numpy as np

from yolotiny.bundle.reference import difference
from yolotiny.bundle.variants import NumberFormat
from yolotiny.concurrency.children import ChildFailedError, in_child
from yolotiny.errors import YolotinyError, log
from yolotiny.extras import require
from yolotiny.files.disk import cache_folder, sha256, write_file
from yolotiny.runtimes.machine import describe
from yolotiny.runtimes.paddle_inference import let_crashes_end_the_process, open_predictor, run_predictor
from yolotiny.runtimes.session import Backend, BackendOptions, Heads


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


def _onednn_is_safe(graph: Path, options: BackendOptions) -> bool:
    """Try oneDNN in a child process, once for each graph and machine. It crashes the process on some graphs."""
    if graph.suffix == ".json":
        return False
    setup = f"{require('paddle').__version__} {describe()}".encode()
    verdict = cache_folder() / "onednn" / sha256(graph.read_bytes() + setup)
    with suppress(OSError):
        return verdict.read_bytes() == b"safe"
    steps = options.preprocessing
    try:
        safe = in_child(_onednn_agrees, graph.absolute(), steps.planes, steps.height, steps.width)
    except ChildFailedError:
        safe = False
    with suppress(YolotinyError):
        write_file(verdict, "safe" if safe else "unsafe")
    return safe


class PlainPaddleBackend(Backend):
    """Paddle's own kernels on the graph as it was saved."""

    def __init__(self, options: BackendOptions) -> None:
        super().__init__(options)
        graph = options.model()
        self._lock = threading.Lock()
        onednn = self._use_onednn(graph)
        half = options.number_format is NumberFormat.FP16
        # Paddle's own kernels only slow down with more threads.
        self._predictor = open_predictor(
            graph, options.threads if onednn else 1, onednn=onednn, gpu=options.gpu, half=half
        )
        if options.gpu is not None:
            self.run_blank()

    def _use_onednn(self, graph: Path) -> bool:
        return False

    def raw(self, image: np.ndarray, *, streaming: bool = False) -> Heads:
        with self._lock:
            return run_predictor(self._predictor, image)


class PaddleBackend(PlainPaddleBackend):
    """Paddle with oneDNN where that is safe, which is several times faster."""

    def _use_onednn(self, graph: Path) -> bool:
        if self.options.gpu is not None:
            return False
        if not (safe := _onednn_is_safe(graph, self.options)):
            log.warning("oneDNN is not safe for %s, so Paddle runs without it, several times slower.", graph)
        return safe

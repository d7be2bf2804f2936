"""Paddle Inference. Run as a program, it tries oneDNN on one model: GRAPH PLANES HEIGHT WIDTH."""

import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from yolotiny.backends.backend import Backend, BackendOptions, Heads
from yolotiny.bundle.reference import difference
from yolotiny.errors import YolotinyError, log
from yolotiny.support.extras import require
from yolotiny.support.files import sha256, write_file
from yolotiny.support.machine import cache_folder, describe

_PROBE_SECONDS = 300
_CACHED_SHAPES = 16


@contextmanager
def _muted() -> Iterator[None]:
    """Paddle's passes print their progress from C++ whatever the log level, which would corrupt JSON output."""
    sys.stdout.flush()
    saved = {stream: os.dup(stream) for stream in (1, 2)}
    try:
        with open(os.devnull, "wb") as nowhere:
            for stream in saved:
                os.dup2(nowhere.fileno(), stream)
        yield
    finally:
        for stream, copy in saved.items():
            os.dup2(copy, stream)
            os.close(copy)


def open_predictor(
    graph: Path, threads: int = 1, *, onednn: bool = False, gpu: int | None = None, half: bool = False
) -> Any:
    paddle = require("paddle", "The paddle backend")
    if graph.suffix == ".json" and paddle.__version__.startswith("2."):
        raise YolotinyError(f"{graph} is a PIR model, which Paddle {paddle.__version__} cannot run. Use Paddle 3.")
    config = paddle.inference.Config(str(graph), str(graph.with_suffix(".pdiparams")))
    config.disable_glog_info()
    config.set_cpu_math_library_num_threads(threads)
    if gpu is not None:
        if not paddle.is_compiled_with_cuda():
            raise YolotinyError(
                f'cuda:{gpu} is not usable: this Paddle is a CPU build. Install "yolotiny[gpu]" instead.'
            )
        if gpu >= (count := paddle.device.cuda.device_count()):
            raise YolotinyError(f"cuda:{gpu} is not usable: Paddle sees {count} GPUs. Check `nvidia-smi`.")
        precisions = paddle.inference.PrecisionType
        config.enable_use_gpu(256, gpu, precisions.Half if half else precisions.Float32)
    elif onednn:
        config.enable_mkldnn()
        config.set_mkldnn_cache_capacity(_CACHED_SHAPES)
    else:
        config.disable_mkldnn()
        config.switch_ir_optim(False)
    with _muted():
        return paddle.inference.create_predictor(config)


def run_predictor(predictor: Any, image: np.ndarray) -> Heads:
    predictor.get_input_handle(predictor.get_input_names()[0]).copy_from_cpu(np.ascontiguousarray(image))
    predictor.run()
    return [predictor.get_output_handle(name).copy_to_cpu() for name in predictor.get_output_names()]


def _onednn_is_safe(graph: Path, options: BackendOptions) -> bool:
    """oneDNN crashes the process on some graphs, so a child tries each graph first, once for each machine."""
    if graph.suffix == ".json":
        return False
    setup = f"{require('paddle').__version__} {describe()}".encode()
    verdict = cache_folder() / "onednn" / sha256(graph.read_bytes() + setup)
    with suppress(OSError):
        return verdict.read_text() == "safe"
    steps = options.preprocessing
    command = [sys.executable, "-m", __name__, *map(str, (graph, steps.planes, steps.height, steps.width))]
    try:
        safe = subprocess.run(command, capture_output=True, timeout=_PROBE_SECONDS, check=False).returncode == 0
    except subprocess.TimeoutExpired:
        return False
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
        half = options.precision == "fp16"
        # Paddle's own kernels only slow down with more threads.
        self._predictor = open_predictor(
            graph, options.threads if onednn else 1, onednn=onednn, gpu=options.gpu, half=half
        )

    def _use_onednn(self, graph: Path) -> bool:
        return False

    def raw(self, image: np.ndarray, *, streaming: bool = False) -> Heads:
        with self._lock:
            return run_predictor(self._predictor, image)


class PaddleBackend(PlainPaddleBackend):
    def _use_onednn(self, graph: Path) -> bool:
        if self.options.gpu is not None:
            return False
        if not (safe := _onednn_is_safe(graph, self.options)):
            log.warning("oneDNN is not safe for %s, so Paddle runs without it, several times slower.", graph)
        return safe


def _probe(graph: Path, planes: int, height: int, width: int) -> bool:
    plain = open_predictor(graph)
    fast = open_predictor(graph, onednn=True)
    for shape in ((1, planes, height, width), (2, planes, width, height)):
        image = np.random.default_rng(0).random(shape, np.float32)
        pairs = zip(run_predictor(fast, image), run_predictor(plain, image), strict=True)
        if any(gap > allowed for gap, allowed in (difference(*pair) for pair in pairs)):
            return False
    return True


if __name__ == "__main__":
    sys.exit(0 if _probe(Path(sys.argv[1]), *map(int, sys.argv[2:])) else 1)

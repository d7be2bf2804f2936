"""Paddle Inference."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from yolotiny.backends.backend import Backend, BackendOptions, Heads
from yolotiny.bundle.reference import difference
from yolotiny.bundle.variants import Arithmetic
from yolotiny.errors import UnavailableError, YolotinyError, log
from yolotiny.support.cards import describe_card, turn_tf32_off
from yolotiny.support.children import ChildFailedError, in_child
from yolotiny.support.extras import require
from yolotiny.support.files import sha256, write_file
from yolotiny.support.machine import cache_folder, describe

_CACHED_SHAPES = 16


@contextmanager
def _muted() -> Iterator[None]:
    """Silence the process's output. Paddle's passes print from C++ whatever the log level, which corrupts JSON."""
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


def require_card(paddle: Any, gpu: int) -> None:
    """Refuse a card that this build of Paddle cannot compute on."""
    if not paddle.is_compiled_with_cuda():
        cause = "it is a CPU build"
    elif gpu >= (count := paddle.device.cuda.device_count()):
        cause = f"it sees {count} GPUs"
    # The build for CUDA 11 counts newer cards, and then aborts on them.
    elif paddle.version.cuda().startswith("11.") and paddle.device.cuda.get_device_capability(gpu)[0] >= 9:
        cause = "its build for CUDA 11 has no code for this card"
    else:
        return
    raise UnavailableError(
        f"{describe_card(gpu)} is not usable with Paddle {paddle.__version__}: {cause}. "
        'Predict with pip install "yolotiny[cuda]"; to train, install a Paddle build for this card.'
    )


def _config(paddle: Any, graph: Path) -> Any:
    parameters = graph.with_suffix(".pdiparams")
    if str(graph).isascii() or graph.suffix == ".json":
        return paddle.inference.Config(str(graph), str(parameters))
    # On Windows, Paddle cannot open a path that is not ASCII.
    config = paddle.inference.Config()
    contents = graph.read_bytes(), parameters.read_bytes()
    config.set_model_buffer(contents[0], len(contents[0]), contents[1], len(contents[1]))
    return config


def open_predictor(
    graph: Path, threads: int = 1, *, onednn: bool = False, gpu: int | None = None, half: bool = False
) -> Any:
    """Load a graph and the parameters beside it."""
    paddle = require("paddle", "The paddle backend")
    if graph.suffix == ".json" and paddle.__version__.startswith("2."):
        raise YolotinyError(f"{graph} is a PIR model, which Paddle {paddle.__version__} cannot run. Use Paddle 3.")
    config = _config(paddle, graph)
    config.disable_glog_info()
    config.set_cpu_math_library_num_threads(threads)
    if gpu is not None:
        turn_tf32_off()
        require_card(paddle, gpu)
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
    """Run a predictor that has one input."""
    predictor.get_input_handle(predictor.get_input_names()[0]).copy_from_cpu(np.ascontiguousarray(image))
    predictor.run()
    return [predictor.get_output_handle(name).copy_to_cpu() for name in predictor.get_output_names()]


def let_crashes_end_the_process() -> None:
    """Remove Paddle's signal handler, for a child process. After some crashes it would sleep for ever."""
    require("paddle").disable_signal_handler()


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
        half = options.arithmetic is Arithmetic.FP16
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

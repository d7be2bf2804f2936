"""Load and run a graph with Paddle Inference."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from yolotiny.errors import UnavailableError
from yolotiny.extras import require
from yolotiny.files.ascii_paths import ascii_source
from yolotiny.runtimes.gpus import describe_gpu, turn_tf32_off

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


def require_gpu(paddle: Any, gpu: int) -> None:
    """Refuse a GPU that this build of Paddle cannot compute on."""
    if not paddle.is_compiled_with_cuda():
        cause = "it is a CPU build"
    elif gpu >= (count := paddle.device.cuda.device_count()):
        cause = f"it sees {count} GPUs"
    # The build for CUDA 11 counts newer GPUs, and then aborts on them.
    elif paddle.version.cuda().startswith("11.") and paddle.device.cuda.get_device_capability(gpu)[0] >= 9:
        cause = "its build for CUDA 11 has no code for this GPU"
    else:
        return
    raise UnavailableError(
        f"{describe_gpu(gpu)} is not usable with Paddle {paddle.__version__}: {cause}. "
        'Predict with pip install "yolotiny[cuda]"; to train, install a Paddle build for this GPU.'
    )


def _config(paddle: Any, graph: Path, threads: int, onednn: bool, gpu: int | None, half: bool) -> Any:
    config = paddle.inference.Config(str(graph), str(graph.with_suffix(".pdiparams")))
    config.disable_glog_info()
    config.set_cpu_math_library_num_threads(threads)
    if gpu is not None:
        turn_tf32_off()
        require_gpu(paddle, gpu)
        precisions = paddle.inference.PrecisionType
        config.enable_use_gpu(256, gpu, precisions.Half if half else precisions.Float32)
    elif onednn:
        config.enable_mkldnn()
        config.set_mkldnn_cache_capacity(_CACHED_SHAPES)
    else:
        config.disable_mkldnn()
        config.switch_ir_optim(False)
    return config


def open_predictor(
    graph: Path, threads: int = 1, *, onednn: bool = False, gpu: int | None = None, half: bool = False
) -> Any:
    """Load a graph and the parameters beside it."""
    paddle = require("paddle", "The paddle backend")
    if graph.suffix == ".json" and paddle.__version__.startswith("2."):
        raise UnavailableError(f"{graph} is a PIR model, which Paddle {paddle.__version__} cannot run. Use Paddle 3.")
    with ascii_source(graph, ".pdiparams") as source:
        config = _config(paddle, source, threads, onednn, gpu, half)
        with _muted():
            return paddle.inference.create_predictor(config)


def run_named(predictor: Any, inputs: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    """Run a predictor on those of `inputs` that it takes."""
    for name in predictor.get_input_names():
        predictor.get_input_handle(name).copy_from_cpu(np.ascontiguousarray(inputs[name]))
    predictor.run()
    return [predictor.get_output_handle(name).copy_to_cpu() for name in predictor.get_output_names()]


def run_predictor(predictor: Any, image: np.ndarray) -> list[np.ndarray]:
    """Run a predictor that has one input."""
    return run_named(predictor, {predictor.get_input_names()[0]: image})


def let_crashes_end_the_process() -> None:
    """Remove Paddle's signal handler, for a child process. After some crashes it would sleep for ever."""
    require("paddle").disable_signal_handler()


def parse_program(data: bytes) -> Any:
    """Parse a `.pdmodel` with Paddle's own schema, which keeps every field when it is written again."""
    return require("paddle.base.proto.framework_pb2").ProgramDesc.FromString(data)

"""Import optional frameworks quietly and offline, or name the install line."""

import logging
import os
import signal
import sys
import threading
import warnings
import zlib  # noqa: F401  Paddle 2.6 crashes in its own zlib symbols unless this loads first
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from yolotiny.concurrency.signals import uninterrupted
from yolotiny.errors import UnavailableError, YolotinyError, gist

_EXTRAS = {
    "ai_edge_litert": "edge",
    "ai_edge_quantizer": "edge",
    "av": "video",
    "fastapi": "serve",
    "flatbuffers": "edge",
    "ncnn": "edge",
    "nvidia": "dali",
    "paddlelite": "edge",
    "pi_heif": "heic",
    "prometheus_client": "serve",
    "uvicorn": "serve",
    "matplotlib": "cpu",
    "nncf": "openvino",
    "onnxruntime": "runtime",
    "onnxruntime_ep_webgpu": "webgpu",
    "openvino": "openvino",
    "paddle": "cpu",
    "pyarrow": "ray",
    "ray": "ray",
}

NO_REPORTING = {"ORT_DISABLE_TELEMETRY": "1", "NNCF_CI": "1", "RAY_USAGE_STATS_ENABLED": "0"}


def installed(package: str) -> bool:
    """Say whether `package` can be found, without importing it."""
    try:
        return find_spec(package) is not None
    except (ImportError, ValueError):
        return False


def install_line(package: str) -> str:
    """Return the command that installs the extra which brings `package`."""
    extra = _EXTRAS.get(package.partition(".")[0])
    if extra == "serve" and installed("onnxruntime"):
        # [serve] brings ONNX Runtime's CPU build, which would overwrite one for the GPU.
        extra = "http"
    return f'pip install "yolotiny[{extra}]"' if extra else f"pip install {package}"


@contextmanager
def _host_settings_kept() -> Iterator[None]:
    """Undo what the block does to the root logger and to the handling of SIGTERM.

    Importing Paddle sets the logger to INFO and gives it a handler, which disables the user's `basicConfig`. It also
    takes over SIGTERM, and would end the process on the spot.
    """
    handlers = logging.root.handlers[:]
    level = logging.root.level
    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if on_sigterm is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_sigterm)
        logging.root.handlers[:] = handlers
        logging.root.setLevel(level)


def require_installed(package: str, purpose: str) -> None:
    """Raise UnavailableError, with the install line, unless `package` is installed."""
    if not installed(package):
        raise UnavailableError(f"{purpose} needs {package}, which is not installed. Run: {install_line(package)}")


def _import_first(module: str) -> Any:
    """Import a module that is not loaded yet."""
    os.environ.update(NO_REPORTING)
    os.environ.setdefault("GLOG_minloglevel", "2")
    # OpenVINO and NNCF fall back to silent stubs when their reporting client cannot be imported.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    warnings.filterwarnings("ignore", module=r"(paddle|nncf|openvino|ray)(\.|$)")
    # An interrupted import looks like a broken install, and `auto` would go on with another backend.
    with uninterrupted(), _host_settings_kept():
        return import_module(module)


def require(module: str, purpose: str = "This command") -> Any:
    """Import `module` with its usage reporting off, for this process and its children only."""
    package = module.partition(".")[0]
    try:
        return _import_first(module) if sys.modules.get(module) is None else import_module(module)
    except (ImportError, OSError) as error:
        # NVIDIA's packages share one name, so that one being there says nothing.
        require_installed(module if package == "nvidia" else package, purpose)
        raise YolotinyError(
            f"{purpose} needs {package}, which cannot be loaded ({gist(error)}). Run: {install_line(package)}"
        ) from error

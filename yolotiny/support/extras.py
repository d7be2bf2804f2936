"""Import optional frameworks quietly and offline, or name the install line."""

import logging
import os
import sys
import warnings
import zlib  # noqa: F401  Paddle 2.6 crashes in its own zlib symbols unless this loads first
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from yolotiny.errors import YolotinyError, gist

_EXTRAS = {
    "faster_coco_eval": "eval",
    "matplotlib": "cpu",
    "nncf": "cpu",
    "onnxruntime": "runtime",
    "openvino": "cpu",
    "paddle": "cpu",
    "pyarrow": "ray",
    "ray": "ray",
}

NO_REPORTING = {"ORT_DISABLE_TELEMETRY": "1", "NNCF_CI": "1", "RAY_USAGE_STATS_ENABLED": "0"}


def installed(package: str) -> bool:
    try:
        return find_spec(package) is not None
    except (ImportError, ValueError):
        return False


def install_line(package: str) -> str:
    return f'pip install "yolotiny[{_EXTRAS[package]}]"'


@contextmanager
def _root_logger_kept() -> Iterator[None]:
    """Importing Paddle sets the root logger to INFO and gives it a handler, which disables the user's `basicConfig`."""
    handlers = logging.root.handlers[:]
    level = logging.root.level
    try:
        yield
    finally:
        logging.root.handlers[:] = handlers
        logging.root.setLevel(level)


def require(module: str, purpose: str = "This command") -> Any:
    """Import `module` with its usage reporting off, for this process and its children only."""
    package = module.partition(".")[0]
    first = sys.modules.get(module) is None
    if first:
        os.environ.update(NO_REPORTING)
        os.environ.setdefault("GLOG_minloglevel", "2")
        # OpenVINO and NNCF fall back to silent stubs when their reporting client cannot be imported.
        sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", module=r"(paddle|nncf|openvino|ray)(\.|$)")
    try:
        with _root_logger_kept() if first else nullcontext():
            return import_module(module)
    except (ImportError, OSError) as error:
        cause = f"cannot be loaded ({gist(error)})" if installed(package) else "is not installed"
        raise YolotinyError(f"{purpose} needs {package}, which {cause}. Run: {install_line(package)}") from error

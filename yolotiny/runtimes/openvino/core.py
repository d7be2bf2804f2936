"""The one OpenVINO core that the whole process uses."""

import threading
from functools import cache
from typing import Any

import numpy as np

from yolotiny.extras import require

_STARTING = threading.Lock()


@cache
def _started_core() -> Any:
    openvino = require("openvino", "The openvino backend")
    # The bindings build their table of NumPy types at first use. That holds a C++ lock and gives up Python's, so a
    # second thread that needs the table just then deadlocks with the first. Here no other can be using OpenVINO yet.
    openvino.Tensor(openvino.Type.f32, [1]).data[:] = openvino.Tensor(np.zeros(1, np.float32)).data
    return openvino.Core()


def core() -> Any:
    """Return the core, which is never released.

    Each core installs a stack for signal handlers, and puts the earlier one back when it is released. Two that go in
    the wrong order leave a freed stack in place, and the next Ctrl-C or SIGTERM crashes the process.
    """
    with _STARTING:
        return _started_core()


def computes_in(number_format: str) -> bool:
    """Say whether this CPU has bf16, or fp16."""
    return number_format.upper() in core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")

"""The one OpenVINO core that the whole process uses."""

from functools import cache
from typing import Any

from yolotiny.support.extras import require


@cache
def core() -> Any:
    """Return the core, which is never released.

    Each core installs a stack for signal handlers, and puts the earlier one back when it is released. Two that go in
    the wrong order leave a freed stack in place, and the next Ctrl-C or SIGTERM crashes the process.
    """
    return require("openvino", "The openvino backend").Core()

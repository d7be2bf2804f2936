"""Settings for the whole process, which a command may make and the library may not."""

import gc
import os
import sys

from yolotiny.runtimes.machine import LARGE_FRAME_BYTES, reuse_freed_memory

_OPENCV_ERRORS_ONLY = 2
_USUAL_COLLECTING = gc.get_threshold()


def hurry_to_first_result() -> None:
    """Collect garbage rarely, until `settle_for_more_results`. Importing makes many objects, and next to none of it."""
    gc.set_threshold(100_000)


def settle_for_more_results() -> None:
    """Loading is over, and from here on the large buffers are frames."""
    gc.set_threshold(*_USUAL_COLLECTING)
    reuse_freed_memory(below=LARGE_FRAME_BYTES)


def prepare_to_predict() -> None:
    """Make this process start quickly and stay small."""
    # Loading frees several copies of the weights.
    reuse_freed_memory(below=4 << 20)
    # OpenCV and its FFmpeg would print their complaints beside our own wording of them.
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")
    import cv2

    # Up to OpenCV 4.12, the function is in the main module.
    getattr(cv2.utils, "logging", cv2).setLogLevel(_OPENCV_ERRORS_ONLY)
    # OpenVINO would import its model converter, which is slow and is not used here.
    sys.modules.setdefault("openvino.tools.ovc", None)  # type: ignore[arg-type]

"""Settings for the whole process, which a command may make and the library may not."""

import os
import sys

from yolotiny.support.machine import tune_allocator


def prepare_to_predict() -> None:
    """Make this process start quickly and stay small."""
    # Loading frees several copies of the weights.
    tune_allocator(keep_freed=False)
    # OpenCV and its FFmpeg would print their complaints beside our own wording of them.
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")
    import cv2

    cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_ERROR)
    # OpenVINO would import its model converter, which is slow and is not used here.
    sys.modules.setdefault("openvino.tools.ovc", None)  # type: ignore[arg-type]

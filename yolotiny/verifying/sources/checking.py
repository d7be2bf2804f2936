"""Choose the runtime in which a source is checked."""

from collections.abc import Sequence
from pathlib import Path

from yolotiny.importing.loading import Imported
from yolotiny.importing.paddle.paddle_network import PaddleTrace
from yolotiny.importing.traces import Trace
from yolotiny.verifying.sources.in_paddle import check_in_paddle


def check_source(imported: Imported, trace: Trace, paths: Sequence[Path] = ()) -> str:
    """Run the user's own graph on images, and compare its raw heads, boxes, scores and detections with ours."""
    if isinstance(trace, PaddleTrace):
        return check_in_paddle(imported, trace, paths)
    # Only an ONNX source needs these, which are slow to import.
    from yolotiny.importing.onnx.onnx_network import OnnxTrace
    from yolotiny.verifying.sources.in_onnxruntime import check_in_onnxruntime

    assert isinstance(trace, OnnxTrace)
    return check_in_onnxruntime(imported.model, trace, paths)

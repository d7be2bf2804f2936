"""The model files of a bundle, in one table: how each is written, read back and run.

The writers import their frameworks only when they run, so that predicting pays for none of them.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from yolotiny.bundle.bundle import Bundle
from yolotiny.bundle.manifest import Manifest
from yolotiny.bundle.names import (
    END_TO_END_ONNX,
    END_TO_END_PADDLE,
    END_TO_END_PARAMETERS,
    ONNX_MODEL,
    PADDLE_GRAPH,
    PADDLE_PARAMETERS,
    PIR_GRAPH,
)
from yolotiny.errors import log
from yolotiny.files.disk import read_bytes
from yolotiny.formats.checkpoint import MAX_CHECKPOINT_BYTES, Checkpoint
from yolotiny.formats.frozen import read_frozen
from yolotiny.formats.onnx.parameters import read_onnx
from yolotiny.network.model import AnyModel, GraphModel, Model
from yolotiny.runtimes.choices import Runtime

# From the model, its manifest and the file's path, to the name of the program that wrote it.
Writer = Callable[[Any, Manifest, Path], str]


@dataclass(frozen=True)
class ModelFormat:
    """One kind of model file."""

    file: str
    # The manifest records its writer under this key. A file without one is written by the same as another.
    family: str | None
    write: Writer
    # Reads it with our own readers, which accept nothing short or shifted.
    read_back: Callable[[Path], Checkpoint]
    # Those that can run it, the one that `freeze` prefers first.
    backends: tuple[Runtime, ...]
    parameter_file: str | None = None
    # Whether it goes from pixels to boxes, and not from normalised input to raw heads.
    end_to_end: bool = False

    @property
    def files(self) -> tuple[str, ...]:
        return (self.file, self.parameter_file) if self.parameter_file else (self.file,)


def _write_paddle(model: Model, _: Manifest, path: Path) -> str:
    from yolotiny.exporting import paddle_writer

    paddle_writer.write_paddle(model, path)
    return f"paddle {paddle_writer.load_paddle().__version__}"


def _write_paddle_end_to_end(model: Model, _: Manifest, path: Path) -> str:
    from yolotiny.exporting import paddle_writer

    paddle_writer.write_paddle_end_to_end(model, path)
    return "paddle"


def _write_onnx(model: AnyModel, manifest: Manifest, path: Path) -> str:
    """Convert the Paddle model beside `path` if there is one, or else write straight from the network."""
    from yolotiny.exporting import onnx_writer, paddle2onnx_converter

    if isinstance(model, GraphModel):
        onnx_writer.save_onnx(onnx_writer.float_graph(model), path, model.spec, replace(manifest, source=None))
        return "yolotiny"
    converts = path.with_name(PADDLE_PARAMETERS).exists()
    if converts and (obstacle := paddle2onnx_converter.obstacle(path.parent, model.network)):
        log.warning("%s, so yolotiny's own writer makes the ONNX model. It passes the same checks.", obstacle)
        converts = False
    if converts:
        written = paddle2onnx_converter.convert_frozen(path.parent, model.network)
    else:
        written = onnx_writer.build_onnx(model)
    # The source's name is left out, so that equal weights give equal model files.
    onnx_writer.save_onnx(written, path, model.spec, replace(manifest, source=None, pruned=()))
    return "paddle2onnx" if converts else "yolotiny"


def _write_onnx_end_to_end(model: Model, _: Manifest, path: Path) -> str:
    from yolotiny.exporting import end_to_end, onnx_writer

    onnx_writer.save_onnx(end_to_end.build_end_to_end(model), path, model.spec)
    return "yolotiny"


def _read_paddle(path: Path) -> Checkpoint:
    return read_frozen(path, path.with_suffix(".pdiparams"))


def _read_onnx(path: Path) -> Checkpoint:
    return read_onnx(read_bytes(path, MAX_CHECKPOINT_BYTES), str(path))


_ONNX_BACKENDS = (Runtime.ONNXRUNTIME, Runtime.OPENCV, Runtime.OPENVINO, Runtime.TENSORRT)
PADDLE = ModelFormat(
    PADDLE_GRAPH, "paddle", _write_paddle, _read_paddle, (Runtime.PADDLE, Runtime.OPENVINO), PADDLE_PARAMETERS
)
PIR = ModelFormat(PIR_GRAPH, "paddle", _write_paddle, _read_paddle, (Runtime.PADDLE,), PADDLE_PARAMETERS)
ONNX = ModelFormat(ONNX_MODEL, "onnx", _write_onnx, _read_onnx, _ONNX_BACKENDS)
ONNX_END_TO_END = ModelFormat(
    END_TO_END_ONNX, None, _write_onnx_end_to_end, _read_onnx, (Runtime.ONNXRUNTIME,), end_to_end=True
)
PADDLE_END_TO_END = ModelFormat(
    END_TO_END_PADDLE,
    None,
    _write_paddle_end_to_end,
    _read_paddle,
    (Runtime.PADDLE,),
    END_TO_END_PARAMETERS,
    end_to_end=True,
)
# In the order in which they are written.
MODEL_FORMATS = (PADDLE, PIR, ONNX, ONNX_END_TO_END, PADDLE_END_TO_END)


def formats_of(bundle: Bundle) -> list[ModelFormat]:
    """Return the model files that a bundle's manifest lists."""
    return [model_format for model_format in MODEL_FORMATS if model_format.file in bundle.manifest.files]

"""What an export is asked for, and what each target provides."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from yolotiny.arrays import Shape
from yolotiny.bundle.variants import NumberFormat
from yolotiny.spec.spec import Model
from yolotiny.string_enum import StringEnum


class Outputs(StringEnum):
    """How much is in the graph: raw heads, every cell's box and scores, or the final boxes after NMS."""

    HEADS = "heads"
    DECODED = "decoded"
    BOXES = "boxes"


class Runtime(StringEnum):
    """What can run an exported or a converted file."""

    ONNXRUNTIME = "onnxruntime"
    OPENCV = "opencv"
    OPENVINO = "openvino"
    NCNN = "ncnn"
    LITERT = "litert"
    PADDLE_LITE = "paddle-lite"
    PADDLE = "paddle"


class Runner(StringEnum):
    """A program in another language that an export can hold, beside `run.py`."""

    CPP = "cpp"
    WEB = "web"


class Layout(StringEnum):
    """The order of the axes: batch, channels, height and width."""

    NCHW = "NCHW"
    NHWC = "NHWC"


@dataclass(frozen=True)
class ExportRequest:
    """One export. The model has its batch norms folded, and the size at which it is to be fixed."""

    model: Model
    outputs: Outputs
    number_format: NumberFormat = NumberFormat.FP32
    batch: int = 1
    opset: int = 13
    # For int8: the images to calibrate on, and the blocks that stay in float.
    calibration: Sequence[Path] = ()
    in_float: tuple[str, ...] = ()
    # For int8: whether every zero point is 0. TensorRT takes nothing else, but it wastes levels after most activations.
    symmetric: bool = False
    runners: tuple[Runner, ...] = ()
    # The user's images, if they asked for some in the self-test.
    included_images: Sequence[Path] = ()

    @property
    def input_shape(self) -> Shape:
        """In the order NCHW."""
        width, height = self.model.spec.size
        return self.batch, self.model.network.planes, height, width


@dataclass(frozen=True)
class Target:
    """One kind of export."""

    name: str
    # Writes the model's files into a folder.
    write: Callable[[ExportRequest, Path], None]
    # The file that its runtimes open. `run.py` uses the first of them.
    file: str
    runtimes: tuple[Runtime, ...]
    # What writing and running it needs to be installed.
    packages: tuple[str, ...]
    # The first of each is the default.
    outputs: tuple[Outputs, ...] = (Outputs.HEADS,)
    number_formats: tuple[NumberFormat, ...] = (NumberFormat.FP32,)
    layout: Layout = Layout.NCHW
    takes_batches: bool = False
    runners: tuple[Runner, ...] = ()
    # Whether vendors' converters take its int8 files, which should then be symmetric if they can.
    prefers_symmetric: bool = False

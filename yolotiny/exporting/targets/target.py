"""What an export is asked for, and what each target provides."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from yolotiny.arrays import Shape
from yolotiny.exporting.targets import ultralytics_layout
from yolotiny.network.model import AnyModel, Model
from yolotiny.runtimes.artifact import Axes
from yolotiny.runtimes.choices import NumberFormat, Runtime
from yolotiny.runtimes.openvino.core import computes_in
from yolotiny.spec.layout import Layout
from yolotiny.spec.spec import INPUT_NAME, Spec
from yolotiny.spec.split_heads import SplitLayout
from yolotiny.spec.tables import TableLayout
from yolotiny.string_enum import StringEnum


class Outputs(StringEnum):
    """Where the graph ends."""

    HEADS = "heads"
    # Each head's raw boxes and its scores, apart.
    SPLIT = "split"
    # Every row's box and scores: as two outputs, or as the one that code for Ultralytics' exports reads.
    DECODED = "decoded"
    ULTRALYTICS = "ultralytics"
    # After NMS.
    BOXES = "boxes"


class Runner(StringEnum):
    """A program in another language that an export can hold, beside `run.py`."""

    CPP = "cpp"
    WEB = "web"


@dataclass(frozen=True)
class Int8Rules:
    """All that a target says about int8. The quantizer's recipe is the same for each."""

    # Whether every zero point is 0. TensorRT takes nothing else, but it wastes levels after most activations.
    symmetric: bool = False
    # Whether each activation has one range, even before a depthwise convolution, which costs some accuracy.
    per_tensor: bool = False
    # Whether kernels have all 8 bits. In ONNX Runtime and OpenVINO, only 7 give right sums on a CPU without VNNI.
    full_range: bool = False
    # Whether each convolution's own result is quantized too, which ONNX Runtime needs to run it in integers.
    results: bool = False
    # Whether each kernel is stored as floats before a quantizer. TensorRT 8.2 reads no stored int8.
    float_kernels: bool = False


@dataclass(frozen=True, eq=False)
class Quantized:
    """A model as standard quantized ONNX."""

    graph: bytes = field(repr=False)
    rules: Int8Rules
    # The convolutions whose input or kernel is not quantized, and their share of the FLOPs.
    in_float: tuple[str, ...]
    float_share: float
    # Each other convolution's kernel, as it was rounded.
    kernels: Mapping[str, np.ndarray] = field(repr=False)
    # Whether its ranges are wider than calibration found.
    has_headroom: bool = False


@dataclass(frozen=True)
class ExportRequest:
    """One export. The model has its batch norms folded, and the size or the canvases that it is to take."""

    model: AnyModel
    outputs: Outputs
    number_format: NumberFormat = NumberFormat.FP32
    batch: int = 1
    opset: int = 13
    # For int8: the images that it was calibrated on, and what the quantizer made.
    calibration: Sequence[Path] = ()
    quantized: Quantized | None = None
    runners: tuple[Runner, ...] = ()
    # The user's images, if they asked for some in the self-test.
    included_images: Sequence[Path] = ()
    # Whether the file takes uint8 [1, H, W, C] and normalises that itself, with heads in the same order of axes.
    takes_pixels: bool = False
    # Whether its runners decode a large JPEG at a fraction of its size.
    reduced: bool = False
    # What `--for` named, and the last part of `--out`.
    device: str = ""
    folder_name: str = ""

    def postprocessing_at(self, outputs: Outputs) -> "ExportRequest":
        """Return it with other outputs, and the model as the code that reads those will use it."""
        spec = self.model.spec
        if outputs is not Outputs.ULTRALYTICS:
            return replace(self, outputs=outputs)
        model = replace(self.model, spec=ultralytics_layout.as_used(spec))
        return replace(self, model=model, outputs=outputs, takes_pixels=False)

    @property
    def is_ultralytics(self) -> bool:
        return self.outputs is Outputs.ULTRALYTICS

    @property
    def input_name(self) -> str:
        return ultralytics_layout.INPUT if self.is_ultralytics else INPUT_NAME

    @property
    def lifted(self) -> Model:
        """The model, for a target that writes its layers."""
        assert isinstance(self.model, Model)
        return self.model

    @property
    def own_outputs(self) -> Outputs:
        """Where the model ends by itself."""
        return Outputs.HEADS if self.model.spec.heads else Outputs.DECODED

    @property
    def in_float(self) -> tuple[str, ...]:
        """The convolutions that int8 leaves in float."""
        return self.quantized.in_float if self.quantized else ()

    @property
    def input_shape(self) -> Shape:
        """In the order NCHW."""
        width, height = self.model.spec.size
        return self.batch, 3 if self.is_ultralytics else self.model.spec.preprocessing.planes, height, width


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
    axes: Axes = Axes.NCHW
    takes_batches: bool = False
    runners: tuple[Runner, ...] = ()
    int8_rules: Int8Rules = Int8Rules()
    # Whether it is written from ONNX. It then takes a model without a network, and can take pixels.
    takes_graphs: bool = False
    # Whether its files can leave the input's height and width free.
    has_free_shapes: bool = False
    # How a folder's name must end for Ultralytics to load it. Without one, it loads the file.
    folder_suffix: str = ""

    def copy_for_loaders(self, request: ExportRequest) -> str:
        """Name the folder within an export that Ultralytics loads, if the export's own name will not do."""
        is_needed = request.is_ultralytics and not request.folder_name.endswith(self.folder_suffix)
        return f"model{self.folder_suffix}" if is_needed else ""

    def box_unit(self, spec: Spec) -> tuple[int, int]:
        """Return how many input pixels a box of size 1 covers in Ultralytics' layout. LiteRT's are shares."""
        return spec.size if Runtime.LITERT in self.runtimes else (1, 1)

    def computes_in(self, number_format: NumberFormat) -> NumberFormat:
        """Return what its runtime is told to compute in. Only bf16 is not in the file, and needs a CPU with it."""
        is_bf16 = number_format is NumberFormat.BF16 and computes_in(number_format)
        return number_format if is_bf16 else NumberFormat.FP32

    def axes_of(self, request: ExportRequest) -> Axes:
        """Return the order of the axes in a file's input and heads."""
        return Axes.NHWC if request.takes_pixels else self.axes

    def layout_of(self, spec: Spec, kind: Outputs, axes: Axes = Axes.NCHW) -> Layout:
        """Return the layout in which this target's file puts out a model."""
        classes = len(spec.labels)
        if kind is Outputs.BOXES:
            final = TableLayout.of_paddledetection if Runtime.PADDLE in self.runtimes else TableLayout.final
            return final(classes, max(spec.lowest_score, spec.built_in_score))
        if kind is Outputs.ULTRALYTICS:
            table = TableLayout.of_ultralytics(classes, self.box_unit(spec))
            is_selected = isinstance(spec.layout, TableLayout) and spec.layout.selected
            return replace(table, selected=is_selected, built_in_score=spec.built_in_score)
        if spec.heads is None:
            return spec.layout
        if kind is Outputs.SPLIT:
            return SplitLayout(spec.heads)
        return (
            TableLayout.decoded(classes)
            if kind is Outputs.DECODED
            else replace(spec.heads, channels_last=axes is Axes.NHWC)
        )

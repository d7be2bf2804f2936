"""What `--backend`, `--number-format` and `--device` name."""

import re
from dataclasses import dataclass
from itertools import product, starmap
from typing import Final

from yolotiny.errors import YolotinyError
from yolotiny.string_enum import StringEnum

_REDUCED = "+reduced"


class Runtime(StringEnum):
    """What can run a model file."""

    OPENVINO = "openvino"
    ONNXRUNTIME = "onnxruntime"
    PADDLE = "paddle"
    OPENCV = "opencv"
    TENSORRT = "tensorrt"
    NCNN = "ncnn"
    LITERT = "litert"
    PADDLE_LITE = "paddle-lite"


# Those that run a bundle, fastest first on an x86 processor.
BACKENDS = (Runtime.OPENVINO, Runtime.ONNXRUNTIME, Runtime.PADDLE, Runtime.OPENCV, Runtime.TENSORRT)


class NumberFormat(StringEnum):
    """The number formats, most accurate first."""

    FP32 = "fp32"
    TF32 = "tf32"
    FP16 = "fp16"
    BF16 = "bf16"
    INT8 = "int8"


class Trim(StringEnum):
    """How letterbox padding is cut."""

    NONE = ""
    # By whole cells on each side, so that the image keeps its place on the coarsest grid, and its boxes stay.
    GRID = "+gridtrim"
    # To the least that the strides allow, which may move the image by half a cell.
    TIGHT = "+trim"

    def unit(self, size_step: int) -> int:
        """Return the number of pixels whose multiples are cut."""
        return size_step * {Trim.NONE: 0, Trim.GRID: 2, Trim.TIGHT: 1}[self]


class Precision:
    """A number format, and the shortcuts that are taken on the way to the network. It is stored as its name."""

    def __init__(
        self, number_format: NumberFormat = NumberFormat.FP32, trim: Trim = Trim.NONE, reduced: bool = False
    ) -> None:
        self.number_format: Final = number_format
        self.trim: Final = trim
        # A large JPEG is decoded at a fraction of its size.
        self.reduced: Final = reduced

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Precision) and str(self) == str(other)

    def __hash__(self) -> int:
        return hash(str(self))

    def __str__(self) -> str:
        return self.number_format.value + self.trim.value + (_REDUCED if self.reduced else "")

    @classmethod
    def parse(cls, text: str) -> "Precision":
        """Read a name such as `int8`, `int8+trim` or `int8+trim+reduced`."""
        known = {str(one): one for one in starmap(cls, product(NumberFormat, Trim, (False, True)))}
        if (precision := known.get(str(text).strip().lower())) is None:
            raise YolotinyError(
                f"The number format (precision) cannot be {text!r}. Use one of: auto, {', '.join(NumberFormat)}. "
                f"All but auto may end in {Trim.TIGHT} or {Trim.GRID}, and then in {_REDUCED}."
            )
        return precision


FP32 = Precision()


def parse_precision(text: str) -> Precision | None:
    """Return the precision asked for, or None for `auto`."""
    return None if str(text).strip().lower() == "auto" else Precision.parse(text)


class DeviceKind(StringEnum):
    CPU = "cpu"
    CUDA = "cuda"
    WEBGPU = "webgpu"


@dataclass(frozen=True)
class Device:
    """The CPU, some CUDA GPUs, or the GPU that WebGPU picks."""

    kind: DeviceKind
    # CUDA's numbers. Other kinds have none.
    gpus: tuple[int, ...] = ()

    @property
    def is_gpu(self) -> bool:
        return self.kind is not DeviceKind.CPU

    def __str__(self) -> str:
        return ",".join(f"cuda:{gpu}" for gpu in self.gpus) or self.kind.value


CPU = Device(DeviceKind.CPU)
FIRST_CUDA = Device(DeviceKind.CUDA, (0,))
WEBGPU = Device(DeviceKind.WEBGPU)
_WORDS = {"auto": None, "cpu": CPU, "-1": CPU, "cuda": FIRST_CUDA, "gpu": FIRST_CUDA, "webgpu": WEBGPU}


def parse_device(device: str | int) -> Device | None:
    """Return the device asked for, or None for `auto`."""
    text = str(device).lower().replace(" ", "")
    if text in _WORDS:
        return _WORDS[text]
    matches = [re.fullmatch(r"(?:cuda:|gpu:)?(\d{1,3})", part) for part in text.split(",")]
    if not all(matches):
        raise YolotinyError(
            f"device cannot be {device!r}. Use auto, cpu (or -1), webgpu, cuda:N, or several CUDA GPUs as 0,1."
        )
    return Device(DeviceKind.CUDA, tuple(dict.fromkeys(int(match[1]) for match in matches if match)))

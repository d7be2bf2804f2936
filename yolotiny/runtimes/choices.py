"""What `--backend`, `--number-format` and `--device` name."""

import re
from dataclasses import dataclass
from typing import Final

from yolotiny.errors import YolotinyError
from yolotiny.string_enum import StringEnum

_TRIM = "+trim"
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


class Precision:
    """A number format, and the shortcuts that are taken on the way to the network. It is stored as its name."""

    def __init__(
        self, number_format: NumberFormat = NumberFormat.FP32, trim: bool = False, reduced: bool = False
    ) -> None:
        self.number_format: Final = number_format
        # Letterbox padding is cut to the least that the strides allow.
        self.trim: Final = trim
        # A large JPEG is decoded at a fraction of its size.
        self.reduced: Final = reduced

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Precision) and str(self) == str(other)

    def __hash__(self) -> int:
        return hash(str(self))

    def __str__(self) -> str:
        return self.number_format.value + (_TRIM if self.trim else "") + (_REDUCED if self.reduced else "")

    @classmethod
    def parse(cls, text: str) -> "Precision":
        """Read a name such as `int8`, `int8+trim` or `int8+trim+reduced`."""
        name = str(text).strip().lower()
        number_format = name.removesuffix(_REDUCED).removesuffix(_TRIM)
        if number_format not in tuple(NumberFormat):
            raise YolotinyError(
                f"The number format (precision) cannot be {text!r}. Use one of: auto, {', '.join(NumberFormat)}. "
                f"All but auto may end in {_TRIM}, {_REDUCED} or {_TRIM}{_REDUCED}."
            )
        return cls(NumberFormat(number_format), _TRIM in name, _REDUCED in name)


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

"""The ways to run a model: by which backend, in which precision, and which of them `optimize` kept."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

from yolotiny.errors import choose
from yolotiny.support.words import Word

_TRIM = "+trim"
# A variant with this share of the best speed counts as equally fast.
_TIE = 0.9


class BackendName(Word):
    """The runtimes behind the Predictor, fastest first on an x86 processor."""

    OPENVINO = "openvino"
    ONNXRUNTIME = "onnxruntime"
    PADDLE = "paddle"
    OPENCV = "opencv"
    TENSORRT = "tensorrt"


class Arithmetic(Word):
    """The number formats, most accurate first."""

    FP32 = "fp32"
    TF32 = "tf32"
    FP16 = "fp16"
    BF16 = "bf16"
    INT8 = "int8"


class DeviceKind(Word):
    CPU = "cpu"
    CUDA = "cuda"


@dataclass(frozen=True)
class Precision:
    """An arithmetic, and whether letterbox padding is trimmed to the least that the strides allow."""

    arithmetic: Arithmetic = Arithmetic.FP32
    trim: bool = False

    def __str__(self) -> str:
        return self.arithmetic.value + (_TRIM if self.trim else "")

    @classmethod
    def parse(cls, text: str) -> "Precision":
        """Read `int8` or `int8+trim`."""
        word = choose("precision", text, PRECISION_WORDS)
        return cls(Arithmetic(word.removesuffix(_TRIM)), word.endswith(_TRIM))


FP32 = Precision()
PRECISION_WORDS = tuple(str(Precision(arithmetic, trim)) for trim in (False, True) for arithmetic in Arithmetic)


@dataclass(frozen=True)
class Variant:
    """A faster way to run the model that `optimize` measured and kept."""

    precision: Precision
    backend: BackendName
    device: DeviceKind
    images_per_second: float
    ap50: float
    drop: float
    # How far its heads were from the reference, relatively, on the machine where it was judged.
    reference_error: float
    judged_by: str
    cpu_features: str

    def to_json(self) -> dict[str, Any]:
        words = {"precision": str(self.precision), "backend": self.backend.value, "device": self.device.value}
        return asdict(self) | words

    @classmethod
    def from_json(cls, record: Any) -> "Variant":
        parsed = {
            "precision": Precision.parse(record["precision"]),
            "backend": BackendName(record["backend"]),
            "device": DeviceKind(record["device"]),
        }
        return cls(**{**record, **parsed})


def ranked(variants: Iterable[Variant]) -> list[Variant]:
    """Order variants, the one to use first. Speeds that timing cannot tell apart tie, and the more accurate wins."""
    left = list(variants)
    order = []
    while left:
        fastest = max(variant.images_per_second for variant in left)
        tied = [variant for variant in left if variant.images_per_second >= _TIE * fastest]
        order.append(
            min(tied, key=lambda variant: (variant.reference_error > 1e-4, variant.drop, variant.precision.trim))
        )
        left.remove(order[-1])
    return order

"""The ways to run a model: by which backend, in which precision, and which of them `optimize` kept."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Final

from yolotiny.errors import YolotinyError
from yolotiny.string_enum import StringEnum

_TRIM = "+trim"
_REDUCED = "+reduced"
# A variant with this share of the best speed counts as equally fast.
_TIE = 0.95
# An earlier choice stays for as long as it has this share of the best speed.
_STILL_GOOD = 0.85


class BackendName(StringEnum):
    """The runtimes behind the Predictor, fastest first on an x86 processor."""

    OPENVINO = "openvino"
    ONNXRUNTIME = "onnxruntime"
    PADDLE = "paddle"
    OPENCV = "opencv"
    TENSORRT = "tensorrt"


class NumberFormat(StringEnum):
    """The number formats, most accurate first."""

    FP32 = "fp32"
    TF32 = "tf32"
    FP16 = "fp16"
    BF16 = "bf16"
    INT8 = "int8"


class DeviceKind(StringEnum):
    CPU = "cpu"
    CUDA = "cuda"
    WEBGPU = "webgpu"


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


@dataclass(frozen=True)
class Variant:
    """A faster way to run the model that `optimize` measured and kept."""

    precision: Precision
    backend: BackendName
    device: DeviceKind
    images_per_second: float
    ap50: float
    drop: float
    # How far its heads were from the reference, relatively, on the machine where it was validated.
    reference_error: float
    judged_by: str
    cpu_features: str
    # Whether it is the one to try first.
    chosen: bool = False
    # Whether one image at a time was faster on a single core than on all.
    single_core: bool = False


def _loss(variant: Variant) -> tuple[bool, float, bool, bool]:
    """Sort the more accurate variant first."""
    return variant.reference_error > 1e-4, variant.drop, variant.precision.trim, variant.precision.reduced


def ranked(variants: Iterable[Variant]) -> list[Variant]:
    """Order variants, the one to use first. Speeds that timing cannot tell apart tie, and the more accurate wins."""
    left = list(variants)
    order = []
    while left:
        fastest = max(variant.images_per_second for variant in left)
        order.append(min((variant for variant in left if variant.images_per_second >= _TIE * fastest), key=_loss))
        left.remove(order[-1])
    return sorted(order, key=lambda variant: not variant.chosen)


def with_choice(variants: Sequence[Variant], earlier: Iterable[Variant]) -> list[Variant]:
    """Mark the variant to use. An earlier choice stays unless it is clearly beaten, so that noise cannot flip it."""
    fastest = max(variant.images_per_second for variant in variants)
    before = {(variant.precision, variant.backend) for variant in earlier if variant.chosen}
    staying = [
        variant
        for variant in variants
        if (variant.precision, variant.backend) in before and variant.images_per_second >= _STILL_GOOD * fastest
    ]
    choice = ranked(staying or variants)[0]
    return [replace(variant, chosen=variant is choice) for variant in variants]

"""What suits each device that `--for` names."""

from dataclasses import dataclass

from yolotiny.errors import choose
from yolotiny.exporting.targets.target import Int8Rules, Outputs, Runner
from yolotiny.runtimes.choices import NumberFormat

FRIGATE = "frigate"
_FP32 = (NumberFormat.FP32,)
_INT8_OR_FP32 = (NumberFormat.INT8, NumberFormat.FP32)


@dataclass(frozen=True)
class Profile:
    """The choices that are made for one kind of device."""

    name: str
    # The first that takes the model and has the runners is used.
    targets: tuple[str, ...]
    # Those that the device is known to run, the fastest first.
    number_formats: tuple[NumberFormat, ...]
    runners: tuple[Runner, ...] = ()
    # Whether our own runner feeds the file on a CPU. A vendor's converter wants floats, and one fixed shape.
    is_tuned: bool = False
    # Whether this machine's times can choose between number formats.
    is_like_this_machine: bool = False
    # Where they differ from the target's.
    int8_rules: Int8Rules | None = None
    opset: int | None = None
    # Whether int8 may leave sensitive layers in float, and whether the input may be other than a square.
    mixes_formats: bool = True
    takes_any_aspect: bool = True
    # What its software reads, where that is not left to our runners.
    outputs: Outputs | None = None


_PROFILES = (
    Profile(
        "pc",
        ("openvino", "onnx"),
        (NumberFormat.INT8, NumberFormat.BF16, NumberFormat.FP32),
        is_tuned=True,
        is_like_this_machine=True,
    ),
    Profile("raspberry-pi", ("ncnn", "onnx"), _INT8_OR_FP32, is_tuned=True),
    Profile("android", ("ncnn", "onnx"), _INT8_OR_FP32, (Runner.CPP,), is_tuned=True),
    # A browser's GPU runs no integer convolution.
    Profile("browser", ("onnx",), _FP32, (Runner.WEB,)),
    # TensorRT takes only zero points of 0, and a Nano has no int8.
    Profile("jetson", ("onnx",), (NumberFormat.FP16,), int8_rules=Int8Rules(symmetric=True, float_kernels=True)),
    Profile("coral", ("litert",), (NumberFormat.INT8,), mixes_formats=False),
    # It feeds square crops.
    Profile(FRIGATE, ("onnx",), _FP32, takes_any_aspect=False, outputs=Outputs.ULTRALYTICS),
    # The converters of these two quantize by themselves.
    Profile("rockchip", ("onnx",), _FP32, opset=12, outputs=Outputs.SPLIT),
    Profile("hailo", ("onnx",), _FP32, outputs=Outputs.SPLIT),
)
PROFILES = {profile.name: profile for profile in _PROFILES}


def profile_named(name: str) -> Profile:
    """Return the profile that `--for` names."""
    return PROFILES[choose("--for", name, PROFILES)]

"""What `--device` names."""

import re
from dataclasses import dataclass

from yolotiny.bundle.variants import DeviceKind
from yolotiny.errors import YolotinyError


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

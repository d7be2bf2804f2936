"""What this machine's NVIDIA GPUs are."""

import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

_QUERY_SECONDS = 20


def has_gpu_driver() -> bool:
    """Say whether an NVIDIA driver is loaded, on Linux, under WSL or on Windows."""
    return any(Path(path).exists() for path in ("/dev/nvidiactl", "/dev/dxg", "C:/Windows/System32/nvcuda.dll"))


@dataclass(frozen=True)
class NvidiaGpu:
    """What `nvidia-smi` says of a GPU."""

    name: str
    capability: float
    driver: str


def nvidia_gpu(number: int) -> NvidiaGpu | None:
    """Ask `nvidia-smi` about the GPU that CUDA knows by this number."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    identity = dict(enumerate(visible.split(","))).get(number, "none") if visible is not None else number
    command = ["nvidia-smi", f"--id={identity}", "--query-gpu=name,compute_cap,driver_version", "--format=csv,noheader"]
    try:
        answer = subprocess.run(command, capture_output=True, text=True, timeout=_QUERY_SECONDS, check=True).stdout
        name, capability, driver = answer.strip().split(", ")
        return NvidiaGpu(name, float(capability), driver)
    except (OSError, ValueError, subprocess.SubprocessError):
        return None


def describe_gpu(number: int) -> str:
    """Name a GPU for a message, with its compute capability and its driver where `nvidia-smi` tells them."""
    if gpu := nvidia_gpu(number):
        return f"cuda:{number} ({gpu.name}, compute capability {gpu.capability}, driver {gpu.driver})"
    return f"cuda:{number} (nvidia-smi lists no such GPU)"


def turn_tf32_off() -> None:
    """Make NVIDIA's libraries compute float32 in full, in this process and its children.

    By default they keep ten bits of each mantissa. TensorRT and Paddle have no switch of their own for this.
    """
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"

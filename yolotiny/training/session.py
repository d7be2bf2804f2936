"""Set Paddle up for training in this process, alone or as one of several ranks."""

import os
from collections.abc import Sequence
from typing import Any

from yolotiny.errors import YolotinyError
from yolotiny.extras import require
from yolotiny.runtimes import machine
from yolotiny.runtimes.choices import WEBGPU, parse_device
from yolotiny.runtimes.paddle_inference import require_gpu


def tune_cpu() -> None:
    """Prepare this process for training. Call it before Paddle is imported."""
    # On AMD processors the MKL inside Paddle falls back to SSE kernels unless it is told which to use.
    if machine.is_amd() and "avx2" in machine.cpu_flags():
        os.environ.setdefault("MKL_DEBUG_CPU_TYPE", "7" if "avx512vl" in machine.cpu_flags() else "5")
    # Every step frees and allocates the same large buffers. Keeping them mapped saves faulting each page in again.
    machine.reuse_freed_memory(below=None)


class Session:
    """Paddle, on the device that this process trains on."""

    def __init__(self, device: str) -> None:
        tune_cpu()
        self.paddle = paddle = require("paddle", "Training")
        self.rank = paddle.distributed.get_rank()
        self.ranks = paddle.distributed.get_world_size()
        asked = parse_device(device)
        if asked == WEBGPU:
            raise YolotinyError("Paddle cannot train through WebGPU. Use --device cpu or cuda:N.")
        gpus = asked.gpus if asked else None
        gpu_count = paddle.device.cuda.device_count() if paddle.is_compiled_with_cuda() else 0
        if gpus and len(gpus) > 1:
            raise YolotinyError("One process trains on one GPU. For several, start it under paddle.distributed.launch.")
        on_gpu = bool(gpus or (gpu_count and gpus is None))
        if on_gpu:
            require_gpu(paddle, gpus[0] if gpus else 0)
        # Under the launcher, plain "gpu" is the GPU given to this rank.
        paddle.set_device("cpu" if not on_gpu else f"gpu:{gpus[0]}" if gpus and self.ranks == 1 else "gpu")
        if self.ranks > 1:
            os.environ["PADDLE_DISTRI_BACKEND"] = "nccl" if on_gpu else "gloo"
            paddle.distributed.init_parallel_env()

    def sum_across_ranks(self, tensors: Sequence[Any]) -> list[Any]:
        """Sum tensors over the ranks in one exchange. Unlike DataParallel, this allows empty batches."""
        if self.ranks == 1 or not tensors:
            return list(tensors)
        joined = self.paddle.concat([tensor.flatten() for tensor in tensors])
        self.paddle.distributed.all_reduce(joined)
        parts = self.paddle.split(joined, [int(tensor.size) for tensor in tensors])
        return [part.reshape(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]

"""ONNX Runtime on the CPU, and on a GPU through its CUDA and TensorRT providers."""

import sys
import threading
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np

from yolotiny.backends.backend import Backend, BackendOptions, Heads
from yolotiny.bundle.manifest import INPUT_NAME
from yolotiny.errors import YolotinyError
from yolotiny.support.extras import require
from yolotiny.support.files import file_sha256
from yolotiny.support.machine import cache_folder

CUDA = "CUDAExecutionProvider"
TENSORRT = "TensorrtExecutionProvider"


def open_session(model: Path | bytes, threads: int, providers: list[Any] | None = None) -> Any:
    runtime = require("onnxruntime", "The onnxruntime backend")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    # Idle threads would otherwise spin on cores that the next image's decoding needs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    source = model if isinstance(model, bytes) else str(model)
    return runtime.InferenceSession(source, options, providers or ["CPUExecutionProvider"], enable_fallback=False)


def half_precision(path: Path) -> bytes:
    import onnx

    converter = require("onnxruntime.transformers.float16")
    return converter.convert_float_to_float16(onnx.load(path), keep_io_types=True).SerializeToString()


class OnnxRuntimeBackend(Backend):
    def __init__(self, options: BackendOptions) -> None:
        super().__init__(options)
        self._lock = threading.Lock()
        # Each session holds its own weights, and most programs need only one of the two.
        self._sessions: dict[int, Any] = {}
        require("onnxruntime", "The onnxruntime backend")
        # A damaged file is refused now, not at the first image.
        options.model()

    def raw(self, image: np.ndarray, *, streaming: bool = False) -> Heads:
        threads = 1 if streaming else self.options.threads
        with self._lock:
            if threads not in self._sessions:
                with self.options.loading():
                    self._sessions[threads] = open_session(self.options.model(), threads)
        return self._sessions[threads].run(None, {INPUT_NAME: image})


class CudaBackend(Backend):
    provider = CUDA

    def __init__(self, options: BackendOptions) -> None:
        super().__init__(options)
        runtime = require("onnxruntime", "A GPU")
        if self.provider not in runtime.get_available_providers():
            raise YolotinyError(
                f"cuda:{options.gpu} is not usable: this onnxruntime has no {self.provider}. "
                'Run: pip uninstall onnxruntime && pip install "yolotiny[gpu]"'
            )
        if hasattr(runtime, "preload_dlls"):
            with redirect_stdout(sys.stderr):
                runtime.preload_dlls()
        self._session = open_session(*self._model_and_providers())
        # When a provider cannot start, ONNX Runtime logs that and carries on with the next, down to the CPU.
        if self._session.get_providers()[0] != self.provider:
            raise YolotinyError(
                f"cuda:{options.gpu} is not usable: {self.provider} did not start. Check `nvidia-smi`, and that the "
                "CUDA, cuDNN and TensorRT libraries are the versions that this onnxruntime-gpu needs."
            )
        self._outputs = [output.name for output in self._session.get_outputs()]

    def _cuda(self) -> tuple[str, dict[str, Any]]:
        # TF32 keeps ten bits of each mantissa, too few for what fp32 promises here.
        return CUDA, {"device_id": self.options.gpu, "use_tf32": 0}

    def _model_and_providers(self) -> tuple[Path | bytes, int, list[Any]]:
        path = self.options.model()
        return half_precision(path) if self.options.precision == "fp16" else path, 1, [self._cuda()]

    def raw(self, image: np.ndarray, *, streaming: bool = False) -> Heads:
        binding = self._session.io_binding()
        binding.bind_cpu_input(INPUT_NAME, image)
        for name in self._outputs:
            binding.bind_output(name, "cuda", self.options.gpu)
        self._session.run_with_iobinding(binding)
        return binding.copy_outputs_to_cpu()


class TensorRtBackend(CudaBackend):
    provider = TENSORRT

    def _model_and_providers(self) -> tuple[Path | bytes, int, list[Any]]:
        path = self.options.model()
        options = self.options
        # The provider does not notice new weights under an old graph, so each model has a cache of its own.
        engines = cache_folder() / "tensorrt" / f"{file_sha256(path)[:32]}-{options.precision}-{options.gpu}"
        engines.mkdir(parents=True, exist_ok=True)
        settings = {
            "device_id": options.gpu,
            "trt_fp16_enable": options.precision == "fp16",
            "trt_engine_cache_enable": True,
            "trt_engine_cache_path": str(engines),
        }
        return path, 1, [(TENSORRT, settings), self._cuda()]

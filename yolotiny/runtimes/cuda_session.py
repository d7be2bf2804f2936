"""ONNX Runtime on a GPU, through its CUDA and TensorRT providers."""

import math
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from typing import Any

import numpy as np
import onnx

from yolotiny.arrays import Shape
from yolotiny.bundle.variants import NumberFormat
from yolotiny.errors import UnavailableError, gist
from yolotiny.extras import require
from yolotiny.files.disk import cache_folder, file_sha256
from yolotiny.runtimes.gpu_graph import FLOOR, PIXELS, wrap_for_gpu
from yolotiny.runtimes.gpus import describe_gpu, nvidia_gpu, turn_tf32_off
from yolotiny.runtimes.onnxruntime_session import open_session
from yolotiny.runtimes.session import GPU_BATCH, Backend, BackendOptions, Heads
from yolotiny.spec.heads.cells import Cells
from yolotiny.spec.layer import grid_of
from yolotiny.spec.spec import INPUT_NAME

CUDA = "CUDAExecutionProvider"
TENSORRT = "TensorrtExecutionProvider"
_Provider = tuple[str, Mapping[str, object]]
_REINSTALL = "pip uninstall -y onnxruntime onnxruntime-gpu && pip install"
_OLDEST_FOR_CUDA_13 = 7.5
_OR_WEBGPU = "Or use --device webgpu, which needs no CUDA."


class CudaBackend(Backend):
    """Sends bytes to the GPU, normalises and filters there, and gets back only the cells that may hold an object."""

    provider = CUDA

    def __init__(self, options: BackendOptions) -> None:
        super().__init__(options)
        self._runtime = require("onnxruntime", "A GPU")
        if self.provider not in self._runtime.get_available_providers():
            raise self._unusable(f"it has no {self.provider}")
        if hasattr(self._runtime, "preload_dlls"):
            # This finds the CUDA and cuDNN that pip installed.
            with redirect_stdout(sys.stderr):
                self._runtime.preload_dlls()
        self._lock = threading.Lock()
        self._raw_session: Any = None
        self._session = self._open(wrap_for_gpu(self._model(), options.spec), PIXELS)
        try:
            self.run_blank()
        except Exception as error:  # cuDNN is loaded only now, and may be missing or have no code for this GPU.
            raise self._unusable(f"{self.provider} started, but cannot compute ({gist(error)})") from error

    def _unusable(self, cause: str) -> UnavailableError:
        cuda = getattr(self._runtime, "cuda_version", "")
        build = f"onnxruntime {self._runtime.__version__}" + (f" for CUDA {cuda}" if cuda else "")
        gpu = describe_gpu(self.options.gpu or 0)
        return UnavailableError(f"{gpu} is not usable with {build}: {cause}. {self._advice()}")

    def _advice(self) -> str:
        gpu = nvidia_gpu(self.options.gpu or 0)
        if gpu and gpu.capability < _OLDEST_FOR_CUDA_13:
            return (
                f"CUDA 13 needs compute capability {_OLDEST_FOR_CUDA_13}. For the last build on CUDA 12, run: "
                f'{_REINSTALL} "onnxruntime-gpu[cuda,cudnn]<1.27"\n{_OR_WEBGPU}'
            )
        return f'Check `nvidia-smi`, then run: {_REINSTALL} "yolotiny[cuda]"\n{_OR_WEBGPU}'

    def _model(self) -> onnx.ModelProto:
        model = onnx.load_from_string(self.options.model().read_bytes())
        if self.options.number_format is NumberFormat.FP16 and self.provider == CUDA:
            return require("onnxruntime.transformers.float16").convert_float_to_float16(model, keep_io_types=True)
        return model

    def _providers(self, input_name: str) -> list[_Provider]:
        settings = {
            "device_id": self.options.gpu,
            "use_tf32": int(self.options.number_format is NumberFormat.TF32),
            # The default times every algorithm again for each new shape, which stalls for seconds.
            "cudnn_conv_algo_search": "HEURISTIC",
        }
        return [(CUDA, settings)]

    def _open(self, model: onnx.ModelProto, input_name: str) -> Any:
        data = model.SerializeToString()
        try:
            session = open_session(data, 1, self._providers(input_name))
        except RuntimeError as error:  # A model that is wrong raises error types of ONNX Runtime's own.
            raise self._unusable(f"{self.provider} did not start ({gist(error)})") from error
        # When a provider cannot start, ONNX Runtime may only log that, and carry on with the next, down to the CPU.
        if session.get_providers()[0] != self.provider:
            raise self._unusable(f"{self.provider} did not start")
        return session

    def _run(self, session: Any, inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
        binding = session.io_binding()
        for name, array in inputs.items():
            binding.bind_cpu_input(name, array)
        for output in session.get_outputs():
            binding.bind_output(output.name, "cuda", self.options.gpu)
        session.run_with_iobinding(binding)
        return binding.copy_outputs_to_cpu()

    def raw(self, image: np.ndarray, *, streaming: bool = False) -> Heads:
        with self._lock, self.options.loading():
            self._raw_session = self._raw_session or self._open(self._model(), INPUT_NAME)
        starts = range(0, len(image), GPU_BATCH)
        parts = [self._run(self._raw_session, {INPUT_NAME: image[start : start + GPU_BATCH]}) for start in starts]
        return [np.concatenate(outputs) for outputs in zip(*parts, strict=True)]

    def _grids(self, canvases: np.ndarray) -> list[Shape]:
        """Return each head's rows and columns, and the rows of each of its cells."""
        size = canvases.shape[2], canvases.shape[1]
        return [(*grid_of(head.stride, size), head.layer.rows_per_cell) for head in self.options.spec.network.heads]

    def likely_cells(self, canvases: np.ndarray, score: float, *, streaming: bool = False) -> list[list[Cells]]:
        floor = self.options.spec.network.first_head.floor(score)
        inputs = {PIXELS: self.options.preprocessing.in_channel_order(canvases), FLOOR: np.array([floor], np.float32)}
        (images, places), values = self._run(self._session, inputs)
        found: list[list[Cells]] = [[] for _ in canvases]
        start = 0
        for grid in self._grids(canvases):
            in_head = np.flatnonzero((start <= places) & (places < start + math.prod(grid)))
            edges = np.searchsorted(images[in_head], np.arange(1, len(canvases)))
            for cells, own in zip(found, np.split(in_head, edges), strict=True):
                row, column, slot = np.unravel_index(places[own] - start, grid)
                cells.append(Cells(slot, row, column, values[own]))
            start += math.prod(grid)
        return found

    @contextmanager
    def borrow_heads(self, canvases: np.ndarray, *, streaming: bool = False) -> Iterator[Heads]:
        yield self._heads_from_cells(canvases, streaming)


class TensorRtBackend(CudaBackend):
    """Builds one engine for every batch and size up to the model's own, and keeps it on disk."""

    provider = TENSORRT

    def __init__(self, options: BackendOptions) -> None:
        turn_tf32_off()
        super().__init__(options)

    def _advice(self) -> str:
        needs = 'ONNX Runtime links TensorRT 10, not 11: pip install "tensorrt<11", with its libraries on the path.'
        return f"{needs} {super()._advice()}"

    def _shape(self, input_name: str, batch: int, width: int, height: int) -> str:
        planes = self.options.preprocessing.planes
        sides = (batch, height, width, planes) if input_name == PIXELS else (batch, planes, height, width)
        return f"{input_name}:{'x'.join(map(str, sides))}"

    def _providers(self, input_name: str) -> list[_Provider]:
        options = self.options
        step = options.spec.network.size_step
        width, height = options.spec.size
        # The provider does not notice new weights under an old graph, so each model has a cache of its own.
        name = f"{file_sha256(options.model())[:32]}-{options.number_format}-{options.gpu}-{input_name}"
        engines = cache_folder() / "tensorrt" / name
        engines.mkdir(parents=True, exist_ok=True)
        settings = {
            "device_id": options.gpu,
            "trt_fp16_enable": options.number_format is NumberFormat.FP16,
            "trt_engine_cache_enable": True,
            "trt_engine_cache_path": str(engines),
            "trt_timing_cache_enable": True,
            "trt_timing_cache_path": str(engines.parent),
            "trt_profile_min_shapes": self._shape(input_name, 1, step, step),
            "trt_profile_opt_shapes": self._shape(input_name, GPU_BATCH, width, height),
            # The reference's second input is up to five steps wide.
            "trt_profile_max_shapes": self._shape(input_name, GPU_BATCH, max(width, 5 * step), max(height, 5 * step)),
        }
        return [(TENSORRT, settings), *super()._providers(input_name)]

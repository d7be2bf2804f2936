"""ONNX Runtime on a GPU, through its CUDA and TensorRT providers."""

import math
import sys
from collections.abc import Mapping
from contextlib import redirect_stdout
from typing import Any

import numpy as np
import onnx

from yolotiny.errors import UnavailableError, gist
from yolotiny.extras import require
from yolotiny.files.disk import cache_folder, sha256
from yolotiny.runtimes.choices import NumberFormat
from yolotiny.runtimes.gpu_graph import FLOOR, PIXELS, wrap_for_gpu
from yolotiny.runtimes.gpus import describe_gpu, nvidia_gpu, turn_tf32_off
from yolotiny.runtimes.onnxruntime_session import open_onnx
from yolotiny.runtimes.session import GPU_BATCH, Session, joined_batch
from yolotiny.spec.heads.cells import Cells
from yolotiny.spec.layer import grid_of
from yolotiny.spec.layout import Likely, Named
from yolotiny.spec.spec import Spec

CUDA = "CUDAExecutionProvider"
TENSORRT = "TensorrtExecutionProvider"
_Provider = tuple[str, Mapping[str, object]]
_REINSTALL = "pip uninstall -y onnxruntime onnxruntime-gpu && pip install"
_OLDEST_FOR_CUDA_13 = 7.5
_OR_WEBGPU = "Or use --device webgpu, which needs no CUDA."


class CudaSession(Session):
    """Sends bytes to the GPU, normalises and filters there, and gets back only the cells that may hold an object.

    That is for a bundle's raw heads. Any other graph runs as it is.
    """

    provider = CUDA

    def _load(self) -> None:
        self._runtime = require("onnxruntime", "A GPU")
        if self.provider not in self._runtime.get_available_providers():
            raise self._unusable(f"it has no {self.provider}")
        if hasattr(self._runtime, "preload_dlls"):
            # This finds the CUDA and cuDNN that pip installed.
            with redirect_stdout(sys.stderr):
                self._runtime.preload_dlls()
        self._raw_session: Any = None
        spec = self.artifact.spec
        self._heads = spec.heads if self.artifact.is_flexible else None
        if self._heads:
            self._session = self._open(wrap_for_gpu(self._model(), self._heads, spec.preprocessing), PIXELS)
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
        model = onnx.load_from_string(self.artifact.read_bytes())
        if self.artifact.number_format is NumberFormat.FP16 and self.provider == CUDA:
            return require("onnxruntime.transformers.float16").convert_float_to_float16(model, keep_io_types=True)
        return model

    def _providers(self, input_name: str) -> list[_Provider]:
        settings = {
            "device_id": self.options.gpu,
            "use_tf32": int(self.artifact.number_format is NumberFormat.TF32),
            # The default times every algorithm again for each new shape, which stalls for seconds.
            "cudnn_conv_algo_search": "HEURISTIC",
        }
        return [(CUDA, settings)]

    def _open(self, model: onnx.ModelProto, input_name: str) -> Any:
        data = model.SerializeToString()
        try:
            session = open_onnx(data, 1, self._providers(input_name))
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

    def run(self, tensor: np.ndarray, *, streaming: bool = False) -> Named:
        with self._lock, self.loading():
            if self._raw_session is None:
                model = self._model()
                self._raw_session = self._open(model, model.graph.input[0].name)
        session = self._raw_session
        image = session.get_inputs()[0].name
        names = [output.name for output in session.get_outputs()]
        most = max(GPU_BATCH, self.batch)
        parts = (tensor[start : start + most] for start in range(0, len(tensor), most))
        return joined_batch([self._named(names, self._run(session, {image: part})) for part in parts])

    def likely(self, canvases: np.ndarray, spec: Spec, score: float, *, streaming: bool = False) -> list[Likely]:
        if not self._heads:
            return super().likely(canvases, spec, score, streaming=streaming)
        floor = self._heads.first_head.floor(score)
        inputs = {PIXELS: spec.preprocessing.in_channel_order(canvases), FLOOR: np.array([floor], np.float32)}
        (images, places), values = self._run(self._session, inputs)
        found: list[list[Cells]] = [[] for _ in canvases]
        start = 0
        for head in self._heads.heads:
            grid = *grid_of(head.stride, (canvases.shape[2], canvases.shape[1])), head.layer.rows_per_cell
            in_head = np.flatnonzero((start <= places) & (places < start + math.prod(grid)))
            edges = np.searchsorted(images[in_head], np.arange(1, len(canvases)))
            for cells, own in zip(found, np.split(in_head, edges), strict=True):
                row, column, slot = np.unravel_index(places[own] - start, grid)
                cells.append(Cells(slot, row, column, values[own]))
            start += math.prod(grid)
        return found

    def from_pixels(self, canvas: np.ndarray, *, streaming: bool = False) -> Named:
        return self._heads_from_cells(canvas, streaming) if self._heads else super().from_pixels(canvas)


class TensorRtSession(CudaSession):
    """Builds one engine for every batch and size up to the model's own, and keeps it on disk."""

    provider = TENSORRT

    def _load(self) -> None:
        turn_tf32_off()
        super()._load()

    def _advice(self) -> str:
        needs = 'ONNX Runtime links TensorRT 10, not 11: pip install "tensorrt<11", with its libraries on the path.'
        return f"{needs} {super()._advice()}"

    def _shape(self, input_name: str, batch: int, width: int, height: int) -> str:
        planes = self.artifact.spec.preprocessing.planes
        sides = (batch, height, width, planes) if input_name == PIXELS else (batch, planes, height, width)
        return f"{input_name}:{'x'.join(map(str, sides))}"

    def _providers(self, input_name: str) -> list[_Provider]:
        artifact = self.artifact
        options = self.options
        step = artifact.spec.size_step
        width, height = artifact.spec.size
        # The provider does not notice new weights under an old graph, so each model has a cache of its own.
        name = f"{sha256(artifact.read_bytes())[:32]}-{artifact.number_format}-{options.gpu}-{input_name}"
        engines = cache_folder() / "tensorrt" / name
        engines.mkdir(parents=True, exist_ok=True)
        settings = {
            "device_id": options.gpu,
            "trt_fp16_enable": artifact.number_format is NumberFormat.FP16,
            "trt_engine_cache_enable": True,
            "trt_engine_cache_path": str(engines),
            "trt_timing_cache_enable": True,
            "trt_timing_cache_path": str(engines.parent),
        }
        profile = {
            "trt_profile_min_shapes": self._shape(input_name, 1, step, step),
            "trt_profile_opt_shapes": self._shape(input_name, GPU_BATCH, width, height),
            # The reference's second input is up to five steps wide.
            "trt_profile_max_shapes": self._shape(input_name, GPU_BATCH, max(width, 5 * step), max(height, 5 * step)),
        }
        return [(TENSORRT, settings | profile if artifact.is_flexible else settings), *super()._providers(input_name)]

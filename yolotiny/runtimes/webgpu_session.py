"""ONNX Runtime on any vendor's GPU, through its WebGPU plugin."""

import logging
import os
import sys
import threading
from functools import cache, lru_cache
from typing import Any

import numpy as np
import onnx

from yolotiny.arrays import Shape
from yolotiny.errors import UnavailableError, log
from yolotiny.extras import require
from yolotiny.formats.onnx.nodes import declare
from yolotiny.runtimes.choices import NumberFormat
from yolotiny.runtimes.session import Session, joined_batch
from yolotiny.runtimes.vulkan import GpuAdapter, vulkan_adapters
from yolotiny.spec.layout import Named

_ALLOW_SOFTWARE = "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"
_NO_GPU = (
    "WebGPU finds no GPU. Install the GPU's driver, on Linux its Vulkan driver and libvulkan1; or use --device cpu. "
    f"A software driver, for tests, is used only with {_ALLOW_SOFTWARE}=1."
)
# A trimmed letterbox gives a few input sizes, and each has a session with its own copy of the weights.
_MOST_SESSIONS = 8
_FILTERS_AT_ONCE = 4
# All sessions share one WebGPU device, which takes one call at a time.
_ONE_AT_A_TIME = threading.Lock()


@cache
def _plugin_devices() -> list[Any]:
    """Register the plugin, which a process may do only once, and list what it offers, discrete GPUs first."""
    plugin = require("onnxruntime_ep_webgpu", "--device webgpu")
    runtime = require("onnxruntime", "--device webgpu")
    if not any(one.ep_name == plugin.get_ep_name() for one in runtime.get_ep_devices()):
        runtime.register_execution_provider_library("yolotiny-webgpu", plugin.get_library_path())
    offered = (one for one in runtime.get_ep_devices() if one.ep_name == plugin.get_ep_name())
    return sorted(offered, key=lambda one: one.device.metadata.get("Discrete") != "1")


def _adapter() -> GpuAdapter:
    """Return the adapter that the plugin will take, or refuse if that is none, or the CPU in disguise."""
    offered = _plugin_devices()
    if sys.platform == "linux":
        adapters = vulkan_adapters()
    else:
        devices = (one.device for one in offered)
        adapters = [GpuAdapter(one.metadata.get("Description", one.vendor), one.type.name == "CPU") for one in devices]
    is_allowed = os.environ.get(_ALLOW_SOFTWARE) == "1"
    if not adapters or (adapters[0].is_software and not is_allowed):
        raise UnavailableError(_NO_GPU)
    if not offered:
        raise UnavailableError(
            f"Vulkan has {adapters[0]}, which ONNX Runtime does not list, as in some containers. "
            f"Set {_ALLOW_SOFTWARE}=1 before starting, and it will be used."
        )
    return adapters[0]


def _ungroup_odd_convolutions(graph: onnx.GraphProto) -> None:
    """Spell out the grouped convolutions that the plugin gets wrong, as plain ones with zeros between the groups.

    Where a group has four filters or more, it computes four at once, even across the end of the group.
    """
    kernels = {tensor.name: tensor for tensor in graph.initializer}
    for node in (node for node in graph.node if node.op_type == "Conv"):
        groups = next((one for one in node.attribute if one.name == "group"), None)
        if groups is None or groups.i == 1 or node.input[1] not in kernels:
            continue
        kernel = onnx.numpy_helper.to_array(kernels[node.input[1]])
        filters, channels = len(kernel) // groups.i, kernel.shape[1]
        if filters < _FILTERS_AT_ONCE or filters % _FILTERS_AT_ONCE == 0:
            continue
        is_within_group = np.kron(np.eye(groups.i, dtype=bool), np.ones((filters, channels), bool))
        plain = np.tile(kernel, (1, groups.i, 1, 1)) * is_within_group[..., None, None]
        kernels[node.input[1]].CopyFrom(onnx.numpy_helper.from_array(plain, node.input[1]))
        groups.i = 1


class WebGpuSession(Session):
    """Runs every node of the network on the GPU, one image at a time, or refuses.

    Each input size has its own session. With a free size, the arithmetic on shapes would be left to the CPU.
    """

    def _load(self) -> None:
        with _ONE_AT_A_TIME:
            adapter = _adapter()
        log.log(logging.WARNING if adapter.is_software else logging.INFO, "WebGPU runs on %s.", adapter)
        self.adapter_name = str(adapter)
        self._session_for = lru_cache(_MOST_SESSIONS)(self._open)
        self.run_blank()

    def _model(self, shape: Shape) -> bytes:
        model = onnx.load_from_string(self.artifact.read_bytes())
        model.graph.input[0].CopyFrom(declare(model.graph.input[0].name, shape))
        _ungroup_odd_convolutions(model.graph)
        if self.artifact.number_format is NumberFormat.FP16:
            model = require("onnxruntime.transformers.float16").convert_float_to_float16(model, keep_io_types=True)
        return model.SerializeToString()

    def _open(self, shape: Shape) -> Any:
        runtime = require("onnxruntime")
        model = self._model(shape)
        options = runtime.SessionOptions()
        options.log_severity_level = 4
        options.intra_op_num_threads = 1
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        options.add_provider_for_devices(_plugin_devices()[:1], {"powerPreference": "high-performance"})
        return runtime.InferenceSession(model, options, enable_fallback=False)

    def run(self, tensor: np.ndarray, *, streaming: bool = False) -> Named:
        parts = np.split(tensor, len(tensor) // self.batch)
        with _ONE_AT_A_TIME, self.loading():
            session = self._session_for(parts[0].shape)
            names = [output.name for output in session.get_outputs()]
            image = session.get_inputs()[0].name
            return joined_batch([self._named(names, session.run(None, {image: part})) for part in parts])

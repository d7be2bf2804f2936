"""Let WebGPU run on the software Vulkan driver that `make test` installs, unless the caller has chosen otherwise."""

import ctypes
import os

import pytest

from tests.helpers import TOOLS
from yolotiny.extras import installed
from yolotiny.runtimes.vulkan import vulkan_adapters

ALLOW_SOFTWARE = "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"
_DRIVERS = sorted(TOOLS.glob("vulkan/share/vulkan/icd.d/lvp_icd.*.json"))
_LOADER = TOOLS / "vulkan/loader/libvulkan.so.1"

if _DRIVERS and ALLOW_SOFTWARE not in os.environ:
    os.environ |= {"VK_DRIVER_FILES": str(_DRIVERS[0]), ALLOW_SOFTWARE: "1"}
    # For this process, and for those that it starts.
    ctypes.CDLL(str(_LOADER))
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, [str(_LOADER.parent), os.getenv("LD_LIBRARY_PATH")]))

needs_webgpu = pytest.mark.skipif(
    not (installed("onnxruntime_ep_webgpu") and ALLOW_SOFTWARE in os.environ and vulkan_adapters()),
    reason="no WebGPU plugin, or no Vulkan driver: tests/platforms/install.sh vulkan",
)

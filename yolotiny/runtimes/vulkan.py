"""Ask Vulkan which adapters it has. On Linux, WebGPU runs on the best of them, and does not say which."""

import ctypes
import struct
from dataclasses import dataclass

_INSTANCE_CREATE_INFO = 1
_MOST_ADAPTERS = 64
# VkPhysicalDeviceProperties starts with four numbers that are not needed, the type, and the name.
_TYPE_AND_NAME = struct.Struct("16xI256s")
_PROPERTIES_BYTES = 4096
_CPU_TYPE = 4
# In WebGPU's order of preference: discrete, integrated, virtual, other, and a driver that computes on the CPU.
_TYPES = (2, 1, 3, 0, _CPU_TYPE)


@dataclass(frozen=True)
class GpuAdapter:
    """A GPU, or a driver that stands in for one on the CPU."""

    name: str
    is_software: bool

    def __str__(self) -> str:
        return f"{self.name}, a software driver on the CPU" if self.is_software else self.name


def vulkan_adapters() -> list[GpuAdapter]:
    """List the adapters, best first. There are none without Vulkan's loader or a driver."""
    try:
        vulkan = ctypes.CDLL("libvulkan.so.1")
    except OSError:
        return []
    instance = ctypes.c_void_p()
    if vulkan.vkCreateInstance(struct.pack("I60x", _INSTANCE_CREATE_INFO), None, ctypes.byref(instance)):
        return []
    count = ctypes.c_uint32(_MOST_ADAPTERS)
    handles = (ctypes.c_void_p * _MOST_ADAPTERS)()
    failed = vulkan.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), handles) < 0
    found = []
    for handle in [] if failed else handles[: count.value]:
        properties = ctypes.create_string_buffer(_PROPERTIES_BYTES)
        vulkan.vkGetPhysicalDeviceProperties(ctypes.c_void_p(handle), properties)
        found.append(_TYPE_AND_NAME.unpack_from(properties))
    vulkan.vkDestroyInstance(instance, None)
    found.sort(key=lambda entry: _TYPES.index(entry[0]))
    return [GpuAdapter(name.partition(b"\0")[0].decode(errors="replace"), kind == _CPU_TYPE) for kind, name in found]

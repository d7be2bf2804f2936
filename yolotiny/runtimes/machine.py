"""What this machine's processor offers, and how much of it this process may use."""

import ctypes
import math
import os
import platform
import sys
from functools import cache
from pathlib import Path

# A 4K frame is smaller than this.
LARGE_FRAME_BYTES = 32 << 20


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def cpu_quota(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> float:
    """Return the tightest CPU limit of this process's control groups, in cores."""
    limits = [_words(root / "cpu/cpu.cfs_quota_us") + _words(root / "cpu/cpu.cfs_period_us")]
    own = next((Path(line[3:].lstrip("/")) for line in _words(membership) if line.startswith("0::")), Path())
    limits += [_words(root / group / "cpu.max") for group in (own, *own.parents)]
    quotas = [int(pair[0]) / int(pair[1]) for pair in limits if len(pair) == 2 and pair[0].isdigit()]
    return min(quotas, default=math.inf)


def usable_cores() -> int:
    """Count the cores that this process may use, within its affinity and its container's limit."""
    visible = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, math.ceil(min(visible, cpu_quota())))


@cache
def _cpu_info() -> dict[str, str]:
    try:
        first_core = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    except OSError:
        return {}
    return {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in first_core.splitlines())}


def cpu_flags() -> frozenset[str]:
    return frozenset(_cpu_info().get("flags", "").split())


def cpu_name() -> str:
    return _cpu_info().get("model name") or platform.processor() or platform.machine()


def is_amd() -> bool:
    return _cpu_info().get("vendor_id") == "AuthenticAMD"


def is_x86() -> bool:
    return platform.machine().lower() in ("x86_64", "amd64")


def features() -> str:
    """List the instruction sets that decide how lower precisions are computed."""
    known = {"avx2", "avx512f", "avx512_vnni", "avx_vnni", "avx512_bf16", "avx512_fp16", "amx_int8"}
    return " ".join(sorted(cpu_flags() & known)) or platform.machine()


def describe() -> str:
    """Name the processor, for reports."""
    return f"{cpu_name()}, {usable_cores()} cores ({features()})"


def reuse_freed_memory(below: int | None, *, one_heap: bool = False) -> None:
    """Make glibc keep freed buffers of fewer bytes than that for reuse, or all, and hand larger ones straight back.

    This is for our own processes only. A buffer that is new each time costs a page fault for every 4 KiB.
    A thread's own heap holds no buffer above 64 MiB, such as a photograph of 24 megapixels. `one_heap` for all does.
    """
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None) if sys.platform == "linux" else None
    if mallopt is None:
        return
    trim_threshold = -1
    mmap_threshold = -3
    mmap_max = -4
    arena_max = -8
    if one_heap:
        mallopt(arena_max, 1)
    if below is None:
        mallopt(mmap_max, 0)
        mallopt(trim_threshold, 2**31 - 1)
    else:
        mallopt(mmap_threshold, below)
        mallopt(trim_threshold, 4 * below)

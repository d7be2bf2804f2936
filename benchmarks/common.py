"""What the benchmarks share. They read real weights and images from YOLOTINY_TEST_DATA, as the tests do."""

import itertools
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).parent.parent
REAL = Path(os.environ.get("YOLOTINY_TEST_DATA", ROOT.parent / "shared/data"))
WEIGHTS = REAL / "darknet/yolov3-tiny.weights"
COCO = REAL / "coco/instances.json"
YOLOTINY = [sys.executable, "-m", "yolotiny"]


def coco_images():
    return sorted(map(str, (REAL / "coco/images").iterdir()))


def family_memory(process):
    """Resident megabytes of a process and all its children."""
    total = 0
    with suppress(psutil.Error):
        for member in (process, *process.children(recursive=True)):
            with suppress(psutil.Error):
                total += member.memory_info().rss
    return total / 1e6


def measured(command):
    """Return the seconds, the peak megabytes with children, and the exit status."""
    start, peak = time.perf_counter(), 0
    with psutil.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as child:
        while child.poll() is None:
            peak = max(peak, family_memory(child))
            time.sleep(0.02)
    return time.perf_counter() - start, peak, child.returncode


def print_table(header, rows):
    for row in itertools.chain([header, ["---"] * len(header)], rows):
        print("|", " | ".join(map(str, row)), "|", flush=True)

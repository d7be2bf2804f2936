"""Time a bundle on this machine."""

import itertools
import subprocess
import sys
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from yolotiny.backends.selection import BACKENDS, PRECISIONS, Plan, obstacle, parse_device
from yolotiny.bundle.bundle import open_bundle
from yolotiny.errors import DamagedBundleError, YolotinyError, at_least, choose, gist, log
from yolotiny.importing.normalization import find_images
from yolotiny.importing.scanning import DEMO
from yolotiny.predicting.decoding import detect
from yolotiny.predicting.engine import Engine, EngineChoices
from yolotiny.support import machine
from yolotiny.support.files import PathLike, packaged

STAGES = ("decode", "resize", "network", "boxes")

# The peak that getrusage reports would include the parent's.
_FIRST_RESULT = """
import os, sys, yolotiny
bundle, image, backend, device, precision, threads = sys.argv[1:]
yolotiny.Predictor(bundle, backend, device, precision, int(threads))(image)
status = open("/proc/self/status").read() if os.path.exists("/proc/self/status") else ""
print("peak", *status.partition("VmHWM:")[2].split()[:1], flush=True)
os._exit(0)
"""


def sample_images(folder: PathLike | None) -> list[Path]:
    return find_images(packaged(DEMO) if folder is None else folder)


def _repeated(paths: Sequence[Path], count: int) -> list[Path]:
    return list(itertools.islice(itertools.cycle(paths), count))


def _stage_times(engine: Engine, paths: Sequence[Path], runs: int) -> np.ndarray:
    """Milliseconds [runs, stages] from file to boxes, one image at a time, after warming up."""
    rows = []
    warm = 3
    for path in _repeated(paths, warm + runs):
        marks = [time.perf_counter()]
        picture = engine.load(path)
        marks.append(time.perf_counter())
        canvas, placement = engine.fit(picture)
        marks.append(time.perf_counter())
        with engine.next_backend().borrow_heads(canvas[None]) as heads:
            marks.append(time.perf_counter())
            detect([head[0] for head in heads], engine.settings, placement, picture.width, picture.height)
        rows.append(np.diff([*marks, time.perf_counter()]))
    return np.array(rows[warm:]) * 1000


def latencies_ms(engine: Engine, paths: Sequence[Path], runs: int) -> list[float]:
    return _stage_times(engine, paths, runs).sum(1).tolist()


def images_per_second(engine: Engine, paths: Sequence[Path], runs: int) -> float:
    deque(engine.stream(_repeated(paths, min(runs, 16)), engine.settings), 0)
    start = time.perf_counter()
    deque(engine.stream(_repeated(paths, runs), engine.settings), 0)
    return runs / (time.perf_counter() - start)


def cold_start(engine: Engine, image: Path) -> tuple[float, float | None]:
    """Seconds from the start of a new process to its first result, and its peak memory in MB."""
    plan = engine.plan
    arguments = map(str, (engine.bundle.path, image, plan.backend, plan.device, plan.precision, engine.threads))
    start = time.perf_counter()
    child = subprocess.run(
        [sys.executable, "-c", _FIRST_RESULT, *arguments], capture_output=True, text=True, check=False
    )
    seconds = time.perf_counter() - start
    peak = child.stdout.rpartition("peak")[2].strip()
    if child.returncode:
        raise YolotinyError(
            f"{engine.bundle.path} did not run on {plan.backend} in a new process: {gist(child.stderr)}"
        )
    return seconds, int(peak) * 1024 / 1e6 if peak else None


def _row(engine: Engine, paths: Sequence[Path], runs: int) -> dict[str, Any]:
    times = _stage_times(engine, paths, runs)
    (seconds, memory) = cold_start(engine, paths[0])
    return {
        "backend": engine.plan.backend,
        "device": engine.plan.device,
        "precision": engine.plan.precision,
        "median_ms": float(np.median(times.sum(1))),
        "p99_ms": float(np.percentile(times.sum(1), 99)),
        "images_per_second": images_per_second(engine, paths, runs),
        "stages_ms": dict(zip(STAGES, np.median(times, 0).tolist(), strict=True)),
        "cold_start_s": seconds,
        "memory_mb": memory,
    }


def bench(
    bundle: PathLike,
    images: PathLike | None,
    runs: int,
    backend: str | None,
    device: str,
    precision: str | None,
    threads: int | None,
) -> dict[str, Any]:
    opened = open_bundle(bundle)
    paths = sample_images(images)
    runs = at_least("--runs", runs, 1)
    backends = [choose("--backend", backend, ("auto", *BACKENDS))] if backend else BACKENDS
    kept = ["fp32", *(variant.precision for variant in opened.manifest.variants)]
    precisions = [choose("--precision", precision, ("auto", *PRECISIONS))] if precision else dict.fromkeys(kept)
    pairs = list(itertools.product(backends, precisions))
    gpus = parse_device(device) or ()
    possible = [pair for pair in pairs if "auto" in pair or obstacle(opened, Plan(*pair, gpus)) is None]
    rows = []
    refusals = []
    base = EngineChoices(device=device, threads=threads)
    for name, arithmetic in possible or pairs[:1]:
        try:
            engine = Engine(opened, replace(base, backend=name, precision=arithmetic))
        except DamagedBundleError:
            raise
        except YolotinyError as error:
            refusals.append((name, arithmetic, error))
            continue
        rows.append(_row(engine, paths, runs))
    if not rows:
        raise refusals[0][2]
    for refusal in refusals:
        log.warning("Skipped %s in %s: %s", *refusal)
    return {"machine": machine.describe(), "runs": runs, "rows": rows}

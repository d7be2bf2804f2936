"""Time a bundle on each backend and in each kept number format."""

import itertools
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from yolotiny.arguments import checks_arguments
from yolotiny.bundle.bundle import Bundle
from yolotiny.errors import DamagedBundleError, YolotinyError, at_least, choose, gist, log
from yolotiny.files.disk import PathLike
from yolotiny.measuring.timing import STAGES, images_per_second, sample_images, stage_times
from yolotiny.predicting.engine import Engine
from yolotiny.predicting.opening import EngineChoices, Runnable, open_engine, open_runnable
from yolotiny.predicting.plans import obstacle
from yolotiny.predicting.selection import AUTO
from yolotiny.results import Result, Table
from yolotiny.runtimes import machine
from yolotiny.runtimes.choices import BACKENDS, CPU, FP32, Precision, Runtime, parse_device, parse_precision
from yolotiny.runtimes.table import Plan

# The peak that getrusage reports would include the parent's.
_FIRST_RESULT = """
import os, sys, yolotiny
bundle, image, backend, device, precision, threads = sys.argv[1:]
yolotiny.Predictor(bundle, backend, device, precision, int(threads))(image)
status = open("/proc/self/status").read() if os.path.exists("/proc/self/status") else ""
print("peak", *status.partition("VmHWM:")[2].split()[:1], flush=True)
os._exit(0)
"""


def cold_start(model: Path, engine: Engine, image: Path) -> tuple[float, float | None]:
    """Measure the seconds from the start of a new process to its first result, and its peak memory in MB."""
    plan = engine.plan
    arguments = map(str, (model, image, plan.backend, plan.device, plan.precision, engine.threads))
    start = time.perf_counter()
    child = subprocess.run(
        [sys.executable, "-c", _FIRST_RESULT, *arguments], capture_output=True, text=True, check=False
    )
    seconds = time.perf_counter() - start
    peak = child.stdout.rpartition("peak")[2].strip()
    if child.returncode:
        raise YolotinyError(f"{model} did not run on {plan.backend} in a new process: {gist(child.stderr)}")
    return seconds, int(peak) * 1024 / 1e6 if peak else None


@dataclass(frozen=True)
class Timing:
    """One backend in one number format, named by `precision`."""

    backend: str
    device: str
    precision: str
    median_ms: float
    p99_ms: float
    images_per_second: float
    stages_ms: dict[str, float]
    cold_start_s: float
    memory_mb: float | None


@dataclass(frozen=True, repr=False)
class Benchmark(Result):
    """What `bench` measured: a row for each backend and number format, each from `runs` images."""

    machine: str
    runs: int
    rows: list[Timing]

    def _headline(self) -> str:
        best = max(self.rows, key=lambda row: row.images_per_second)
        speed = f"{best.images_per_second:.0f} images/s, or {best.median_ms:.1f} ms for one"
        return f"fastest of {len(self.rows)} is {best.backend} in {best.precision}, at {speed}, on {self.machine}"

    def _table(self) -> Table:
        table = Table.of(Timing, self.rows, without=["stages_ms"])
        rows = [[*cells, *row.stages_ms.values()] for cells, row in zip(table.rows, self.rows, strict=True)]
        return Table([*table.columns, *(f"{stage}_ms" for stage in STAGES)], rows)


def _time(model: Path, engine: Engine, paths: Sequence[Path], runs: int) -> Timing:
    times = stage_times(engine, paths, runs)
    seconds, memory = cold_start(model, engine, paths[0])
    return Timing(
        backend=engine.plan.backend.value,
        device=str(engine.plan.device),
        precision=str(engine.plan.precision),
        median_ms=float(np.median(times.sum(1))),
        p99_ms=float(np.percentile(times.sum(1), 99)),
        images_per_second=images_per_second([engine], paths, runs=runs)[0],
        stages_ms=dict(zip(STAGES, np.median(times, 0).tolist(), strict=True)),
        cold_start_s=seconds,
        memory_mb=memory,
    )


def _choices(bundle: Runnable, backend: str | None, precision: str | None, base: EngineChoices) -> list[EngineChoices]:
    """List what to time. If nothing can be tried, one choice stays, so that its refusal is heard."""
    if not isinstance(bundle, Bundle):
        return [replace(base, backend=backend or AUTO, precision=precision or AUTO)]
    backends = [choose("--backend", backend, (AUTO, *BACKENDS))] if backend else list(BACKENDS)
    kept = dict.fromkeys(str(one) for one in (FP32, *(variant.precision for variant in bundle.manifest.variants)))
    precisions = [str(parse_precision(precision) or AUTO)] if precision else list(kept)
    device = parse_device(base.device) or CPU
    pairs = list(itertools.product(backends, precisions))
    possible = [
        (name, word)
        for name, word in pairs
        if AUTO in (name, word) or obstacle(bundle, Plan(Runtime(name), Precision.parse(word), device)) is None
    ]
    return [replace(base, backend=name, precision=word) for name, word in possible or pairs[:1]]


@checks_arguments
def bench(
    bundle: PathLike,
    *,
    images: PathLike | None = None,
    runs: int = 100,
    backend: str | None = None,
    device: str | int = "cpu",
    precision: str | None = None,
    threads: int | None = None,
) -> Benchmark:
    """Time a bundle on every backend and in every number format that `optimize` kept, or only in those named.

    An export folder is timed as it is, in its own runtime. The arguments are the flags of `yolotiny bench`.
    """
    opened = open_runnable(bundle)
    paths = sample_images(images)
    at_least("--runs", runs, 1)
    rows = []
    refusals = {}
    for choices in _choices(opened, backend, precision, EngineChoices(device=device, threads=threads)):
        try:
            rows.append(_time(opened.path, open_engine(opened, choices, expects_many=True), paths, runs))
        except DamagedBundleError:
            raise
        except YolotinyError as error:
            refusals[choices] = error
    if not rows:
        raise next(iter(refusals.values()))
    for choices, refusal in refusals.items():
        log.warning("Skipped %s in %s: %s", choices.backend, choices.precision, refusal)
    return Benchmark(machine.describe(), runs, rows)

"""Time a loaded model on this machine."""

import itertools
import time
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from yolotiny.files.disk import PathLike, packaged
from yolotiny.formats.kinds import DEMO
from yolotiny.images.finding import find_images
from yolotiny.predicting.engine import Engine

STAGES = ("decode", "resize", "network", "boxes")
_WARM_UP_RUNS = 3
# A model that takes longer than this for one image, in milliseconds, is not tried on a single core.
_LONGEST_FOR_ONE_CORE = 15
_RUNS_A_TURN = 12
_TURNS = 15
_CLEAR_GAIN = 1.05
_MOST_WARMING = 32
_FEWEST_RUNS = 12
_SECONDS_A_ROUND = 0.2


def sample_images(folder: PathLike | None) -> list[Path]:
    """Return the images in a folder, or the demo's."""
    return find_images(packaged(DEMO) if folder is None else folder)


def _repeated(paths: Sequence[Path], count: int) -> list[Path]:
    return list(itertools.islice(itertools.cycle(paths), count))


def stage_times(engine: Engine, paths: Sequence[Path], runs: int) -> np.ndarray:
    """Return milliseconds [runs, stages] from file to boxes, one image at a time, after warming up."""
    spec = engine.spec
    rows = []
    for path in _repeated(paths, _WARM_UP_RUNS + runs):
        marks = [time.perf_counter()]
        image = engine.load(path)
        marks.append(time.perf_counter())
        canvas, framing = engine.fit(image)
        marks.append(time.perf_counter())
        likely = engine.likely(canvas, spec.score)
        marks.append(time.perf_counter())
        framing.detections(likely, spec)
        rows.append(np.diff([*marks, time.perf_counter()]))
    return np.array(rows[_WARM_UP_RUNS:]) * 1000


def is_faster_on_one_core(open_on: Callable[[int | None], Engine], paths: Sequence[Path]) -> bool:
    """Say whether one image at a time is clearly faster on a single core than on all. `open_on` takes the threads.

    A small network's layer can be done in less time than it takes to share it out among threads.
    """

    def milliseconds(timed: Engine) -> float:
        return float(np.median(stage_times(timed, paths, _RUNS_A_TURN).sum(1)))

    engine = open_on(None)
    if engine.threads == 1 or engine.plan.device.is_gpu or milliseconds(engine) > _LONGEST_FOR_ONE_CORE:
        return False
    on_one_core = open_on(1)
    gains = [milliseconds(engine) / milliseconds(on_one_core) for _ in range(_TURNS)]
    return bool(np.median(gains) >= _CLEAR_GAIN)


def _stream_rate(engine: Engine, paths: Sequence[Path], runs: int) -> float:
    start = time.perf_counter()
    deque(engine.stream(_repeated(paths, runs), engine.spec), 0)
    return runs / (time.perf_counter() - start)


def images_per_second(engines: Sequence[Engine], paths: Sequence[Path], rounds: int = 1, runs: int = 0) -> list[float]:
    """Time each engine's `stream`, on so many `runs` a round, or on enough for a fast model's time to tell.

    The engines take turns, and each is compared with the others of its round, so that a busy moment favours none.
    """
    fastest = max(_stream_rate(engine, paths, min(runs or len(paths), _MOST_WARMING)) for engine in engines)
    runs = runs or max(_FEWEST_RUNS, round(fastest * _SECONDS_A_ROUND))
    rates = np.array([[_stream_rate(engine, paths, runs) for engine in engines] for _ in range(rounds)])
    paces = rates.mean(1, keepdims=True)
    return (np.median(rates / paces, 0) * np.median(paces)).tolist()

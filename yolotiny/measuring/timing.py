"""Time a loaded model on this machine."""

import itertools
import time
from collections import deque
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from yolotiny.formats.kinds import DEMO
from yolotiny.predicting.engine import Engine
from yolotiny.support.files import PathLike, packaged
from yolotiny.support.image_files import find_images

STAGES = ("decode", "resize", "network", "boxes")
_WARM_UP_RUNS = 3


def sample_images(folder: PathLike | None) -> list[Path]:
    """Return the images in a folder, or the demo's."""
    return find_images(packaged(DEMO) if folder is None else folder)


def _repeated(paths: Sequence[Path], count: int) -> list[Path]:
    return list(itertools.islice(itertools.cycle(paths), count))


def stage_times(engine: Engine, paths: Sequence[Path], runs: int) -> np.ndarray:
    """Return milliseconds [runs, stages] from file to boxes, one image at a time, after warming up."""
    settings = engine.settings
    rows = []
    for path in _repeated(paths, _WARM_UP_RUNS + runs):
        marks = [time.perf_counter()]
        image = engine.load(path)
        marks.append(time.perf_counter())
        canvas, framing = engine.fit(image)
        marks.append(time.perf_counter())
        cells = engine.cells(canvas, settings.score)
        marks.append(time.perf_counter())
        framing.detections(cells, settings)
        rows.append(np.diff([*marks, time.perf_counter()]))
    return np.array(rows[_WARM_UP_RUNS:]) * 1000


def _stream_rate(engine: Engine, paths: Sequence[Path], runs: int) -> float:
    start = time.perf_counter()
    deque(engine.stream(_repeated(paths, runs), engine.settings), 0)
    return runs / (time.perf_counter() - start)


def images_per_second(engines: Sequence[Engine], paths: Sequence[Path], runs: int, rounds: int = 1) -> list[float]:
    """Time each engine's `stream`.

    The engines take turns, and each is compared with the others of its round, so that a busy moment favours none.
    """
    for engine in engines:
        _stream_rate(engine, paths, min(runs, 16))
    rates = np.array([[_stream_rate(engine, paths, runs) for engine in engines] for _ in range(rounds)])
    paces = rates.mean(1, keepdims=True)
    return (np.median(rates / paces, 0) * np.median(paces)).tolist()

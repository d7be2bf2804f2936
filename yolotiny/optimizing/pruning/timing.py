"""Time the networks of models that have no bundle yet."""

import time
from collections.abc import Sequence

import numpy as np

from yolotiny.network.model import Model
from yolotiny.predicting.opening import unsaved_session
from yolotiny.runtimes.session import Session

_TIMED_RUNS = 30


def _seconds(session: Session) -> float:
    steps = session.artifact.spec.preprocessing
    inputs = steps.to_input(np.zeros((1, steps.height, steps.width, 3), np.uint8))
    start = time.perf_counter()
    session.run(inputs)
    return time.perf_counter() - start


def best_times(models: Sequence[Model]) -> list[float]:
    """Return each model's best time in seconds. They take turns, so that a busy moment hurts all alike."""
    sessions = list(map(unsaved_session, models))
    return np.min([list(map(_seconds, sessions)) for _ in range(_TIMED_RUNS)], 0).tolist()

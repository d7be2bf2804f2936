"""Values that no trained network has."""

from collections.abc import Mapping

import numpy as np

from yolotiny.errors import some
from yolotiny.formats.checkpoint import Reading
from yolotiny.formats.damage import zero_tail_problem
from yolotiny.model.blocks import Part
from yolotiny.model.network import Network

_LEAST_ZERO_RUN = 4
# Darknet's running averages can leave a dead channel's variance a hair below zero.
_LEAST_VARIANCE = -1e-12


def not_finite(arrays: Mapping[str, np.ndarray], path: str) -> list[str]:
    """Return the problem, if any array holds NaN or infinity."""
    counts = {name: array.size - np.count_nonzero(np.isfinite(array)) for name, array in arrays.items()}
    found = [f"{name} ({count:,} of {arrays[name].size:,} values)" for name, count in counts.items() if count]
    advice = "Training diverged, or the file is damaged: use an earlier checkpoint."
    return [f"{path} holds NaN or infinity in {some(found)}. {advice}"] if found else []


def _zeros_at_end(array: np.ndarray) -> int:
    """Count a final run of zeros in a tensor that otherwise has next to none, unlike a pruned one."""
    flat = array.reshape(-1)
    if len(flat) < _LEAST_ZERO_RUN or flat[-_LEAST_ZERO_RUN:].any() or not flat.any():
        return 0
    run = int(np.argmax(flat[::-1] != 0))
    return run if np.count_nonzero(flat) > 0.99 * (len(flat) - run) else 0


def value_problems(network: Network, reading: Reading, path: str) -> list[str]:
    """List what is impossible about the values of a network's tensors."""
    arrays = {name: reading[name].array for name in network.shapes() if name in reading}
    parts = {name: part for block in network.live_blocks for part, name in block.names.items()}
    hollow = [name for name, array in arrays.items() if parts[name] in (Part.KERNEL, Part.VARIANCE) and not array.any()]
    for name, array in arrays.items():
        if reading[name].ends_file and (run := array.size if name in hollow else _zeros_at_end(array)):
            return [zero_tail_problem(path, run * array.itemsize, f" of {name}")]
    problems = not_finite(arrays, path)
    variances = {name: array for name, array in arrays.items() if parts[name] is Part.VARIANCE}
    if negative := [name for name, array in variances.items() if (array < _LEAST_VARIANCE).any()]:
        problems.append(
            f"{path} holds a negative variance in {some(negative)}, which training cannot produce. "
            "The file is damaged, or its tensors are out of place: go back to the original checkpoint."
        )
    if hollow:
        problems.append(f"{path} is zero-filled in {some(hollow)}, so nothing passes there. Use an intact checkpoint.")
    return problems

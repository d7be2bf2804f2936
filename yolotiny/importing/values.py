"""Values that no trained network has."""

from collections.abc import Mapping

import numpy as np

from yolotiny.errors import some
from yolotiny.formats.checkpoint import TensorMapping
from yolotiny.formats.damage import zero_tail_problem
from yolotiny.network.blocks import Part
from yolotiny.network.network import Network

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


def _never_trained(network: Network, arrays: Mapping[str, np.ndarray]) -> set[str]:
    """Name the kernels of heads whose bias still has its one starting value.

    PP-YOLOE starts those kernels at zero, and at a stride that no object in the training set suits, they stay so.
    """
    biases = {block.kernel: arrays.get(block.names.get(Part.BIAS, "")) for block in network.head_blocks}
    return {
        kernel
        for kernel, bias in biases.items()
        if bias is not None and bias.size > 1 and bias.all() and (bias == bias.flat[0]).all()
    }


def value_problems(network: Network, mapping: TensorMapping, path: str) -> list[str]:
    """List what is impossible about the values of a network's tensors."""
    arrays = {name: mapping[name].array for name in network.shapes() if name in mapping}
    parts = {name: part for block in network.live_blocks for part, name in block.names.items()}
    hollow = [name for name, array in arrays.items() if parts[name] in (Part.KERNEL, Part.VARIANCE) and not array.any()]
    hollow = sorted(set(hollow) - _never_trained(network, arrays), key=hollow.index)
    # Messages use the names in the user's file.
    theirs = {name: mapping[name].name or name for name in arrays}
    for name, array in arrays.items():
        if mapping[name].ends_file and (run := array.size if name in hollow else _zeros_at_end(array)):
            return [zero_tail_problem(path, run * array.itemsize, f" of {theirs[name]}")]
    problems = not_finite({theirs[name]: array for name, array in arrays.items()}, path)
    variances = {name: array for name, array in arrays.items() if parts[name] is Part.VARIANCE}
    if negative := [theirs[name] for name, array in variances.items() if (array < _LEAST_VARIANCE).any()]:
        problems.append(
            f"{path} holds a negative variance in {some(negative)}, which training cannot produce. "
            "The file is damaged, or its tensors are out of place: go back to the original checkpoint."
        )
    if hollow:
        names = some(theirs[name] for name in hollow)
        problems.append(f"{path} is zero-filled in {names}, so nothing passes there. Use an intact checkpoint.")
    return problems

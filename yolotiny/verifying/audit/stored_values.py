"""Find what a bad copy does to single tensors: holes of zeros, and values made huge by a flipped bit."""

from collections.abc import Iterator, Mapping

import numpy as np

from yolotiny.network.blocks import Block, Part
from yolotiny.verifying.audit.findings import Finding, Subject

# A hole of 4 KB is 1,024 values. It may lie across two tensors, or end in a header.
_LEAST_HOLE = 200
_LEAST_HOLE_IN_VARIANCE = 12
# Beside more scattered zeros than this, a run of them is pruning or rounding, unless that leaves it next to no chance.
_MOST_SCATTERED = 0.01
_NO_CHANCE = 1e-12
_MOST_ZEROS_BESIDE_HOLE = 0.3
# No trained value that we have seen is both above the first and this many times its tensor's usual large value.
_LEAST_HUGE = 50
_HUGE_RATIO = 1000
_HUGE_RATIO_IN_VARIANCE = 30_000
_COPY_AGAIN = "Copy or download the file again."


def _zero_runs(is_zero: np.ndarray, least: int) -> list[tuple[int, int]]:
    """Return the start and the end of each run of at least `least` zeros."""
    edges = np.flatnonzero(np.diff(is_zero, prepend=False, append=False)).reshape(-1, 2)
    return [(start, stop) for start, stop in edges[edges[:, 1] - edges[:, 0] >= least].tolist()]


def _chance_of_run(is_zero: np.ndarray, start: int, stop: int) -> float:
    """Estimate the chance that scattered zeros, in [filters, values], fill a run's share of the filters at its ends.

    Pruning and rounding zero the weak filters and the weak inputs. So a value is taken to be zero as often as the
    rest of its filter is, or as the same input of the other filters, whichever is more.
    """
    in_run = np.zeros(is_zero.shape, bool)
    in_run.flat[start:stop] = True
    others = is_zero[~in_run.any(1) & ~is_zero.all(1)]
    by_input = (others.sum(0) + 1) / (len(others) + 1)
    chance = 1.0
    for row in np.flatnonzero(in_run.any(1) & ~in_run.all(1)):
        rest = is_zero[row, ~in_run[row]]
        if (by_filter := (rest.sum() + 1) / (rest.size + 1)) < _MOST_ZEROS_BESIDE_HOLE:
            chance *= float(np.maximum(by_input[in_run[row]], by_filter).prod())
    return chance


def _kernel_hole(kernel: np.ndarray) -> tuple[int, int] | None:
    """Find a run of zeros that pruning does not explain: it starts or ends inside a filter, among trained values."""
    flat = kernel.reshape(-1)
    is_zero = flat == 0
    if np.count_nonzero(is_zero) < _LEAST_HOLE:
        return None
    per_filter = flat.size // len(kernel)
    runs = [run for run in _zero_runs(is_zero, _LEAST_HOLE) if run[0] % per_filter or run[1] % per_filter]
    elsewhere = np.repeat(~is_zero.reshape(len(kernel), -1).all(1), per_filter)
    for start, stop in runs:
        elsewhere[start:stop] = False
    # Pruning by input channel leaves a run in every filter.
    if not runs or len(runs) > len(kernel) / 4 + 1:
        return None
    if np.count_nonzero(is_zero & elsewhere) > _MOST_SCATTERED * elsewhere.sum():
        by_filter = is_zero.reshape(len(kernel), -1)
        return next((run for run in runs if _chance_of_run(by_filter, *run) < _NO_CHANCE), None)
    # Rounding to half precision turns a dying filter's tiny values into zeros, and leaves tiny ones at the edges.
    usual = float(np.abs(flat).mean())
    for start, stop in runs:
        edges = [flat[start - start % per_filter : start], flat[stop : stop + -stop % per_filter]]
        if any(edge.size and edge.all() and np.abs(edge).mean() > 1e-3 * usual for edge in edges):
            return start, stop
    return None


def _variance_hole(variance: np.ndarray, live_filters: np.ndarray) -> tuple[int, int] | None:
    """Find a run of zero variances, which filters that put anything out cannot have."""
    return next(iter(_zero_runs((variance == 0) & live_filters, _LEAST_HOLE_IN_VARIANCE)), None)


def _hole_text(name: str, hole: tuple[int, int] | None) -> str | None:
    if hole is None:
        return None
    return (
        f"{name} has a zeroed block: {hole[1] - hole[0]:,} zeros in a row from value {hole[0]:,}, among trained "
        f"values. A download or a copy probably left that part unwritten. {_COPY_AGAIN}"
    )


def _huge_text(name: str, array: np.ndarray, ratio: float = _HUGE_RATIO) -> str | None:
    peak = max(float(array.max()), -float(array.min()))
    if peak < _LEAST_HUGE:
        return None
    sizes = np.abs(array).reshape(-1)
    others = sizes[(sizes > 0) & (sizes < peak)]
    usual = float(np.quantile(others, 0.9, method="lower")) if others.size else peak
    if peak <= usual * ratio:
        return None
    return (
        f"{name} holds an extreme value, {array.flat[sizes.argmax()]:.3g} at place {sizes.argmax():,}, where nine in "
        f"ten are below {usual:.3g}. A bit of its exponent was probably flipped, in memory or on a disk. {_COPY_AGAIN}"
    )


def _damage(subject: Subject, block: Block) -> Iterator[str | None]:
    for part in block.names:
        ratio = _HUGE_RATIO_IN_VARIANCE if part is Part.VARIANCE else _HUGE_RATIO
        yield _huge_text(subject.name(block, part), subject.array(block, part), ratio)
    holes = {Part.KERNEL: _kernel_hole(subject.array(block, Part.KERNEL))}
    if block.norm:
        holes[Part.VARIANCE] = _variance_hole(subject.array(block, Part.VARIANCE), subject.live_filters(block))
        # Pruning by scale leaves a layer some channels.
        scale = subject.array(block, Part.SCALE)
        holes[Part.SCALE] = (0, len(scale)) if not scale.any() and subject.array(block, Part.OFFSET).any() else None
    yield from (_hole_text(subject.name(block, part), hole) for part, hole in holes.items())


def damaged_values(subject: Subject) -> list[Finding]:
    """Look for holes and huge values in every tensor."""
    blocks = subject.model.network.live_blocks
    return [Finding(block, strong=True, text=text) for block in blocks for text in _damage(subject, block) if text]


def damaged_kernel(kernels: Mapping[str, np.ndarray]) -> str | None:
    """Look for the same in the kernels of a model without a network, and word the first."""
    found = (_huge_text(name, one) or _hole_text(name, _kernel_hole(one)) for name, one in kernels.items())
    return next(filter(None, found), None)

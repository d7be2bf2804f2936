"""Small helpers for arrays and sequences."""

import io
from collections.abc import Mapping, Sequence
from typing import TypeVar

import numpy as np

Shape = tuple[int, ...]
T = TypeVar("T")


def payload(array: np.ndarray) -> memoryview:
    """Return an array's values as bytes, without a copy where they lie in order."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def evenly_spaced(items: Sequence[T], most: int) -> list[T]:
    """Pick at most `most` items, spread from the first to the last."""
    places = np.linspace(0, len(items) - 1, min(most, len(items))).astype(int)
    return [items[place] for place in places]


def places_in_groups(groups: np.ndarray) -> np.ndarray:
    """For each entry, count the earlier ones of its group."""
    order = np.argsort(groups, kind="stable")
    in_order = groups[order]
    places = np.empty(len(groups), np.intp)
    places[order] = np.arange(len(groups)) - np.searchsorted(in_order, in_order)
    return places


def sigmoid(x: np.ndarray) -> np.ndarray:
    """Return 1 / (1 + exp(-x)), without overflow."""
    return 1 / (1 + np.exp(np.minimum(-x, 80)))


def softmax(x: np.ndarray, axis: int = -1) -> np.ndarray:
    """Return exp(x) over its sum along an axis, without overflow."""
    weights = np.exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def npz_bytes(arrays: Mapping[str, np.ndarray]) -> bytes:
    """Return an npz file's content. Where NumPy 1 writes one itself and fails, it also prints a traceback."""
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)  # type: ignore[arg-type]
    return buffer.getvalue()


def tidy(number: float) -> float:
    """Return the shortest decimal with the same float32 value, so that a graph's 0.10000000149 equals a cfg's 0.1."""
    return float(str(np.float32(number)))

"""Overlap work on many items while keeping their order."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from itertools import count, islice, takewhile
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_AHEAD_PER_WORKER = 4


def batches(items: Iterable[Item], size: int) -> Generator[list[Item], None, None]:
    """Yield lists of `size` items. If the source raises, the items before that come first."""
    batch: list[Item] = []
    try:
        for item in items:
            batch.append(item)
            if len(batch) == size:
                yield batch
                batch = []
    except Exception:
        if batch:
            yield batch
        raise
    if batch:
        yield batch


def ordered_map(
    work: Callable[[Item], Result], items: Iterable[Item], workers: int, *, ahead: int | None = None
) -> Generator[Result, None, None]:
    """Like `map`, on threads, reading a bounded number of items ahead. No thread outlives the generator."""
    pending: deque[Future[Result]] = deque()
    pool = ThreadPoolExecutor(workers, "yolotiny")
    source = iter(items)
    try:
        while True:
            try:
                pending.append(pool.submit(work, next(source)))
            except Exception as end:
                # Whatever ended the source, the items before that are still owed.
                while pending:
                    yield pending.popleft().result()
                if isinstance(end, StopIteration):
                    return
                raise
            while pending and (pending[0].done() or len(pending) >= (ahead or _AHEAD_PER_WORKER * workers)):
                yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def read_ahead(items: Iterable[Item]) -> Generator[Item, None, None]:
    """Yield the items, while a thread already makes the next few."""
    source = iter(items)
    with closing(ordered_map(lambda _: list(islice(source, 1)), count(), workers=1)) as taken:
        for one in takewhile(bool, taken):
            yield one[0]

"""The queue of complete requests, and the threads that answer them."""

import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field

from yolotiny.errors import YolotinyError, gist
from yolotiny.images.loading import LoadedImage
from yolotiny.predicting.detections import Detections
from yolotiny.predicting.engine import Engine
from yolotiny.predicting.query import Query
from yolotiny.runtimes.session import GPU_BATCH


class OverloadedError(Exception):
    """The queue is full."""


@dataclass(frozen=True)
class _Job:
    data: bytes
    query: Query
    answer: Future[Detections] = field(default_factory=Future)


class Dispatcher:
    """Answers the requests that are waiting together: side by side on a CPU's cores, or as one batch on a GPU."""

    def __init__(self, engine: Engine, max_batch: int, max_queue: int) -> None:
        self.engine = engine
        self._room = max_batch + max_queue
        self._batch = min(max_batch, GPU_BATCH)
        self._waiting: deque[_Job] = deque()
        self._changed = threading.Condition()
        # The requests that were accepted, and are not answered yet.
        self.unanswered = 0
        for _ in range(min(max_batch, engine.workers)):
            threading.Thread(target=self._work, name="yolotiny-serve", daemon=True).start()

    def submit(self, data: bytes, query: Query) -> Future[Detections]:
        """Accept an image's bytes, or raise OverloadedError."""
        job = _Job(data, query)
        with self._changed:
            if self.unanswered >= self._room:
                raise OverloadedError
            self.unanswered += 1
            self._waiting.append(job)
            self._changed.notify()
        return job.answer

    def _take(self) -> list[_Job]:
        """Wait for a request, and take with it those behind it that ask the same."""
        with self._changed:
            self._changed.wait_for(lambda: self._waiting)
            # On a CPU the other threads need their share, or their cores would idle.
            share = self._batch if self.engine.plan.device.gpus else len(self._waiting) / self.engine.workers
            most = min(share, self._batch)
            jobs = [self._waiting.popleft()]
            while self._waiting and len(jobs) < most and self._waiting[0].query == jobs[0].query:
                jobs.append(self._waiting.popleft())
        return jobs

    def _loaded(self, jobs: list[_Job]) -> Iterator[LoadedImage]:
        """Yield the images that can be read, and answer the other requests with their errors."""
        for job in jobs:
            try:
                yield self.engine.load(job.data)
            except YolotinyError as error:
                job.answer.set_exception(error)

    def _answer(self, jobs: list[_Job]) -> None:
        query = jobs[0].query
        if self.engine.plan.device.gpus or len(jobs) == 1:
            images = list(self._loaded(jobs))
            found = self.engine.detect_together(images, query.spec, query.rules, streaming=True) if images else []
        else:
            # The network empties the processor's caches, so all that follows it costs less for several at once.
            started = [self.engine.begin(image, query.spec, query.rules) for image in self._loaded(jobs)]
            found = [finish() for finish in started]
        for job, one in zip([job for job in jobs if not job.answer.done()], found, strict=True):
            job.answer.set_result(one)

    def _work(self) -> None:
        while True:
            taken = self._take()
            # A client that has gone needs no answer.
            jobs = [job for job in taken if job.answer.set_running_or_notify_cancel()]
            try:
                if jobs:
                    self._answer(jobs)
            except Exception as error:  # The thread must outlive whatever one request does.
                for job in (job for job in jobs if not job.answer.done()):
                    job.answer.set_exception(RuntimeError(gist(error)))
            with self._changed:
                self.unanswered -= len(taken)

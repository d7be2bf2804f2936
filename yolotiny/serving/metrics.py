"""What the service counts, for Prometheus."""

from collections import Counter
from collections.abc import Callable, Iterable

from yolotiny.extras import require


class Metrics:
    """The requests by status, their durations, the detections by label, and the requests that are unanswered."""

    def __init__(self, unanswered: Callable[[], int]) -> None:
        self._library = library = require("prometheus_client", "Serving")
        self._registry = registry = library.CollectorRegistry()
        self._requests = library.Counter("yolotiny_requests", "Requests to /predict.", ["status"], registry=registry)
        self._seconds = library.Histogram("yolotiny_request_seconds", "Time to answer /predict.", registry=registry)
        self._detections = library.Counter("yolotiny_detections", "Boxes reported.", ["label"], registry=registry)
        library.Gauge("yolotiny_unanswered", "Requests waiting or running.", registry=registry).set_function(unanswered)
        library.ProcessCollector(registry=registry)
        self.content_type: str = library.CONTENT_TYPE_LATEST

    def count_request(self, status: int) -> None:
        self._requests.labels(status).inc()

    def count_answer(self, seconds: float, labels: Iterable[str]) -> None:
        self._seconds.observe(seconds)
        for label, count in Counter(labels).items():
            self._detections.labels(label).inc(count)

    def text(self) -> bytes:
        return self._library.generate_latest(self._registry)

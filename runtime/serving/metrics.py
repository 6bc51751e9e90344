"""Prometheus metrics. Labels hold only model names and statuses, never text from a request."""

from collections.abc import Callable
from functools import cache, partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS_BUCKETS = [step * 10.0**power for power in range(-4, 2) for step in (1, 2.5, 5)]
_ROW_COUNT_BUCKETS = [2**power for power in range(13)]


class ServerMetrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        create_histogram = partial(Histogram, labelnames=["model"], registry=registry)
        requests = Counter(
            "mmedge_requests", "Inference requests.", ["model", "status"], registry=registry
        )
        latency = create_histogram(
            "mmedge_request_seconds", "Latency of successful requests.", buckets=_SECONDS_BUCKETS
        )
        self._get_request_counter = cache(requests.labels)
        self._get_latency_histogram = cache(latency.labels)
        self._batch_rows = create_histogram(
            "mmedge_batch_rows", "Rows in a batch.", buckets=_ROW_COUNT_BUCKETS
        )
        self._batch_seconds = create_histogram(
            "mmedge_batch_seconds", "Inference time of a batch.", buckets=_SECONDS_BUCKETS
        )
        self._queue_rows = Gauge("mmedge_queue_rows", "Queued rows.", ["model"], registry=registry)

    def record_request(self, model_name: str, status: int, seconds: float) -> None:
        self._get_request_counter(model_name, status).inc()
        if status == 200:
            self._get_latency_histogram(model_name).observe(seconds)

    def create_batch_recorder(self, model_name: str) -> Callable[[int, float], None]:
        sizes = self._batch_rows.labels(model_name)
        durations = self._batch_seconds.labels(model_name)

        def record_batch(row_count: int, seconds: float) -> None:
            sizes.observe(row_count)
            durations.observe(seconds)

        return record_batch

    def track_queue(self, model_name: str, get_row_count: Callable[[], float]) -> None:
        self._queue_rows.labels(model_name).set_function(get_row_count)

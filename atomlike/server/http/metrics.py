"""The metrics that the server and the router both keep about their HTTP requests."""

from collections.abc import Iterable

from prometheus_client import CollectorRegistry, Counter, Histogram, disable_created_metrics

_LATENCY_BUCKETS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 30, 60, 120, 300, 600, 1200, 3600)


class HttpMetrics:
    """Every name starts with `prefix`. An app registers its other collectors in `registry`."""

    def __init__(self, prefix: str, finish_reasons: Iterable[str] = ()) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]  # They would double the number of series.
        self.registry = registry = CollectorRegistry()
        self.refused = Counter(
            f"{prefix}requests_refused",
            "Replies with an error status",
            ("route", "status"),
            registry=registry,
        )
        self.finished = Counter(
            f"{prefix}requests_finished", "Answers that have ended", ("finish_reason",), registry=registry
        )
        self.latency = Histogram(
            f"{prefix}e2e_request_latency_seconds",
            "From a request's arrival to the end of its answer",
            buckets=_LATENCY_BUCKETS,
            registry=registry,
        )
        for reason in finish_reasons:  # Prometheus misses the first increase of a series that starts at 1.
            self.finished.labels(reason)

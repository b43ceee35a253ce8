"""Turns the engines' shared statistics into Prometheus metrics."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

from prometheus_client import Metric as Family
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from atomlike import envs
from atomlike.protocol.metrics import (
    BUCKET_SECONDS,
    EMULATED_INSTRUCTIONS,
    HISTOGRAM_SLOTS,
    METRICS,
    PREFIX,
    SharedStats,
)


class StatsCollector(Collector):
    """Reports the sum of several processes' statistics, and the number of requests given to each replica."""

    def __init__(self, stats: Sequence[SharedStats], dispatched: Sequence[int]) -> None:
        self._stats = stats
        self._dispatched = dispatched

    def collect(self) -> Iterator[Family]:
        totals = [sum(column) for column in zip(*(b.values.tolist() for b in self._stats), strict=True)]
        families: dict[str, Family] = {}
        for metric in METRICS:
            if metric.slot == EMULATED_INSTRUCTIONS and not envs.emulated_arch():
                continue
            name = PREFIX + metric.name
            family = families.setdefault(name, Family(name, metric.meaning, metric.kind))
            if metric.kind == "histogram":
                *counts, seconds = totals[metric.slot : metric.slot + HISTOGRAM_SLOTS]
                for bound, count in zip((*BUCKET_SECONDS, float("inf")), accumulate(counts), strict=True):
                    family.add_sample(f"{name}_bucket", {"le": floatToGoString(bound)}, count)
                family.add_sample(f"{name}_count", {}, sum(counts))
                family.add_sample(f"{name}_sum", {}, seconds)
            else:
                suffix = "_total" if metric.kind == "counter" else ""
                family.add_sample(name + suffix, metric.labels, totals[metric.slot])
        yield from families.values()
        family = Family(f"{PREFIX}requests", "Requests given to each replica", "counter")
        for replica, count in enumerate(self._dispatched):
            family.add_sample(f"{family.name}_total", {"replica": str(replica)}, count)
        yield family

"""Turn timed requests into figures, under the names that ATOM's and vLLM's benchmark_serving use."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table

from atomlike.bench.client import RequestResult
from atomlike.bench.load import Measurement

Figures = dict[str, float | None]  # A figure that was not measured is None, because a zero would look fast.
PERCENTILES = (50.0, 90.0, 99.0)
_STATISTICS: dict[str, Callable[[list[float]], Any]] = {"mean": np.mean, "median": np.median, "std": np.std}
_LATENCIES = {
    "ttft": "time to first token",
    "tpot": "time per later token",
    "itl": "gap between chunks",
    "e2el": "end to end",
}
_GOODPUT_LABELS = {
    "  within the goodput limits": "request_goodput",
    "  as a share of those sent": "good_share",
}


class Devices(NamedTuple):
    """How many devices serve in all, how many of them run prefill, and how many run decode."""

    total: int = 1
    prefill: int = 1
    decode: int = 1


def summarize(
    measurement: Measurement,
    devices: Devices,
    percentiles: Sequence[float] = PERCENTILES,
    goodput: Mapping[str, float] | None = None,
) -> Figures:
    """Failed requests count in `failed`, the shares and the duration, and add no tokens or latencies.

    `goodput` has the limits, in milliseconds, of which a good request meets every one.
    """
    done = [outcome for outcome in measurement.outcomes if not outcome.error]
    failed, seconds = len(measurement.outcomes) - len(done), measurement.duration
    read, written = sum(o.input_len for o in done), sum(o.output_len for o in done)
    num_good = sum(_is_good(outcome, goodput) for outcome in done) if goodput else None
    figures: Figures = {
        "duration": seconds,
        "completed": len(done),
        "failed": failed,
        "error_rate": failed / max(1, len(measurement.outcomes)),
        "total_input_tokens": read,
        "total_cached_tokens": sum(o.cached_len for o in done),
        "total_output_tokens": written,
        "request_throughput": len(done) / seconds,
        "request_goodput": None if num_good is None else num_good / seconds,
        "good_share": None if num_good is None else num_good / max(1, len(measurement.outcomes)),
        "output_throughput": written / seconds,
        "total_token_throughput": (read + written) / seconds,
        "concurrency": sum(o.latency for o in done) / seconds,
        "tput_per_gpu": (read + written) / seconds / devices.total,
        "input_tput_per_gpu": read / seconds / devices.prefill,
        "output_tput_per_gpu": written / seconds / devices.decode,
    }
    for name, samples in _latencies(done).items():
        for statistic, compute in _STATISTICS.items():
            figures[f"{statistic}_{name}_ms"] = float(compute(samples)) * 1000 if samples else None
        for rank in percentiles:
            figures[f"p{rank:g}_{name}_ms"] = float(np.percentile(samples, rank)) * 1000 if samples else None
    tpot = figures["median_tpot_ms"]
    figures["interactivity"] = 1000 / tpot if tpot else None
    return figures


def _is_good(outcome: RequestResult, limits: Mapping[str, float]) -> bool:
    """A reply of one token has no TPOT, so it meets any limit on that."""
    latencies = _latencies([outcome])
    return all(seconds <= limit / 1000 for name, limit in limits.items() for seconds in latencies[name])


def _latencies(done: list[RequestResult]) -> dict[str, list[float]]:
    return {
        "ttft": [o.arrivals[0] for o in done],
        "tpot": [(o.latency - o.arrivals[0]) / (o.output_len - 1) for o in done if o.output_len > 1],
        "itl": [gap for o in done for gap in np.diff(o.arrivals).tolist()],
        "e2el": [o.latency for o in done],
    }


def failures(measurement: Measurement) -> dict[str, int]:
    """Each reason for failure, with its count."""
    return dict(Counter(outcome.error for outcome in measurement.outcomes if outcome.error).most_common())


def details(measurement: Measurement) -> dict[str, list[Any]]:
    """An entry per request, failed ones included. Times are in seconds."""
    outcomes = measurement.outcomes
    return {
        "input_lens": [o.input_len for o in outcomes],
        "output_lens": [o.output_len for o in outcomes],
        "ttfts": [o.arrivals[0] if o.arrivals else None for o in outcomes],
        "itls": [np.diff(o.arrivals).tolist() for o in outcomes],
        "errors": [o.error for o in outcomes],
    }


def number(value: float | None) -> str:
    """Format a figure: a count as a whole number, and anything else to about three significant digits."""
    if value is None:
        return "–"
    decimals = 0 if isinstance(value, int) or abs(value) >= 100 else 1 if abs(value) >= 10 else 2
    if 0 < abs(value) < 0.1:
        decimals = 2 - math.floor(math.log10(abs(value)))
    return f"{value:,.{decimals}f}"


def forced_acceptance_notice(length: float, where: str = "") -> str:
    return (
        f"Acceptance was forced to {length:g} tokens a step{where}, so the text was meaningless, "
        "and the speed is not that of a real drafter."
    )


def print_summary(figures: Figures, percentiles: Sequence[float]) -> None:
    totals = Table(box=box.SIMPLE, show_header=False)
    totals.add_column()
    totals.add_column(justify="right")
    for label, key in {
        "completed requests": "completed",
        "failed requests": "failed",
        "duration (s)": "duration",
        "input tokens": "total_input_tokens",
        "  of them cached": "total_cached_tokens",
        "output tokens": "total_output_tokens",
        "requests/s": "request_throughput",
        **(_GOODPUT_LABELS if figures["request_goodput"] is not None else {}),
        "output tokens/s": "output_throughput",
        "input and output tokens/s": "total_token_throughput",
        "  per device": "tput_per_gpu",
        "tokens/s of one stream": "interactivity",
    }.items():
        totals.add_row(label, number(figures[key]))
    statistics = ["mean", *(f"p{rank:g}" for rank in percentiles)]
    latencies = Table("ms", box=box.SIMPLE)
    for statistic in statistics:
        latencies.add_column(statistic, justify="right")
    for name, meaning in _LATENCIES.items():
        latencies.add_row(
            f"{name.upper()}: {meaning}", *(number(figures[f"{s}_{name}_ms"]) for s in statistics)
        )
    Console().print(totals, latencies)

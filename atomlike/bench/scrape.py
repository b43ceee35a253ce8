"""Figures from the servers' own metrics, over the span between two scrapes."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from atomlike.bench.summary import Figures
from atomlike.config import TIER_NAMES
from atomlike.errors import EngineError

Totals = Mapping[str, float]


async def scrape(urls: Iterable[str]) -> Totals:
    """Sum each metric over the servers. Keys drop "atomlike:", and end in ":" and any label's value.

    Only the labels `path` and `tier` are kept apart.
    """
    totals: dict[str, float] = defaultdict(float)
    for url in urls:
        try:
            async with aiohttp.request("GET", url + "/metrics", raise_for_status=True) as reply:
                families = text_string_to_metric_families(await reply.text())
        except (aiohttp.ClientError, TimeoutError) as error:
            raise EngineError(f"cannot read {url}/metrics: {error}") from None
        for sample in (sample for family in families for sample in family.samples):
            labels = [sample.labels[label] for label in ("path", "tier") if label in sample.labels]
            totals[":".join([sample.name.removeprefix("atomlike:"), *labels])] += sample.value
    return totals


def server_figures(before: Totals, after: Totals) -> Figures:
    def increase(name: str) -> int | None:
        return round(after[name] - before.get(name, 0)) if name in after else None

    def mean_ms(histogram: str) -> float | None:
        count, total = increase(f"{histogram}_seconds_count"), f"{histogram}_seconds_sum"
        return (after[total] - before.get(total, 0)) / count * 1000 if count else None

    step, waited = mean_ms("step"), mean_ms("kv_landed_to_schedulable")
    load, ttft = mean_ms("kv_load"), mean_ms("time_to_first_token")
    drafted, accepted = increase("spec_draft_tokens_total"), increase("spec_accepted_tokens_total")
    return {
        "mono_steps": increase("decode_steps_total:mono"),
        "standard_steps": increase("decode_steps_total:standard"),
        "kv_transfer_bytes": increase("kv_transfer_bytes_total"),
        "kv_load_failures": increase("kv_load_failures_total"),
        "spec_draft_tokens": drafted,
        "spec_accepted_tokens": accepted,
        "acceptance_rate": accepted / drafted if drafted and accepted is not None else None,
        "step_ms": step,
        "landed_to_schedulable_ms": waited,
        "landed_to_schedulable_steps": waited / step if step and waited is not None else None,
        "landed_to_scheduled_ms": mean_ms("kv_landed_to_scheduled"),
        "landed_to_first_token_ms": mean_ms("kv_landed_to_first_token"),
        "server_ttft_ms": ttft,
        "server_itl_ms": mean_ms("inter_token_latency"),
        "kv_load_ms": load,
        "ttft_beyond_load_ms": ttft - load if ttft is not None and load is not None else None,
    } | _tier_figures(increase)


def _tier_figures(increase: Callable[[str], int | None]) -> Figures:
    figures: Figures = {
        name: increase(f"{name}_total") for name in ("kv_tier_loaded_tokens", "kv_tier_loads_skipped")
    }
    for name in "saved_bytes", "loaded_bytes", "dropped_bytes", "errors":
        by_tier = {f"kv_{tier}_{name}": increase(f"kv_tier_{name}_total:{tier}") for tier in TIER_NAMES}
        measured = [count for count in by_tier.values() if count is not None]
        figures |= {f"kv_tier_{name}": sum(measured) if measured else None, **by_tier}
    return figures

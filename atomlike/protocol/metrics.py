"""Every metric, and the shared memory that carries an engine's values to the API process.

The engine writes its values in place, so a scrape neither waits for a step nor disturbs one. Each constant
below is the index of a metric's values in `SharedStats.values`.
"""

import mmap
from bisect import bisect_left
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from atomlike.config import TIER_NAMES, TierName

PREFIX = "atomlike:"
BUCKET_SECONDS = (
    5e-4,
    0.001,
    0.002,
    0.005,
    0.01,
    0.02,
    0.035,
    0.05,
    0.075,
    0.1,
    0.2,
    0.5,
    1,
    2,
    5,
    10,
    30,
    120,
)
HISTOGRAM_SLOTS = len(BUCKET_SECONDS) + 2  # a count for each bucket and for +Inf, then the sum

_Kind = Literal["gauge", "counter", "histogram"]


@dataclass(frozen=True)
class Metric:
    kind: _Kind
    name: str
    meaning: str
    labels: dict[str, str]
    slot: int


METRICS: list[Metric] = []
# Both are time.monotonic() values.
HEARTBEAT = 0  # when the engine process last showed that it runs
DEADLINE = 1  # by when the step loop should have come round again
_slots = 2


def _declare(kind: _Kind, name: str, meaning: str, **labels: str) -> int:
    global _slots
    METRICS.append(Metric(kind, name, meaning, labels, _slots))
    _slots += HISTOGRAM_SLOTS if kind == "histogram" else 1
    return METRICS[-1].slot


RUNNING = _declare("gauge", "requests_running", "Sequences that are running")
WAITING = _declare("gauge", "requests_waiting", "Sequences that wait to run, or for a grammar")
WAITING_FOR_REMOTE_KVS = _declare("gauge", "requests_parked_kv_load", "Requests whose KV is being loaded")
BLOCKS = _declare("gauge", "kv_cache_blocks_total", "The KV cache's size, in attention blocks")
BLOCKS_USED = _declare("gauge", "kv_cache_blocks_used", "Blocks that a request or a transfer holds")
QUARANTINED = _declare("gauge", "kv_cache_blocks_quarantined", "Blocks that a silent peer may still write")
HOLDS = _declare("gauge", "kv_transfers_held", "Prompts that prefill holds for a decode to fetch")

PROMPT_TOKENS = _declare("counter", "prompt_tokens", "Prompt tokens of the requests that got an answer")
CACHED_TOKENS = _declare("counter", "prompt_tokens_cached", "Prompt tokens found in the prefix cache")
PREFILL_TOKENS = _declare("counter", "prefill_tokens_computed", "Prompt and recomputed tokens run here")
GENERATION_TOKENS = _declare("counter", "generation_tokens", "Tokens sent to clients")
PREEMPTIONS = _declare("counter", "preemptions", "Sequences that gave up their blocks")
MONO_STEPS = _declare("counter", "decode_steps", "Steps with no prefill in them", path="mono")
STANDARD_STEPS = _declare("counter", "decode_steps", "Steps with no prefill in them", path="standard")
TRANSFER_BYTES = _declare("counter", "kv_transfer_bytes", "KV bytes sent or received")
FAILED_LOADS = _declare("counter", "kv_load_failures", "Loads that failed, so that the prompt was recomputed")
FRESH_POLLS = _declare("counter", "kv_fresh_polls", "Fresh polls for landed KV")
FRESH_LANDINGS = _declare("counter", "kv_fresh_poll_landings", "Loads that a fresh poll found landed")
FRESH_BLOCKED = _declare("counter", "kv_fresh_poll_blocked_seconds", "Time that fresh polls waited")
DRAFT_TOKENS = _declare("counter", "spec_draft_tokens", "Draft tokens verified")
ACCEPTED_TOKENS = _declare("counter", "spec_accepted_tokens", "Draft tokens accepted")
MERGED_DELTAS = _declare("counter", "stream_deltas_merged", "Outputs merged into an earlier, unread one")
EMULATED_INSTRUCTIONS = _declare("counter", "emulated_instructions", "Wave-instructions that were emulated")
SKIPPED_LOADS = _declare("counter", "kv_tier_loads_skipped", "Hits in a tier that were quicker to compute")
TIER_TOKENS = _declare("counter", "kv_tier_loaded_tokens", "Prompt tokens that were loaded from a tier")


def _by_tier(kind: _Kind, name: str, meaning: str) -> dict[TierName, int]:
    return {tier: _declare(kind, name, meaning, tier=tier) for tier in TIER_NAMES}


TIER_LIMIT = _by_tier("gauge", "kv_tier_limit_bytes", "A tier's size limit")
TIER_USED = _by_tier("gauge", "kv_tier_used_bytes", "Bytes in a tier, if it can tell")
TIER_SAVED = _by_tier("counter", "kv_tier_saved_bytes", "Bytes written to a tier")
TIER_LOADED = _by_tier("counter", "kv_tier_loaded_bytes", "Bytes read from a tier")
TIER_DROPPED = _by_tier("counter", "kv_tier_dropped_bytes", "Bytes not saved, because a tier was behind")
TIER_ERRORS = _by_tier("counter", "kv_tier_errors", "Calls to a tier that failed, timed out or found damage")

QUEUE_TIME = _declare("histogram", "request_queue_time_seconds", "From submission to being first scheduled")
TIME_TO_FIRST_TOKEN = _declare("histogram", "time_to_first_token_seconds", "From submission to first token")
INTER_TOKEN_LATENCY = _declare("histogram", "inter_token_latency_seconds", "Between a choice's tokens")
LOAD_TIME = _declare("histogram", "kv_load_seconds", "From asking for a prompt's KV to its landing")
LANDED_TO_SCHEDULABLE = _declare(
    "histogram", "kv_landed_to_schedulable_seconds", "From KV landing to the scheduler having the request"
)
LANDED_TO_SCHEDULED = _declare(
    "histogram", "kv_landed_to_scheduled_seconds", "From KV landing to the request's first step being built"
)
LANDED_TO_FIRST_TOKEN = _declare(
    "histogram", "kv_landed_to_first_token_seconds", "From KV landing to the first token leaving the engine"
)
STEP_TIME = _declare("histogram", "step_seconds", "From one step's result to the next, while there is work")
EVENT_LOOP_LAG = _declare("histogram", "event_loop_lag_seconds", "How late the API's event loop runs a timer")


class SharedStats:
    """One process's metric values, as doubles. With a path they live in a file that others can map too."""

    def __init__(self, path: Path | None = None) -> None:
        size = _slots * 8
        if path is None:
            self.values = memoryview(bytearray(size)).cast("d")
            return
        with path.open("a+b") as file:
            file.truncate(size)
            self.values = memoryview(mmap.mmap(file.fileno(), size)).cast("d")

    def add(self, slot: int, amount: float = 1) -> None:
        self.values[slot] += amount

    def observe(self, slot: int, seconds: float, times: int = 1) -> None:
        self.values[slot + bisect_left(BUCKET_SECONDS, seconds)] += times
        self.values[slot + HISTOGRAM_SLOTS - 1] += seconds * times

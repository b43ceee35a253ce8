"""The routing policies, which decide which of several healthy workers gets a request."""

import zlib
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeVar

Policy = Literal["round_robin", "least_loaded", "prefix_affinity"]

REMEMBERED_PREFIXES = 1 << 16  # This many prefix hashes are kept for each worker.
# Prefix affinity skips a worker whose load exceeds 1.25 times the lowest load by more than this.
AFFINITY_SLACK = 4


@dataclass(eq=False, kw_only=True)
class RoutingStats:
    """What the policies know about a worker."""

    load: int = 0  # The number of requests in flight from this router.
    chosen_at: int = 0  # A sequence number, which is highest for the worker that was chosen last.
    # Hashes of the prompt prefixes that the worker has been sent, with the least recent first.
    prefixes: OrderedDict[int, None] = field(default_factory=OrderedDict)


W = TypeVar("W", bound=RoutingStats)


def choose(policy: Policy, workers: Sequence[W], prefixes: Sequence[int]) -> W:
    """Choose a worker and record the choice. `prefixes` is empty unless the policy is prefix affinity.

    The longest prefix match wins, then the lowest load, and then the worker that was chosen longest ago.
    Round robin uses only that last rule.
    """
    turn = max(worker.chosen_at for worker in workers) + 1
    if policy == "prefix_affinity":
        max_load = min(worker.load for worker in workers) * 1.25 + AFFINITY_SLACK
        workers = [worker for worker in workers if worker.load <= max_load]
    chosen = min(
        workers,
        key=lambda worker: (
            -sum(prefix in worker.prefixes for prefix in prefixes),
            0 if policy == "round_robin" else worker.load,
            worker.chosen_at,
        ),
    )
    chosen.chosen_at = turn
    for prefix in reversed(prefixes):  # In this order, the longest prefix is the first to be evicted.
        chosen.prefixes[prefix] = None
        chosen.prefixes.move_to_end(prefix)
    while len(chosen.prefixes) > REMEMBERED_PREFIXES:
        chosen.prefixes.popitem(last=False)
    return chosen


def prefix_hashes(prompt: bytes) -> Iterator[int]:
    """Yield hashes of longer and longer prefixes. A collision costs only a prefix cache miss.

    The lengths grow geometrically, so even the largest prompt has only about a hundred hashes.
    """
    view, begin, running = memoryview(prompt), 0, 0
    while begin < len(view):
        end = begin + max(64, begin // 8)
        running = zlib.crc32(view[begin:end], running)
        yield running
        begin = end

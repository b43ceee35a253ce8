"""Which of several healthy workers gets a request."""

import zlib
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeVar

Policy = Literal["round_robin", "least_loaded", "prefix_affinity"]

REMEMBERED_PREFIXES = 1 << 16  # for each worker
AFFINITY_SLACK = 4  # requests that a worker may have beyond 1.25 times the idlest, and still attract more


@dataclass(eq=False, kw_only=True)
class RoutingStats:
    """What the policies know about a worker."""

    load: int = 0  # requests in flight from this router
    chosen_at: int = 0
    prefixes: OrderedDict[int, None] = field(default_factory=OrderedDict)  # least recently sent first


W = TypeVar("W", bound=RoutingStats)


def choose(policy: Policy, workers: Sequence[W], prefixes: Sequence[int]) -> W:
    """Ties go to the worker that has waited longest, which is all there is to round robin."""
    turn = max(worker.chosen_at for worker in workers) + 1
    if policy == "prefix_affinity":
        most = min(worker.load for worker in workers) * 1.25 + AFFINITY_SLACK
        workers = [worker for worker in workers if worker.load <= most]
    chosen = min(
        workers,
        key=lambda worker: (
            -sum(prefix in worker.prefixes for prefix in prefixes),
            0 if policy == "round_robin" else worker.load,
            worker.chosen_at,
        ),
    )
    chosen.chosen_at = turn
    for prefix in reversed(prefixes):  # so that the longest is forgotten first
        chosen.prefixes[prefix] = None
        chosen.prefixes.move_to_end(prefix)
    while len(chosen.prefixes) > REMEMBERED_PREFIXES:
        chosen.prefixes.popitem(last=False)
    return chosen


def prefix_hashes(prompt: bytes) -> Iterator[int]:
    """Hashes of ever longer prefixes, a hundred or so at most. A collision costs only a cache miss."""
    view, begin, running = memoryview(prompt), 0, 0
    while begin < len(view):
        end = begin + max(64, begin // 8)
        running = zlib.crc32(view[begin:end], running)
        yield running
        begin = end

"""The routing policies, which decide which of several healthy workers gets a request."""

from collections.abc import Mapping, Sequence
from typing import Literal

from atomlike.frontend.routing import RoutingStats, Target, best_target, prefix_hashes, record_choice

__all__ = ["Policy", "RoutingStats", "choose", "prefix_hashes"]

Policy = Literal["round_robin", "least_loaded", "prefix_affinity", "kv_aware"]

# Under `kv_aware` a worker's cost is its load plus 2, less up to three quarters for what it has cached. So
# a hit of a whole long prompt wins until that sum is four times another worker's. That one is then warm too.
_BASE_LOAD = 2
_MAX_DISCOUNT = 0.75
_TRUST_IN_AFFINITY = 0.5  # A worker that publishes no events may have evicted what it was sent.


def choose(
    policy: Policy,
    workers: Sequence[Target],
    prefixes: Sequence[int],
    savings: Mapping[Target, float] | None = None,
) -> Target:
    """Choose a worker and record the choice.

    `prefixes` is empty unless the policy goes by prefixes, and with none the least loaded worker is best.
    `savings` has the workers whose blocks are known, each with the share of the work that those would save.
    """
    if policy == "round_robin":
        chosen = min(workers, key=lambda worker: worker.chosen_at)
    elif savings and any(worker in savings for worker in workers):
        chosen = min(workers, key=lambda each: (_cost(each, prefixes, savings.get(each)), each.chosen_at))
    else:
        chosen = best_target(workers, prefixes)
    record_choice(chosen, prefixes)
    return chosen


def _cost(worker: RoutingStats, prefixes: Sequence[int], saving: float | None) -> float:
    if saving is None:
        saving = _TRUST_IN_AFFINITY * sum(map(worker.prefixes.__contains__, prefixes)) / (len(prefixes) or 1)
    return (worker.load + _BASE_LOAD) * (1 - _MAX_DISCOUNT * saving)

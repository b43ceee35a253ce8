"""The routing policies, which decide which of several healthy workers gets a request."""

from collections.abc import Sequence
from typing import Literal

from atomlike.frontend.routing import RoutingStats, Target, best_target, prefix_hashes, record_choice

__all__ = ["Policy", "RoutingStats", "choose", "prefix_hashes"]

Policy = Literal["round_robin", "least_loaded", "prefix_affinity"]


def choose(policy: Policy, workers: Sequence[Target], prefixes: Sequence[int]) -> Target:
    """Choose a worker and record the choice.

    `prefixes` is empty unless the policy is prefix affinity, and with none the least loaded worker is best.
    """
    if policy == "round_robin":
        chosen = min(workers, key=lambda worker: worker.chosen_at)
    else:
        chosen = best_target(workers, prefixes)
    record_choice(chosen, prefixes)
    return chosen

"""Chooses where a request runs: among a server's replicas, or among the workers behind the router."""

import itertools
import zlib
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

REMEMBERED_PREFIXES = 1 << 16  # This many prefix hashes are kept for each target.
# Prefix affinity skips a target whose load exceeds 1.25 times the lowest load by more than this.
AFFINITY_SLACK = 4

_turns = itertools.count(1)


@dataclass(eq=False, kw_only=True)
class RoutingStats:
    """What is known about a target, which is a replica or a worker."""

    load: int = 0  # The router counts its requests in flight, and a server counts unfinished choices.
    chosen_at: int = 0  # A sequence number, which is highest for the target that was chosen last.
    # Hashes of the prompt prefixes that the target has been sent, with the least recent first.
    prefixes: OrderedDict[int, None] = field(default_factory=OrderedDict)


Target = TypeVar("Target", bound=RoutingStats)


def best_target(targets: Sequence[Target], prefixes: Sequence[int]) -> Target:
    """Return the target with the longest prefix match, among those that are not much busier than the rest.

    A tie goes to the lowest load, and then to the target that was chosen longest ago.
    """
    max_load = min(target.load for target in targets) * 1.25 + AFFINITY_SLACK
    return min(
        (target for target in targets if target.load <= max_load),
        key=lambda target: (-sum(map(target.prefixes.__contains__, prefixes)), target.load, target.chosen_at),
    )


def record_choice(chosen: RoutingStats, prefixes: Sequence[int]) -> None:
    chosen.chosen_at = next(_turns)
    for prefix in reversed(prefixes):  # In this order, the longest prefix is the first to be evicted.
        chosen.prefixes[prefix] = None
        chosen.prefixes.move_to_end(prefix)
    while len(chosen.prefixes) > REMEMBERED_PREFIXES:
        chosen.prefixes.popitem(last=False)


def prefix_hashes(prompt: bytes, salt: str = "", resolution: int = 8) -> Iterator[int]:
    """Yield hashes of longer and longer prefixes, the last of which is the whole prompt.

    Each is longer than the last by 64 bytes, or by one part in `resolution` if that is more, so even the
    largest prompt has few hashes. A collision costs only a prefix cache miss.
    """
    view, begin, running = memoryview(prompt), 0, zlib.crc32(salt.encode())
    while begin < len(view):
        end = begin + max(64, begin // resolution)
        running = zlib.crc32(view[begin:end], running)
        yield running
        begin = end

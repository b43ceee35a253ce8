"""Tells the engine what one rank's tiers hold, and what they have done."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from atomlike.config import TierName
from atomlike.kv_transfer.channel import Message
from atomlike.kv_transfer.offload import messages
from atomlike.kv_transfer.offload.messages import BlocksMoved, TierUsage, UsageReport
from atomlike.kv_transfer.offload.tiers import BlockKey
from atomlike.kv_transfer.offload.tiers.registry import OpenTier


class Reporter:
    def __init__(self, send: Callable[[Message], None], tiers: Sequence[OpenTier]) -> None:
        self._send, self._tiers = send, tiers
        self.usage = {each.name: TierUsage() for each in tiers}  # the tiers' users add to the counters

    def send_blocks(self, tier: TierName, keys: Iterable[BlockKey], *, present: bool) -> None:
        by_namespace = defaultdict(list)
        for namespace, block_hash in keys:
            by_namespace[namespace].append(block_hash)
        for namespace, hashes in by_namespace.items():
            for start in range(0, len(hashes), messages.MAX_HASHES):
                self._send(BlocksMoved(tier, namespace, present, hashes[start : start + messages.MAX_HASHES]))

    def send_usage(self) -> None:
        for name, tier, sharers in self._tiers:
            usage = self.usage[name]
            usage.limit, usage.used = tier.limit_bytes / sharers, tier.used_bytes / sharers
        self._send(UsageReport(self.usage))

"""How the prefix cache and the offload tiers report what they store and evict."""

from collections.abc import Sequence
from typing import Protocol

from atomlike.config import TierName
from atomlike.engine.kv_cache.tokens import SequenceTokens


class CacheObserver(Protocol):
    """Each call reports a change, so a block is never stored twice without being evicted in between.

    The step loop makes these calls, and none of them may block. `group` is a cache group's index.
    """

    def on_cached(self, group: int, tokens: SequenceTokens, end: int) -> None:
        """The block of `tokens` that ends at position `end` has entered the prefix cache."""

    def on_evicted(self, group: int, block_hash: bytes) -> None: ...

    def on_tier_changed(
        self, tier: TierName, group: int, stored: Sequence[bytes], removed: Sequence[bytes]
    ) -> None:
        """These block hashes have entered and left an offload tier."""

    def flush(self) -> None:
        """Called at least once for each turn of the step loop, whether or not anything has changed."""

"""The block hashes that each tier is believed to hold, so that the step loop can match without waiting."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

from atomlike.config import TierName
from atomlike.engine.kv_cache.observer import CacheObserver

# A store does not report what it evicts, so its part of the index would grow for ever. A lookup finds again
# what has been dropped. This many hashes take about 170 MB.
_MAX_HASHES = 1 << 20


class GroupIndex:
    """One cache group's hashes. `in` says whether any tier has a block."""

    def __init__(self, tiers: Sequence[TierName]) -> None:
        # The fastest tier is first, and so is the hash that was reported longest ago.
        self.by_tier: dict[TierName, OrderedDict[bytes, None]] = {tier: OrderedDict() for tier in tiers}

    def __contains__(self, block_hash: object) -> bool:
        return self.fastest_tier(block_hash) is not None

    def fastest_tier(self, block_hash: object) -> TierName | None:
        for tier, hashes in self.by_tier.items():
            if block_hash in hashes:
                return tier
        return None

    def is_everywhere(self, block_hash: bytes) -> bool:
        return all(block_hash in hashes for hashes in self.by_tier.values())


class TierIndex:
    def __init__(self, tiers: Sequence[TierName], num_groups: int, observer: CacheObserver | None) -> None:
        self.groups = [GroupIndex(tiers) for _ in range(num_groups)]
        self._observer = observer

    def update(self, tier: TierName, group: int, stored: Iterable[bytes], removed: Iterable[bytes]) -> None:
        """The observer hears only of what changes."""
        hashes, entered, left = self.groups[group].by_tier[tier], [], []
        for block_hash in stored:
            if block_hash in hashes:
                hashes.move_to_end(block_hash)
            else:
                hashes[block_hash] = None
                entered.append(block_hash)
        for block_hash in removed:
            if block_hash in hashes:
                del hashes[block_hash]
                left.append(block_hash)
        while tier != "host" and len(hashes) > _MAX_HASHES:
            left.append(hashes.popitem(last=False)[0])
        if self._observer and (entered or left):
            self._observer.on_tier_changed(tier, group, entered, left)

    def remove(self, block_hashes: Sequence[bytes] | None = None) -> None:
        """Take these hashes, or all of them, out of every group and tier."""
        for group, index in enumerate(self.groups):
            for tier, hashes in index.by_tier.items():
                self.update(tier, group, (), list(hashes) if block_hashes is None else block_hashes)

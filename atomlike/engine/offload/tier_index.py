"""The block hashes that each tier is believed to hold, so that the step loop can match without waiting."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

from atomlike.config import TierName
from atomlike.engine.kv_cache.observer import CacheObserver
from atomlike.engine.kv_cache.prefix_hits import lacked_by

# A store does not report what it evicts, so its part of the index would grow for ever. A lookup finds again
# what has been dropped. This many hashes take about 170 MB.
_MAX_HASHES = 1 << 20


class GroupIndex:
    """One cache group's hashes."""

    def __init__(self, tiers: Sequence[TierName]) -> None:
        # The fastest tier is first, and so is the hash that was reported longest ago.
        self.by_tier: dict[TierName, OrderedDict[bytes, None]] = {tier: OrderedDict() for tier in tiers}

    def not_everywhere(self, hashes: list[bytes]) -> Iterable[bytes]:
        """Those of the hashes that some tier lacks, in their order."""
        lacking = set[bytes]().union(*[lacked_by([held], hashes) for held in self.by_tier.values()])
        return filter(lacking.__contains__, hashes)


class TierIndex:
    def __init__(self, tiers: Sequence[TierName], num_groups: int, observer: CacheObserver | None) -> None:
        self.groups = [GroupIndex(tiers) for _ in range(num_groups)]
        self.holders = [list(group.by_tier.values()) for group in self.groups]  # by group, and then by tier
        self._tiers, self._observer = tiers, observer

    def slowest_tier(self, hashes: Sequence[list[bytes]]) -> TierName:
        """The slowest that a load of these blocks, by cache group, would read."""
        for place in reversed(range(1, len(self._tiers))):
            for holders, own in zip(self.holders, hashes, strict=True):
                if any(map(holders[place].__contains__, lacked_by(holders[:place], own))):
                    return self._tiers[place]
        return self._tiers[0]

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

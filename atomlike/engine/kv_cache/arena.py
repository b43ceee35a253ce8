"""Lends the pages of one allocation to the cache groups that share it, as each needs them."""

import itertools
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from atomlike.engine.kv_cache.block_pool import BlockPool

# A large arena moves or evicts several pages at a time, but never more than a thousandth of itself.
_PAGES_PER_BATCHED_PAGE = 1024
_MAX_BATCH = 64


class Arena:
    """A page belongs to one pool at a time, and changes hands only while it is empty.

    No pool is ever left with fewer than its `reserved_pages`. They hold all that one sequence needs in that
    group, so a request that runs alone can always go on, however its other blocks are scattered.

    A windowed or recurrent pool also has `working_pages`, the most that it has had live at once or has
    claimed. It would need those again as soon as the load came back, and by then every other page might have
    a block in use. So another pool takes them only when it has nothing of its own left to evict.
    """

    def __init__(self, size: int) -> None:
        self.size = size  # in pages
        self.clock = itertools.count()  # orders the last uses of all the pools' blocks
        self._pools: list[BlockPool] = []
        # A page is first used only when no earlier one can be had without evicting something, so that on a
        # CPU the untouched ones take no memory.
        self._num_touched = 0
        self._batch = min(max(size // _PAGES_PER_BATCHED_PAGE, 1), _MAX_BATCH)

    def add(self, pool: "BlockPool") -> None:
        for other in self._pools:
            other.others.append(pool)
            pool.others.append(other)
        self._pools.append(pool)

    def make_room(self, pool: "BlockPool") -> None:
        """Give `pool` an empty block, at the least cost to the prefix cache. Its `num_free` is not zero."""
        if pool.kind.name != "paged":
            pool.working_pages = max(pool.working_pages, pool.num_live_pages + 1)
        while not pool.has_empty_block:
            lenders = [other for other in pool.others if other.num_pages > other.working_pages]
            # Only a whole batch is taken at first, or two pools would pass the same few pages back and forth.
            if pages := self._take_empty_pages(lenders, self._batch) or self._take_untouched_pages(pool):
                pool.add_pages(pages)
            elif self._evict(pool, lenders):
                continue
            elif pages := self._take_empty_pages(lenders, 1):
                pool.add_pages(pages)
            else:
                spare = next(o for o in pool.others if o.num_pages > max(o.num_live_pages, o.reserved_pages))
                spare.working_pages = spare.num_pages - 1

    def _take_empty_pages(self, lenders: list["BlockPool"], count: int) -> list[int]:
        for lender in lenders:
            if len(lender.empty_pages) >= count:
                return lender.remove_pages(min(count, lender.num_pages - lender.working_pages))
        return []

    def _take_untouched_pages(self, pool: "BlockPool") -> list[int]:
        promised = sum([max(other.reserved_pages - other.num_pages, 0) for other in pool.others])
        first = self._num_touched
        self._num_touched += min(self._batch, self.size - first - promised)
        return list(reversed(range(first, self._num_touched)))

    def _evict(self, pool: "BlockPool", lenders: list["BlockPool"]) -> bool:
        """Evict the blocks that are least likely to be hit, in whichever pool. False if there are none."""
        candidates = [pool, *lenders]
        if any(each.evict_unlikely(self._batch) for each in candidates):
            return True
        last_uses = {each: each.oldest_use(whole_page=each is not pool) for each in candidates}
        evictable = {each: last_use for each, last_use in last_uses.items() if last_use is not None}
        if evictable:
            oldest = min(evictable, key=evictable.__getitem__)
            oldest.evict_oldest(self._batch, whole_page=oldest is not pool)
        return bool(evictable)

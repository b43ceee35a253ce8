"""All the cache groups together: prefix hits, admission, and one sequence's share."""

import math
import sys
from collections.abc import Sequence

from atomlike.engine.kv_cache.block_pool import BlockPool
from atomlike.engine.kv_cache.block_table import BlockTable, StateBlocks
from atomlike.engine.kv_cache.tokens import SequenceTokens
from atomlike.protocol.cache_spec import CacheGroup, window_blocks
from atomlike.protocol.kv_connector import BlockSpan

STATES_PER_SEQUENCE = 3  # one to read, one to write, and one for a snapshot or a second plan in flight
_STATES_PER_EXTRA_SNAPSHOT = 8


class KVCacheBlocks:
    """One sequence's leases."""

    __slots__ = ("due", "pages", "states")

    def __init__(self, pages: list[BlockTable], states: StateBlocks | None) -> None:
        self.pages = pages
        self.states = states
        self.due = 0  # the pages need no settling below this length

    @property
    def room(self) -> int:
        return min([pages.room for pages in self.pages], default=sys.maxsize)

    def fork(self, length: int) -> "KVCacheBlocks":
        """A second lease on the first `length` positions, which is all that is computed."""
        states = self.states and StateBlocks(self.states.pool, self.states.block)
        return KVCacheBlocks([pages.fork(length) for pages in self.pages], states)

    def reserve(self, end: int) -> int:
        """How far a step can go, up to `end`."""
        if self.states and not self.states.pool.available:
            return 0
        for pages in self.pages:
            end = pages.reserve(end)
        return end

    def settle(self, length: int, end: int, tokens: SequenceTokens | None) -> None:
        if self.states:
            self.states.settle(length, end, tokens)
        if length >= self.due:
            self.due = min([pages.settle(length, tokens) for pages in self.pages], default=sys.maxsize)

    def spans(self, length: int) -> list[BlockSpan]:
        spans = {pages.pool.index: pages.span(length) for pages in self.pages}
        if self.states:
            spans[self.states.pool.index] = BlockSpan(0, [self.states.block])
        return [spans[index] for index in sorted(spans)]

    def release(self) -> None:
        for pages in self.pages:
            pages.release()
        if self.states:
            self.states.release()


class KVCacheManager:
    def __init__(self, groups: Sequence[CacheGroup], caching: bool) -> None:
        self.pools = [BlockPool(index, group) for index, group in enumerate(groups)]
        self.caching = caching
        self.stride = math.gcd(*(group.block_tokens for group in groups))  # of prefix keys
        self._align = math.lcm(*(group.block_tokens for group in groups))  # of prefix hits
        self._tables = [pool for pool in self.pools if pool.kind.name != "recurrent"]
        self.states = next((pool for pool in self.pools if pool.kind.name == "recurrent"), None)

    @property
    def used(self) -> int:
        return sum([pool.size - pool.available for pool in self.pools])

    def open(
        self, tokens: SequenceTokens, length: int, reusable: int, running: int
    ) -> tuple[KVCacheBlocks, int] | None:
        """Leases for computing `length` tokens, and how many of the first `reusable` are already there."""
        hit, shared = self._longest_hit(tokens, reusable if self.caching else 0)
        pages = []
        for pool in self._tables:
            first = pool.first_read(hit) // pool.block_tokens
            pages.append(BlockTable(pool, first, self._run(pool, tokens, first, hit)))
        states = None
        if self.states:
            states = StateBlocks(self.states, self.states.find(tokens.key(hit)) if hit else None)
        cache = KVCacheBlocks(pages, states)
        if not self._fits(cache, length, running, 1 if hit else 2):
            cache.release()
            return None
        for table in pages:
            if not table.pool.kind.window:  # a prompt that has begun can then always end
                table.reserve(length)
        if states and self.caching:
            states.snapshots = self._snapshot_lengths(states.pool, hit, shared, length)
        return cache, hit

    def open_for_load(
        self, tokens: SequenceTokens, running: int
    ) -> tuple[KVCacheBlocks, list[BlockSpan], int] | None:
        """Leases for a prompt computed elsewhere, the parts to fetch, and how many tokens were cached."""
        length = tokens.prompt_length
        reusable = length - 1 if self.caching else 0
        pages = []
        for pool in self._tables:
            first = pool.first_read(length) // pool.block_tokens
            pages.append(BlockTable(pool, first, self._run(pool, tokens, first, reusable)))
        cache = KVCacheBlocks(pages, StateBlocks(self.states, None) if self.states else None)
        if not self._fits(cache, length, running, running + 2):
            cache.release()
            return None
        hit = min([table.room if len(table.blocks) > table.first else 0 for table in pages], default=0)
        spans = {table.pool.index: table.reserve_for_load(length) for table in pages}
        if cache.states:
            cache.states.block = cache.states.pool.take()
            spans[cache.states.pool.index] = BlockSpan(0, [cache.states.block])
        return cache, [spans[index] for index in sorted(spans)], hit

    def forget(self, tokens: SequenceTokens) -> None:
        """Take every prefix of these tokens out of the index."""
        for key in tokens.keys_so_far():
            for pool in self.pools:
                pool.forget(key)

    def spare_states(self, owed: int) -> int:
        """State blocks free for drafts and for running ahead: those that `owed` sequences will not need in
        this step, short of evicting the last snapshots."""
        if self.states is None:
            return sys.maxsize
        unclaimed = max(self.states.blank, self.states.available - self.states.size // STATES_PER_SEQUENCE)
        return max(unclaimed - owed, 0)

    def _fits(self, cache: KVCacheBlocks, length: int, running: int, states: int) -> bool:
        for pages in cache.pages:
            pool = pages.pool
            needed = pool.blocks_for(length) - pages.first
            if pool.kind.window:
                needed = min(needed, window_blocks(pool.kind, pool.block_tokens))
            headroom = min(running, pool.size // 16)  # or the newcomer is preempted at once
            if pool.available < needed - (len(pages.blocks) - pages.first) + headroom:
                return False
        return self.states is None or self.states.available >= states

    def _run(self, pool: BlockPool, tokens: SequenceTokens, first: int, length: int) -> list[int]:
        """The cached blocks from entry `first`, up to the first gap or to `length` tokens."""
        blocks = []
        for entry in range(first, length // pool.block_tokens):
            block = pool.find(tokens.key((entry + 1) * pool.block_tokens))
            if block is None:
                break
            blocks.append(block)
        return blocks

    def _longest_hit(self, tokens: SequenceTokens, length: int) -> tuple[int, int]:
        """Where every group can resume, and where the paged ones alone could."""
        paged = [pool for pool in self.pools if pool.kind.name == "paged"]
        others = [pool for pool in self.pools if pool.kind.name != "paged"]
        for pool in paged:
            length = len(self._run(pool, tokens, 0, length)) * pool.block_tokens
        hit = shared = length - length % self._align
        while (lower := min([self._retreat(pool, tokens, hit) for pool in others], default=hit)) < hit:
            hit = lower - lower % self._align
        return hit, shared if paged else 0

    def _retreat(self, pool: BlockPool, tokens: SequenceTokens, length: int) -> int:
        """`length` if a windowed or recurrent group can resume there; else the next length worth trying."""
        size = pool.block_tokens
        if not pool.kind.window:
            return next((at for at in range(length, 0, -size) if pool.find(tokens.key(at)) is not None), 0)
        for entry in reversed(range(pool.first_read(length) // size, length // size)):
            if pool.find(tokens.key((entry + 1) * size)) is None:
                return entry * size
        return length

    def _snapshot_lengths(self, pool: BlockPool, hit: int, shared: int, length: int) -> list[int]:
        """Where this prompt parted from an earlier one; its own end; and, with blocks to spare, ever longer
        steps back from its end, for prompts that differ only there."""
        last = (length - 1) // self._align * self._align
        extras = min(pool.available // _STATES_PER_EXTRA_SNAPSHOT, 6)
        lengths = [shared, last, *(last - (self._align << power) for power in range(extras))]
        return [at for at in dict.fromkeys(lengths) if at > hit]

"""All the cache groups together: finding prefix hits, admitting sequences, and one sequence's blocks."""

import math
import operator
import sys
from collections.abc import Collection, Iterable, Sequence

from atomlike.engine.kv_cache.arena import Arena
from atomlike.engine.kv_cache.block_pool import BlockPool
from atomlike.engine.kv_cache.block_table import BlockTable, CacheUpdates
from atomlike.engine.kv_cache.pinned_blocks import PinnedBlocks
from atomlike.engine.kv_cache.prefix_hits import PrefixHit, longest_hit, num_leading
from atomlike.engine.kv_cache.replayed_states import ReplayedStates
from atomlike.engine.kv_cache.small_block_pool import SmallBlockPool
from atomlike.engine.kv_cache.state_blocks import StateBlocks
from atomlike.engine.kv_cache.tokens import SequenceTokens
from atomlike.protocol.cache_spec import ZERO_STATE, CacheGroup, fit_together, paged_capacity
from atomlike.protocol.kv_connector import BlockSpan

STATES_PER_SEQUENCE = 3  # one to read, one to write, and one for a snapshot or a second plan in flight
_FREE_STATES_PER_EXTRA_SNAPSHOT = 8
_MAX_EXTRA_SNAPSHOTS = 6
_NUM_USED = operator.attrgetter("num_used")


class KVCacheBlocks:
    """One sequence's blocks: a table for each paged or windowed group, and its recurrent states if any."""

    __slots__ = ("_enable_caching", "next_commit", "states", "tables")

    def __init__(self, tables: list[BlockTable], states: StateBlocks | None, enable_caching: bool) -> None:
        self.tables = tables
        self.states = states
        # With fewer computed tokens than this, no block fills up or leaves the window, and no state is kept.
        self.next_commit = 0
        self._enable_caching = enable_caching

    @property
    def capacity(self) -> int:
        """The number of positions that have a block in every table."""
        return min([table.capacity for table in self.tables], default=sys.maxsize)

    @property
    def replayed_states(self) -> ReplayedStates | None:
        return self.states if isinstance(self.states, ReplayedStates) else None

    def fork(self, num_computed_tokens: int) -> "KVCacheBlocks":
        """Share all that has been computed with another sequence."""
        states = self.states and _state_blocks(self.states.pool, self.states.block)
        return KVCacheBlocks(
            [table.fork(num_computed_tokens) for table in self.tables], states, self._enable_caching
        )

    def allocate(self, end: int) -> int:
        """Allocate blocks for positions below `end`, as far as the pools allow. Returns how far that is."""
        for table in self.tables:
            end = table.allocate(end)
        # This comes last, because a table may have taken the page that the next state would have had.
        return 0 if self.states and not self.states.pool.num_free else end

    def append_block(self, position: int) -> bool:
        """Give `position` a block in every table in which it starts one. False if some pool is full."""
        for table in self.tables:
            pool = table.pool
            # A table may have grown earlier, in a call that another pool then stopped.
            if len(table.blocks) * pool.block_tokens == position:
                if (block := pool.try_allocate()) is None:
                    return False
                table.blocks.append(block)
        return True

    def write_updates(self, req_pool_idx: int, updates: CacheUpdates) -> None:
        for table in self.tables:
            table.write_updates(req_pool_idx, updates)

    def commit(self, num_computed_tokens: int, end: int, tokens: SequenceTokens) -> None:
        """A step has run up to `end`: cache the blocks that it filled, and free those no longer needed."""
        cached = tokens if self._enable_caching else None
        soonest = self.states.commit(num_computed_tokens, end, cached) if self.states else sys.maxsize
        if num_computed_tokens >= self.next_commit:
            for table in self.tables:
                if (next_commit := table.commit(num_computed_tokens, cached)) < soonest:
                    soonest = next_commit
            self.next_commit = soonest

    def spans(self, prompt_len: int) -> list[BlockSpan]:
        """By cache group: the blocks that a decode server needs in order to go on from this prompt."""
        spans = {table.pool.index: table.span(prompt_len) for table in self.tables}
        if self.states:
            spans[self.states.pool.index] = BlockSpan(0, [self.states.block])
        return [spans[index] for index in sorted(spans)]

    def unfilled(self, hit: int) -> list[list[int]]:
        """By cache group: the blocks that a load must fill, which are the last of a new sequence's hit."""
        unfilled = {table.pool.index: table.unfilled(hit) for table in self.tables}
        if states := self.states:
            unfilled[states.pool.index] = [states.block] if states.is_unfilled else []
        return [unfilled[index] for index in sorted(unfilled)]

    def free(self) -> None:
        for table in self.tables:
            table.free()
        if self.states:
            self.states.free()


class KVCacheManager:
    def __init__(self, groups: Sequence[CacheGroup], enable_caching: bool) -> None:
        self._hit_alignment = math.lcm(*(group.block_tokens for group in groups))
        self.pools = _make_pools(groups, self._hit_alignment)
        self.pinned = PinnedBlocks(self.pools)
        self.state_pool = next((pool for pool in self.pools if pool.kind.name == "recurrent"), None)
        self.hash_block_size = math.gcd(*(group.block_tokens for group in groups))
        self._groups = groups
        self._enable_caching = enable_caching
        self._table_pools = [pool for pool in self.pools if pool.kind.name != "recurrent"]
        # The gauges count the tokens of the groups that limit a sequence's length, in the smallest blocks. A
        # block of any group counts as the same share of those as it takes of the arena.
        limiting = [pool for pool in self.pools if pool.kind.name == "paged"]
        smallest = min(group.block_tokens for group in groups)
        self.num_blocks = paged_capacity(groups) // smallest
        if not limiting:
            limiting = (self._table_pools or self.pools)[:1]
            self.num_blocks = limiting[0].size
        self._lengths = [pool.block_tokens / smallest * (pool in limiting) for pool in self.pools]
        self._weights = [self.num_blocks / group.addressable_blocks for group in groups]

    @property
    def num_used_blocks(self) -> int:
        """The blocks that sequences and transfers hold, quarantined ones included, out of `num_blocks`."""
        if len(self.pools) == 1:
            return self.pools[0].num_used
        return self._weigh([*map(_NUM_USED, self.pools)])

    @property
    def num_quarantined_blocks(self) -> int:
        return self._weigh(self.pinned.counts(self.pinned.quarantined)) if self.pinned.quarantined else 0

    def _weigh(self, counts: Sequence[int]) -> int:
        """Under --num-kv-blocks a limiting group may fill up before the arena, so the fuller counts."""
        of_arena = sum(map(operator.mul, counts, self._weights))
        return min(math.ceil(max(of_arena, *map(operator.mul, counts, self._lengths))), self.num_blocks)

    def find_hit(self, tokens: SequenceTokens, max_hit: int) -> PrefixHit:
        return longest_hit(self.pools, tokens, max_hit if self._enable_caching else 0)

    def might_fit(self, tokens: SequenceTokens, num_tokens: int, num_running: int) -> bool:
        """False if `allocate` would fail whatever the hit. A hit saves only the blocks that are in use."""
        counts = [pool.num_used for pool in self.pools]
        for pool in self.pools:
            if pool.kind.name == "paged":
                cached = self._cached_blocks(pool, tokens, 0, num_tokens - 1)
                in_use = sum([pool.ref_count[block] > 0 for block in cached])
                counts[pool.index] += pool.blocks_for(num_tokens) - in_use + _headroom(pool, num_running)
            elif pool is self.state_pool:
                counts[pool.index] = max(pool.num_used + 1, _working_states(pool, num_running))
        return fit_together(self._groups, counts, [pool.num_live_pages for pool in self.pools])

    def allocate(
        self, tokens: SequenceTokens, num_tokens: int, hit: PrefixHit, num_running: int
    ) -> KVCacheBlocks | None:
        """Blocks in which to compute `num_tokens` tokens, or None if the sequence does not fit now.

        Those of the prefix hit are shared if the pools have them, and are otherwise left `unfilled`.
        """
        length, states, num_states = hit.length, None, 0
        if state_pool := self.state_pool:
            snapshot = state_pool.find(tokens.block_hash(length)) if length else None
            states, num_states = _state_blocks(state_pool, snapshot), 1 + (snapshot is None)
        blocks = KVCacheBlocks(self._cached_tables(tokens, length, length), states, self._enable_caching)
        # A load's blocks cannot be preempted, so it leaves each running sequence a state block for its step.
        if not self._find_room(blocks, num_tokens, num_running, num_states + hit.needs_load * num_running):
            blocks.free()
            return None
        if states and length and states.block == ZERO_STATE:
            states.allocate_for_load()
        for table in blocks.tables:
            # With all its paged blocks now, a prompt cannot run out halfway. It may fail to get them if
            # another group's have been scattered over more pages than were counted.
            end = length if table.pool.kind.window else num_tokens
            if table.allocate(end) < end:
                blocks.free()
                return None
            if table.pool.kind.window:
                table.pool.unmark(table.blocks[table.first :])
        if states and self._enable_caching:
            states.pool.unmark([states.block])
            self._plan_snapshots(states, length, hit.paged_length, num_tokens)
        return blocks

    def allocate_for_load(
        self, tokens: SequenceTokens, num_running: int, ahead: Collection[int] = ()
    ) -> tuple[KVCacheBlocks, list[BlockSpan], int] | None:
        """Blocks for a prompt that a prefill server has computed, the spans to fetch, and the prefix hit.

        Room is left for sequences of the lengths in `ahead`.
        """
        prompt_len = tokens.prompt_len
        tables = self._cached_tables(tokens, prompt_len, prompt_len - 1 if self._enable_caching else 0)
        states = _state_blocks(self.state_pool, None) if self.state_pool else None
        blocks = KVCacheBlocks(tables, states, self._enable_caching)
        if not self._find_room(blocks, prompt_len, num_running, num_running + 2, ahead):
            blocks.free()
            return None
        hit = min([table.capacity if len(table.blocks) > table.first else 0 for table in tables], default=0)
        # Small blocks may be scattered over more pages than were counted, and so leave another group none.
        # The paged group has the most blocks, so it goes last.
        spans = {}
        if states:
            states.block = states.pool.allocate()
            spans[states.pool.index] = BlockSpan(0, [states.block])
        for table in reversed(tables):
            if table.pool.num_free < table.pool.blocks_for(prompt_len) - len(table.blocks):
                blocks.free()
                return None
            spans[table.pool.index] = table.allocate_for_load(prompt_len)
        return blocks, [spans[index] for index in sorted(spans)], hit

    def evict_prefixes(self, tokens: SequenceTokens) -> None:
        """Take every prefix of these tokens out of the prefix cache."""
        for block_hash in tokens.hashes_so_far():
            for pool in self.pools:
                pool.evict(block_hash)

    def reset_prefix_cache(self) -> None:
        """Forget every cached hash. Whoever is using a block keeps it."""
        for pool in self.pools:
            pool.evict_all()

    def fits_beside(self, transfers: Collection[int], num_tokens: int, num_running: int = 0) -> bool:
        """Whether a sequence with no prefix hit would fit if only these transfers held blocks."""
        blocks = self.pinned.counts(transfers)
        for pool in self._table_pools:
            blocks[pool.index] += pool.blocks_needed(num_tokens) + _headroom(pool, num_running)
        if states := self.state_pool:
            needed = blocks[states.index] + states.blocks_needed(num_tokens)
            blocks[states.index] = max(needed, _working_states(states, num_running))
        return fit_together(self._groups, blocks, self.pinned.page_counts(transfers))

    def num_spare_states(self, num_needed: int, num_running: int) -> int:
        """How many state blocks drafts and async scheduling may use, once `num_needed` are set aside.

        They may evict snapshots, but leave room for one for each running sequence. ReplaySSM needs none.
        """
        pool = self.state_pool
        if pool is None or pool.group.num_records:
            return sys.maxsize
        return max(max(pool.num_empty, pool.num_free - num_running) - num_needed, 0)

    def _find_room(
        self,
        blocks: KVCacheBlocks,
        num_tokens: int,
        num_running: int,
        num_states: int,
        ahead: Collection[int] = (),
    ) -> bool:
        """Whether the sequence fits. If so, its paged blocks will leave the other groups the room needed."""
        counts = [pool.num_used for pool in self.pools]
        for table in blocks.tables:
            pool = table.pool
            needed = min(pool.blocks_for(num_tokens) - table.first, pool.blocks_needed(num_tokens))
            needed += sum(map(pool.blocks_needed, ahead)) + _headroom(pool, num_running)
            counts[pool.index] += needed - (len(table.blocks) - table.first)
        if states := self.state_pool:
            counts[states.index] = max(states.num_used + num_states, _working_states(states, num_running))
        if not fit_together(self._groups, counts, [pool.num_live_pages for pool in self.pools]):
            return False
        # A pool takes new pages before it evicts from its live ones, so it may take more than it must.
        missing = [(pool, counts[pool.index] - pool.num_used) for pool in self.pools]
        spread = [pool.num_live_pages + pool.group.pages_for(count) for pool, count in missing]
        if not fit_together(self._groups, counts, spread):
            for pool, count in missing:
                if pool.kind.name != "paged":
                    pool.claim_pages(count)
        return True

    def _cached_tables(self, tokens: SequenceTokens, position: int, max_hit: int) -> list[BlockTable]:
        """Tables with the cached blocks that the token at `position` attends to, up to `max_hit` tokens."""
        tables = []
        for pool in self._table_pools:
            first = pool.window_start(position) // pool.block_tokens
            tables.append(BlockTable(pool, first, self._cached_blocks(pool, tokens, first, max_hit)))
        return tables

    def _cached_blocks(self, pool: BlockPool, tokens: SequenceTokens, first: int, max_hit: int) -> list[int]:
        """The cached blocks from table entry `first`, up to the first miss or to `max_hit` tokens."""
        size = pool.block_tokens
        ends = range((first + 1) * size, max_hit + 1, size)
        return pool.find_all(tokens.block_hashes(ends[: num_leading([pool.cached_hashes], tokens, ends)]))

    def _plan_snapshots(self, states: StateBlocks, hit: int, paged_hit: int, num_tokens: int) -> None:
        """Choose the prefixes of a new prompt whose recurrent state is worth caching, best first.

        The first is where this prompt diverges from an earlier one, since a third may share that much too.
        The second is its last block boundary, for the conversation's next turn. If there are blocks to spare,
        the rest lie 1, 2, 4... blocks before that, for prompts that differ from this one only near the end.
        """
        last = (num_tokens - 1) // self._hit_alignment * self._hit_alignment
        num_extra = min(states.pool.num_free // _FREE_STATES_PER_EXTRA_SNAPSHOT, _MAX_EXTRA_SNAPSHOTS)
        lengths = [paged_hit, last, *(last - (self._hit_alignment << power) for power in range(num_extra))]
        states.snapshot_lengths = {n: n in (paged_hit, last) for n in lengths if n > hit}


def _make_pools(groups: Iterable[CacheGroup], hit_alignment: int) -> list[BlockPool]:
    pools: list[BlockPool] = []
    shared = None
    for index, group in enumerate(groups):
        if group.shared_pages:
            arena = shared = shared or Arena(group.shared_pages)
        else:
            arena = Arena(group.blocks)
        pools.append(
            (SmallBlockPool if group.blocks_per_page > 1 else BlockPool)(index, group, arena, hit_alignment)
        )
    return pools


def _state_blocks(pool: BlockPool, block: int | None) -> StateBlocks:
    return (ReplayedStates if pool.group.num_records else StateBlocks)(pool, block)


def _working_states(pool: BlockPool, num_running: int) -> int:
    """The running sequences take new state blocks in every step, so a prompt must leave them this many."""
    return min(num_running * pool.group.states_per_sequence + pool.blocks_needed(1), pool.size)


def _headroom(pool: BlockPool, num_running: int) -> int:
    """A block for each running sequence to grow into. Without it, a new one would be preempted at once."""
    return min(num_running, pool.size // 16)

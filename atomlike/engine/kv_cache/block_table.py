"""One sequence's blocks in a paged or windowed cache group.

A block is freed only once the last step that needs it has been committed. So no plan in flight touches a
free block, and it is safe to hand one to a KV transfer.
"""

from msgspec import Struct

from atomlike.engine.kv_cache.block_pool import BlockPool
from atomlike.engine.kv_cache.tokens import SequenceTokens
from atomlike.protocol.kv_connector import BlockSpan
from atomlike.protocol.plan import BlockCopy, BlockTableUpdate, StateReplay

_OUTSIDE_WINDOW = -1


class CacheUpdates(Struct):
    """The fields of a `Plan` that tell the workers about blocks, while the plan is being built."""

    block_table_updates: list[BlockTableUpdate] = []
    block_copies: list[BlockCopy] = []
    state_reads: list[int] = []
    state_writes: list[tuple[int, int]] = []
    state_replays: dict[int, StateReplay] = {}


class BlockTable:
    """Entry i of `blocks` holds positions from `i * block_tokens`. Entries before `first` have left the
    sliding window, and their blocks have been freed."""

    __slots__ = (
        "_copy",
        "_copy_source",
        "_num_cached",
        "_num_sent",
        "_shares_tail",
        "blocks",
        "first",
        "pool",
    )

    def __init__(self, pool: BlockPool, first: int, blocks: list[int]) -> None:
        """Add a reference to `blocks`, which become the entries from `first` on."""
        pool.share(blocks)
        self.pool = pool
        self.first = first
        self.blocks = [_OUTSIDE_WINDOW] * first + blocks
        self._num_cached = len(self.blocks)  # entries that have been offered to the prefix cache
        self._num_sent = first  # entries that the workers know
        # After a fork, the last block may be partly filled and shared, so it is copied before it is written.
        self._shares_tail = False
        self._copy: BlockCopy | None = None  # that copy, until it is in a plan
        self._copy_source: int | None = None  # its source block, which is kept until the copy has run

    @property
    def capacity(self) -> int:
        """The number of positions that have a block."""
        return len(self.blocks) * self.pool.block_tokens

    def fork(self, num_tokens: int) -> "BlockTable":
        forked = BlockTable(self.pool, self.first, self.blocks[self.first : self.pool.blocks_for(num_tokens)])
        forked._num_cached = self._num_cached
        forked._shares_tail = num_tokens < forked.capacity
        return forked

    def allocate(self, end: int) -> int:
        """Make the positions below `end` writable, as far as the pool allows. Returns how far that is."""
        pool, blocks = self.pool, self.blocks
        if self._shares_tail and pool.ref_count[blocks[-1]] > 1:
            if not pool.num_free:
                return 0
            self._copy_source, blocks[-1] = blocks[-1], pool.allocate()
            self._copy = BlockCopy(pool.index, self._copy_source, blocks[-1])
        self._shares_tail = False
        if (missing := pool.blocks_for(end) - len(blocks)) > 0:
            blocks += pool.allocate_many(min(missing, pool.num_free))
        return min(end, self.capacity)

    def write_updates(self, req_pool_idx: int, updates: CacheUpdates) -> None:
        """Tell the workers what has changed."""
        if self._num_sent < len(self.blocks):
            unsent = self.blocks[self._num_sent :]
            updates.block_table_updates.append(
                BlockTableUpdate(self.pool.index, req_pool_idx, self._num_sent, unsent)
            )
            self._num_sent = len(self.blocks)
        if self._copy:
            updates.block_copies.append(self._copy)
            self._copy = None

    def commit(self, num_computed_tokens: int, tokens: SequenceTokens | None) -> int:
        """Cache the blocks that are now full, unless `tokens` is None, and free those that left the window.

        Returns the next value of `num_computed_tokens` at which there is more of either to do.
        """
        pool, size, window = self.pool, self.pool.block_tokens, self.pool.kind.window
        num_full = num_computed_tokens // size
        if self._copy_source is not None:
            self._free_copy_source()
        if num_full > self._num_cached:
            if tokens is not None:
                for entry in range(self._num_cached, num_full):
                    if not window or pool.serves_a_hit(entry):
                        pool.cache_block(self.blocks[entry], tokens, (entry + 1) * size)
                if window and self._num_cached * size < tokens.prompt_len:
                    # Most hits end at a prompt's last block boundary or later, and need no earlier window.
                    last = (tokens.prompt_len - 1) // pool.hit_alignment * pool.hit_alignment
                    needed = pool.window_start(last) // size
                    pool.mark_unlikely(self.blocks[self._num_cached : min(num_full, needed)])
                if window and size < pool.hit_alignment:
                    self._mark_passed_windows(num_full * size, tokens)
            self._num_cached = num_full
        next_full = (num_full + 1) * size
        if not window:
            return next_full
        first = (num_computed_tokens - window + 1) // size
        if first > self.first:
            pool.free(self.blocks[self.first : first])
            self.first = first
        next_free = (self.first + 1) * size + window - 1
        return next_free if next_free < next_full else next_full

    def _mark_passed_windows(self, end: int, tokens: SequenceTokens) -> None:
        """Among generated tokens, only the window at the latest place where a hit can end is likely to serve.

        This matters beside a compressed cache, whose entries take far less memory than those windows.
        """
        pool, size, step = self.pool, self.pool.block_tokens, self.pool.hit_alignment
        for latest in range((self._num_cached * size // step + 1) * step, end + 1, step):
            if (passed := latest - step) >= tokens.prompt_len:
                entries = range(pool.window_start(passed) // size, pool.window_start(latest) // size)
                # These may have left the table, so they are found by their hashes.
                found = (pool.find(tokens.block_hash((entry + 1) * size)) for entry in entries)
                pool.mark_unlikely(block for block in found if block is not None)

    def allocate_for_load(self, prompt_len: int) -> BlockSpan:
        """Allocate the blocks that a KV transfer must fill: those after the prefix hit, within the window."""
        num_hit, size = len(self.blocks), self.pool.block_tokens
        start = max(self.capacity, self.pool.window_start(prompt_len))
        self.allocate(prompt_len)
        # If the window starts inside a block, the transfer fills only part of it, so it must not be cached.
        self._num_cached = self.pool.blocks_for(start)
        assert num_hit == start // size
        return BlockSpan(start, self.blocks[num_hit:])

    def unfilled(self, hit: int) -> list[int]:
        """In a new table: the last blocks of its prefix hit, from the first that the pool did not have."""
        return self.blocks[self._num_cached : hit // self.pool.block_tokens]

    def span(self, prompt_len: int) -> BlockSpan:
        """The blocks that a decode server needs in order to go on from this prompt."""
        return BlockSpan(
            self.pool.window_start(prompt_len), self.blocks[self.first : self.pool.blocks_for(prompt_len)]
        )

    def free(self) -> None:
        if self._copy_source is not None:
            self._free_copy_source()
        # The last block is evicted first, because a prefix is still of use without its tail.
        self.pool.free(reversed(self.blocks[self.first :]))

    def _free_copy_source(self) -> None:
        assert self._copy_source is not None
        self.pool.free([self._copy_source])
        self._copy_source = None

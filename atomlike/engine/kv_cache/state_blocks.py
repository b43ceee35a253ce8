"""One sequence's blocks in the recurrent cache group.

A block holds the whole state of the linear-attention layers after some number of tokens. Each step reads
one block and writes to new ones, so a step can be redone, and rejected drafts can be rolled back. A state
that is kept in the prefix cache is called a snapshot.
"""

from collections import deque

from atomlike.engine.kv_cache.block_pool import BlockPool
from atomlike.engine.kv_cache.block_table import CacheUpdates
from atomlike.engine.kv_cache.tokens import SequenceTokens
from atomlike.protocol.cache_spec import ZERO_STATE

# With fewer free blocks than this, a snapshot within the output would evict the one within the prompt.
_MIN_FREE_FOR_OUTPUT_SNAPSHOT = 4


class StateBlocks:
    """The committed state, and the states that plans in flight are writing."""

    __slots__ = ("_output_snapshot", "_writes", "block", "is_unfilled", "pool", "snapshot_lengths")

    def __init__(self, pool: BlockPool, block: int | None) -> None:
        """Add a reference to `block`, which becomes the committed state. None is the state of zeros."""
        if block is not None:
            pool.share([block])
        self.pool = pool
        self.block = ZERO_STATE if block is None else block
        self.is_unfilled = False  # whether `block` waits for a load from a tier
        # The prefixes whose state is worth caching, best first, and whether each is likely to be hit.
        self.snapshot_lengths: dict[int, bool] = {}
        self._writes: deque[tuple[int, int]] = deque()  # (tokens that the state covers, block), ascending
        self._output_snapshot: bytes | None = None  # its hash

    def advance(self, lengths: list[int], last_row: int, updates: CacheUpdates) -> None:
        """Plan to read the newest state, and to write the state after each of these numbers of tokens.

        `lengths` ascends, and its last entry is the state after row `last_row` of the step.
        """
        updates.state_reads.append(self._writes[-1][1] if self._writes else self.block)
        for length, block in zip(lengths, self.pool.allocate_many(len(lengths)), strict=True):
            updates.state_writes.append((last_row - (lengths[-1] - length), block))
            self._writes.append((length, block))

    def commit(self, num_computed_tokens: int, end: int, tokens: SequenceTokens | None) -> int:
        """A step has run up to `end`. Its states after `num_computed_tokens` belong to rejected drafts.

        Returns the next block boundary, at which a state may become a snapshot.
        """
        pool, writes = self.pool, self._writes
        while writes and writes[0][0] <= end:
            length, block = writes.popleft()
            if not length % pool.block_tokens and tokens is not None and length <= num_computed_tokens:
                self._cache_snapshot(length, block, tokens)
            if length == num_computed_tokens:
                block, self.block = self.block, block
            if block != ZERO_STATE:
                pool.free((block,))
        if writes and (rejected := end - num_computed_tokens):  # the next step was planned as if none were
            self._writes = deque((length - rejected, block) for length, block in writes)
        return (num_computed_tokens // pool.block_tokens + 1) * pool.block_tokens

    def _cache_snapshot(self, length: int, block: int, tokens: SequenceTokens) -> None:
        pool, block_hash = self.pool, tokens.block_hash(length)
        if length in self.snapshot_lengths:
            pool.cache_block(block, tokens, length)
            if not self.snapshot_lengths[length]:
                pool.mark_unlikely([block])
        elif pool.has_free(_MIN_FREE_FOR_OUTPUT_SNAPSHOT) and pool.find(block_hash) is None:
            # Only the newest is kept. It serves the conversation's next turn, or a return from preemption.
            if self._output_snapshot:
                pool.evict(self._output_snapshot)
            self._output_snapshot = block_hash
            pool.cache_block(block, tokens, length)

    def allocate_for_load(self) -> None:
        self.block, self.is_unfilled = self.pool.allocate(), True

    def cache_loaded(self, tokens: SequenceTokens, length: int) -> None:
        self.pool.cache_block(self.block, tokens, length)
        self.is_unfilled = False

    def blocks_in_flight(self) -> list[int]:
        return [block for _, block in self._writes]

    def free(self) -> None:
        self.pool.free(self.blocks_in_flight())
        if self.block != ZERO_STATE:
            self.pool.free([self.block])


def advance_decodes(
    pool: BlockPool, states: list[StateBlocks], lengths: list[int], first_row: int, updates: CacheUpdates
) -> None:
    """A quick `advance` for sequences that get one row each, from row `first_row` of the step."""
    blocks = pool.allocate_many(len(states))
    updates.state_reads += [each._writes[-1][1] if each._writes else each.block for each in states]
    updates.state_writes += enumerate(blocks, first_row)
    for each, write in zip(states, zip(lengths, blocks, strict=True), strict=True):
        each._writes.append(write)


def commit_decodes(states: list[StateBlocks]) -> None:
    """A quick `commit` for sequences that have computed one row each, and are not at a block boundary."""
    old_blocks = []
    for each in states:
        old_blocks.append(each.block)
        _, each.block = each._writes.popleft()
    states[0].pool.free(old_blocks)

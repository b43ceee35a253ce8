"""What one sequence holds in one cache group.

A block is given back only once the step that last needs it is committed. So a free block is one that no
plan in flight touches, and it is safe to hand to a transfer.
"""

from collections import deque

from atomlike.engine.batch import ScheduledBatch
from atomlike.engine.kv_cache.block_pool import BlockPool
from atomlike.engine.kv_cache.tokens import SequenceTokens
from atomlike.protocol.cache_spec import ZERO_STATE
from atomlike.protocol.kv_connector import BlockSpan
from atomlike.protocol.plan import BlockCopy, BlockTableUpdate

_DROPPED = -1
_ROOM_FOR_OUTPUT_SNAPSHOTS = 4  # free state blocks; with fewer, they would evict the prompt's snapshot


class BlockTable:
    """A block table, paged or windowed. Entries before `first` have left the window."""

    __slots__ = ("_borrowed", "_copy", "_described", "_published", "_source", "blocks", "first", "pool")

    def __init__(self, pool: BlockPool, first: int, blocks: list[int]) -> None:
        """Share `blocks`, which become the entries from `first` on."""
        pool.lease(blocks)
        self.pool = pool
        self.first = first
        self.blocks = [_DROPPED] * first + blocks
        self._published = len(self.blocks)  # entries offered to the prefix index
        self._described = first  # entries that the workers know
        self._borrowed = False  # the last block is part full, and a sibling may have it too
        self._copy: BlockCopy | None = None  # of that block, not yet in a plan
        self._source: int | None = None  # of that copy, leased until it has run

    @property
    def room(self) -> int:
        return len(self.blocks) * self.pool.block_tokens

    def fork(self, length: int) -> "BlockTable":
        twin = BlockTable(self.pool, self.first, self.blocks[self.first : self.pool.blocks_for(length)])
        twin._published = self._published
        twin._borrowed = length < twin.room
        return twin

    def reserve(self, end: int) -> int:
        """Make positions below `end` writable, as far as the pool allows. Returns how far that is."""
        pool, blocks = self.pool, self.blocks
        if self._borrowed and pool.leases[blocks[-1]] > 1:
            if not pool.available:
                return 0
            self._source, blocks[-1] = blocks[-1], pool.take()
            self._copy = BlockCopy(pool.index, self._source, blocks[-1])
        self._borrowed = False
        for _ in range(min(pool.blocks_for(end) - len(blocks), pool.available)):
            blocks.append(pool.take())
        return min(end, self.room)

    def grow(self, lane: int, step: ScheduledBatch) -> None:
        """`reserve` and `describe` for one more block, which the pool has."""
        block = self.pool.take()
        step.block_table_updates.append(BlockTableUpdate(self.pool.index, lane, len(self.blocks), [block]))
        self.blocks.append(block)
        self._described += 1

    def describe(self, lane: int, step: ScheduledBatch) -> None:
        """Tell the workers what has changed."""
        if self._described < len(self.blocks):
            news = self.blocks[self._described :]
            step.block_table_updates.append(BlockTableUpdate(self.pool.index, lane, self._described, news))
            self._described = len(self.blocks)
        if self._copy:
            step.block_copies.append(self._copy)
            self._copy = None

    def settle(self, length: int, tokens: SequenceTokens | None) -> int:
        """`length` positions are computed: publish full blocks under `tokens`, and drop what has left the
        window. Returns the next length at which there is more of either to do."""
        pool, size = self.pool, self.pool.block_tokens
        self._release_source()
        if tokens is not None:
            for entry in range(self._published, length // size):
                pool.publish(self.blocks[entry], tokens.key((entry + 1) * size))
        self._published = max(self._published, length // size)
        due = (length // size + 1) * size
        if pool.kind.window:
            first = pool.first_read(length) // size
            pool.release(self.blocks[self.first : first])
            self.first = first
            due = min(due, (first + 1) * size + pool.kind.window - 1)
        return due

    def reserve_for_load(self, length: int) -> BlockSpan:
        """Take the blocks that a transfer must fill."""
        have, size = len(self.blocks), self.pool.block_tokens
        start = max(self.room, self.pool.first_read(length))
        self.reserve(length)
        self._published = self.pool.blocks_for(start)  # a block that is written only in part is not whole
        assert have == start // size
        return BlockSpan(start, self.blocks[have:])

    def span(self, length: int) -> BlockSpan:
        return BlockSpan(self.pool.first_read(length), self.blocks[self.first : self.pool.blocks_for(length)])

    def release(self) -> None:
        self._release_source()
        self.pool.release(reversed(self.blocks[self.first :]))  # a prefix is of use without its tail

    def _release_source(self) -> None:
        if self._source is not None:
            self.pool.release([self._source])
            self._source = None


class StateBlocks:
    """A recurrent state: the committed one, and those that plans in flight are writing."""

    __slots__ = ("_output_snapshot", "_writes", "block", "pool", "snapshots")

    def __init__(self, pool: BlockPool, block: int | None) -> None:
        """Share `block` as the committed state."""
        if block is not None:
            pool.lease([block])
        self.pool = pool
        self.block = ZERO_STATE if block is None else block
        self.snapshots: list[int] = []  # lengths at which to keep the state for prefix hits, best first
        self._writes: deque[tuple[int, int]] = deque()  # (length, block), in order of length
        self._output_snapshot: bytes | None = None

    @staticmethod
    def advance_all(
        pool: BlockPool, each: "list[StateBlocks]", ends: list[int], step: ScheduledBatch
    ) -> None:
        """`advance` for States that are about to get one row each."""
        blocks = pool.take_many(len(each))
        step.state_reads += [states._writes[-1][1] if states._writes else states.block for states in each]
        step.state_writes += enumerate(blocks, step.rows)
        for states, write in zip(each, zip(ends, blocks, strict=True), strict=True):
            states._writes.append(write)

    def advance(self, step: ScheduledBatch, lengths: list[int]) -> None:
        """Read the newest state, and write one at each of `lengths`, which ascend to the step's last row."""
        step.state_reads.append(self._writes[-1][1] if self._writes else self.block)
        for length in lengths:
            block = self.pool.take()
            step.state_writes.append((step.rows - 1 - lengths[-1] + length, block))
            self._writes.append((length, block))

    def settle(self, length: int, end: int, tokens: SequenceTokens | None) -> None:
        """A step that ran to `end` is good up to `length`. Later states belong to rejected drafts."""
        pool, writes = self.pool, self._writes
        while writes and writes[0][0] <= end:
            at, block = writes.popleft()
            if tokens is not None and at <= length and not at % pool.block_tokens:
                self._publish(at, block, tokens)
            if at == length:
                block, self.block = self.block, block
            if block != ZERO_STATE:
                pool.release((block,))

    def _publish(self, length: int, block: int, tokens: SequenceTokens) -> None:
        if length in self.snapshots:
            self.pool.publish(block, tokens.key(length))
        elif self.pool.available >= _ROOM_FOR_OUTPUT_SNAPSHOTS and self.pool.find(tokens.key(length)) is None:
            # Only the newest is kept: it serves the conversation's next turn, or a return from preemption.
            if self._output_snapshot:
                self.pool.forget(self._output_snapshot)
            self._output_snapshot = tokens.key(length)
            self.pool.publish(block, self._output_snapshot)

    def release(self) -> None:
        self.pool.release(block for _, block in self._writes)
        if self.block != ZERO_STATE:
            self.pool.release([self.block])

"""One sequence's blocks in the recurrent cache group, with ReplaySSM.

A prompt writes states as usual. A decode step writes none for its rows, but records their inputs in the
sequence's ring, by position. The next step replays the records that follow the committed state, so a rejected
draft costs nothing to roll back. To make room in the ring, a step also folds the records of committed tokens
into a new state. One fold is in flight at a time, so a sequence holds two blocks at most.
"""

from collections import deque

from atomlike.engine.kv_cache.block_pool import BlockPool
from atomlike.engine.kv_cache.block_table import CacheUpdates
from atomlike.engine.kv_cache.state_blocks import StateBlocks
from atomlike.engine.kv_cache.tokens import SequenceTokens
from atomlike.protocol.plan import StateReplay


class ReplayedStates(StateBlocks):
    __slots__ = ("_replays", "_state_len")

    def __init__(self, pool: BlockPool, block: int | None) -> None:
        super().__init__(pool, block)
        self._state_len = 0  # how many tokens the committed state covers, once decoding has begun
        self._replays: deque[StateReplay] = deque()  # of the decode steps in flight

    def max_end(self, start: int) -> int:
        """The furthest that a decode step from `start` may go.

        Records that the committed state lacks are not overwritten, so that any step can be redone. The ring's
        last place is kept for a step with nothing ahead of it, which will fold, so it never stays full.
        """
        end = (self._state_len or start) + self.pool.group.num_records - 1
        return end if self._replays else max(end, start + 1)

    def replay(self, start: int, num_computed_tokens: int, updates: CacheUpdates) -> None:
        """Plan a decode step from `start`. The pool must have a free block."""
        self._state_len = self._state_len or start
        if folding := self._fold_in_flight():
            block, replay = folding.fold_block, StateReplay(folding.fold_len)
        elif num_computed_tokens > self._state_len:
            # A state at a block boundary can also serve the prefix cache.
            boundary = num_computed_tokens - num_computed_tokens % self.pool.block_tokens
            length = boundary if boundary > self._state_len else num_computed_tokens
            block, replay = self.block, StateReplay(self._state_len, length, self.pool.allocate())
        else:
            block, replay = self._writes[-1][1] if self._writes else self.block, StateReplay(self._state_len)
        updates.state_replays[len(updates.state_reads)] = replay
        updates.state_reads.append(block)
        self._replays.append(replay)

    def commit(self, num_computed_tokens: int, end: int, tokens: SequenceTokens | None) -> int:
        # While a prompt's chunks are in flight, the step that has come back is one of those.
        if self._replays and not self._writes:
            replay = self._replays.popleft()
            if replay.fold_block >= 0:
                self._writes.append((replay.fold_len, replay.fold_block))
                super().commit(replay.fold_len, replay.fold_len, tokens)
                self._state_len = replay.fold_len
        return super().commit(num_computed_tokens, end, tokens)

    def blocks_in_flight(self) -> list[int]:
        folding = self._fold_in_flight()
        return [*super().blocks_in_flight(), *([folding.fold_block] if folding else [])]

    def _fold_in_flight(self) -> StateReplay | None:
        return next((replay for replay in self._replays if replay.fold_block >= 0), None)

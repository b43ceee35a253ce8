"""Plans become batches here. The tensors never move, so recorded programs and graphs can point at them."""

from collections.abc import Callable, Sequence
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from atomlike.ops.batch import PREVIOUS_ROW, AttentionMetadata, ForwardBatch, RecurrentMetadata
from atomlike.ops.calls import ProcessGroup
from atomlike.protocol.cache_spec import ZERO_STATE, CacheGroup
from atomlike.protocol.plan import Plan

# Puts a host array on the device, without waiting for the device.
Send = Callable[[NDArray], Tensor]

_TOKENS, _POSITIONS, _LANES, _STARTS, _LENGTHS, _READS, _WRITES, _SLOTS = range(8)  # then slots per group


class InputBatch:
    """Host arrays, which on a CPU are the tensors too. With `send`, the tensors are copies on `device`."""

    def __init__(
        self,
        groups: Sequence[CacheGroup],
        *,
        lanes: int,
        max_rows: int,
        max_model_len: int,
        context: ProcessGroup | None,
        device: torch.device,
        send: Send | None,
    ) -> None:
        self._groups, self._send = groups, send
        self._context = (context.rank, context.size) if context else (0, 1)
        self._tabled = [index for index, group in enumerate(groups) if group.kind.name != "recurrent"]
        self._recurrent = len(self._tabled) < len(groups)
        self._plain = not (send or self._recurrent or self._context[1] > 1)
        self._block_tokens = groups[0].block_tokens
        self._counting = np.arange(max_rows + 1, dtype=np.int32)
        self._frame = np.zeros((_SLOTS + len(groups), max_rows + 16 - max_rows % 16), np.int32)
        self._padding = np.zeros((len(self._frame), 1), np.int32)
        self._padding[_LANES], self._padding[_READS], self._padding[_WRITES:] = lanes, ZERO_STATE, -1
        self._tables = np.zeros((len(groups), lanes + 1, -(-max_model_len // self._block_tokens)), np.int32)
        self._device_frame, self._device_tables = (
            torch.from_numpy(array).to(device, copy=True) if send else torch.from_numpy(array)
            for array in (self._frame, self._tables)
        )
        self.tokens = self._device_frame[_TOKENS]

    def write_tables(self, plan: Plan) -> None:
        for write in plan.block_table_updates:
            self._tables[write.group, write.req_pool_idx, write.first : write.first + len(write.blocks)] = (
                write.blocks
            )
        if self._send and plan.block_table_updates:
            _, lanes, width = self._tables.shape
            places = np.concatenate(
                [
                    np.arange(len(w.blocks)) + (w.group * lanes + w.req_pool_idx) * width + w.first
                    for w in plan.block_table_updates
                ]
            )
            self._device_tables.view(-1)[self._send(places)] = self._send(self._tables.ravel()[places])

    def fill(self, plan: Plan, padded_rows: int = 0) -> None:
        """Write the plan's rows, then rows that touch no cache up to `padded_rows`."""
        rows, sequences = plan.num_tokens, len(plan.req_pool_indices)
        if rows == 1 and padded_rows <= 1 and self._plain:
            self._fill_one(plan)
            return
        frame = self._frame[:, :rows]
        starts = self._frame[_STARTS]
        if padded_rows > rows:
            self._frame[:, rows:padded_rows] = self._padding
        frame[_TOKENS] = np.frombuffer(plan.token_ids, np.int32)
        if rows == sequences:
            starts[: rows + 1] = self._counting[: rows + 1]
            frame[_LANES], frame[_POSITIONS] = plan.req_pool_indices, plan.start_positions
        else:
            starts[0], starts[1 : sequences + 1] = 0, np.cumsum(plan.query_lens)
            frame[_LANES] = np.repeat(plan.req_pool_indices, plan.query_lens)
            frame[_POSITIONS] = self._counting[:rows] + np.repeat(
                plan.start_positions - starts[:sequences], plan.query_lens
            )
        if padded_rows > sequences:  # each padding row is a sequence, and the remaining ones are empty
            later = rows + self._counting[: padded_rows + 1 - sequences]
            starts[sequences : padded_rows + 1] = np.minimum(later, padded_rows)
        self._fill_pages(frame)
        if self._recurrent:
            frame[_READS], frame[_WRITES] = PREVIOUS_ROW, -1
            frame[_READS, starts[:sequences]] = plan.state_reads
            for row, block in plan.state_writes:
                frame[_WRITES, row] = block
        if self._send:
            width = max(rows, padded_rows) + 1
            self._device_frame[:, :width] = self._send(self._frame[:, :width].copy())

    def _fill_one(self, plan: Plan) -> None:
        """`fill` without NumPy, whose code a CPU step has pushed out of the cache."""
        frame, tables = self._frame.data, self._tables.data
        [lane], [position] = plan.req_pool_indices, plan.start_positions
        index, offset = divmod(position, self._block_tokens)
        frame[_TOKENS, 0] = memoryview(plan.token_ids).cast("i")[0]
        frame[_LANES, 0], frame[_POSITIONS, 0], frame[_LENGTHS, 0] = lane, position, position + 1
        frame[_STARTS, 0], frame[_STARTS, 1] = 0, 1
        for group in self._tabled:
            frame[_SLOTS + group, 0] = tables[group, lane, index] * self._block_tokens + offset

    def _fill_pages(self, frame: NDArray) -> None:
        rank, ranks = self._context
        size = self._block_tokens // ranks
        index, offset = np.divmod(frame[_POSITIONS], self._block_tokens)
        for group in self._tabled:
            frame[_SLOTS + group] = self._tables[group, frame[_LANES], index] * size + offset
        if ranks == 1:
            frame[_LENGTHS] = frame[_POSITIONS] + 1
            return
        offset -= rank * size  # this rank holds offsets 0 to size of each block
        frame[_LENGTHS] = index * size + np.clip(offset + 1, 0, size)
        frame[_SLOTS:] = np.where((offset >= 0) & (offset < size), frame[_SLOTS:] - rank * size, -1)

    def batch(self, plan: Plan, picks: Tensor | None) -> ForwardBatch:
        """The rows of the plan last filled."""
        rows = plan.num_tokens
        longest = int(self._frame[_LENGTHS, :rows].max())
        return self._batch(rows, len(plan.req_pool_indices), max(plan.query_lens), longest, picks)

    def padded_batch(self, rows: int, rows_per_sequence: int) -> ForwardBatch:
        """Valid for any plan filled with this padding."""
        longest = self._tables.shape[2] * self._block_tokens // self._context[1]
        return self._batch(rows, rows, min(rows, rows_per_sequence), longest, None)

    def _batch(
        self, rows: int, sequences: int, max_rows: int, max_length: int, picks: Tensor | None
    ) -> ForwardBatch:
        frame, starts = self._device_frame[:, :rows], self._device_frame[_STARTS, : sequences + 1]
        lanes, lengths = frame[_LANES], frame[_LENGTHS]
        pages = {
            self._groups[group].kind: AttentionMetadata(
                self._device_tables[group],
                lanes,
                lengths,
                frame[_SLOTS + group],
                starts,
                max_rows,
                max_length,
            )
            for group in self._tabled
        }
        states = (
            RecurrentMetadata(frame[_READS], frame[_WRITES], starts, max_rows) if self._recurrent else None
        )
        return ForwardBatch(frame[_TOKENS], frame[_POSITIONS], pages, states, picks)


class Picks:
    """The rows of a plan whose hidden states are needed: to sample from, or to score the prompt."""

    def __init__(self, plan: Plan) -> None:
        ends = list(accumulate(plan.query_lens))
        self.sampled = [
            row for end, count in zip(ends, plan.num_samples, strict=True) for row in range(end - count, end)
        ]
        self.scored: dict[int, range] = {}  # by sequence
        for sequence, extra in plan.extras.items():
            if extra.prompt_logprob_ids:
                first = ends[sequence] - plan.query_lens[sequence]
                self.scored[sequence] = range(first, first + len(extra.prompt_logprob_ids) // 4)
        self._total = ends[-1]
        self._rows = sorted(set(self.sampled).union(*self.scored.values())) or [0]  # no op takes zero rows

    def tensor(self, send: Send) -> Tensor | None:
        return None if len(self._rows) == self._total else send(np.array(self._rows, np.int32))

    def among(self, rows: Sequence[int]) -> NDArray:
        """Where these rows are among the picked ones."""
        return np.searchsorted(self._rows, rows)

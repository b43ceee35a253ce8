"""Turns a plan into the model's input tensors.

The tensors never move, so that recorded programs and captured graphs can point at them. In the shapes below,
T is the number of tokens in a step and B the number of sequences.
"""

import copy
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from atomlike.ops.batch import (
    DECODING,
    PREVIOUS_ROW,
    AttentionMetadata,
    ForwardBatch,
    RecurrentMetadata,
    ReplayMetadata,
)
from atomlike.ops.calls import ProcessGroup
from atomlike.protocol.cache_spec import ZERO_STATE, CacheGroup
from atomlike.protocol.plan import Plan
from atomlike.protocol.token_ids import count_ids, unpack_ids

# Puts a host array on the device, without waiting for the device.
ToDevice = Callable[[NDArray], Tensor]

# A step's inputs are the fields of one int32 buffer, so that a single copy takes them all to the device.
_INPUT_IDS = 0  # [T]
_POSITIONS = 1  # [T]
_REQ_POOL_INDICES = 2  # [T]: that of the token's sequence
_QUERY_START_LOC = 3  # [B + 1]: each sequence's first row, and then T
_STATE_READS = 4  # [T]: the recurrent block that the token starts from, ZERO_STATE or PREVIOUS_ROW
_STATE_WRITES = 5  # [T]: the recurrent block that gets the state after the token, or -1
_REPLAY = slice(6, 9)  # [T] each: the three numbers of the sequence's `StateReplay`, or -1
_SLOT_MAPPING = 9  # [T] for each cache group, at this index plus the group's: the token's slot, or -1
# The last fields are the `seq_lens` of each `_BlockShape`.

_EMPTY_PLAN = Plan(req_pool_indices=[], start_positions=[], query_lens=[], num_samples=[], token_ids=b"")


@dataclass(frozen=True)
class _BlockShape:
    """The attention groups whose blocks are cut alike, so that they share their `seq_lens`."""

    block_tokens: int
    tokens_per_entry: int
    groups: list[int]
    seq_lens: int  # the field, [T]: how many of this rank's cache entries the token attends to


def _block_shapes(groups: Sequence[CacheGroup]) -> list[_BlockShape]:
    members: dict[tuple[int, int], list[int]] = {}
    for index, group in enumerate(groups):
        if group.kind.name != "recurrent":
            members.setdefault((group.block_tokens, group.kind.tokens_per_entry), []).append(index)
    first = _SLOT_MAPPING + len(groups)
    return [_BlockShape(*key, members[key], field) for field, key in enumerate(members, first)]


class InputBatch:
    """Fills host arrays. On a CPU the input tensors are views of them, and on a GPU they are copies."""

    def __init__(
        self,
        groups: Sequence[CacheGroup],
        *,
        max_num_seqs: int,
        max_num_tokens: int,
        max_model_len: int,
        dcp_group: ProcessGroup | None,
        device: torch.device,
        to_device: ToDevice | None,
    ) -> None:
        self.max_num_seqs, self._groups, self._to_device = max_num_seqs, groups, to_device
        self._dcp_rank, self._dcp_size = (dcp_group.rank, dcp_group.size) if dcp_group else (0, 1)
        self._shapes = _block_shapes(groups)
        self._has_recurrent = any(group.kind.name == "recurrent" for group in groups)
        self._replays = any(group.num_records for group in groups)
        self._non_causal_rows = 1  # runs of this many rows all attend to each other
        self._can_fill_one = not (self._to_device or self._has_recurrent or self._dcp_size > 1)
        # [fields, 1]: a padding token. It uses a spare row of the block tables, and writes to no cache.
        self._padding = np.zeros((_SLOT_MAPPING + len(groups) + len(self._shapes), 1), np.int32)
        self._padding[_REQ_POOL_INDICES], self._padding[_STATE_READS] = max_num_seqs, ZERO_STATE
        self._padding[_STATE_WRITES : _SLOT_MAPPING + len(groups)] = -1
        # A group's block table is [max_num_seqs + 1, blocks in the longest sequence]. All lie in one array.
        self._widths = [group.blocks_for(max_model_len) for group in groups]
        self._table_starts = list(accumulate((w * (max_num_seqs + 1) for w in self._widths), initial=0))
        self._all_tables = np.zeros(self._table_starts[-1], np.int32)
        self._all_device_tables = self._mirror(self._all_tables, device)
        bounds, shape = list(pairwise(self._table_starts)), (max_num_seqs + 1, -1)
        self._block_tables = [self._all_tables[start:end].reshape(shape) for start, end in bounds]
        self._device_block_tables = [self._all_device_tables[start:end].view(shape) for start, end in bounds]
        self._allocate(max_num_tokens)

    def _allocate(self, max_num_tokens: int) -> None:
        self._arange = np.arange(max_num_tokens + 1, dtype=np.int32)
        # [fields, width]. The width is a multiple of 16, and has space for query_start_loc's extra entry.
        self._buffer = np.zeros((len(self._padding), max_num_tokens + 16 - max_num_tokens % 16), np.int32)
        self._device_buffer = self._mirror(self._buffer, self._all_device_tables.device)
        self.input_ids, self.state_reads = self._device_buffer[_INPUT_IDS], self._device_buffer[_STATE_READS]
        self.rewound: Tensor | None = None  # [B]: what `rewind` has been given since the last `fill`

    def _mirror(self, array: NDArray, device: torch.device) -> Tensor:
        return torch.from_numpy(array).to(device, copy=True) if self._to_device else torch.from_numpy(array)

    def for_drafts(self, max_num_tokens: int, rows_per_sequence: int) -> Self:
        """Inputs for a drafter's passes, over these block tables. A sequence's rows all see each other."""
        inputs = copy.copy(self)
        inputs._has_recurrent, inputs._non_causal_rows = False, rows_per_sequence
        inputs._allocate(max_num_tokens)
        return inputs

    def write_tables(self, plan: Plan) -> None:
        """Apply the plan's block table updates. Only the entries that change are copied to the device."""
        tables, updates = self._block_tables, plan.block_table_updates
        for update in updates:
            end = update.first + len(update.blocks)
            tables[update.group][update.req_pool_idx, update.first : end] = update.blocks
        if self._to_device and updates:
            starts, widths = self._table_starts, self._widths
            changed = np.concatenate(
                [
                    np.arange(len(u.blocks)) + (starts[u.group] + u.req_pool_idx * widths[u.group] + u.first)
                    for u in updates
                ]
            )
            self._all_device_tables[self._to_device(changed)] = self._to_device(self._all_tables[changed])

    def fill(self, plan: Plan, num_padded_tokens: int = 0, *, mixed: bool = False) -> None:
        """Write the plan's tokens, followed by padding up to `num_padded_tokens`.

        The padding is that of `padded_batch` or, with `mixed`, that of `mixed_batch`.
        """
        num_tokens, num_seqs, self.rewound = plan.num_tokens, len(plan.req_pool_indices), None
        if num_tokens == 1 and num_padded_tokens <= 1 and self._can_fill_one:
            self._fill_one(plan)
            return
        fields = self._buffer[:, :num_tokens]  # [fields, T]
        query_start_loc = self._buffer[_QUERY_START_LOC]
        if num_padded_tokens > num_tokens:
            self._buffer[:, num_tokens:num_padded_tokens] = self._padding
        fields[_INPUT_IDS] = unpack_ids(plan.token_ids)
        if num_tokens == num_seqs:
            query_start_loc[: num_tokens + 1] = self._arange[: num_tokens + 1]
            fields[_REQ_POOL_INDICES], fields[_POSITIONS] = plan.req_pool_indices, plan.start_positions
        else:
            query_start_loc[0], query_start_loc[1 : num_seqs + 1] = 0, np.cumsum(plan.query_lens)
            fields[_REQ_POOL_INDICES] = np.repeat(plan.req_pool_indices, plan.query_lens)
            fields[_POSITIONS] = self._arange[:num_tokens] + np.repeat(
                plan.start_positions - query_start_loc[:num_seqs], plan.query_lens
            )
        if mixed:  # The padding is one more sequence, and any further sequences are empty.
            query_start_loc[num_seqs + 1 : num_padded_tokens + 1] = num_padded_tokens
            self._buffer[_STATE_READS, num_tokens + 1 : num_padded_tokens] = PREVIOUS_ROW
        elif num_padded_tokens > num_seqs:
            # A padded batch has as many sequences as tokens. Each padding token is one; the rest are empty.
            starts = num_tokens + self._arange[: num_padded_tokens + 1 - num_seqs]
            query_start_loc[num_seqs : num_padded_tokens + 1] = np.minimum(starts, num_padded_tokens)
        self._fill_attention(fields, self._block_tables)
        if self._has_recurrent:
            fields[_STATE_READS], fields[_STATE_WRITES], fields[_REPLAY] = PREVIOUS_ROW, -1, -1
            fields[_STATE_READS, query_start_loc[:num_seqs]] = plan.state_reads
            for row, block in plan.state_writes:
                fields[_STATE_WRITES, row] = block
            for sequence, replay in plan.state_replays.items():
                rows = slice(query_start_loc[sequence], query_start_loc[sequence + 1])
                fields[_REPLAY, rows] = [[replay.state_len], [replay.fold_len], [replay.fold_block]]
        if self._to_device:
            width = max(num_tokens, num_padded_tokens) + 1
            self._device_buffer[:, :width] = self._to_device(self._buffer[:, :width].copy())

    def fill_padding(self, num_tokens: int, *, mixed: bool = False) -> None:
        """Write a step that has only padding, and so changes no cache."""
        self.fill(_EMPTY_PLAN, num_tokens, mixed=mixed)

    def rewind(self, plan: Plan, counts: Tensor) -> None:
        """Moves each sequence of the filled `plan` back by `counts`, [B], which only the device may know."""
        self.rewound, num_tokens = counts, plan.num_tokens
        if self._to_device is None:
            fields = self._buffer[:, :num_tokens]
            fields[_POSITIONS] -= np.repeat(counts.numpy(), plan.query_lens)
            self._fill_attention(fields, self._block_tables)
        else:
            on_device, sequences = self._device_buffer[:, :num_tokens], np.arange(len(counts))
            on_device[_POSITIONS] -= counts[self._to_device(np.repeat(sequences, plan.query_lens))]
            self._fill_attention(on_device, self._device_block_tables)

    def _fill_one(self, plan: Plan) -> None:
        """`fill` for one token. It avoids NumPy, whose code the last step pushed out of the CPU's caches."""
        fields = self._buffer.data
        [req_pool_idx], [position] = plan.req_pool_indices, plan.start_positions
        fields[_INPUT_IDS, 0] = memoryview(plan.token_ids).cast("i")[0]
        fields[_REQ_POOL_INDICES, 0], fields[_POSITIONS, 0] = req_pool_idx, position
        fields[_QUERY_START_LOC, 0], fields[_QUERY_START_LOC, 1] = 0, 1
        for shape in self._shapes:
            ratio, index = shape.tokens_per_entry, position // shape.block_tokens
            fields[shape.seq_lens, 0] = (position + 1) // ratio
            for group in shape.groups:
                block = self._block_tables[group].data[req_pool_idx, index]
                slot = (block * shape.block_tokens + position % shape.block_tokens) // ratio
                fields[_SLOT_MAPPING + group, 0] = -1 if (position + 1) % ratio else slot

    def _fill_attention(self, fields: Any, tables: Sequence[Any]) -> None:
        """Compute the slot mappings and `seq_lens` from the positions, on the host or on the device."""
        positions = fields[_POSITIONS]
        for shape in self._shapes:
            ratio = shape.tokens_per_entry
            block_size = shape.block_tokens // ratio // self._dcp_size  # in entries, on this rank
            index, offset = positions // shape.block_tokens, positions % shape.block_tokens  # [T] each
            seq_lens, stores = positions + 1, None
            if ratio > 1:  # only the last token of an entry stores it, and sees it
                seq_lens, offset, stores = seq_lens // ratio, offset // ratio, seq_lens % ratio == 0
            if self._dcp_size > 1:
                # Under decode context parallelism, this rank holds `block_size` of a block's entries. It
                # attends only to those, and stores an entry only if it falls among them.
                offset = offset - self._dcp_rank * block_size
                seq_lens = index * block_size + (offset + (1 if stores is None else stores)).clip(
                    0, block_size
                )
                held_here = (offset >= 0) & (offset < block_size)
                stores = held_here if stores is None else stores & held_here
            for group in shape.groups:
                slots = tables[group][fields[_REQ_POOL_INDICES], index] * block_size + offset
                fields[_SLOT_MAPPING + group] = slots if stores is None else (slots + 1) * stores - 1
            fields[shape.seq_lens] = seq_lens
            if self._non_causal_rows > 1:
                by_sequence = fields[shape.seq_lens].reshape(-1, self._non_causal_rows)
                by_sequence[:, :-1] = by_sequence[:, -1:]

    def batch(self, plan: Plan, logits_indices: Tensor | None) -> ForwardBatch:
        """The inputs of `plan`, which must be the one that was filled in last."""
        num_tokens, num_seqs = plan.num_tokens, len(plan.req_pool_indices)
        max_seq_lens = [
            max(int(self._buffer[shape.seq_lens, :num_tokens].max()), 1) for shape in self._shapes
        ]
        sequences = zip(plan.start_positions, plan.query_lens, plan.num_samples, strict=True)
        prefix_lens = tuple(start if rows > samples else DECODING for start, rows, samples in sequences)
        bounds = max(plan.query_lens), max_seq_lens
        return self._batch(num_tokens, num_seqs, *bounds, logits_indices, tuple(plan.query_lens), prefix_lens)

    def padded_batch(self, num_tokens: int, max_query_len: int) -> ForwardBatch:
        """Inputs that are valid for any plan that is filled in with padding up to `num_tokens`."""
        return self._batch(num_tokens, num_tokens, min(num_tokens, max_query_len), self._max_seq_lens, None)

    def mixed_batch(self, num_tokens: int) -> ForwardBatch:
        """`padded_batch` for a plan whose sequences may have any number of rows."""
        num_seqs = min(num_tokens, self.max_num_seqs + 1)
        return self._batch(num_tokens, num_seqs, num_tokens, self._max_seq_lens, None)

    @property
    def _max_seq_lens(self) -> list[int]:
        """For each block shape, the entries that a full block table has on this rank."""
        return [
            self._widths[shape.groups[0]] * shape.block_tokens // shape.tokens_per_entry // self._dcp_size
            for shape in self._shapes
        ]

    def _batch(
        self,
        num_tokens: int,
        num_seqs: int,
        max_query_len: int,
        max_seq_lens: Sequence[int],
        logits_indices: Tensor | None,
        query_lens: tuple[int, ...] = (),
        prefix_lens: tuple[int, ...] = (),
    ) -> ForwardBatch:
        fields = self._device_buffer[:, :num_tokens]
        query_start_loc = self._device_buffer[_QUERY_START_LOC, : num_seqs + 1]
        req_pool_indices = fields[_REQ_POOL_INDICES]
        attention = {
            self._groups[group].kind: AttentionMetadata(
                self._device_block_tables[group],
                req_pool_indices,
                fields[shape.seq_lens],
                fields[_SLOT_MAPPING + group],
                query_start_loc,
                max_query_len,
                max_seq_len,
                causal=self._non_causal_rows == 1,
                query_lens=query_lens,
                prefix_lens=prefix_lens,
            )
            for shape, max_seq_len in zip(self._shapes, max_seq_lens, strict=True)
            for group in shape.groups
        }
        recurrent = None
        if self._has_recurrent:
            replay = (
                ReplayMetadata(req_pool_indices, fields[_POSITIONS], *fields[_REPLAY])
                if self._replays
                else None
            )
            recurrent = RecurrentMetadata(
                fields[_STATE_READS], fields[_STATE_WRITES], query_start_loc, max_query_len, replay
            )
        return ForwardBatch(fields[_INPUT_IDS], fields[_POSITIONS], attention, recurrent, logits_indices)


class LogitsIndices:
    """The rows of a step whose final hidden states are needed: to sample, for prompt logprobs or to pool."""

    def __init__(self, plan: Plan) -> None:
        ends = list(accumulate(plan.query_lens))
        self.sampled = [
            row for end, count in zip(ends, plan.num_samples, strict=True) for row in range(end - count, end)
        ]
        self.prompt_logprob_rows: dict[int, range] = {}  # by sequence index
        self.pooled_rows: dict[int, range] = {}  # by sequence index
        for sequence, extras in plan.extras.items():
            if extras.num_pooled_rows:
                self.pooled_rows[sequence] = range(ends[sequence] - extras.num_pooled_rows, ends[sequence])
            if extras.prompt_logprob_ids:
                first = ends[sequence] - plan.query_lens[sequence]
                self.prompt_logprob_rows[sequence] = range(
                    first, first + count_ids(extras.prompt_logprob_ids)
                )
        self._num_tokens = ends[-1]
        # No op takes zero rows, so a step that needs no logits computes the first row's hidden state anyway.
        runs = *self.prompt_logprob_rows.values(), *self.pooled_rows.values()
        self._rows = sorted(set(self.sampled).union(*runs)) or [0]

    def tensor(self, to_device: ToDevice) -> Tensor | None:
        """The rows in ascending order, as int32. None stands for all rows."""
        return None if len(self._rows) == self._num_tokens else to_device(np.array(self._rows, np.int32))

    def locate(self, rows: Sequence[int]) -> NDArray:
        """Where these rows of the step are among the hidden states that the forward pass returns."""
        return np.searchsorted(self._rows, rows)

    def select(self, hidden: Tensor, rows: range) -> Tensor:
        """A run of the step's rows, as a view of the hidden states that the forward pass returns."""
        offset = bisect_left(self._rows, rows.start)
        return hidden[offset : offset + len(rows)]

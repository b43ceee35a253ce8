"""Works out which bytes of a prefill rank's pool go where in a decode rank's, from the two layouts alone.

`map_ranks` matches layers and heads, once for a pair of ranks. `plan_copies` adds one prompt's tokens. A part
is one layer's array in a block (a `CachePart`), and a row of a part is one entry's heads or, in a recurrent
part, a slice of the state. An entry is one token, unless the cache is compressed.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from atomlike.kv_transfer.copy_list import BATCH_PIECES, DIRECT_BATCH_BYTES, CopyList, Ints
from atomlike.protocol.cache_spec import ITEM_BYTES, CachePart, PoolLayout
from atomlike.protocol.kv_connector import BlockSpan


class PlanError(ValueError):
    """The two sides cannot be matched. The message names what differs."""


@dataclass(frozen=True)
class RankMapping:
    """What one rank sends another in one cache group. Each array has an entry per part that they share."""

    source: PoolLayout
    target: PoolLayout
    source_offsets: Ints  # bytes from the start of a block to the first shared head in row 0
    target_offsets: Ints
    source_strides: Ints  # bytes from one row to the next
    target_strides: Ints
    row_bytes: Ints  # bytes of the shared heads in one row
    rows: Ints  # rows in a target block

    @property
    def is_dense(self) -> NDArray[np.bool_]:
        """Whether both ranks have only the shared heads, so that a run of rows is one piece."""
        return (self.row_bytes == self.source_strides) & (self.row_bytes == self.target_strides)


def map_ranks(
    sources: Sequence[PoolLayout], sender: int, target: PoolLayout, receiver: int
) -> RankMapping | None:
    """What prefill rank `sender` must send to decode rank `receiver`, or None if there is nothing.

    `sources` has every prefill rank's layout of the cache group. If several ranks hold the same heads and
    tokens, the receiver's number chooses among them, which spreads the load.
    """
    holders: dict[tuple[int, str], list[tuple[int, CachePart, int]]] = defaultdict(list)
    for rank, layout in enumerate(sources):
        if layout.context_rank == sources[sender].context_rank:
            for part, offset in zip(layout.parts, layout.offsets, strict=True):
                holders[part.layer, part.name].append((rank, part, offset))
    shared = []
    for wanted, target_offset in zip(target.parts, target.offsets, strict=True):
        head_bytes = wanted.width * ITEM_BYTES[wanted.dtype]
        head, end = wanted.first_head, wanted.first_head + wanted.heads
        if wanted.for_drafter and all(_mismatch(h[1], wanted) for h in holders[wanted.layer, wanted.name]):
            continue  # Prefill has another drafter, or none. That only makes decode's drafts poor.
        while head < end:
            replicas = [
                h for h in holders[wanted.layer, wanted.name] if 0 <= head - h[1].first_head < h[1].heads
            ]
            if not replicas:
                raise PlanError(f"prefill has no head {head} of layer {wanted.layer}'s {wanted.name} cache")
            rank, held, source_offset = replicas[receiver % len(replicas)]
            if mismatch := _mismatch(held, wanted):
                raise PlanError(mismatch)
            heads = min(end, held.first_head + held.heads) - head
            if rank == sender:
                source_offset += (head - held.first_head) * head_bytes
                into = target_offset + (head - wanted.first_head) * head_bytes
                sizes = (count * head_bytes for count in (held.heads, wanted.heads, heads))
                shared.append((source_offset, into, *sizes, wanted.rows))
            head += heads
    return RankMapping(sources[sender], target, *np.array(shared, np.int64).T) if shared else None


def _mismatch(held: CachePart, wanted: CachePart) -> str | None:
    for field in ("kind", "dtype", "total_heads", "width", *(["rows"] if _is_recurrent(wanted) else [])):
        if getattr(held, field) != getattr(wanted, field):
            return (
                f"the {field} of layer {wanted.layer}'s {wanted.name} cache is {getattr(held, field)} "
                f"on prefill and {getattr(wanted, field)} on decode"
            )
    return None


def _is_recurrent(holder: CachePart | PoolLayout) -> bool:
    return holder.kind.name == "recurrent"


def plan_copies(mapping: RankMapping, held: BlockSpan, wanted: BlockSpan, length: int) -> Iterator[CopyList]:
    """Yield the batches that fill `wanted` from `held` for a prompt of `length` tokens.

    A batch has at most `DIRECT_BATCH_BYTES`, and its pieces are sorted by target offset.
    """
    if not wanted.blocks:
        return
    if _is_recurrent(mapping.target):
        sources, targets = _block_offsets(mapping.source, held, 1), _block_offsets(mapping.target, wanted, 1)
        pieces = _pieces(mapping, sources[:, None], targets[:, None], mapping.rows[None, :])
        yield from pieces.batches(DIRECT_BATCH_BYTES)
        return
    if not held.start <= wanted.start <= length:
        raise PlanError(f"decode wants tokens from {wanted.start}; prefill holds {held.start} to {length}")
    # From here on, everything counts entries. One that the prompt leaves unfinished does not exist yet.
    ratio = mapping.target.kind.tokens_per_entry
    held, wanted = (BlockSpan(span.start // ratio, span.blocks) for span in (held, wanted))
    length //= ratio
    starts, counts = _entry_runs(mapping, wanted.start, length)
    source_blocks, source_rows = _locate(mapping.source, held, length, starts)
    target_blocks, target_rows = _locate(mapping.target, wanted, length, starts)
    # Plan only a batch at a time, so that the arrays stay small however long the prompt is.
    run_rows = int(counts.max(initial=1))
    run_bytes, run_pieces = run_rows * mapping.row_bytes.sum(), np.where(mapping.is_dense, 1, run_rows).sum()
    step = max(1, int(min(DIRECT_BATCH_BYTES // run_bytes, BATCH_PIECES // run_pieces)))
    for first in range(0, len(starts), step):
        runs = np.s_[first : first + step, None]
        sources = source_blocks[runs] + source_rows[runs] * mapping.source_strides
        targets = target_blocks[runs] + target_rows[runs] * mapping.target_strides
        yield from _pieces(mapping, sources, targets, counts[runs]).batches(DIRECT_BATCH_BYTES)


def _entry_runs(mapping: RankMapping, start: int, end: int) -> tuple[Ints, Ints]:
    """The start and the size of each run of entries that both ranks hold within a single block."""
    sides = [(layout, layout.parts[0].rows) for layout in (mapping.source, mapping.target)]
    edges = [np.arange(start - start % rows + rows, end, rows) for _, rows in sides]
    bounds = np.unique(np.concatenate([*edges, np.array([start, end])]))
    starts, counts = bounds[:-1], np.diff(bounds)
    owned = np.ones(len(starts), bool)
    for layout, rows in sides:
        owned &= starts // rows % layout.context_size == layout.context_rank
    return starts[owned], counts[owned]


def _locate(layout: PoolLayout, span: BlockSpan, length: int, entries: Ints) -> tuple[Ints, Ints]:
    """For each entry, its block's offset in the pool and its row in the block."""
    rows = layout.parts[0].rows
    per_block = rows * layout.context_size
    first = span.start // per_block
    offsets = _block_offsets(layout, span, -(-length // per_block) - first)
    return offsets[entries // per_block - first], entries % rows


def _block_offsets(layout: PoolLayout, span: BlockSpan, needed: int) -> Ints:
    if len(span.blocks) < needed:
        raise PlanError(f"the prompt needs {needed} {layout.kind} blocks, not {len(span.blocks)}")
    blocks = span.blocks[:needed]
    if blocks and not 0 <= min(blocks) <= max(blocks) < layout.blocks:
        raise PlanError(f"a block is outside the {layout.kind} pool of {layout.blocks}")
    return np.array(blocks, np.int64) * layout.block_bytes


def _pieces(mapping: RankMapping, sources: Ints, targets: Ints, rows: Ints) -> CopyList:
    """The copy of `rows` rows of each part. The arguments broadcast to [runs, parts]."""
    dense = mapping.is_dense
    sources, targets, counts, lengths, source_strides, target_strides = (
        array.ravel()
        for array in np.broadcast_arrays(
            sources + mapping.source_offsets,
            targets + mapping.target_offsets,
            np.where(dense, 1, rows),
            np.where(dense, rows, 1) * mapping.row_bytes,
            mapping.source_strides,
            mapping.target_strides,
        )
    )
    owner = np.repeat(np.arange(len(counts)), counts)
    row = np.arange(len(owner)) - (np.cumsum(counts) - counts)[owner]
    sources = sources[owner] + row * source_strides[owner]
    targets = targets[owner] + row * target_strides[owner]
    order = np.argsort(targets, kind="stable")
    return CopyList(sources[order], targets[order], lengths[owner][order]).merged()

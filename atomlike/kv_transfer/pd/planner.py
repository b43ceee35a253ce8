"""Which bytes of a prefill rank's pool go where in a decode rank's. Pure functions of the two layouts.

`find_route` settles layers and heads, once for a pair of ranks. `plan` adds one prompt's tokens.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from atomlike.kv_transfer.copy_list import BATCH_BYTES, Ints, Pieces
from atomlike.protocol.cache_spec import ITEM_BYTES, CachePart, PoolLayout
from atomlike.protocol.kv_connector import BlockSpan


class PlanError(ValueError):
    """The two sides cannot be matched. The message names what differs."""


@dataclass(frozen=True)
class Route:
    """What one rank sends another in one cache group. Each array has an entry per part that they share."""

    source: PoolLayout
    target: PoolLayout
    source_offsets: Ints  # in a block, of the first shared head in row 0
    target_offsets: Ints
    source_strides: Ints  # from row to row
    target_strides: Ints
    row_bytes: Ints  # of the shared heads
    rows: Ints  # in a target block


def find_route(sources: Sequence[PoolLayout], sender: int, target: PoolLayout, receiver: int) -> Route | None:
    """What prefill rank `sender` owes decode rank `receiver`, given every prefill rank's layout of the group.

    Of the ranks that hold the same heads and tokens, the receiver's number picks one, which spreads the load.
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
        while head < end:
            replicas = [
                h for h in holders[wanted.layer, wanted.name] if 0 <= head - h[1].first_head < h[1].heads
            ]
            if not replicas:
                raise PlanError(f"prefill has no head {head} of layer {wanted.layer}'s {wanted.name} cache")
            rank, held, source_offset = replicas[receiver % len(replicas)]
            _check_alike(held, wanted)
            heads = min(end, held.first_head + held.heads) - head
            if rank == sender:
                source_offset += (head - held.first_head) * head_bytes
                into = target_offset + (head - wanted.first_head) * head_bytes
                sizes = (count * head_bytes for count in (held.heads, wanted.heads, heads))
                shared.append((source_offset, into, *sizes, wanted.rows))
            head += heads
    return Route(sources[sender], target, *np.array(shared, np.int64).T) if shared else None


def _check_alike(held: CachePart, wanted: CachePart) -> None:
    for field in ("kind", "dtype", "total_heads", "width", *(["rows"] if _is_state(wanted) else [])):
        if getattr(held, field) != getattr(wanted, field):
            raise PlanError(
                f"the {field} of layer {wanted.layer}'s {wanted.name} cache is {getattr(held, field)} "
                f"on prefill and {getattr(wanted, field)} on decode"
            )


def _is_state(holder: CachePart | PoolLayout) -> bool:
    return holder.kind.name == "recurrent"


def plan(route: Route, held: BlockSpan, wanted: BlockSpan, length: int) -> Iterator[Pieces]:
    """Batches that fill `wanted` from `held`, for a prompt of `length` tokens, each in target order."""
    if not wanted.blocks:
        return
    if _is_state(route.target):
        sources, targets = _block_offsets(route.source, held, 1), _block_offsets(route.target, wanted, 1)
        yield from _pieces(route, sources[:, None], targets[:, None], route.rows[None, :]).batches()
        return
    if not held.start <= wanted.start <= length:
        raise PlanError(f"decode wants tokens from {wanted.start}; prefill holds {held.start} to {length}")
    starts, counts = _token_runs(route, wanted.start, length)
    source_blocks, source_rows = _locate(route.source, held, length, starts)
    target_blocks, target_rows = _locate(route.target, wanted, length, starts)
    # A few batches' worth of runs at a time, so that no prompt is too long to plan.
    run_bytes = int(counts.max(initial=1)) * int(route.row_bytes.sum())
    step = max(1, 4 * BATCH_BYTES // run_bytes)
    for first in range(0, len(starts), step):
        runs = np.s_[first : first + step, None]
        sources = source_blocks[runs] + source_rows[runs] * route.source_strides
        targets = target_blocks[runs] + target_rows[runs] * route.target_strides
        yield from _pieces(route, sources, targets, counts[runs]).batches()


def _token_runs(route: Route, start: int, end: int) -> tuple[Ints, Ints]:
    """The first position and size of each run of tokens that lies in one block on both ranks."""
    sides = [(layout, layout.parts[0].rows) for layout in (route.source, route.target)]
    edges = [np.arange(start - start % rows + rows, end, rows) for _, rows in sides]
    bounds = np.unique(np.concatenate([*edges, np.array([start, end])]))
    starts, counts = bounds[:-1], np.diff(bounds)
    owned = np.ones(len(starts), bool)
    for layout, rows in sides:
        owned &= starts // rows % layout.context_size == layout.context_rank
    return starts[owned], counts[owned]


def _locate(layout: PoolLayout, span: BlockSpan, length: int, positions: Ints) -> tuple[Ints, Ints]:
    """For each position, its block's offset in the pool and its row in the block."""
    rows = layout.parts[0].rows
    tokens = rows * layout.context_size
    first = span.start // tokens
    offsets = _block_offsets(layout, span, -(-length // tokens) - first)
    return offsets[positions // tokens - first], positions % rows


def _block_offsets(layout: PoolLayout, span: BlockSpan, needed: int) -> Ints:
    if len(span.blocks) < needed:
        raise PlanError(f"the prompt needs {needed} {layout.kind.name} blocks, not {len(span.blocks)}")
    blocks = span.blocks[:needed]
    if blocks and not 0 <= min(blocks) <= max(blocks) < layout.blocks:
        raise PlanError(f"a block is outside the {layout.kind.name} pool of {layout.blocks}")
    return np.array(blocks, np.int64) * layout.block_bytes


def _pieces(route: Route, sources: Ints, targets: Ints, rows: Ints) -> Pieces:
    """The copy of `rows` rows of each part. The arguments broadcast to [runs, parts]."""
    # Where both ranks have exactly the shared heads, a run of rows is one piece; otherwise each row is.
    dense = (route.row_bytes == route.source_strides) & (route.row_bytes == route.target_strides)
    sources, targets, counts, lengths, source_strides, target_strides = (
        array.ravel()
        for array in np.broadcast_arrays(
            sources + route.source_offsets,
            targets + route.target_offsets,
            np.where(dense, 1, rows),
            np.where(dense, rows, 1) * route.row_bytes,
            route.source_strides,
            route.target_strides,
        )
    )
    owner = np.repeat(np.arange(len(counts)), counts)
    row = np.arange(len(owner)) - (np.cumsum(counts) - counts)[owner]
    sources = sources[owner] + row * source_strides[owner]
    targets = targets[owner] + row * target_strides[owner]
    order = np.argsort(targets, kind="stable")
    return Pieces(sources[order], targets[order], lengths[owner][order]).merged()

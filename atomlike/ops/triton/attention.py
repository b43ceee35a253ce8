"""Paged attention for prefill and decode, and the merge of its splits.

A tile holds the query heads that share a KV head, for one row (decode) or for several rows of a sequence, so
that each cache entry is read once for all of them. Where that leaves compute units idle, tiles also split the
cache. A split's range comes from the lengths on the device, so one captured launch serves any length.
"""

from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from atomlike.ops import calls
from atomlike.ops.triton.cards import Card, Tile, holding
from atomlike.ops.triton.launch import Launch, Step, cdiv, kernel, launch, padded, whole_vectors
from atomlike.ops.triton.tiles import INF, dot, floats, here, patch, row_at, store, vector_at

_LOG2_E = tl.constexpr(1.4426950408889634)
_FLOOR = tl.constexpr(-1e30)  # a running maximum starts here, so that it never meets -inf minus -inf
_LONGEST_SPLIT = 32768  # entries: one long sequence must not hold up a full batch
_SCRATCH_BYTES = 256 << 20
_MERGED = 8  # splits that a merge tile reads at once


@triton.jit
def _rows_of(i, starts, sequences, ROWS: tl.constexpr):
    """Tile i's first row and its sequence's end. Sequence s has the tiles from `starts[s] // ROWS + s` on."""
    sequence = -1
    for base in range(0, sequences, 256):
        index = base + tl.arange(0, 256)
        begun = tl.load(starts + index, index < sequences, other=0) // ROWS + index <= i
        sequence += tl.sum((begun & (index < sequences)).to(tl.int32))
    start = tl.load(starts + sequence)
    return start + (i - start // ROWS - sequence) * ROWS, tl.load(starts + sequence + 1)


@triton.jit
def _features(vectors, mask, FIRST: tl.constexpr, COUNT: tl.constexpr, WIDTH: tl.constexpr):
    feature = FIRST + tl.arange(0, COUNT)[None, :]
    return tl.load(vectors + feature, mask if FIRST + COUNT <= WIDTH else mask & (feature < WIDTH), other=0.0)


@kernel
def attend(
    at, q, q_row, q_head, k_cache, k_cache_block, k_entry, k_head, v_cache, v_cache_block, v_entry, v_head,
    table, table_row, lanes, lengths, starts, sequences, scale, sinks, out, lse, parts, parts_lse, splits,
    HEADS: tl.constexpr, GROUP: tl.constexpr, WIDTH: tl.constexpr, V_WIDTH: tl.constexpr,
    BLOCK_SIZE: tl.constexpr, WINDOW: tl.constexpr, SPAN: tl.constexpr,
    ROWS: tl.constexpr, SHARE: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
    MAIN: tl.constexpr, REST: tl.constexpr, V: tl.constexpr,
):  # fmt: skip
    """A tile is ROWS rows by SHARE of a KV head's GROUP query heads. Keys are read as MAIN + REST features,
    both powers of two. Without `v_cache`, the values are the keys' MAIN features."""
    i, j, split = here(at)
    if starts is None:
        first, end = i, i + 1
    else:
        first, end = _rows_of(i, starts, sequences, ROWS)
    if first < end:
        SHARES: tl.constexpr = (GROUP + SHARE - 1) // SHARE
        kv_head, pair = j // SHARES, tl.arange(0, M)[:, None]
        row, member = first + pair // SHARE, j % SHARES * SHARE + pair % SHARE
        head = kv_head * GROUP + member
        live = (pair < ROWS * SHARE) & (row < end) & (member < GROUP)
        queries = row_at(q, row, q_row) + head * q_head
        q_main = _features(queries, live, 0, MAIN, WIDTH)
        if REST:
            q_rest = _features(queries, live, MAIN, REST, WIDTH)

        # Entries outside [oldest, newest) may hold anything, NaN included, and are never loaded.
        length = tl.load(lengths + row, live, other=0)
        newest = tl.load(lengths + tl.minimum(first + ROWS, end) - 1)
        oldest = tl.maximum(tl.load(lengths + first) - WINDOW, 0) if WINDOW else 0
        span = (tl.maximum((newest - oldest + splits - 1) // splits, SPAN) + N - 1) // N * N
        begin = oldest + split * span
        stop = tl.minimum(begin + span, newest)
        blocks = row_at(table, tl.load(lanes + first), table_row)

        best, mass = tl.full((M, 1), _FLOOR, tl.float32), tl.full((M, 1), 0, tl.float32)
        if sinks is not None:
            best = tl.where(split == 0, floats(sinks + head, live) * _LOG2_E, best)
            mass = tl.where(split == 0, 1.0, mass)
        total = tl.full((M, V), 0, tl.float32)
        for start in range(begin, stop, N):
            entry = start + tl.arange(0, N)
            held = (entry < stop)[:, None]
            block = tl.load(blocks + entry // BLOCK_SIZE, entry < stop, other=0)[:, None]
            place = (entry % BLOCK_SIZE)[:, None]
            keys = row_at(k_cache, block, k_cache_block) + (place * k_entry + kv_head * k_head)
            k_main = _features(keys, held, 0, MAIN, WIDTH).to(q_main.dtype)
            scores = dot(q_main, k_main.T)
            if REST:
                scores = dot(q_rest, _features(keys, held, MAIN, REST, WIDTH).T, scores)
            seen = entry[None, :] < length
            if WINDOW:
                seen &= entry[None, :] >= length - WINDOW
            scores = tl.where(seen, scores * (scale * _LOG2_E), -INF)
            higher = tl.maximum(best, tl.max(scores, 1, keep_dims=True))
            kept, shares = tl.exp2(best - higher), tl.exp2(scores - higher)
            if v_cache is None:
                values = k_main
            else:
                vectors = row_at(v_cache, block, v_cache_block) + (place * v_entry + kv_head * v_head)
                values = _features(vectors, held, 0, V, V_WIDTH)
            best, mass = higher, mass * kept + tl.sum(shares, 1, keep_dims=True)
            total = dot(shares.to(q_main.dtype), values, total * kept)

        feature = tl.arange(0, V)[None, :]
        total *= tl.where(mass == 0, 0.0, 1 / mass)
        log_mass = (best + tl.log2(mass)) / _LOG2_E
        if splits == 1:
            store(row_at(out, row * HEADS + head, V_WIDTH) + feature, total, live & (feature < V_WIDTH))
            if lse is not None:
                tl.store(lse + row * HEADS + head, log_mass, live)
        else:
            part = (row * splits + split) * HEADS + head
            tl.store(parts + part * V_WIDTH + feature, total, live & (feature < V_WIDTH) & (mass != 0))
            tl.store(parts_lse + part, log_mass, live)


def _tile(call: calls.Attend, card: Card, pairs: int) -> Tile:
    width = max(call.q.shape[2], call.out.shape[2])
    tiles, planned = (card.latent, 1024) if width > 256 else (card.attention, 128)
    tile = holding(tiles, pairs if pairs > 2 * tiles[0].m or call.metadata.max_query_len == 1 else 1)
    shrink = max(1, padded(width) * max(call.q.itemsize, call.k_cache.itemsize) // (2 * planned))
    return replace(tile, m=max(16, tile.m // shrink), n=max(16, tile.n // shrink))


def _splits(call: calls.Attend, card: Card, tiles: int) -> int:
    longest = (
        min(call.metadata.max_seq_len, call.window + call.metadata.max_query_len)
        if call.window
        else call.metadata.max_seq_len
    )
    wanted = max(2 * card.units // tiles, longest // _LONGEST_SPLIT)
    room = _SCRATCH_BYTES // (4 * call.out.numel())
    return max(1, min(wanted, card.kv_splits, cdiv(longest, card.kv_span), room))


def plan_attend(call: calls.Attend, card: Card) -> list[Step]:
    pages, k_cache, v_cache = call.metadata, call.k_cache, call.v_cache
    (rows, heads, width), v_width, kv_heads = call.q.shape, v_cache.shape[3], k_cache.shape[2]
    group, sequences, decoding = heads // kv_heads, len(pages.query_start_loc) - 1, pages.max_query_len == 1
    tile = _tile(call, card, group * pages.max_query_len)
    share = min(group, tile.m)
    tile_rows = 1 if decoding else tile.m // share
    grid = rows if tile_rows == 1 else rows // tile_rows + sequences, kv_heads * cdiv(group, share)
    splits = _splits(call, card, grid[0] * grid[1])
    parts = call.out.new_empty((rows, splits, heads, v_width) if splits > 1 else 1, dtype=torch.float32)
    parts_lse = parts.new_empty((rows, splits, heads) if splits > 1 else 1)
    main = max(16, padded(width + 1) // 2)
    in_keys = (
        v_cache.data_ptr() == k_cache.data_ptr()
        and v_cache.stride() == k_cache.stride()
        and v_width == main < width
    )
    step = launch(
        attend, (*grid, splits), tile,
        q=call.q, k_cache=k_cache, k_entry=k_cache.stride(1), k_head=k_cache.stride(2),
        v_cache=None if in_keys else v_cache, v_entry=v_cache.stride(1), v_head=v_cache.stride(2),
        table=pages.block_table, lanes=pages.req_pool_indices, lengths=pages.seq_lens,
        starts=None if tile_rows == 1 else pages.query_start_loc, sequences=sequences,
        scale=float(call.scale), sinks=call.sinks, out=call.out, lse=call.lse, parts=parts,
        parts_lse=parts_lse, splits=splits,
        HEADS=heads, GROUP=group, WIDTH=width, V_WIDTH=v_width, BLOCK_SIZE=k_cache.shape[1],
        WINDOW=call.window, SPAN=card.kv_span, ROWS=tile_rows, SHARE=share, M=tile.m, N=tile.n,
        MAIN=main, REST=padded(width - main, least=16) if width > main else 0, V=padded(v_width, least=16),
    )  # fmt: skip
    return [step] if splits == 1 else [step, _merged(parts, parts_lse, call.out, call.lse, card)]


@kernel
def merge(
    at, parts, parts_row, parts_part, parts_head, parts_lse, lse_row, lse_part, lse_head, splits, out, lse,
    vectors, HEADS: tl.constexpr, WIDTH: tl.constexpr, M: tl.constexpr, N: tl.constexpr, P: tl.constexpr,
):  # fmt: skip
    """Takes P parts at a time. A part whose lse is -inf may be unwritten."""
    i, _, _ = here(at)
    vector, column, inside = patch(i, 0, vectors, WIDTH, M, N)
    values = (vector_at(parts, vector, parts_row, parts_head, HEADS) + column)[None]
    logs = vector_at(parts_lse, vector, lse_row, lse_head, HEADS)[None]
    best, mass = tl.full((M, 1), _FLOOR, tl.float32), tl.full((M, 1), 0, tl.float32)
    total = tl.full((M, N), 0, tl.float32)
    for base in range(0, splits, P):
        part = base + tl.arange(0, P)[:, None, None]
        log = tl.load(logs + part * lse_part, (part < splits) & (vector < vectors)[None], other=-INF)
        higher = tl.maximum(best, tl.max(log, 0))
        kept, shares = tl.exp(best - higher), tl.exp(log - higher[None])
        weighted = shares * floats(values + part * parts_part, inside[None] & (log != -INF))
        best, mass, total = higher, mass * kept + tl.sum(shares, 0), total * kept + tl.sum(weighted, 0)
    store(row_at(out, vector, WIDTH) + column, total * tl.where(mass == 0, 0.0, 1 / mass), inside)
    if lse is not None:
        tl.store(lse + vector, best + tl.log(mass), vector < vectors)


def _merged(parts: Tensor, parts_lse: Tensor, out: Tensor, lse: Tensor | None, card: Card) -> Launch:
    rows, splits, heads, width = parts.shape
    tile = whole_vectors(card, _MERGED * width)
    lse_row, lse_part, lse_head = parts_lse.stride()
    return launch(
        merge, (cdiv(rows * heads, tile.m),), tile,
        parts=parts, parts_part=parts.stride(1), parts_head=parts.stride(2), parts_lse=parts_lse,
        lse_row=lse_row, lse_part=lse_part, lse_head=lse_head, splits=splits, out=out, lse=lse,
        vectors=rows * heads, HEADS=heads, WIDTH=width, M=tile.m, N=padded(width), P=_MERGED,
    )  # fmt: skip


def plan_merge(call: calls.MergeAttnStates, card: Card) -> list[Step]:
    return [_merged(call.parts, call.lse, call.out, None, card)]

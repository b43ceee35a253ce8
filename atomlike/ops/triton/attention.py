"""Paged attention for prefill and decode, and the merge of its splits.

A tile holds the query heads that share a KV head, for one row (decode) or for several rows of a sequence, so
that each cache entry is read once for all of them. Where that leaves compute units idle, tiles also split the
cache. A split's range comes from `seq_lens` on the device, so one captured launch serves any length.
"""

from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from atomlike.ops import calls
from atomlike.ops.triton.cards import CardConfig, Tile, tile_for_rows
from atomlike.ops.triton.launch import Launch, Launchable, cdiv, kernel, launch, padded, whole_vectors
from atomlike.ops.triton.tiles import INF, dot, load_f32, row_at, store, tile_coords, tile_indices, vector_at

_LOG2_E = tl.constexpr(1.4426950408889634)
_FLOOR = tl.constexpr(-1e30)  # a running maximum starts here, so that it never meets -inf minus -inf
_LONGEST_SPLIT = 32768  # entries: one long sequence must not hold up a full batch
_SCRATCH_BYTES = 256 << 20
_MERGED = 8  # splits that a merge tile reads at once


@triton.jit
def _rows_of(i, query_start_loc, num_seqs, ROWS: tl.constexpr):
    """Tile i's first row, and the end of its sequence's rows.

    The tiles of sequence s are numbered from `query_start_loc[s] // ROWS + s` on.
    """
    sequence = -1
    for base in range(0, num_seqs, 256):
        index = base + tl.arange(0, 256)
        begun = tl.load(query_start_loc + index, index < num_seqs, other=0) // ROWS + index <= i
        sequence += tl.sum((begun & (index < num_seqs)).to(tl.int32))
    start = tl.load(query_start_loc + sequence)
    return start + (i - start // ROWS - sequence) * ROWS, tl.load(query_start_loc + sequence + 1)


@triton.jit
def _features(ptrs, mask, FIRST: tl.constexpr, COUNT: tl.constexpr, DIM: tl.constexpr):
    feature = FIRST + tl.arange(0, COUNT)[None, :]
    return tl.load(ptrs + feature, mask if FIRST + COUNT <= DIM else mask & (feature < DIM), other=0.0)


@kernel
def attend(
    at, q, q_row, q_head, k_cache, k_cache_block, k_entry, k_head, v_cache, v_cache_block, v_entry, v_head,
    block_table, block_table_row, req_pool_indices, seq_lens, query_start_loc, num_seqs, scale, sinks, out,
    lse, parts, parts_lse, splits,
    NUM_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, V_HEAD_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr, WINDOW: tl.constexpr, SPAN: tl.constexpr,
    ROWS: tl.constexpr, TILE_HEADS: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
    MAIN: tl.constexpr, REST: tl.constexpr, V: tl.constexpr,
):  # fmt: skip
    """A tile is ROWS rows by TILE_HEADS of the GROUP query heads that share a KV head, padded to M queries.

    It reads N cache entries at a time. Keys are read as MAIN + REST features, both powers of two. If
    `v_cache` is None (MLA), the values are the keys' MAIN features.
    """
    i, j, split = tile_coords(at)
    if query_start_loc is None:
        first, end = i, i + 1
    else:
        first, end = _rows_of(i, query_start_loc, num_seqs, ROWS)
    if first < end:
        HEAD_TILES: tl.constexpr = (GROUP + TILE_HEADS - 1) // TILE_HEADS
        kv_head, pair = j // HEAD_TILES, tl.arange(0, M)[:, None]
        row, member = first + pair // TILE_HEADS, j % HEAD_TILES * TILE_HEADS + pair % TILE_HEADS
        head = kv_head * GROUP + member
        live = (pair < ROWS * TILE_HEADS) & (row < end) & (member < GROUP)
        queries = row_at(q, row, q_row) + head * q_head
        q_main = _features(queries, live, 0, MAIN, HEAD_DIM)
        if REST:
            q_rest = _features(queries, live, MAIN, REST, HEAD_DIM)

        # Entries outside [oldest, newest) may hold anything, NaN included, and are never loaded.
        length = tl.load(seq_lens + row, live, other=0)
        newest = tl.load(seq_lens + tl.minimum(first + ROWS, end) - 1)
        oldest = tl.maximum(tl.load(seq_lens + first) - WINDOW, 0) if WINDOW else 0
        span = (tl.maximum((newest - oldest + splits - 1) // splits, SPAN) + N - 1) // N * N
        begin = oldest + split * span
        stop = tl.minimum(begin + span, newest)
        blocks = row_at(block_table, tl.load(req_pool_indices + first), block_table_row)

        max_score, exp_sum = tl.full((M, 1), _FLOOR, tl.float32), tl.full((M, 1), 0, tl.float32)
        if sinks is not None:
            max_score = tl.where(split == 0, load_f32(sinks + head, live) * _LOG2_E, max_score)
            exp_sum = tl.where(split == 0, 1.0, exp_sum)
        acc = tl.full((M, V), 0, tl.float32)
        for start in range(begin, stop, N):
            entry = start + tl.arange(0, N)
            in_split = (entry < stop)[:, None]
            block = tl.load(blocks + entry // BLOCK_SIZE, entry < stop, other=0)[:, None]
            offset = (entry % BLOCK_SIZE)[:, None]
            keys = row_at(k_cache, block, k_cache_block) + (offset * k_entry + kv_head * k_head)
            k_main = _features(keys, in_split, 0, MAIN, HEAD_DIM).to(q_main.dtype)
            scores = dot(q_main, k_main.T)
            if REST:
                scores = dot(q_rest, _features(keys, in_split, MAIN, REST, HEAD_DIM).T, scores)
            seen = entry[None, :] < length
            if WINDOW:
                seen &= entry[None, :] >= length - WINDOW
            scores = tl.where(seen, scores * (scale * _LOG2_E), -INF)
            new_max = tl.maximum(max_score, tl.max(scores, 1, keep_dims=True))
            rescale, probs = tl.exp2(max_score - new_max), tl.exp2(scores - new_max)
            if v_cache is None:
                values = k_main
            else:
                value_ptrs = row_at(v_cache, block, v_cache_block) + (offset * v_entry + kv_head * v_head)
                values = _features(value_ptrs, in_split, 0, V, V_HEAD_DIM)
            max_score, exp_sum = new_max, exp_sum * rescale + tl.sum(probs, 1, keep_dims=True)
            acc = dot(probs.to(q_main.dtype), values, acc * rescale)

        feature = tl.arange(0, V)[None, :]
        acc *= tl.where(exp_sum == 0, 0.0, 1 / exp_sum)
        log_sum = (max_score + tl.log2(exp_sum)) / _LOG2_E
        if splits == 1:
            store(
                row_at(out, row * NUM_HEADS + head, V_HEAD_DIM) + feature, acc, live & (feature < V_HEAD_DIM)
            )
            if lse is not None:
                tl.store(lse + row * NUM_HEADS + head, log_sum, live)
        else:
            part = (row * splits + split) * NUM_HEADS + head
            tl.store(parts + part * V_HEAD_DIM + feature, acc, live & (feature < V_HEAD_DIM) & (exp_sum != 0))
            tl.store(parts_lse + part, log_sum, live)


def _tile(call: calls.Attend, card: CardConfig, pairs: int) -> Tile:
    head_dim = max(call.q.shape[2], call.out.shape[2])
    tiles, tile_head_dim = (card.latent, 1024) if head_dim > 256 else (card.attention, 128)
    tile = tile_for_rows(tiles, pairs if pairs > 2 * tiles[0].m or call.metadata.max_query_len == 1 else 1)
    shrink = max(1, padded(head_dim) * max(call.q.itemsize, call.k_cache.itemsize) // (2 * tile_head_dim))
    return replace(tile, m=max(16, tile.m // shrink), n=max(16, tile.n // shrink))


def _splits(call: calls.Attend, card: CardConfig, tiles: int) -> int:
    longest = (
        min(call.metadata.max_seq_len, call.window + call.metadata.max_query_len)
        if call.window
        else call.metadata.max_seq_len
    )
    wanted = max(2 * card.units // tiles, longest // _LONGEST_SPLIT)
    fit_in_scratch = _SCRATCH_BYTES // (4 * call.out.numel())
    return max(1, min(wanted, card.kv_splits, cdiv(longest, card.kv_span), fit_in_scratch))


def attend_launches(call: calls.Attend, card: CardConfig) -> list[Launchable]:
    metadata, k_cache, v_cache = call.metadata, call.k_cache, call.v_cache
    (num_tokens, num_heads, head_dim), v_head_dim, num_kv_heads = (
        call.q.shape,
        v_cache.shape[3],
        k_cache.shape[2],
    )
    group, num_seqs, decoding = (
        num_heads // num_kv_heads,
        len(metadata.query_start_loc) - 1,
        metadata.max_query_len == 1,
    )
    tile = _tile(call, card, group * metadata.max_query_len)
    tile_heads = min(group, tile.m)
    tile_rows = 1 if decoding else tile.m // tile_heads
    grid = (
        num_tokens if tile_rows == 1 else num_tokens // tile_rows + num_seqs,
        num_kv_heads * cdiv(group, tile_heads),
    )
    splits = _splits(call, card, grid[0] * grid[1])
    parts = call.out.new_empty(
        (num_tokens, splits, num_heads, v_head_dim) if splits > 1 else 1, dtype=torch.float32
    )
    parts_lse = parts.new_empty((num_tokens, splits, num_heads) if splits > 1 else 1)
    main = max(16, padded(head_dim + 1) // 2)
    in_keys = (
        v_cache.data_ptr() == k_cache.data_ptr()
        and v_cache.stride() == k_cache.stride()
        and v_head_dim == main < head_dim
    )
    attention = launch(
        attend, (*grid, splits), tile,
        q=call.q, k_cache=k_cache, k_entry=k_cache.stride(1), k_head=k_cache.stride(2),
        v_cache=None if in_keys else v_cache, v_entry=v_cache.stride(1), v_head=v_cache.stride(2),
        block_table=metadata.block_table, req_pool_indices=metadata.req_pool_indices,
        seq_lens=metadata.seq_lens, query_start_loc=None if tile_rows == 1 else metadata.query_start_loc,
        num_seqs=num_seqs, scale=float(call.scale), sinks=call.sinks, out=call.out, lse=call.lse, parts=parts,
        parts_lse=parts_lse, splits=splits,
        NUM_HEADS=num_heads, GROUP=group, HEAD_DIM=head_dim, V_HEAD_DIM=v_head_dim,
        BLOCK_SIZE=k_cache.shape[1], WINDOW=call.window, SPAN=card.kv_span, ROWS=tile_rows,
        TILE_HEADS=tile_heads, M=tile.m, N=tile.n, MAIN=main,
        REST=padded(head_dim - main, least=16) if head_dim > main else 0, V=padded(v_head_dim, least=16),
    )  # fmt: skip
    return [attention] if splits == 1 else [attention, _merged(parts, parts_lse, call.out, call.lse, card)]


@kernel
def merge(
    at, parts, parts_row, parts_part, parts_head, parts_lse, lse_row, lse_part, lse_head, splits, out, lse,
    num_vectors, NUM_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
    P: tl.constexpr,
):  # fmt: skip
    """Merge the splits, P at a time. A split whose lse is -inf may be unwritten, so it is not read."""
    i, _, _ = tile_coords(at)
    vector, column, inside = tile_indices(i, 0, num_vectors, HEAD_DIM, M, N)
    values = (vector_at(parts, vector, parts_row, parts_head, NUM_HEADS) + column)[None]
    logs = vector_at(parts_lse, vector, lse_row, lse_head, NUM_HEADS)[None]
    max_score, exp_sum = tl.full((M, 1), _FLOOR, tl.float32), tl.full((M, 1), 0, tl.float32)
    acc = tl.full((M, N), 0, tl.float32)
    for base in range(0, splits, P):
        part = base + tl.arange(0, P)[:, None, None]
        log = tl.load(logs + part * lse_part, (part < splits) & (vector < num_vectors)[None], other=-INF)
        new_max = tl.maximum(max_score, tl.max(log, 0))
        rescale, probs = tl.exp(max_score - new_max), tl.exp(log - new_max[None])
        weighted = probs * load_f32(values + part * parts_part, inside[None] & (log != -INF))
        max_score, exp_sum, acc = (
            new_max,
            exp_sum * rescale + tl.sum(probs, 0),
            acc * rescale + tl.sum(weighted, 0),
        )
    store(row_at(out, vector, HEAD_DIM) + column, acc * tl.where(exp_sum == 0, 0.0, 1 / exp_sum), inside)
    if lse is not None:
        tl.store(lse + vector, max_score + tl.log(exp_sum), vector < num_vectors)


def _merged(parts: Tensor, parts_lse: Tensor, out: Tensor, lse: Tensor | None, card: CardConfig) -> Launch:
    num_tokens, splits, num_heads, head_dim = parts.shape
    tile = whole_vectors(card, _MERGED * head_dim)
    lse_row, lse_part, lse_head = parts_lse.stride()
    return launch(
        merge, (cdiv(num_tokens * num_heads, tile.m),), tile,
        parts=parts, parts_part=parts.stride(1), parts_head=parts.stride(2), parts_lse=parts_lse,
        lse_row=lse_row, lse_part=lse_part, lse_head=lse_head, splits=splits, out=out, lse=lse,
        num_vectors=num_tokens * num_heads, NUM_HEADS=num_heads, HEAD_DIM=head_dim, M=tile.m,
        N=padded(head_dim), P=_MERGED,
    )  # fmt: skip


def merge_launches(call: calls.MergeAttnStates, card: CardConfig) -> list[Launchable]:
    return [_merged(call.parts, call.lse, call.out, None, card)]

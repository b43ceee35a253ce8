"""Scores a paged cache of index keys, for top_k.py to choose from.

As in attention.py, a tile holds the queries of consecutive rows of one sequence, and takes one split of its
cache. The splits' ranges come from `seq_lens` on the device, so one captured launch serves any length.
"""

from dataclasses import replace
from itertools import accumulate, pairwise

import triton
import triton.language as tl
from torch import Tensor

from atomlike.ops import calls
from atomlike.ops.batch import AttentionMetadata
from atomlike.ops.triton.attention import (
    LONGEST_SPLIT,
    best_splits,
    count_tiles,
    find_tile,
    fit_tile,
    likely_tiles,
    load_features,
    resident_tiles,
    sequence_start,
    split_range,
    workgroup_index,
)
from atomlike.ops.triton.cards import CardConfig, tile_for_rows
from atomlike.ops.triton.launch import Launch, cdiv, kernel, launch, padded
from atomlike.ops.triton.tiles import INF, dot, load_f32, row_at


@triton.jit
def _lengths(seq_lens, row, end_row, UNSCORED: tl.constexpr):
    """How many entries these rows score. A row that has no more than UNSCORED keeps them all anyway."""
    length = tl.load(seq_lens + row, row < end_row, other=0)
    return tl.where(length > UNSCORED, length, 0)


@kernel
def score_entries(
    at, q, q_row, q_head, head_weights, head_weights_row, k_cache, k_cache_block, k_entry, block_table,
    block_table_row, req_pool_indices, seq_lens, query_start_loc, num_seqs, first_row, end_row, scale, out,
    out_row, out_head, splits, busy_splits,
    NUM_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_SIZE: tl.constexpr, RUN: tl.constexpr,
    NUM_LOCAL: tl.constexpr, UNSCORED: tl.constexpr, ROWS: tl.constexpr, HEADS: tl.constexpr,
    RUNS: tl.constexpr, P: tl.constexpr, D: tl.constexpr,
):  # fmt: skip
    """Tile (i, 0, split) takes ROWS rows of a sequence, and scores RUNS runs of RUN entries at a time.

    HEADS, P and D are NUM_HEADS, RUN and HEAD_DIM, padded. `out` is [rows, lists, runs], and begins at
    `first_row`. If `query_start_loc` is None, a tile takes only row i of those.
    """
    bounds = first_row, end_row
    if at is None:
        if query_start_loc is None:
            num_tiles = tl.num_programs(0)
        else:
            num_tiles = count_tiles(query_start_loc, num_seqs, 1, ROWS, bounds)
        i, split = num_tiles - 1 - workgroup_index() % num_tiles, workgroup_index() // num_tiles
    else:
        i, split = at[0], at[2]
    if query_start_loc is None:
        start_row, stop_row = first_row + i, first_row + i + 1
    else:
        sequence, passed = find_tile(i, query_start_loc, num_seqs, 1, ROWS, bounds)
        start_row = sequence_start(query_start_loc, sequence, num_seqs, bounds) + passed
        stop_row = sequence_start(query_start_loc, sequence + 1, num_seqs, bounds)
    rows = start_row + tl.arange(0, ROWS)
    newest = tl.max(_lengths(seq_lens, rows, stop_row, UNSCORED))
    begin, stop = split_range(0, (newest + RUN - 1) // RUN * P, split, splits, busy_splits, 1, RUNS * P)
    if begin < stop:
        pair = tl.arange(0, ROWS * HEADS)[:, None]
        row, head = start_row + pair // HEADS, pair % HEADS
        live = (row < stop_row) & (head < NUM_HEADS)
        queries = load_features(row_at(q, row, q_row) + head * q_head, live, 0, D, HEAD_DIM)
        if head_weights is None:
            length = tl.where(live, _lengths(seq_lens, row, stop_row, UNSCORED), 0)
            lists = row_at(out, row - first_row, out_row) + head * out_head
        else:
            weights = load_f32(row_at(head_weights, row, head_weights_row) + head, live).T
            length = _lengths(seq_lens, rows, stop_row, UNSCORED)[None, :]
            lists = row_at(out, rows - first_row, out_row)[None, :]
        blocks = row_at(block_table, tl.load(req_pool_indices + start_row), block_table_row)
        for start in range(begin, stop, RUNS * P):
            column = start + tl.arange(0, RUNS * P)
            entry = column if P == RUN else tl.where(column % P < RUN, column // P * RUN + column % P, newest)
            block = tl.load(blocks + entry // BLOCK_SIZE, entry < newest, other=0)[:, None]
            keys = row_at(k_cache, block, k_cache_block) + (entry % BLOCK_SIZE)[:, None] * k_entry
            k = load_features(keys, (entry < newest)[:, None], 0, D, HEAD_DIM).to(queries.dtype)
            # Either way, a product's last axis is the one that is reduced, which a lane holds the most of.
            if head_weights is None:
                products = tl.where(entry[None, :] < length, dot(queries, k.T), -INF)
                best = tl.max(products.reshape(ROWS * HEADS, RUNS, P), 2) * scale
                run, num_runs = start // P + tl.arange(0, RUNS)[None, :], (length + RUN - 1) // RUN
                tl.store(lists + run, tl.where(run < num_runs - NUM_LOCAL, best, INF), run < num_runs)
            else:
                weighted = tl.maximum(dot(k, queries.T), 0.0) * weights
                total = tl.sum(weighted.reshape(RUNS, ROWS, HEADS), 2) * scale
                tl.store(lists + entry[:, None], total, entry[:, None] < length)


def _bounds_within(metadata: AttentionMetadata, rows: range) -> AttentionMetadata:
    """The metadata, with what the host knows of the sequences cut down to these rows."""
    starts = [min(max(start, rows.start), rows.stop) for start in (0, *accumulate(metadata.query_lens))]
    query_lens = tuple(end - start for start, end in pairwise(starts))
    return replace(metadata, query_lens=query_lens, max_query_len=min(metadata.max_query_len, len(rows)))


def scored(call: calls.SelectEntries, rows: range, out: Tensor, card: CardConfig) -> Launch:
    """The launch that scores the runs of these rows."""
    metadata, k_cache, (_, num_heads, head_dim) = call.metadata, call.k_cache, call.q.shape
    heads, run, by_row = padded(num_heads), padded(call.span), metadata.max_query_len == 1
    tiles = (fit_tile(tile, head_dim, max(call.q.itemsize, k_cache.itemsize), 128) for tile in card.scoring)
    tile = tile_for_rows(tuple(tiles), 1 if by_row else heads * metadata.max_query_len)
    # A tile grows to hold at least one row and one run.
    tile_rows, tile_runs = max(1, tile.m // heads), max(1, tile.n // run)
    likely, most = (
        (len(rows),) * 2 if by_row else likely_tiles(_bounds_within(metadata, rows), len(rows), 1, tile_rows)
    )
    longest = metadata.max_seq_len
    busy_splits = best_splits(
        likely, resident_tiles(card, tile), min(padded(longest), LONGEST_SPLIT), tile.m, cdiv(longest, tile.n)
    )
    splits = max(busy_splits, longest // LONGEST_SPLIT)
    return launch(
        score_entries, (most, 1, splits), tile,
        q=call.q, head_weights=call.head_weights, k_cache=k_cache, k_entry=k_cache.stride(1),
        block_table=metadata.block_table, req_pool_indices=metadata.req_pool_indices,
        seq_lens=metadata.seq_lens, query_start_loc=None if by_row else metadata.query_start_loc,
        num_seqs=len(metadata.query_start_loc) - 1, first_row=rows.start, end_row=rows.stop,
        scale=float(call.scale), out=out, splits=splits, busy_splits=busy_splits,
        NUM_HEADS=num_heads, HEAD_DIM=head_dim, BLOCK_SIZE=k_cache.shape[1], RUN=call.span,
        NUM_LOCAL=call.num_local, UNSCORED=call.indices.shape[2] * call.span * (call.scores is None),
        ROWS=tile_rows, HEADS=heads, RUNS=tile_runs, P=run, D=padded(head_dim, least=16),
    )  # fmt: skip

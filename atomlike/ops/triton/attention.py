"""Paged attention for prefill and decode.

A tile holds queries that read the same cache entries: the heads that share a KV head, for one or more rows of
a sequence. Where that leaves compute units idle, tiles also split the cache, and merge.py joins the results.
A split's range comes from `seq_lens` on the device, so one captured launch serves any length.

Sparse attention is the same kernel. Its tiles take one row each, and read the entries that the row lists.
"""

from dataclasses import replace
from functools import lru_cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from atomlike.ops import calls
from atomlike.ops.batch import AttentionMetadata
from atomlike.ops.kv_layout import values_in_keys
from atomlike.ops.triton.cards import CardConfig, Tile, tile_for_rows
from atomlike.ops.triton.launch import Launchable, cdiv, kernel, launch, padded
from atomlike.ops.triton.merge import LOWEST_SCORE, merged
from atomlike.ops.triton.tiles import INF, dot, load_f32, mask_if, row_at, store

LOG2_E = tl.constexpr(1.4426950408889634)
LONGEST_SPLIT = 32768  # entries: one long sequence must not hold up a full batch
_LONGEST_SPLIT = tl.constexpr(LONGEST_SPLIT)
SCRATCH_BYTES = 256 << 20  # the most that the splits' partial results take


@triton.jit
def sequence_start(query_start_loc, sequence, num_seqs, bounds=None):
    """A sequence's first row, which is T past the last sequence. Only the rows within `bounds` count."""
    row = tl.load(query_start_loc + tl.minimum(sequence, num_seqs))
    return row if bounds is None else tl.minimum(tl.maximum(row, bounds[0]), bounds[1])


@triton.jit
def _tile_counts(query_start_loc, index, num_seqs, GROUP: tl.constexpr, M: tl.constexpr, bounds):
    end = sequence_start(query_start_loc, index + 1, num_seqs, bounds)
    return ((end - sequence_start(query_start_loc, index, num_seqs, bounds)) * GROUP + M - 1) // M


@triton.jit
def count_tiles(query_start_loc, num_seqs, GROUP: tl.constexpr, M: tl.constexpr, bounds=None):
    """The tiles of all sequences, if a row has GROUP queries and a tile takes M queries of one sequence."""
    count = 0
    for base in range(0, num_seqs, 256):
        count += tl.sum(_tile_counts(query_start_loc, base + tl.arange(0, 256), num_seqs, GROUP, M, bounds))
    return count


@triton.jit
def find_tile(i, query_start_loc, num_seqs, GROUP: tl.constexpr, M: tl.constexpr, bounds=None):
    """Tile i's sequence, and its first query within that. Past the last tile, the sequence is `num_seqs`."""
    sequence, first_tile, passed = 0, 0, 0
    for base in range(0, num_seqs, 256):
        index = base + tl.arange(0, 256)
        counts = _tile_counts(query_start_loc, index, num_seqs, GROUP, M, bounds)
        before = (passed + tl.cumsum(counts) <= i) & (index < num_seqs)
        sequence += tl.sum(before.to(tl.int32))
        first_tile += tl.sum(tl.where(before, counts, 0))
        passed += tl.sum(counts)
    return sequence, (i - first_tile) * M


@triton.jit
def workgroup_index():
    """This workgroup's place in the order in which work is handed out.

    An Instinct card deals workgroups to its eight dies in turn. Here, eight neighbours share a die, so that
    what they all read comes from one L2 cache.
    """
    width, height = tl.num_programs(0), tl.num_programs(1)
    index = tl.program_id(0) + width * (tl.program_id(1) + height * tl.program_id(2))
    regrouped = index // 64 * 64 + index % 8 * 8 + index // 8 % 8
    return tl.where(index < width * height * tl.num_programs(2) // 64 * 64, regrouped, index)


@triton.jit
def split_range(oldest, newest, split, splits, busy_splits, SPAN: tl.constexpr, N: tl.constexpr):
    """One split's part of a range of entries. It has a multiple of N entries, and at least SPAN.

    A range is cut into `busy_splits`, and only a very long one into all `splits`.
    """
    span = tl.minimum((newest - oldest + busy_splits - 1) // busy_splits, _LONGEST_SPLIT)
    span = (tl.maximum(tl.maximum(span, (newest - oldest + splits - 1) // splits), SPAN) + N - 1) // N * N
    return oldest + split * span, tl.minimum(oldest + (split + 1) * span, newest)


@triton.jit
def softmax_step(scores, max_score, exp_sum):
    """Online softmax over [M, N] more scores, in base 2.

    Returns their weights, the factor for what has been summed before, and the new maximum and sum.
    """
    new_max = tl.maximum(max_score, tl.max(scores, 1, keep_dims=True))
    rescale, probs = tl.exp2(max_score - new_max), tl.exp2(scores - new_max)
    return probs, rescale, new_max, exp_sum * rescale + tl.sum(probs, 1, keep_dims=True)


@triton.jit
def load_features(ptrs, mask, FIRST: tl.constexpr, COUNT: tl.constexpr, DIM: tl.constexpr):
    feature = FIRST + tl.arange(0, COUNT)[None, :]
    return tl.load(ptrs + feature, mask if FIRST + COUNT <= DIM else mask & (feature < DIM), other=0.0)


@triton.jit
def _scores(q, k, total, SLICES: tl.constexpr):
    """`total` + q k^T, in a form in which the waves do not repeat each other's work.

    Triton divides a dot that feeds another among the waves only by its rows, so with few queries the entries
    become the rows. Each wave then holds all of q. Where that is too wide, the waves take SLICES of it.
    """
    M: tl.constexpr = q.shape[0]
    N: tl.constexpr = k.shape[0]
    if SLICES > 1:
        WIDTH: tl.constexpr = q.shape[1] // SLICES
        slices = dot(
            q.reshape(M, SLICES, WIDTH).permute(1, 0, 2), k.reshape(N, SLICES, WIDTH).permute(1, 2, 0)
        )
        scores = tl.sum(slices, 0) if total is None else tl.sum(slices, 0) + total
    elif M < N:
        scores = dot(k, q.T, None if total is None else total.T).T
    else:
        scores = dot(q, k.T, total)
    return scores


@triton.jit
def _count_listed(listed, TOP_K: tl.constexpr):
    place = tl.arange(0, triton.next_power_of_2(TOP_K))
    return tl.sum((tl.load(listed + place, place < TOP_K, other=-1) >= 0).to(tl.int32))


@triton.jit
def _window_start(length, WINDOW: tl.constexpr, CHUNKED: tl.constexpr):
    """The first entry that a row of this length sees. It is negative if a sliding window is not yet full."""
    return (length - 1) // WINDOW * WINDOW if CHUNKED else length - WINDOW


@kernel
def attend(
    at, q, q_row, q_head, k_cache, k_cache_block, k_entry, k_head, v_cache, v_cache_block, v_entry, v_head,
    block_table, block_table_row, req_pool_indices, seq_lens, query_start_loc, num_seqs, scale, sinks, out,
    lse, parts, parts_lse, splits, busy_splits, indices, indices_row, indices_head,
    NUM_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, V_HEAD_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr, WINDOW: tl.constexpr, CHUNKED: tl.constexpr, SPAN: tl.constexpr,
    TOP_K: tl.constexpr, RUN: tl.constexpr,
    TILE_HEADS: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
    MAIN: tl.constexpr, REST: tl.constexpr, V: tl.constexpr, SLICES: tl.constexpr,
):  # fmt: skip
    """Tile (i, j, split) takes M queries. GROUP query heads share a KV head.

    If `query_start_loc` is None, i is a row, and j names a KV head and TILE_HEADS of its query heads.
    Otherwise j is a KV head, and i counts through the (row, head) pairs of each sequence in turn.

    The tile reads N cache entries at a time. Keys are read as MAIN + REST features, both powers of two. If
    `v_cache` is None (MLA), the values are the keys' MAIN features.

    With `indices`, the row attends only to the runs of RUN entries that they list for the KV head.
    """
    if at is None:
        # A captured launch has spare tiles and splits. They come last, so that the others fill all the dies.
        if query_start_loc is None:
            num_tiles = tl.num_programs(0)
        else:
            num_tiles = count_tiles(query_start_loc, num_seqs, GROUP, M)
        place, j = workgroup_index() // tl.num_programs(1), workgroup_index() % tl.num_programs(1)
        i, split = num_tiles - 1 - place % num_tiles, place // num_tiles  # a prompt's longest tiles go first
    else:
        i, j, split = at[0], at[1], at[2]
    HEAD_TILES: tl.constexpr = (GROUP + TILE_HEADS - 1) // TILE_HEADS
    if query_start_loc is None:
        start_row, end_row, first_pair = i, i + 1, j % HEAD_TILES * TILE_HEADS
    else:
        sequence, first_pair = find_tile(i, query_start_loc, num_seqs, GROUP, M)
        start_row = tl.load(query_start_loc + sequence)
        end_row = sequence_start(query_start_loc, sequence + 1, num_seqs)
    if (start_row < end_row) & (split < splits):
        kv_head, pair = j // HEAD_TILES, first_pair + tl.arange(0, M)[:, None]
        row, head = start_row + pair // GROUP, kv_head * GROUP + pair % GROUP
        live = row < end_row

        # Entries outside [oldest, newest) may hold anything, NaN included, and are never loaded.
        length = tl.load(seq_lens + row, live, other=0)
        newest = tl.load(seq_lens + tl.minimum(start_row + (first_pair + M - 1) // GROUP, end_row - 1))
        oldest = 0
        if WINDOW:
            first_length = tl.load(seq_lens + start_row + first_pair // GROUP)
            oldest = tl.maximum(_window_start(first_length, WINDOW, CHUNKED), 0)
        end = newest
        if indices is not None:  # the splits then divide the listed entries
            listed = row_at(indices, start_row, indices_row) + kv_head * indices_head
            end = _count_listed(listed, TOP_K) * RUN
        begin, stop = split_range(oldest, end, split, splits, busy_splits, SPAN, N)
        blocks = row_at(block_table, tl.load(req_pool_indices + start_row), block_table_row)
        queries, wanted = row_at(q, row, q_row) + head * q_head, mask_if(begin < stop, live)
        q_main = load_features(queries, wanted, 0, MAIN, HEAD_DIM)
        if REST:
            q_rest = load_features(queries, wanted, MAIN, REST, HEAD_DIM)

        max_score, exp_sum = tl.full((M, 1), LOWEST_SCORE, tl.float32), tl.full((M, 1), 0, tl.float32)
        if sinks is not None:
            max_score = tl.where(split == 0, load_f32(sinks + head, live) * LOG2_E, max_score)
            exp_sum = tl.where(split == 0, 1.0, exp_sum)
        acc = tl.full((M, V), 0, tl.float32)
        for start in range(begin, stop, N):
            entry = start + tl.arange(0, N)
            present = entry < stop
            if indices is not None:
                entry = tl.load(listed + entry // RUN, present, other=0) * RUN + entry % RUN
                entry = tl.where(present, entry, newest)
                present = entry < newest
            in_split = present[:, None]
            block = tl.load(blocks + entry // BLOCK_SIZE, present, other=0)[:, None]
            offset = (entry % BLOCK_SIZE)[:, None]
            keys = row_at(k_cache, block, k_cache_block) + (offset * k_entry + kv_head * k_head)
            k_main = load_features(keys, in_split, 0, MAIN, HEAD_DIM).to(q_main.dtype)
            scores = _scores(q_main, k_main, None, SLICES)
            if REST:
                k_rest = load_features(keys, in_split, MAIN, REST, HEAD_DIM).to(q_main.dtype)
                scores = _scores(q_rest, k_rest, scores, 1)
            seen = entry[None, :] < length
            if WINDOW:
                seen &= entry[None, :] >= _window_start(length, WINDOW, CHUNKED)
            scores = tl.where(seen, scores * (scale * LOG2_E), -INF)
            probs, rescale, max_score, exp_sum = softmax_step(scores, max_score, exp_sum)
            if v_cache is None:
                values = k_main
            else:
                value_ptrs = row_at(v_cache, block, v_cache_block) + (offset * v_entry + kv_head * v_head)
                values = load_features(value_ptrs, in_split, 0, V, V_HEAD_DIM)
            acc = dot(probs.to(q_main.dtype), values, acc * rescale)

        feature = tl.arange(0, V)[None, :]
        acc *= tl.where(exp_sum == 0, 0.0, 1 / exp_sum)
        log_sum = (max_score + tl.log2(exp_sum)) / LOG2_E
        if splits == 1:
            store(
                row_at(out, row * NUM_HEADS + head, V_HEAD_DIM) + feature, acc, live & (feature < V_HEAD_DIM)
            )
            if lse is not None:
                tl.store(lse + row * NUM_HEADS + head, log_sum, live)
        else:
            part = (row * splits + split) * NUM_HEADS + head
            store(parts + part * V_HEAD_DIM + feature, acc, live & (feature < V_HEAD_DIM) & (exp_sum != 0))
            tl.store(parts_lse + part, log_sum, live)


def fit_tile(tile: Tile, head_dim: int, itemsize: int, sized_for: int) -> Tile:
    """Shrinks a tile that is meant for `sized_for` two-byte features, if the heads take more bytes."""
    shrink = max(1, padded(head_dim) * itemsize // (2 * sized_for))
    return replace(tile, m=max(16, tile.m // shrink), n=max(16, tile.n // shrink))


def _tile(call: calls.Attend, card: CardConfig, pairs: int) -> Tile:
    """The smallest tile that holds a sequence's (row, head) pairs, so that they read its cache once."""
    head_dim, itemsize = max(call.q.shape[2], call.out.shape[2]), max(call.q.itemsize, call.k_cache.itemsize)
    tiles, sized_for = (card.latent, 1024) if head_dim > 256 else (card.attention, 128)
    return tile_for_rows(tuple(fit_tile(tile, head_dim, itemsize, sized_for) for tile in tiles), pairs)


def likely_tiles(metadata: AttentionMetadata, num_tokens: int, group: int, m: int) -> tuple[int, int]:
    """How many tiles of `m` pairs the step is likely to have for one KV head, and how many it may have."""
    if metadata.query_lens:
        return (sum(cdiv(rows * group, m) for rows in metadata.query_lens),) * 2
    # A padded batch does not say. Most often, each of its sequences has all its drafts.
    likely = cdiv(num_tokens, metadata.max_query_len) * cdiv(metadata.max_query_len * group, m)
    num_seqs = len(metadata.query_start_loc) - 1
    return likely, min((num_tokens * group + num_seqs * (m - 1)) // m, num_tokens * cdiv(group, m))


def resident_tiles(card: CardConfig, tile: Tile) -> int:
    """How many workgroups it takes to give each SIMD of the card a wave."""
    return card.units * max(1, 4 // tile.warps)


@lru_cache(maxsize=4096)
def best_splits(tiles: int, at_once: int, entries: int, overhead: int, most: int) -> int:
    """The number of splits with which `tiles` end soonest, if the card runs `at_once` workgroups at a time.

    Each tile reads `entries`. A split's queries and partial results cost as much as `overhead` more.
    """

    def duration(splits: int) -> float:
        return cdiv(tiles * splits, at_once) * (entries / splits + overhead)

    return min(range(1, max(1, min(most, cdiv(8 * at_once, tiles))) + 1), key=duration)


def _splits(call: calls.Attend, card: CardConfig, tile: Tile, tiles: int, in_keys: bool) -> tuple[int, int]:
    """The splits that fill the card, and all the splits, which include those for very long sequences."""
    metadata, head_dim, v_head_dim = call.metadata, call.q.shape[2], call.out.shape[2]
    longest = metadata.max_seq_len
    if call.window:
        longest = min(longest, call.window + min(metadata.max_query_len, tile.m) - 1)
    most = min(cdiv(longest, card.kv_span), SCRATCH_BYTES // call.out.nbytes)
    entry_bytes = (head_dim if in_keys else head_dim + v_head_dim) * call.k_cache.itemsize
    overhead = tile.m * (head_dim + 2 * v_head_dim) * call.q.itemsize // entry_bytes
    # In a captured launch, `longest` is the model's limit, and says little about the sequences.
    likely = min(padded(longest), LONGEST_SPLIT)
    busy = best_splits(tiles, resident_tiles(card, tile), likely, overhead, most)
    return busy, max(busy, min(longest // LONGEST_SPLIT, most))


def feature_sizes(head_dim: int, v_head_dim: int) -> dict[str, int]:
    """A dot's sizes are powers of two, so a key's features are cut into MAIN and REST. V is a value's."""
    main = max(16, padded(head_dim + 1) // 2)
    rest = padded(head_dim - main, least=16) if head_dim > main else 0
    return {"MAIN": main, "REST": rest, "V": padded(v_head_dim, least=16)}


def attend_launches(
    call: calls.Attend, card: CardConfig, indices: Tensor | None = None, run: int = 1
) -> list[Launchable]:
    metadata, k_cache, v_cache = call.metadata, call.k_cache, call.v_cache
    num_tokens, num_heads, head_dim = call.q.shape
    num_kv_heads, v_head_dim = v_cache.shape[2:]
    group, by_row = num_heads // num_kv_heads, metadata.max_query_len == 1
    tile = _tile(call, card, group * metadata.max_query_len)
    tile_heads = min(group, tile.m) if by_row else group
    likely, most = (num_tokens,) * 2 if by_row else likely_tiles(metadata, num_tokens, group, tile.m)
    head_tiles = num_kv_heads * cdiv(group, tile_heads)
    features = feature_sizes(head_dim, v_head_dim)
    main = features["MAIN"]
    in_keys = values_in_keys(k_cache, v_cache) and v_head_dim == main
    busy_splits, splits = _splits(call, card, tile, likely * head_tiles, in_keys)
    parts = call.out.new_empty((num_tokens, splits, num_heads, v_head_dim) if splits > 1 else 1)
    parts_lse = parts.new_empty((num_tokens, splits, num_heads) if splits > 1 else 1, dtype=torch.float32)
    attention = launch(
        attend, (most, head_tiles, splits), tile,
        q=call.q, k_cache=k_cache, k_entry=k_cache.stride(1), k_head=k_cache.stride(2),
        v_cache=None if in_keys else v_cache, v_entry=v_cache.stride(1), v_head=v_cache.stride(2),
        block_table=metadata.block_table, req_pool_indices=metadata.req_pool_indices,
        seq_lens=metadata.seq_lens, query_start_loc=None if by_row else metadata.query_start_loc,
        num_seqs=len(metadata.query_start_loc) - 1, scale=float(call.scale), sinks=call.sinks, out=call.out,
        lse=call.lse, parts=parts, parts_lse=parts_lse, splits=splits, busy_splits=busy_splits,
        indices=indices, TOP_K=0 if indices is None else indices.shape[2], RUN=run,
        NUM_HEADS=num_heads, GROUP=group, HEAD_DIM=head_dim, V_HEAD_DIM=v_head_dim,
        BLOCK_SIZE=k_cache.shape[1], WINDOW=call.window, CHUNKED=call.chunked, SPAN=card.kv_span,
        TILE_HEADS=tile_heads, M=tile.m, N=tile.n, SLICES=tile.warps if main > 256 and tile.m < tile.n else 1,
        **features,
    )  # fmt: skip
    return [attention] if splits == 1 else [attention, merged(parts, parts_lse, call.out, call.lse, card)]


def attend_selected_launches(call: calls.AttendSelected, card: CardConfig) -> list[Launchable]:
    """It has the launches of a decode step whose sequences are no longer than the lists."""
    longest = min(call.metadata.max_seq_len, call.indices.shape[2] * call.span)
    by_row = replace(call.metadata, max_query_len=1, max_seq_len=longest)
    dense = calls.Attend(call.q, call.k_cache, call.v_cache, by_row, call.scale, 0, None, call.out, call.lse)
    return attend_launches(dense, card, call.indices, call.span)

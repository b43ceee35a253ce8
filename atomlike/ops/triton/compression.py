"""The compressor, which pools each group of tokens into one cache entry, as two launches.

Each feature has a softmax of its own, so the first launch spreads a group's features over several workgroups.
The second needs whole entries, to normalize them.
"""

import torch
import triton
import triton.language as tl

from atomlike.ops import calls
from atomlike.ops.triton.cards import CardConfig, Tile
from atomlike.ops.triton.launch import Launchable, cdiv, kernel, launch, padded, whole_vectors
from atomlike.ops.triton.rope import turn_pairs
from atomlike.ops.triton.tiles import INF, inverse_rms, load_f32, row_at, store, tile_coords, tile_indices
from atomlike.ops.weights import FEW_ROWS

_LEAST_FEATURES = 16  # in a pooling tile


@triton.jit
def _tail_at(tails, tails_block, block, offset, WIDTH: tl.constexpr):
    return row_at(tails, block, tails_block) + offset * (2 * WIDTH)


@triton.jit
def _pool_group(
    row, column, values, values_row, gates, gates_row, position_bias, block_table, block_table_row,
    req_pool_indices, seq_lens, tails, tails_block,
    RATIO: tl.constexpr, WIDTH: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    G: tl.constexpr,
):  # fmt: skip
    """Features `column` [1, N] of the entry that `row` completes. G is its tokens, padded."""
    TOKENS: tl.constexpr = RATIO * (WIDTH // HEAD_DIM)
    token, request = tl.arange(0, G)[:, None], tl.load(req_pool_indices + row)
    position, source = tl.load(seq_lens + row) - TOKENS + token, row + 1 - TOKENS + token
    seen = (token < TOKENS) & (position >= 0)
    # Other tiles may still be storing this step's tokens, so those are read from their rows.
    is_new = tl.load(req_pool_indices + source, seen & (source >= 0), other=-1) == request
    block = tl.load(row_at(block_table, request, block_table_row) + position // BLOCK_SIZE, seen & ~is_new)
    feature, inside = token // RATIO * HEAD_DIM + column, seen & (column < HEAD_DIM)
    tail = _tail_at(tails, tails_block, block, position % BLOCK_SIZE, WIDTH) + feature
    new, old = inside & is_new, inside & ~is_new
    logits = load_f32(row_at(gates, source, gates_row) + feature, new) + load_f32(tail + WIDTH, old)
    logits = tl.where(seen, logits + load_f32(position_bias + token % RATIO * WIDTH + feature, inside), -INF)
    weights = tl.exp(logits - tl.max(logits, 0, keep_dims=True))
    weighted = weights * (load_f32(row_at(values, source, values_row) + feature, new) + load_f32(tail, old))
    return tl.sum(weighted, 0, keep_dims=True) / tl.sum(weights, 0, keep_dims=True)


@kernel
def pool_groups(
    at, values, values_row, gates, gates_row, position_bias, block_table, block_table_row, req_pool_indices,
    seq_lens, slot_mapping, tails, tails_block, entry_slots, pooled, num_tokens,
    RATIO: tl.constexpr, WIDTH: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    G: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
):  # fmt: skip
    """A tile is N features of M rows. It stores them in `tails`, and pools each group that ends among them.

    `pooled` is [T, HEAD_DIM], and only the rows that end a group are written.
    """
    i, j, _ = tile_coords(at)
    row, column, inside = tile_indices(i, j, num_tokens, HEAD_DIM, M, N)
    slot = tl.load(slot_mapping + row, row < num_tokens, other=-1)
    tail, stored = (
        _tail_at(tails, tails_block, slot // BLOCK_SIZE, slot % BLOCK_SIZE, WIDTH),
        inside & (slot >= 0),
    )
    for half in tl.static_range(WIDTH // HEAD_DIM):
        feature = half * HEAD_DIM + column
        tl.store(tail + feature, tl.load(row_at(values, row, values_row) + feature, stored), stored)
        tl.store(tail + WIDTH + feature, tl.load(row_at(gates, row, gates_row) + feature, stored), stored)

    ends = tl.load(entry_slots + row, row < num_tokens, other=-1) >= 0
    for _ in range(tl.sum(ends.to(tl.int32))):
        last = tl.max(tl.where(ends, row, -1))
        ends &= row != last
        entry = _pool_group(
            last, column, values, values_row, gates, gates_row, position_bias, block_table, block_table_row,
            req_pool_indices, seq_lens, tails, tails_block, RATIO, WIDTH, HEAD_DIM, BLOCK_SIZE, G,
        )  # fmt: skip
        tl.store(row_at(pooled, last, HEAD_DIM) + column, entry, column < HEAD_DIM)


@kernel
def write_entries(
    at, pooled, norm, eps, frequencies, seq_lens, entry_slots, cache, cache_block, num_tokens,
    RATIO: tl.constexpr, HEAD_DIM: tl.constexpr, HALF: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    M: tl.constexpr, N: tl.constexpr,
):  # fmt: skip
    """Normalize and rotate the entries that were pooled, and write them to their slots."""
    i, _, _ = tile_coords(at)
    row, column, inside = tile_indices(i, 0, num_tokens, HEAD_DIM, M, N)
    slot = tl.load(entry_slots + row, row < num_tokens, other=-1)
    if tl.max(slot) >= 0:
        inside &= slot >= 0
        entry = load_f32(row_at(pooled, row, HEAD_DIM) + column, inside)
        entry *= inverse_rms(entry, eps, HEAD_DIM) * load_f32(norm + column, column < HEAD_DIM)
        # The features that are not rotated have a frequency of zero.
        pair = tl.arange(0, N // 2)[None, :] - (HEAD_DIM // 2 - HALF)
        position = tl.load(seq_lens + row, slot >= 0, other=0) - RATIO
        angle = position.to(tl.float32) * load_f32(frequencies + pair, (pair >= 0) & (pair < HALF))
        place = row_at(cache, slot // BLOCK_SIZE, cache_block) + slot % BLOCK_SIZE * HEAD_DIM + column
        store(place, turn_pairs(entry, tl.cos(angle), tl.sin(angle)), inside)


def compress_launches(call: calls.Compress, card: CardConfig) -> list[Launchable]:
    (num_tokens, width), ratio, head_dim = call.values.shape, len(call.position_bias), len(call.norm)
    tokens, metadata = padded(ratio * width // head_dim), call.metadata
    shared = {
        "pooled": call.values.new_empty(num_tokens, head_dim, dtype=torch.float32),
        "seq_lens": metadata.seq_lens, "entry_slots": call.slot_mapping, "num_tokens": num_tokens,
        "RATIO": ratio, "HEAD_DIM": head_dim,
    }  # fmt: skip
    # A few rows need small tiles to reach many compute units.
    size = 1 if num_tokens <= FEW_ROWS else 4
    features = min(padded(head_dim), max(size * card.elements // (2 * tokens), _LEAST_FEATURES))
    # A tile pools its groups one after another, so it gets several rows only if few rows end a group.
    rows = max(size * tokens // 32, 1)
    pool = launch(
        pool_groups, (cdiv(num_tokens, rows), cdiv(head_dim, features)), Tile(rows, features, stages=1),
        values=call.values, gates=call.gates, position_bias=call.position_bias,
        block_table=metadata.block_table, req_pool_indices=metadata.req_pool_indices,
        slot_mapping=metadata.slot_mapping, tails=call.tails, WIDTH=width, BLOCK_SIZE=call.tails.shape[1],
        G=tokens, M=rows, N=features, **shared,
    )  # fmt: skip
    tile = whole_vectors(card, 4 * head_dim)  # a sine costs many registers
    write = launch(
        write_entries, (cdiv(num_tokens, tile.m),), tile,
        norm=call.norm, eps=float(call.eps), frequencies=call.frequencies, cache=call.cache,
        HALF=len(call.frequencies), BLOCK_SIZE=call.cache.shape[1], M=tile.m, N=padded(head_dim), **shared,
    )  # fmt: skip
    return [pool, write]

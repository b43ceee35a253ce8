"""Rotary angles, rotations alone, and the fused per-head norm, rotation and cache write."""

import triton
import triton.language as tl
from torch import Tensor

from atomlike.ops import calls
from atomlike.ops.triton.cards import CardConfig
from atomlike.ops.triton.launch import Launch, Launchable, cdiv, kernel, launch, whole_vectors
from atomlike.ops.triton.tiles import (
    inverse_rms,
    load_f32,
    row_at,
    store,
    tile_coords,
    tile_indices,
    vector_at,
)


@kernel
def angles(
    at, positions, frequencies, scale, out, num_tokens, HALF: tl.constexpr, M: tl.constexpr, N: tl.constexpr
):
    i, _, _ = tile_coords(at)
    row, column, inside = tile_indices(i, 0, num_tokens, HALF, M, N)
    angle = tl.load(positions + row, row < num_tokens, other=0).to(tl.float32) * load_f32(
        frequencies + column, column < HALF
    )
    tl.store(out + row * 2 * HALF + column, scale * tl.cos(angle), inside)
    tl.store(out + row * 2 * HALF + HALF + column, scale * tl.sin(angle), inside)


def angles_launches(call: calls.Angles, card: CardConfig) -> list[Launchable]:
    num_tokens, half = len(call.positions), len(call.frequencies)
    tile = whole_vectors(card, 8 * half)  # a sine costs many registers
    main = launch(
        angles, (cdiv(num_tokens, tile.m),), tile,
        positions=call.positions, frequencies=call.frequencies, scale=float(call.scale), out=call.out,
        num_tokens=num_tokens, HALF=half, M=tile.m, N=tile.n // 8,
    )  # fmt: skip
    return [main]


@triton.jit
def _weighted(x, weight, column, mask):
    values = load_f32(x + column, mask)
    if weight is not None:
        values *= load_f32(tl.broadcast_to(weight + column, mask.shape), mask)
    return values


@triton.jit
def turn_pairs(values, cos, sin):
    """Rotate each even feature of `values` [M, N] with its next neighbour, by angles [M, N / 2]."""
    even, odd = values.reshape(values.shape[0], values.shape[1] // 2, 2).split()
    return tl.join(even * cos - odd * sin, odd * cos + even * sin).reshape(values.shape)


@triton.jit
def _interleaved(values, cos_sin, live, START: tl.constexpr, HALF: tl.constexpr, SIGN: tl.constexpr):
    """Interleaved RoPE of `values` [M, N] from feature START on, by SIGN times the angles at `cos_sin`."""
    tl.static_assert(START % 2 == 0)
    pair = tl.arange(0, values.shape[1] // 2)[None, :] - START // 2
    turned = live & (pair >= 0) & (pair < HALF)
    cos, sin = tl.load(cos_sin + pair, turned, other=1.0), load_f32(cos_sin + HALF + pair, turned)
    return turn_pairs(values, cos, SIGN * sin)


@triton.jit
def _rotated(x, weight, eps, cos_sin, row, cos_sin_row, column, live, HEAD_DIM, START, HALF, INTERLEAVED):
    """Normalize and rotate the `live` heads at `x` [M, 1]. A distant partner is loaded a second time."""
    inside = live & (column < HEAD_DIM)
    values = _weighted(x, weight, column, inside)
    if INTERLEAVED:
        values = _interleaved(values, cos_sin + row * cos_sin_row, live, START, HALF, 1)
    elif cos_sin is not None:
        low = inside & (column >= START) & (column < START + HALF)
        high = inside & (column >= START + HALF) & (column < START + 2 * HALF)
        angle = cos_sin + row * cos_sin_row + column - START
        cos = load_f32(angle, low) + load_f32(angle - HALF, high)
        sin = load_f32(angle, high) - load_f32(angle + HALF, low)
        partner = _weighted(x, weight, column + HALF, low) + _weighted(x, weight, column - HALF, high)
        values = tl.where(low | high, values * cos + partner * sin, values)
    if weight is not None:
        values *= inverse_rms(load_f32(x + column, inside), eps, HEAD_DIM)
    return values


@kernel
def rotate(
    at, q, q_row, q_head, cos_sin, cos_sin_row, out, num_tokens,
    NUM_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, START: tl.constexpr, HALF: tl.constexpr,
    M: tl.constexpr, N: tl.constexpr,
):  # fmt: skip
    i, _, _ = tile_coords(at)
    vector, column, inside = tile_indices(i, 0, num_tokens * NUM_HEADS, HEAD_DIM, M, N)
    x, row = vector_at(q, vector, q_row, q_head, NUM_HEADS), vector // NUM_HEADS
    live = row < num_tokens
    values = _rotated(x, None, 0.0, cos_sin, row, cos_sin_row, column, live, HEAD_DIM, START, HALF, False)
    store(row_at(out, vector, HEAD_DIM) + column, values, inside)


def rotated(q: Tensor, cos_sin: Tensor, start: int, out: Tensor, card: CardConfig) -> Launch:
    """Applies RoPE to queries alone, from feature `start` on."""
    num_tokens, num_heads, head_dim = q.shape
    tile = whole_vectors(card, head_dim)
    return launch(
        rotate, (cdiv(num_tokens * num_heads, tile.m),), tile,
        q=q, cos_sin=cos_sin, out=out, num_tokens=num_tokens, NUM_HEADS=num_heads, HEAD_DIM=head_dim,
        START=start, HALF=cos_sin.shape[1] // 2, M=tile.m, N=tile.n,
    )  # fmt: skip


@kernel
def rotate_tail(
    at, x, x_row, x_head, lse, lse_row, other, other_row, other_head, other_lse, other_lse_row,
    cos_sin, cos_sin_row, out, num_vectors,
    NUM_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, HALF: tl.constexpr, SIGN: tl.constexpr,
    M: tl.constexpr, N: tl.constexpr,
):  # fmt: skip
    """Merge `x` with `other`, if there is one, and rotate the last features of each head."""
    i, _, _ = tile_coords(at)
    vector, column, inside = tile_indices(i, 0, num_vectors, HEAD_DIM, M, N)
    row, live = vector // NUM_HEADS, vector < num_vectors
    values = load_f32(vector_at(x, vector, x_row, x_head, NUM_HEADS) + column, inside)
    if other is not None:
        lead = load_f32(vector_at(lse, vector, lse_row, 1, NUM_HEADS), live)
        lead -= load_f32(vector_at(other_lse, vector, other_lse_row, 1, NUM_HEADS), live)
        others = load_f32(vector_at(other, vector, other_row, other_head, NUM_HEADS) + column, inside)
        values = tl.sigmoid(lead) * values + tl.sigmoid(-lead) * others
    values = _interleaved(values, cos_sin + row * cos_sin_row, live, HEAD_DIM - 2 * HALF, HALF, SIGN)
    store(row_at(out, vector, HEAD_DIM) + column, values, inside)


def rotate_launches(call: calls.Rotate, card: CardConfig) -> list[Launchable]:
    num_tokens, num_heads, head_dim = call.x.shape
    tile = whole_vectors(card, head_dim)
    main = launch(
        rotate_tail, (cdiv(num_tokens * num_heads, tile.m),), tile,
        x=call.x, lse=call.lse, other=call.other, other_lse=call.other_lse, cos_sin=call.angles, out=call.out,
        num_vectors=num_tokens * num_heads, NUM_HEADS=num_heads, HEAD_DIM=head_dim,
        HALF=call.angles.shape[1] // 2, SIGN=-1 if call.backwards else 1, M=tile.m, N=tile.n,
    )  # fmt: skip
    return [main]


@kernel
def rope_write(
    at, q, q_row, q_head, k, k_row, k_head, v, v_row, v_head, q_norm, k_norm, eps, cos_sin, cos_sin_row,
    slot_mapping, k_cache, k_cache_block, v_cache, v_cache_block, out, num_tokens,
    NUM_HEADS: tl.constexpr, NUM_KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, V_HEAD_DIM: tl.constexpr,
    START: tl.constexpr, HALF: tl.constexpr, INTERLEAVED: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    M: tl.constexpr, N: tl.constexpr,
):  # fmt: skip
    """Tiles (i, 0) take M query heads each, and tiles (i, 1) M key and value heads."""
    i, keys, _ = tile_coords(at)
    if keys == 0:
        vector, column, inside = tile_indices(i, 0, num_tokens * NUM_HEADS, HEAD_DIM, M, N)
        x, row = vector_at(q, vector, q_row, q_head, NUM_HEADS), vector // NUM_HEADS
        values = _rotated(
            x, q_norm, eps, cos_sin, row, cos_sin_row, column, row < num_tokens, HEAD_DIM, START, HALF,
            INTERLEAVED,
        )  # fmt: skip
        store(row_at(out, vector, HEAD_DIM) + column, values, inside)
    elif i * M < num_tokens * NUM_KV_HEADS:
        vector, column, inside = tile_indices(i, 0, num_tokens * NUM_KV_HEADS, HEAD_DIM, M, N)
        row = vector // NUM_KV_HEADS
        slot = tl.load(slot_mapping + row, row < num_tokens, other=-1)
        block, offset = slot // BLOCK_SIZE, slot % BLOCK_SIZE * NUM_KV_HEADS + vector % NUM_KV_HEADS
        x = vector_at(k, vector, k_row, k_head, NUM_KV_HEADS)
        values = _rotated(
            x, k_norm, eps, cos_sin, row, cos_sin_row, column, row < num_tokens, HEAD_DIM, START, HALF,
            INTERLEAVED,
        )  # fmt: skip
        store(
            row_at(k_cache, block, k_cache_block) + offset * HEAD_DIM + column, values, inside & (slot >= 0)
        )
        if v is not None:
            stored = (slot >= 0) & (column < V_HEAD_DIM)
            values = load_f32(vector_at(v, vector, v_row, v_head, NUM_KV_HEADS) + column, stored)
            store(row_at(v_cache, block, v_cache_block) + offset * V_HEAD_DIM + column, values, stored)


def rope_write_launches(call: calls.RopeWrite, card: CardConfig) -> list[Launchable]:
    num_tokens, num_heads, head_dim = call.q.shape
    v_head_dim = 0 if call.v is None else call.v.shape[2]
    tile = whole_vectors(card, max(head_dim, v_head_dim))
    main = launch(
        rope_write, (cdiv(num_tokens * num_heads, tile.m), 2), tile,
        q=call.q, k=call.k, v=call.v, q_norm=call.q_norm, k_norm=call.k_norm, eps=float(call.eps),
        cos_sin=call.angles, slot_mapping=call.metadata.slot_mapping, k_cache=call.k_cache,
        v_cache=call.v_cache, out=call.out, num_tokens=num_tokens, NUM_HEADS=num_heads,
        NUM_KV_HEADS=call.k.shape[1], HEAD_DIM=head_dim, V_HEAD_DIM=v_head_dim, START=call.rotary_start,
        HALF=0 if call.angles is None else call.angles.shape[1] // 2, BLOCK_SIZE=call.k_cache.shape[1],
        INTERLEAVED=call.interleaved and call.angles is not None, M=tile.m, N=tile.n,
    )  # fmt: skip
    return [main]
